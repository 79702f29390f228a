//! Translates a GGUF file's keys back into the `config.json` that they were converted from, and reads that like any
//! other, so that each family is defined only once. A key that is not understood is refused, since it might change the
//! maths.

mod architectures;
mod gemma4;
mod hybrids;
mod latent;
mod mamba;
mod mixtures;
mod names;
mod qwen4;
mod sigmoid_experts;
mod translation;

use std::sync::Arc;

use architectures::ARCHITECTURES;
use serde_json::{Map, Value, json};
use translation::{Translation, unfit_factors};

use crate::config::{ConfigError, Fields};
use crate::{ModelSpec, RopeScaling};

const ARCHITECTURE: &str = "general.architecture";
/// Keys with this prefix say that the weights need a Hadamard transform of their inputs. They are the only keys outside
/// an architecture's own that change its arithmetic.
const ROTATED_WEIGHTS: &str = "prism.hadamard.";

/// Gives access to a GGUF file's tensors, since only they show some parts of the config, such as biases.
pub trait GgufTensors {
    /// Returns the first size of a tensor's shape, or `None` if the file has no such tensor.
    fn rows(&self, name: &str) -> Option<usize>;
    /// Reads a tensor of one dimension.
    fn vector(&self, name: &str) -> Option<Vec<f32>>;
}

impl ModelSpec {
    pub fn from_gguf(keys: &Map<String, Value>, tensors: &dyn GgufTensors) -> Result<Self, ConfigError> {
        let fields = Fields::of(keys);
        if fields.text("general.type")?.is_some_and(|kind| kind != "model") {
            return Err(fields.unsupported("general.type", "all its weights in the file"));
        }
        let name = fields.text(ARCHITECTURE)?.ok_or_else(|| fields.missing(ARCHITECTURE))?;
        let architecture = ARCHITECTURES.iter().find(|architecture| architecture.name == name).ok_or_else(|| {
            let names = Vec::from_iter(ARCHITECTURES.iter().map(|architecture| architecture.name));
            fields.unsupported(ARCHITECTURE, format!("one of the architectures {}", names.join(", ")))
        })?;
        if let Some(key) = keys.keys().find(|key| key.starts_with(ROTATED_WEIGHTS)) {
            return Err(fields.unsupported(key, "weights that are not rotated"));
        }
        let keys = with_uniform_lists_as_values(keys, name);
        let mut file = Translation::new(&keys, tensors, architecture);
        architectures::decoder(&mut file)?;
        architectures::rope(&mut file)?;
        architecture.steps.iter().try_for_each(|step| step(&mut file))?;
        accept_harmless_keys(&mut file)?;
        file.refuse_the_rest()?;

        let mut spec = Self::from_config(&file.config)?;
        spec.names = file.names;
        // llama.cpp's converter has already added Gemma's and Qwen's offset to the gains.
        spec.norm_offset = 0.0;
        // It has also given gains to the norms of heads that had none.
        spec.attentions_mut().for_each(|(_, attention)| attention.head_norm_gains = true);
        if file.has_tensor(names::ROPE_FACTORS) && !file.has_read(names::ROPE_FACTORS) {
            slow_each_pair(&mut spec, file.factors(names::ROPE_FACTORS)?.into())?;
        }
        Ok(spec)
    }
}

/// Returns the keys of `architecture`. A key may list a value for each layer, and if all layers have the same value,
/// that value replaces the list. Any other list is refused by its key's name, unless a step expects one.
fn with_uniform_lists_as_values(keys: &Map<String, Value>, architecture: &str) -> Map<String, Value> {
    let uniform = |value: &Value| match value.as_array().map(Vec::as_slice) {
        Some([first, rest @ ..]) if rest.iter().all(|other| other == first) => first.clone(),
        _ => value.clone(),
    };
    let prefix = format!("{architecture}.");
    keys.iter().filter(|(key, _)| key.starts_with(&prefix)).map(|(key, value)| (key.clone(), uniform(value))).collect()
}

/// Accepts the keys that converters write even where they change nothing, if they have their neutral values.
fn accept_harmless_keys(file: &mut Translation) -> Result<(), ConfigError> {
    const SOFTMAX: u32 = 1;
    file.ignore("rope.scaling.finetuned");
    // The converter copies this from any config that has it, but all our architectures use RMS norms.
    file.ignore("attention.layer_norm_epsilon");
    let harmless = [
        ("attention.rope_pattern", json!(true)),
        ("attention.causal", json!(true)),
        ("attention.sliding_window", json!(0)),
        ("pooling_type", json!(0)),
        ("expert_count", json!(0)),
        ("expert_group_count", json!(1)),
        ("expert_group_used_count", json!(1)),
        ("expert_used_count", json!(0)),
        ("expert_shared_feed_forward_length", json!(0)),
        ("expert_gating_func", json!(SOFTMAX)),
        ("rope.freq_base_swa", file.config["rope_theta"].clone()),
        ("rope.scale_linear", json!(1.0)),
        ("rope.scaling.factor", json!(1.0)),
        ("rope.scaling.attn_factor", json!(1.0)),
        ("rope.scaling.yarn_log_multiplier", json!(0.0)),
        ("nextn_predict_layers", json!(0)),
    ];
    harmless.into_iter().try_for_each(|(key, value)| file.expect(key, value))
}

/// Applies a tensor of RoPE factors. That is how GGUF files store Llama 3's scaling.
fn slow_each_pair(spec: &mut ModelSpec, factors: Arc<[f32]>) -> Result<(), ConfigError> {
    for (_, attention) in spec.attentions_mut() {
        if attention.rope.scaling != RopeScaling::None || 2 * factors.len() != attention.rope.size {
            return Err(unfit_factors(names::ROPE_FACTORS));
        }
        attention.rope.scaling = RopeScaling::Factors(Arc::clone(&factors));
    }
    Ok(())
}
