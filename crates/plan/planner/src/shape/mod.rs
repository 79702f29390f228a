//! The counts that a model's cost depends on.
//!
//! If the engine can run a family, they come from its lowered program. For other families they follow from the sizes in
//! the config, which are read by their usual names.

mod formats;
mod lowered;
mod modules;
mod patterns;
mod rules;
mod sizes;
mod stored;
#[cfg(test)]
mod tests;
mod unknown;
mod usual_names;

use flowrig_program::{AttentionCost, AttentionKind};
use flowrig_spec::{Architecture, ConfigError, Fields, ModelSpec};
pub(crate) use formats::Format;
use modules::Module;
pub(crate) use modules::Part;
use serde_json::Value;
pub use sizes::{Experts, Latent, Sizes};
pub(crate) use stored::Stored;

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

/// A whole model's weights, caches and arithmetic, before they are cut among ranks. Its layers need not be alike.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    pub(crate) layers: usize,
    pub(crate) hidden_size: usize,
    /// These are all matrices but the routers. A tied table is listed once, as the output layer.
    modules: Vec<Module>,
    pub(crate) router_weights: f64,
    pub(crate) mixtures: Vec<Mixture>,
    pub(crate) attention: Vec<AttentionCost>,
    /// In prefill, other engines make each head's keys and values from a latent, and attend to those at this many
    /// operations for each position. They do not in sparse attention, and flowrig never does.
    pub(crate) expanded_pair_operations: Option<f64>,
    /// The sliding window, if any, of each block table.
    pub(crate) windows: Vec<Option<usize>>,
    /// These three are as in [`flowrig_program::Cost`].
    pub(crate) state_bytes: usize,
    pub(crate) recurrent_operations: f64,
    pub(crate) residual_adds: usize,
    /// The length of the context, if the config states one.
    pub max_positions: Option<usize>,
    /// The formats of a quantized checkpoint. This is `None` if all weights are floats of 16 bits or more.
    pub(crate) stored: Option<Stored>,
    /// Whether flowrig's own engine can run the model.
    pub(crate) is_supported: bool,
}

/// The routed experts of one layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mixture {
    pub count: usize,
    pub chosen: usize,
    /// The number of channels between an expert's matrices.
    pub expert_size: usize,
    pub expert_weights: f64,
}

impl Shape {
    pub fn from_config(config: &Value) -> Result<Self, ShapeError> {
        let root = Fields::root(config)?;
        if Architecture::of(config) != Architecture::Generative {
            let field = root.either("architectures", "model_type");
            return Err(root
                .unsupported(field, "an output layer, since the planner knows only text generation")
                .into());
        }
        let nested = TEXT_CONFIGS.into_iter().find(|name| root.get(name).is_some());
        let text = nested.map_or(Ok(None), |name| root.object(name))?.unwrap_or_else(|| root.clone());
        let spec = |config| ModelSpec::from_config(&without_quantization(config));
        // A family that runs here is known to read no other fields, so only the others need the check.
        let mut shape = match spec(config).or_else(|error| nested.map_or(Err(error), |name| spec(&config[name]))) {
            Ok(spec) => lowered::shape(&spec),
            Err(_) => {
                unknown::check(&text)?;
                usual_names::read(&text)?.shape()
            }
        };
        let family = text.text("model_type")?.unwrap_or_default();
        let rules = match rules::read(&root, shape.has_experts(), family)? {
            None => rules::read(&text, shape.has_experts(), family)?,
            outer => outer,
        };
        shape.stored = rules.map(|rules| Stored::new(&shape.modules, shape.layers, &rules)).transpose()?.flatten();
        shape.max_positions.take_if(|_| usual_names::MAX_POSITIONS.iter().all(|name| text.get(name).is_none()));
        shape.is_supported = ModelSpec::from_config(config).is_ok();
        Ok(shape)
    }

    pub fn has_experts(&self) -> bool {
        !self.mixtures.is_empty()
    }

    pub fn has_latent_attention(&self) -> bool {
        self.latent_layers() > 0
    }

    pub(crate) fn latent_layers(&self) -> usize {
        self.attention.iter().filter(|layer| layer.kind == AttentionKind::Latent).count()
    }

    /// Returns the attention whose heads ranks share out, which is all but the indexers.
    pub(crate) fn attention_layers(&self) -> impl Iterator<Item = &AttentionCost> + Clone {
        self.attention.iter().filter(|layer| layer.kind != AttentionKind::Indexer)
    }

    pub(crate) fn weights(&self, part: Part) -> f64 {
        self.modules.iter().filter(|module| module.part == part).map(|module| module.weights).sum()
    }

    /// Returns the number of weights that a token meets in feed-forward networks and in its chosen experts.
    pub(crate) fn active_feed_forward_weights(&self) -> f64 {
        let routed: f64 = self.mixtures.iter().map(|mixture| mixture.chosen as f64 * mixture.expert_weights).sum();
        self.weights(Part::FeedForward) + routed
    }

    /// Returns the number of weights that one token is multiplied with, leaving out the routers.
    pub fn active_weights(&self) -> f64 {
        let others = [Part::Attention, Part::KeysAndValues, Part::Output].map(|part| self.weights(part));
        self.active_feed_forward_weights() + others.iter().sum::<f64>()
    }

    /// Returns the largest sliding window or budget of sparse attention, or `usize::MAX` if there is none. The cost
    /// model charges them all as this.
    pub(crate) fn window(&self) -> usize {
        self.attention.iter().filter_map(AttentionCost::limit).max().unwrap_or(usize::MAX)
    }
}

/// Removes the quantization config, since the planner can size a checkpoint whose method the engine cannot read.
fn without_quantization(config: &Value) -> Value {
    let mut config = config.clone();
    for place in ["", "/text_config"] {
        if let Some(Value::Object(fields)) = config.pointer_mut(place) {
            fields.retain(|name, _| !QUANTIZATION_CONFIGS.contains(&name.as_str()));
        }
    }
    config
}
