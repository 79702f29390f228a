//! The features of Qwen3-Next and Qwen3.5, which mix Gated DeltaNet with gated attention.

use serde_json::{Value, json};

use crate::config::{ConfigError, Fields};
use crate::features::{Applied, in_each_attention, layer_types, shared_rope};
use crate::rope::Dialect;
use crate::{Body, DeltaNetSpec, FeedForwardSpec, ModelSpec, OutputGate, SharedExpert};

pub(crate) const LINEAR: &str = "linear_attention";
const INTERVAL: &str = "full_attention_interval";
/// This bounds a head's sizes and a filter's width, so that the size of a state cannot overflow.
pub(crate) const MAX_FACTOR: usize = 1024;

/// Refuses a field unless it is absent or has one of the `harmless` values.
pub(crate) fn require(config: &Fields, name: &str, harmless: &[Value], supported: &str) -> Applied {
    match config.get(name) {
        Some(value) if !harmless.contains(value) => Err(config.unsupported(name, supported)),
        _ => Ok(()),
    }
}

/// Reads a size of a head or a filter, which is at least `least`.
pub(crate) fn factor(config: &Fields, name: &str, least: usize) -> Result<usize, ConfigError> {
    match config.required_size(name)? {
        size if (least..=MAX_FACTOR).contains(&size) => Ok(size),
        _ => Err(config.unsupported(name, format!("a size from {least} to {MAX_FACTOR} there"))),
    }
}

/// The scheduler finds a cached prefix by its blocks, so a model needs some. `field` gives the layers their types.
pub(crate) fn require_attention(config: &Fields, spec: &ModelSpec, field: &str) -> Applied {
    spec.attentions().next().map(drop).ok_or_else(|| config.unsupported(field, "at least one attention layer"))
}

/// Attention has a gate and a partial RoPE, and the gains of norms are stored less one.
pub(crate) fn gated_attention(config: &Fields, spec: &mut ModelSpec) -> Applied {
    // Transformers does not read this field, and computes as if it were true.
    require(config, "attn_output_gate", &[json!(true)], "gated attention")?;
    spec.norm_offset = 1.0;
    in_each_attention(spec, |attention| attention.is_gated = true)?;
    shared_rope(config, spec, Dialect::QwenHybrid)
}

fn require_silu(config: &Fields, name: &str) -> Applied {
    require(config, name, &[json!("silu"), json!("swish")], "the activation silu")
}

fn delta_net(config: &Fields, gate: OutputGate) -> Result<DeltaNetSpec, ConfigError> {
    require_silu(config, "hidden_act")?;
    let key_heads = config.required_size("linear_num_key_heads")?;
    let value_heads = config.required_size("linear_num_value_heads")?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(config.invalid("linear_num_key_heads", format!("a divisor of the {value_heads} value heads")));
    }
    Ok(DeltaNetSpec {
        key_heads,
        value_heads,
        key_head_size: factor(config, "linear_key_head_dim", 1)?,
        value_head_size: factor(config, "linear_value_head_dim", 1)?,
        width: factor(config, "linear_conv_kernel_dim", 2)?,
        gate,
    })
}

pub(crate) fn delta_nets(config: &Fields, spec: &mut ModelSpec) -> Applied {
    require_silu(config, "output_gate_type")?;
    delta_nets_with(config, spec, OutputGate::Silu)
}

/// Puts a Gated DeltaNet in the place of attention where `layer_types` says so, or without it in all but the last
/// layer of each `full_attention_interval`.
pub(crate) fn delta_nets_with(config: &Fields, spec: &mut ModelSpec, gate: OutputGate) -> Applied {
    let delta_net = delta_net(config, gate)?;
    let types = layer_types(config, spec)?;
    let interval = config.size(INTERVAL)?.unwrap_or(4);
    for sublayer in spec.sublayers.iter_mut().filter(|sublayer| matches!(sublayer.body, Body::Attention(_))) {
        let is_linear = match &types {
            Some(types) => types[sublayer.layer] == LINEAR,
            None => !(sublayer.layer + 1).is_multiple_of(interval),
        };
        if is_linear {
            sublayer.body = Body::DeltaNet(delta_net);
        }
    }
    require_attention(config, spec, config.either("layer_types", INTERVAL))
}

pub(crate) fn shared_experts(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let size = config.required_size("shared_expert_intermediate_size")?;
    for sublayer in &mut spec.sublayers {
        if let Body::Experts(mixture) = &mut sublayer.body {
            mixture.shared = Some(SharedExpert { network: FeedForwardSpec { size, ..mixture.expert }, is_gated: true });
        }
    }
    Ok(())
}

/// Transformers reads these fields for Qwen3-Next but not for Qwen3.5, so other values have no agreed meaning there.
pub(crate) fn only_usual_mixtures(config: &Fields, spec: &mut ModelSpec) -> Applied {
    require(config, "norm_topk_prob", &[json!(true)], "weights that are normalised over the chosen experts")?;
    no_dense_layers(config, spec)
}

pub(crate) fn no_dense_layers(config: &Fields, _: &mut ModelSpec) -> Applied {
    require(config, "decoder_sparse_step", &[json!(1)], "experts in every layer")?;
    require(config, "mlp_only_layers", &[json!([])], "experts in every layer")
}
