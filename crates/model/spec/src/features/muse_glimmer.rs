//! The features and tensor names of Muse Glimmer.

use serde_json::{Value, json};

use crate::Role::{FeedForwardNorm, Qkv};
use crate::config::Fields;
use crate::features::qwen_hybrids::require;
use crate::features::{Applied, MULTIPLIERS, gate, in_each_attention, rope, windows};
use crate::names::BESIDE_IMAGE_ENCODER;
use crate::{Gate, ModelSpec, Rope, TensorNames};

/// Unless a config lists them, the last layer and each of this number before it have neither a window nor a RoPE.
const PERIOD: usize = 4;

pub(crate) const MUSE_GLIMMER_NAMES: TensorNames = TensorNames {
    foreign: &["vision_tower.", "vision_adapter.", "vision_projection."],
    own: &[
        (Qkv, &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.gate_proj"]),
        (FeedForwardNorm, &["pre_feedforward_layernorm.weight"]),
    ],
    ..BESIDE_IMAGE_ENCODER
};

/// Muse Glimmer has Gemma's four norms in a layer, gated attention, and norms without gains for its embeddings, its
/// queries and its keys.
pub(crate) fn muse_glimmer(config: &Fields, spec: &mut ModelSpec) -> Applied {
    // The gates would have no bias, and are projected together with the queries.
    require(config, "attention_bias", &[json!(false)], "attention without biases")?;
    gate(config, spec, "hidden_activation", Gate::Silu)?;
    let multiplier = |name| config.within(name, MULTIPLIERS)?.ok_or_else(|| config.missing(name));
    spec.norm_offset = 1.0;
    spec.offsets_final_norm = false;
    spec.output_norm_epsilon = Some(config.required_positive("post_norm_eps")?);
    spec.normalises_embeddings = true;
    spec.logit_scale = multiplier("output_multiplier")?;
    spec.sublayers.iter_mut().for_each(|sublayer| sublayer.has_output_norm = true);
    let query_scale = multiplier("qk_scale_factor")?;
    in_each_attention(spec, |attention| {
        attention.head_norms = true;
        attention.head_norm_gains = false;
        attention.score_scale *= query_scale;
        attention.is_gated = true;
        attention.has_gate_module = true;
    })?;
    let layers = spec.layer_count();
    let is_local = |layer: usize| !(layers - 1 - layer).is_multiple_of(PERIOD);
    windows(config, spec, is_local)?;
    rope(config, spec)?;
    rope_in_some_layers(config, spec, is_local)
}

/// Takes the RoPE from the layers whose base is listed as zero, or without a list from those that are not `is_local`.
fn rope_in_some_layers(config: &Fields, spec: &mut ModelSpec, is_local: impl Fn(usize) -> bool) -> Applied {
    const BASES: &str = "layer_rope_theta";
    let bases = config.list(BASES, "numbers", Value::as_f64)?;
    if bases.as_ref().is_some_and(|bases| bases.len() != spec.layer_count()) {
        return Err(config.invalid(BASES, format!("a list of {} numbers, one a layer", spec.layer_count())));
    }
    for (layer, attention) in spec.attentions_mut() {
        let base = bases.as_ref().map(|bases| bases[layer] as f32);
        if base.map_or_else(|| !is_local(layer), |base| base == 0.0) {
            attention.rope = Rope::unrotated();
        } else if base.is_some_and(|base| base != attention.rope.theta) {
            // Transformers documents that this overrides the model's base, but computes with the model's.
            return Err(config.unsupported(BASES, "zero or its `rope_theta` for each layer"));
        }
    }
    Ok(())
}
