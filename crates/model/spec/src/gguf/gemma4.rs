//! Translates the keys of Gemma 4 and of Muse Glimmer, whose layers are of two types.

use serde_json::{Value, json};

use super::architectures::Applied;
use super::names::{PLAIN, ROPE_FACTORS};
use super::translation::Kind::{Positive, Size};
use super::translation::{Translation, unfit_factors};
use crate::Role::*;
use crate::{ConfigError, TensorNames};

const WINDOWED: &str = "attention.sliding_window_pattern";
/// The converter gives this factor to the pairs of channels that do not turn.
const UNROTATED: f32 = 1e30;

pub(super) const GEMMA4: TensorNames = TensorNames {
    own: &[
        (SharedGateUp, &["ffn_gate", "ffn_up"]),
        (SharedDown, &["ffn_down"]),
        (SharedOutputNorm, &["post_ffw_norm_1.weight"]),
        (RouterNorm, &["ffn_gate_inp.scale"]),
        (ExpertScales, &["ffn_down_exps.scale"]),
        (ExpertsNorm, &["pre_ffw_norm_2.weight"]),
        (ExpertsOutputNorm, &["post_ffw_norm_2.weight"]),
        (LayerEmbeddings, &["per_layer_token_embd"]),
        (LayerProjection, &["per_layer_model_proj"]),
        (LayerProjectionNorm, &["per_layer_proj_norm.weight"]),
        (LayerInputGate, &["inp_gate"]),
        (LayerInputOutput, &["proj"]),
        (LayerInputOutputNorm, &["post_norm.weight"]),
        (LayerScale, &["layer_output_scale.weight"]),
    ],
    ..PLAIN
};

pub(super) const MUSE_GLIMMER: TensorNames =
    TensorNames { own: &[(Qkv, &["attn_q", "attn_k", "attn_v", "attn_gate"])], has_paired_heads: true, ..PLAIN };

/// Translates the windows, and returns for each layer whether it has one.
fn layer_types(file: &mut Translation) -> Result<Vec<bool>, ConfigError> {
    file.require(Size, "attention.sliding_window", "sliding_window")?;
    let layers = file.read_by_layer(WINDOWED, "flags", |_| Some(()))?.ok_or_else(|| file.missing(WINDOWED))?.len();
    let windowed = match file.get(WINDOWED).and_then(Value::as_u64) {
        // Early files have a period, in which the last layer has no window.
        Some(period) => (1..=layers as u64).map(|count| !count.is_multiple_of(period)).collect(),
        None => file.read_by_layer(WINDOWED, "flags", Value::as_bool)?.unwrap_or_default(),
    };
    let name = |&has_window: &bool| if has_window { "sliding_attention" } else { "full_attention" };
    file.config["layer_types"] = windowed.iter().map(name).collect();
    Ok(windowed)
}

/// Reads a size that may have another value in the layers that are `chosen`. Returns that of the others, and theirs.
fn two_sizes(file: &mut Translation, key: &str, chosen: &[bool], rule: &str) -> Result<[u64; 2], ConfigError> {
    let size = |value: &Value| value.as_u64().filter(|size| (1..=u32::MAX.into()).contains(size));
    let sizes = file.read_by_layer(key, "sizes", size)?.ok_or_else(|| file.missing(key))?;
    let two = [false, true].map(|kind| sizes[chosen.iter().position(|&own| own == kind).unwrap_or(0)]);
    match sizes.iter().zip(chosen).all(|(&size, &kind)| size == two[usize::from(kind)]) {
        true => Ok(two),
        false => Err(file.unsupported(key, rule)),
    }
}

/// The keys without a suffix describe the layers with full attention, and those with `_swa` the others.
pub(super) fn gemma4(file: &mut Translation) -> Applied {
    let windowed = layer_types(file)?;
    let full_head_size = file.size("head_dim");
    let full_rope = proportional_rope(file)?;
    file.require(Size, "attention.key_length_swa", "head_dim")?;
    for key in ["attention.value_length_swa", "rope.dimension_count_swa"] {
        file.expect(key, file.config["head_dim"].clone())?;
    }
    let theta = file.read(Positive, "rope.freq_base_swa")?.cloned().unwrap_or(json!(1e4));
    file.config["rope_parameters"] = json!({"full_attention": full_rope, "sliding_attention": {"rope_theta": theta}});

    let rule = "one number for the layers with a window, and one for the others";
    let [full_kv_heads, kv_heads] = two_sizes(file, "attention.head_count_kv", &windowed, rule)?;
    file.config["num_key_value_heads"] = kv_heads.into();
    let full_layers = Vec::from_iter((0..windowed.len()).filter(|&layer| !windowed[layer]));
    let shape = json!({"head_dim": full_head_size, "num_key_value_heads": full_kv_heads});
    file.config["per_layer_config"] = full_layers.iter().map(|layer| (layer.to_string(), shape.clone())).collect();
    let lacks_values = full_layers.first().is_some_and(|layer| !file.has_tensor(&format!("blk.{layer}.attn_v.weight")));
    file.config["attention_k_eq_v"] = lacks_values.into();

    let sharing = count(file, "attention.shared_kv_layers", "num_kv_shared_layers")?;
    let shares = Vec::from_iter((0..windowed.len() as u64).rev().map(|later_layers| later_layers < sharing));
    let rule = "one size, or twice that in the layers that share a cache";
    let [size, late_size] = two_sizes(file, "feed_forward_length", &shares, rule)?;
    if ![size, 2 * size].contains(&late_size) {
        return Err(file.unsupported("feed_forward_length", rule));
    }
    file.config["intermediate_size"] = size.into();
    file.config["use_double_wide_mlp"] = (late_size != size).into();

    count(file, "embedding_length_per_layer_input", "hidden_size_per_layer_input")?;
    file.config["vocab_size_per_layer_input"] = file.tensors.rows("per_layer_token_embd.weight").into();
    file.copy(Positive, "final_logit_softcapping", "final_logit_softcapping")?;
    experts(file)
}

/// Copies a number that is zero if the file lacks its key, and returns it.
fn count(file: &mut Translation, key: &str, field: &str) -> Result<u64, ConfigError> {
    file.ignore(key);
    let count = file.get(key).map_or(Some(0), Value::as_u64).ok_or_else(|| file.invalid(key, "a whole number"))?;
    file.config[field] = count.into();
    Ok(count)
}

/// The converter writes these keys whenever a config has their fields, so only the router shows that experts are used.
fn experts(file: &mut Translation) -> Applied {
    let has_experts = file.has_tensor("blk.0.ffn_gate_inp.weight");
    file.config["enable_moe_block"] = has_experts.into();
    for (key, field) in [
        ("expert_count", "num_experts"),
        ("expert_used_count", "top_k_experts"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
    ] {
        if has_experts { file.require(Size, key, field)? } else { file.ignore(key) }
    }
    Ok(())
}

/// Recovers the RoPE of the layers with full attention from its factors, which say how many pairs of channels turn.
fn proportional_rope(file: &mut Translation) -> Result<Value, ConfigError> {
    let head_size = file.size("head_dim");
    if file.get("rope.dimension_count").is_some_and(|size| *size != head_size) {
        return Err(file.unsupported("rope.dimension_count", "whole heads there"));
    }
    file.config["partial_rotary_factor"].take();
    let factors = file.factors(ROPE_FACTORS)?;
    let turning = factors.iter().take_while(|&&factor| factor == 1.0).count();
    if 2 * factors.len() as u64 != head_size || factors[turning..].iter().any(|&factor| factor != UNROTATED) {
        return Err(unfit_factors(ROPE_FACTORS));
    }
    file.ignore(ROPE_FACTORS);
    // The share is later rounded down to whole pairs, so half a pair is added to make that exact.
    let share = ((turning as f64 + 0.5) / factors.len() as f64).min(1.0);
    let theta = file.config["rope_theta"].take();
    Ok(json!({"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": share}))
}

/// No key says which layers have a RoPE. As in llama.cpp, they are those with a window.
pub(super) fn muse_glimmer(file: &mut Translation) -> Applied {
    let windowed = layer_types(file)?;
    file.require(Positive, "rope.freq_base", "rope_theta")?;
    let base = |&has_window: &bool| if has_window { file.config["rope_theta"].clone() } else { json!(0) };
    file.config["layer_rope_theta"] = windowed.iter().map(base).collect();
    // The converter has turned this factor into gains of the queries.
    file.config["qk_scale_factor"] = 1.into();
    file.require(Positive, "logit_scale", "output_multiplier")?;
    file.require(Positive, "final_logit_softcapping", "final_logit_softcapping")
}
