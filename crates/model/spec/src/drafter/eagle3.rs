//! Reads the config of an EAGLE-3 head. In the layout of its authors and of SpecForge, that is a Llama's config with a
//! few more fields. The `speculators` library keeps those fields at the top, and the Llama's in an object of their own.

use serde_json::{Value, json};

use super::{DrafterSpec, Joining, Taps, require_same};
use crate::Role::*;
use crate::config::{ConfigError, Fields, as_index};
use crate::features::qwen_hybrids::require;
use crate::names::USUAL;
use crate::{ModelSpec, TensorNames};

const SPECULATOR_TYPE: &str = "speculators_model_type";
const LAYER_CONFIG: &str = "transformer_layer_config";
const DEPTHS: &str = "eagle_aux_hidden_state_layer_ids";
/// These heads have Llama's layers, whatever their target is.
const LLAMA_HEADS: [&str; 6] = [
    "LlamaForCausalLM",
    "LlamaForCausalLMEagle3",
    "Eagle3LlamaForCausalLM",
    "Eagle3MiniMaxM2ForCausalLM",
    "Eagle3Qwen2_5vlForCausalLM",
    "Eagle3Qwen3vlForCausalLM",
];
const QWEN3_HEADS: [&str; 2] = ["Qwen3ForCausalLM", "Eagle3Qwen3ForCausalLM"];

const NAMES: TensorNames = TensorNames {
    own: &[
        (DraftEmbeddingNorm, &["input_layernorm.weight"]),
        (DraftHiddenNorm, &["hidden_norm.weight"]),
        (DraftInput, &["fc"]),
        (DraftFinalNorm, &["norm.weight"]),
        (DraftTokens, &["d2t"]),
        (JointTapNorm, &["input_norm.weight"]),
        (TapNorm, &["weight"]),
    ],
    ..USUAL
};

impl DrafterSpec {
    /// Whether a config says of itself that it is an EAGLE-3 head's.
    pub fn is_eagle3(config: &Value) -> bool {
        let names = config["architectures"].as_array().into_iter().flatten().chain([&config[SPECULATOR_TYPE]]);
        let says_so = names.filter_map(Value::as_str).any(|name| name.to_lowercase().contains("eagle3"));
        says_so || config[SPECULATOR_TYPE].is_null() && config["draft_vocab_size"].is_u64()
    }

    /// Reads an EAGLE-3 head for `target`. Only its tensors can say for certain which tables it has itself.
    pub fn eagle3(config: &Value, target: &ModelSpec) -> Result<Self, ConfigError> {
        let root = Fields::root(config)?;
        require(&root, SPECULATOR_TYPE, &[json!("eagle3")], "an EAGLE-3 head")?;
        if target.streams.is_some() {
            return Err(root.unsupported("architectures", "one residual stream under an EAGLE-3 head"));
        }
        let is_speculator = root.get(SPECULATOR_TYPE).is_some();
        let (layers, stack) = match is_speculator {
            true => {
                let layers = root.object(LAYER_CONFIG)?.ok_or_else(|| root.missing(LAYER_CONFIG))?;
                require(&layers, "model_type", &[json!("llama"), json!("qwen3")], "the type llama or qwen3 there")?;
                let stack = stack(config, &layers, layers.text("model_type")?.unwrap_or("llama"))?;
                (layers, stack)
            }
            false => (root.clone(), stack(config, &root, type_of_layers(&root)?)?),
        };
        require(&layers, "logit_scale", &[json!(1), json!(1.0)], "unscaled logits")?;
        require_same(&layers, "vocab_size", [stack.vocab_size, target.vocab_size], "vocabulary size")?;
        let taps = taps(&root, target)?;
        let (holder, width) = match root.size("target_hidden_size")?.filter(|_| taps.is_some()) {
            Some(size) => (&root, ("target_hidden_size", size)),
            None => (&layers, ("hidden_size", stack.hidden_size)),
        };
        require_same(holder, width.0, [width.1, target.hidden_size], "hidden size")?;
        let draft_vocab_size = root.size("draft_vocab_size")?.unwrap_or(target.vocab_size);
        if draft_vocab_size > target.vocab_size {
            return Err(root.invalid("draft_vocab_size", format!("at most `vocab_size`, {}", target.vocab_size)));
        }
        let normalises_residual = root.flag("norm_before_residual")?.unwrap_or(is_speculator);
        Ok(Self {
            taps,
            joining: Joining::Attended { normalises_residual },
            carries_normalised: root.flag("norm_output")?.unwrap_or(false),
            draft_vocab_size,
            has_own_embeddings: stack.hidden_size != target.hidden_size,
            has_own_output: true,
            root: String::new(),
            layer_prefixes: (0..stack.layer_count()).map(|layer| format!("layers.{layer}.")).collect(),
            stack,
        })
    }
}

/// The architecture decides what the layers are, since `model_type` is often the target's.
fn type_of_layers(root: &Fields) -> Result<&'static str, ConfigError> {
    match root.list("architectures", "names", Value::as_str)?.unwrap_or_default().first() {
        Some(name) if QWEN3_HEADS.contains(name) => Ok("qwen3"),
        Some(name) if !LLAMA_HEADS.contains(name) => {
            Err(root.unsupported("architectures", "an EAGLE-3 head of Llama's or Qwen3's layers"))
        }
        _ => Ok("llama"),
    }
}

/// Reads the head's `layers` as a model of this type. In a head, only `layer_types` gives a layer a window.
fn stack(config: &Value, layers: &Fields, model_type: &str) -> Result<ModelSpec, ConfigError> {
    let replaced = ["model_type", "architectures", "layer_types", "use_sliding_window"];
    let kept = layers.names().filter(|name| !replaced.contains(name));
    let mut plain = Value::from_iter(kept.map(|name| (name, layers.get(name).cloned().unwrap_or_default())));
    plain["model_type"] = model_type.into();
    plain["quantization_config"] = config["quantization_config"].clone();
    let mut stack = ModelSpec { names: &NAMES, ..ModelSpec::from_config(&plain)? };
    let types = layers.list("layer_types", "names", Value::as_str)?.unwrap_or_default();
    for (layer, attention) in stack.attentions_mut() {
        if types.get(layer) == Some(&"sliding_attention") {
            attention.window = layers.size("sliding_window")?;
        }
    }
    Ok(stack)
}

fn taps(root: &Fields, target: &ModelSpec) -> Result<Option<Taps>, ConfigError> {
    // Some trainers keep these options in an object of their own.
    let nested = root.object("eagle_config")?;
    let holder = |name| nested.as_ref().filter(|nested| nested.get(name).is_some()).unwrap_or(root);
    if holder("use_aux_hidden_state").flag("use_aux_hidden_state")? == Some(false) {
        return Ok(None);
    }
    let count = target.layer_count();
    let lister = if root.get(DEPTHS).is_some() { root } else { holder(DEPTHS) };
    let listed = lister.list(DEPTHS, "whole numbers", as_index)?.filter(|depths| !depths.is_empty());
    let mut depths = listed.unwrap_or_else(|| vec![2, count / 2, count.saturating_sub(3)]);
    // vLLM collects the rows as the layers run, whatever the order of the list.
    depths.sort_unstable();
    if depths.iter().any(|&depth| depth > count) || depths.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err(lister.invalid(DEPTHS, format!("different numbers up to the served model's {count} layers")));
    }
    Ok(Some(Taps {
        depths,
        has_joint_norm: holder("norm_before_fc").flag("norm_before_fc")?.unwrap_or(false),
        has_own_norms: root.flag("fc_norm")?.unwrap_or(false),
    }))
}
