//! The sizes that a model's cost depends on. Unlike a [`ModelSpec`], they can be read for families that cannot run here.

mod formats;
mod modules;
mod patterns;
mod rules;
mod sizes;
mod stored;
#[cfg(test)]
mod tests;
mod unknown;

pub use formats::Format;
pub use modules::Part;
use serde_json::Value;
pub use stored::Stored;

use crate::config::{ConfigError, Fields};
use crate::{Body, FeedForwardSpec, ModelSpec, Routing};

/// A multimodal config keeps its language model under one of these names.
const TEXT_CONFIGS: [&str; 3] = ["text_config", "llm_config", "language_config"];
const QUANTIZATION_CONFIGS: [&str; 2] = ["quantization_config", "compression_config"];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ShapeError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(
        "the planner does not understand {0}, which may change the model's memory or speed; choose another model or, \
         if a field changes neither, remove it from a copy of the config"
    )]
    UnknownFields(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    /// For each layer, how many positions it sees, if not all.
    pub windows: Vec<Option<usize>>,
    pub hidden_size: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub latent: Option<Latent>,
    /// The width of the feed-forward layers that have no experts.
    pub feed_forward_size: usize,
    pub is_gated: bool,
    pub experts: Option<Experts>,
    pub vocab_size: usize,
    pub tied_embeddings: bool,
    /// `None` if the config does not say.
    pub max_positions: Option<usize>,
    /// `None` if all weights are floats of 16 bits or more.
    pub stored: Option<Stored>,
    /// Whether flowrig's own engine can run it.
    pub is_supported: bool,
}

/// DeepSeek's attention, which caches one compressed vector for all heads. `head_size` is then that of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Latent {
    pub kv_rank: usize,
    pub query_rank: Option<usize>,
    pub plain_size: usize,
    pub rope_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Experts {
    pub layers: usize,
    pub count: usize,
    pub chosen: usize,
    pub size: usize,
    /// The summed width of the shared experts, which every token goes through.
    pub shared_size: usize,
}

/// A shape before its quantization is read, with the places of its experts, which the names of modules depend on.
struct Unquantized {
    shape: Shape,
    layer_has_experts: Vec<bool>,
}

impl Shape {
    pub fn from_config(config: &Value) -> Result<Self, ShapeError> {
        let root = Fields::root(config)?;
        let nested = TEXT_CONFIGS.into_iter().find(|name| root.get(name).is_some());
        let text = nested.map_or(Ok(None), |name| root.object(name))?.unwrap_or_else(|| root.clone());
        let spec = |config| ModelSpec::from_config(&without_quantization(config));
        // A family that runs here is known to read no other fields, so only the others need the check.
        let model = match spec(config).or_else(|error| nested.map_or(Err(error), |name| spec(&config[name]))) {
            Ok(spec) => Unquantized::of(&spec),
            Err(_) => {
                unknown::check(&text)?;
                sizes::read(&text)?
            }
        };
        let family = text.text("model_type")?.unwrap_or_default();
        let rules = match rules::read(&root, &model.shape, family)? {
            None => rules::read(&text, &model.shape, family)?,
            outer => outer,
        };
        let stored = rules.map(|rules| Stored::new(&model, &rules)).transpose()?.flatten();
        let states_context = sizes::MAX_POSITIONS.iter().any(|name| text.get(name).is_some());
        Ok(Self {
            max_positions: model.shape.max_positions.filter(|_| states_context),
            stored,
            is_supported: ModelSpec::from_config(config).is_ok(),
            ..model.shape
        })
    }

    pub fn layers(&self) -> usize {
        self.windows.len()
    }
}

impl Unquantized {
    fn of(spec: &ModelSpec) -> Self {
        let (_, attention) = spec.attentions().next().expect("a model has attention");
        let layer_has_experts = Vec::from_iter(spec.expert_counts().iter().map(|counts| !counts.is_empty()));
        let layers = layer_has_experts.iter().filter(|&&has| has).count();
        let (mut dense_size, mut experts) = (0, None);
        for sublayer in &spec.sublayers {
            match sublayer.body {
                Body::FeedForward(dense) => dense_size = dense.size,
                Body::Experts(FeedForwardSpec { size, .. }, Routing { experts: count, chosen, .. }) => {
                    experts = Some(Experts { layers, count, chosen, size, shared_size: 0 });
                }
                _ => {}
            }
        }
        let shape = Shape {
            windows: spec.attentions().map(|(_, attention)| attention.window).collect(),
            hidden_size: spec.hidden_size,
            heads: attention.heads,
            kv_heads: attention.kv_heads,
            head_size: attention.head_size,
            latent: None,
            feed_forward_size: dense_size,
            is_gated: true,
            experts,
            vocab_size: spec.vocab_size,
            tied_embeddings: spec.tied_embeddings,
            max_positions: Some(spec.max_positions),
            stored: None,
            is_supported: true,
        };
        Self { shape, layer_has_experts }
    }
}

/// Any method has a size, also one that the engine cannot read.
fn without_quantization(config: &Value) -> Value {
    let mut config = config.clone();
    for place in ["", "/text_config"] {
        if let Some(Value::Object(fields)) = config.pointer_mut(place) {
            fields.retain(|name, _| !QUANTIZATION_CONFIGS.contains(&name.as_str()));
        }
    }
    config
}
