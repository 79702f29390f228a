//! The attention of GLM-4.5 and MiniMax-M2, which normalise their queries and keys, and rotate only part of a head.

use serde_json::{Value, json};

use crate::ModelSpec;
use crate::config::Fields;
use crate::features::qwen_hybrids::require;
use crate::features::{Applied, in_each_attention, is_set, shared_rope};
use crate::rope::Dialect;

/// GLM's output projection never has a bias.
pub(crate) fn glm_attention(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let has_bias = is_set(config, "attention_bias")?;
    let has_norms = is_set(config, "use_qk_norm")?;
    in_each_attention(spec, |attention| {
        attention.qkv_bias = has_bias;
        attention.head_norms = has_norms;
    })?;
    shared_rope(config, spec, Dialect::Partial)
}

pub(crate) fn minimax_attention(config: &Fields, spec: &mut ModelSpec) -> Applied {
    // Transformers does not read these fields, and computes as if they had these values.
    require(config, "use_qk_norm", &[json!(true)], "norms of the queries and keys")?;
    require(config, "qk_norm_type", &[json!("per_layer")], "one norm over all heads")?;
    require(config, "attention_bias", &[json!(false)], "attention without biases")?;
    require(config, "sliding_window", &[], "full attention")?;
    if config.list("attn_type_list", "numbers", Value::as_u64)?.is_some_and(|kinds| kinds.contains(&0)) {
        return Err(config.unsupported("attn_type_list", "full attention in every layer"));
    }
    in_each_attention(spec, |attention| attention.has_norms_over_all_heads = true)?;

    // The published configs count the rotary channels, where others give their share of a head.
    const ROTARY: &str = "rotary_dim";
    let Some(size) = config.size(ROTARY)? else { return shared_rope(config, spec, Dialect::Partial) };
    let head_size = config.required_size("head_dim")?;
    if size > head_size || !size.is_multiple_of(2) {
        return Err(config.invalid(ROTARY, format!("an even number of the {head_size} channels")));
    }
    // The share times the head size is rounded down, so half a channel is added to make that exact.
    let share = (size as f64 + 0.5) / head_size as f64;
    let defaults = json!({"partial_rotary_factor": share, "rope_theta": config.get("rope_theta")});
    shared_rope(&config.clone().with_defaults(&defaults), spec, Dialect::Partial)?;
    if spec.attentions().any(|(_, attention)| attention.rope.size != size) {
        return Err(config.invalid(ROTARY, "the number of channels that `partial_rotary_factor` gives"));
    }
    Ok(())
}
