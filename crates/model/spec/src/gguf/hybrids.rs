//! Translates the keys of architectures in which most layers have a Gated DeltaNet or a convolution, and no attention.

use serde_json::Value;

use super::architectures::Applied;
use super::names::{EARLY_QWEN3_NEXT, FUSED_QWEN3_5};
use super::translation::Kind::Size;
use super::translation::Translation;
use crate::read::MAX_LAYERS;
use crate::{ConfigError, Role, TensorNames};

pub(super) const FILTER_WIDTH: &str = "shortconv.l_cache";
const FULL: &str = "full_attention";

/// The keys of a Gated DeltaNet are borrowed from Mamba, so their names say little.
pub(super) fn delta_nets(file: &mut Translation) -> Applied {
    file.require(Size, "ssm.conv_kernel", "linear_conv_kernel_dim")?;
    file.require(Size, "ssm.state_size", "linear_key_head_dim")?;
    file.require(Size, "ssm.group_count", "linear_num_key_heads")?;
    file.require(Size, "ssm.time_step_rank", "linear_num_value_heads")?;
    const VALUES: &str = "ssm.inner_size";
    let heads = file.size("linear_num_value_heads");
    let values = file.read(Size, VALUES)?.and_then(Value::as_u64).ok_or_else(|| file.missing(VALUES))?;
    if !values.is_multiple_of(heads) {
        return Err(file.invalid(VALUES, format!("a multiple of the {heads} value heads")));
    }
    file.config["linear_value_head_dim"] = (values / heads).into();

    file.copy(Size, "full_attention_interval", "full_attention_interval")?;
    let layer_type = |is_recurrent: &Value| Some(if is_recurrent.as_bool()? { "linear_attention" } else { FULL });
    let types = file.read_by_layer("attention.recurrent_layers", "flags", layer_type)?;
    let layers = layers_without_drafts(file)?;
    file.config["num_hidden_layers"] = layers.into();
    file.config["layer_types"] = types.as_ref().map(|types| &types[..layers as usize]).into();
    Ok(())
}

/// A file counts the layers of its multi-token prediction head after the model's own.
fn layers_without_drafts(file: &mut Translation) -> Result<u64, ConfigError> {
    const DRAFTS: &str = "nextn_predict_layers";
    file.ignore(DRAFTS);
    let layers = file.size("num_hidden_layers");
    let drafts = file.get(DRAFTS).map_or(Some(0), Value::as_u64).filter(|&drafts| drafts < layers);
    drafts.map(|drafts| layers - drafts).ok_or_else(|| file.invalid(DRAFTS, format!("less than the {layers} layers")))
}

pub(super) fn without_draft_layers(file: &mut Translation) -> Applied {
    layers_without_drafts(file).map(|layers| file.config["num_hidden_layers"] = layers.into())
}

/// Takes these `names` if a layer has the input projection that they give a Gated DeltaNet.
fn prefer(file: &mut Translation, names: &'static TensorNames) {
    let module = names.of(Role::DeltaInput)[0];
    let layers = file.size("num_hidden_layers").min(MAX_LAYERS as u64);
    if (0..layers).any(|layer| file.has_tensor(&format!("{}.{layer}.{module}.weight", names.layers[0]))) {
        file.names = names;
    }
}

pub(super) fn early_qwen3_next(file: &mut Translation) -> Applied {
    prefer(file, &EARLY_QWEN3_NEXT);
    Ok(())
}

pub(super) fn qwen3_5(file: &mut Translation) -> Applied {
    // M-RoPE gives a token of text the same position in all its sections.
    file.ignore("rope.dimension_sections");
    prefer(file, &FUSED_QWEN3_5);
    Ok(())
}

pub(super) fn shared_expert(file: &mut Translation) -> Applied {
    file.require(Size, "expert_shared_feed_forward_length", "shared_expert_intermediate_size")
}

/// In LFM2, a layer without KV heads has a convolution.
pub(super) fn convolutions(file: &mut Translation) -> Applied {
    const KV_HEADS: &str = "attention.head_count_kv";
    file.require(Size, FILTER_WIDTH, "conv_L_cache")?;
    let counts = file.read_by_layer(KV_HEADS, "whole numbers", Value::as_u64)?.ok_or_else(|| file.missing(KV_HEADS))?;
    let kv_heads = counts.iter().copied().max().unwrap_or(0);
    if kv_heads == 0 || counts.iter().any(|count| ![0, kv_heads].contains(count)) {
        return Err(file.unsupported(KV_HEADS, "at least one attention layer, and equally many KV heads in all"));
    }
    file.config["num_key_value_heads"] = kv_heads.into();
    file.config["layer_types"] = counts.iter().map(|&count| if count == 0 { "conv" } else { FULL }).collect();
    file.config["norm_eps"] = file.config["rms_norm_eps"].clone();
    // The converter has already adjusted the feed-forward size.
    file.config["block_auto_adjust_ff_dim"] = false.into();
    Ok(())
}
