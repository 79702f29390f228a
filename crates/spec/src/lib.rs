//! What a model computes, read from its `config.json`. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of weights. It is the only one that knows model families by name.

mod config;
mod families;
mod rope;

pub use config::ConfigError;
pub use rope::{Rope, RopeScaling};

/// Sizes, and the choices of each layer.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    /// Whether the output layer is the embedding table.
    pub tied_embeddings: bool,
    pub layers: Vec<LayerSpec>,
    pub names: &'static TensorNames,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    pub attention: AttentionSpec,
    pub feed_forward: FeedForwardSpec,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub rope: Rope,
    pub bias: bool,
}

impl AttentionSpec {
    pub fn query_size(&self) -> usize {
        self.heads * self.head_size
    }

    pub fn kv_size(&self) -> usize {
        self.kv_heads * self.head_size
    }
}

/// A feed-forward layer that is gated by SiLU.
#[derive(Clone, Debug, PartialEq)]
pub struct FeedForwardSpec {
    pub size: usize,
    pub bias: bool,
}

/// The modules of a checkpoint, without `.weight` or `.bias`. Those from `attention_norm` on lie under `layers.N`.
#[derive(Debug, PartialEq)]
pub struct TensorNames {
    pub embeddings: &'static str,
    pub final_norm: &'static str,
    pub output: &'static str,
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub attention_output: &'static str,
    pub feed_forward_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
}

impl ModelSpec {
    pub fn from_config(config: &serde_json::Value) -> Result<Self, ConfigError> {
        families::read(&config::Fields::root(config)?)
    }

    /// The weights of all linear layers and embedding tables.
    pub fn weight_count(&self) -> usize {
        let per_layer = |LayerSpec { attention, feed_forward }: &LayerSpec| {
            2 * (attention.query_size() + attention.kv_size()) + 3 * feed_forward.size
        };
        let tables = if self.tied_embeddings { 1 } else { 2 };
        self.hidden_size * (tables * self.vocab_size + self.layers.iter().map(per_layer).sum::<usize>())
    }
}
