//! What a model computes, read from its `config.json` or from the keys of a GGUF file. Internal to flowrig: nothing here
//! is a stable API.
//!
//! This crate knows nothing of weights. It is the only one that knows model families by name.

mod config;
mod families;
mod features;
mod gguf;
mod groups;
mod names;
mod quantization;
mod read;
mod rope;
mod shape;
pub mod shard;
#[cfg(test)]
mod tests;

pub use config::ConfigError;
pub use flowrig_quant::Gate;
pub use gguf::GgufTensors;
pub use groups::Groups;
pub use names::{ExpertNames, Root, STORED as STORED_NAMES, TensorNames};
pub use quantization::{Method, Quantization, stored_config};
pub use rope::{Rope, RopeScaling};
pub use shape::{Experts, Format, Latent, Part, Shape, ShapeError, Stored};
pub use shard::{ExpertCounts, LayerCut, Layout, Shard};

/// Sizes, and the choices of each layer.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    /// Added to the stored gains of every norm.
    pub norm_offset: f32,
    /// Whether the output layer is the embedding table.
    pub tied_embeddings: bool,
    pub embedding_scale: f32,
    /// Scales what attention and the feed-forward layers add to the residual stream.
    pub residual_scale: f32,
    pub logit_scale: f32,
    /// Logits become `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    pub layers: Vec<LayerSpec>,
    pub names: &'static TensorNames,
    pub quantization: Quantization,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    pub attention: AttentionSpec,
    pub feed_forward: FeedForwardSpec,
    /// Whether the outputs of both are normalised before they are added.
    pub output_norms: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub rope: Rope,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each head of the queries and keys is normalised before it is rotated.
    pub head_norms: bool,
    pub score_scale: f32,
    /// Scaled scores become `cap * tanh(score / cap)`.
    pub score_cap: Option<f32>,
    /// How many positions a query sees, its own included.
    pub window: Option<usize>,
    /// Whether each head's softmax has one more score, which is learned and has no value.
    pub sinks: bool,
}

impl AttentionSpec {
    pub fn query_size(&self) -> usize {
        self.heads * self.head_size
    }

    pub fn kv_size(&self) -> usize {
        self.kv_heads * self.head_size
    }
}

/// A gated feed-forward layer, or with `routing` each of its experts.
#[derive(Clone, Debug, PartialEq)]
pub struct FeedForwardSpec {
    pub size: usize,
    pub bias: bool,
    pub gate: Gate,
    pub routing: Option<Routing>,
}

/// A token goes to the experts with the highest scores, and their outputs are weighted by a softmax of the scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    pub experts: usize,
    pub chosen: usize,
    /// Whether the softmax is over the chosen experts alone, and not over all.
    pub normalises: bool,
    pub bias: bool,
}

impl ModelSpec {
    pub fn from_config(config: &serde_json::Value) -> Result<Self, ConfigError> {
        read::model(&config::Fields::root(config)?)
    }

    pub fn from_gguf(
        keys: &serde_json::Map<String, serde_json::Value>,
        tensors: &impl GgufTensors,
    ) -> Result<Self, ConfigError> {
        gguf::model(keys, tensors)
    }

    /// The model for sequences of at most `len` tokens: with the RoPE for them, and no window that they never fill.
    pub fn up_to(mut self, len: usize) -> Self {
        for LayerSpec { attention, .. } in &mut self.layers {
            attention.window.take_if(|window| *window >= len);
            attention.rope.limit_to(len);
        }
        self
    }

    /// The longest context that has a RoPE of its own, if longer ones have another.
    pub fn short_len(&self) -> Option<usize> {
        self.layers.iter().find_map(|layer| layer.attention.rope.short_len())
    }

    /// How many numbers the cache holds for a token, in all layers.
    pub fn kv_size(&self) -> usize {
        self.layers.iter().map(|layer| 2 * layer.attention.kv_size()).sum()
    }

    /// The weights of all linear layers and embedding tables.
    pub fn weight_count(&self) -> usize {
        let per_layer = |LayerSpec { attention, feed_forward: FeedForwardSpec { size, routing, .. }, .. }: &_| {
            let feed_forward = routing.map_or(3 * size, |routing| routing.experts * (3 * size + 1));
            2 * (attention.query_size() + attention.kv_size()) + feed_forward
        };
        let tables = if self.tied_embeddings { 1 } else { 2 };
        self.hidden_size * (tables * self.vocab_size + self.layers.iter().map(per_layer).sum::<usize>())
    }
}
