//! Translates the keys of the architectures with Mamba layers, and names their tensors.

use serde_json::Value;

use super::architectures::{Applied, RMS_EPSILON, experts};
use super::hybrids::without_draft_layers;
use super::mixtures::sigmoid_routing;
use super::names::PLAIN;
use super::translation::Kind::{Flag, Positive, Size};
use super::translation::Translation;
use crate::Role::*;
use crate::{ConfigError, ExpertNames, TensorNames};

const KV_HEADS: &str = "attention.head_count_kv";
const SIZES: &str = "feed_forward_length";
const SHARED_SIZE: &str = "expert_shared_feed_forward_length";
const CHANNELS: &str = "ssm.inner_size";
/// In these architectures, this key says whether there is a RoPE at all.
const HAS_ROPE: &str = "rope.scaling.finetuned";

pub(super) const NEMOTRON_H: TensorNames = TensorNames {
    own: &[
        (FeedForwardNorm, &["attn_norm.weight"]),
        (GateUp, &["ffn_up"]),
        (SharedGateUp, &["ffn_up_shexp"]),
        (ExpertsInput, &["ffn_latent_down"]),
        (ExpertsOutput, &["ffn_latent_up"]),
    ],
    experts: &[ExpertNames::Stacked { gate_up: "ffn_up_exps.weight", down: "ffn_down_exps.weight" }],
    // The converter reorders the channels of queries and keys alike, which changes no score without a RoPE.
    ..PLAIN
};

/// Reads a key that is zero in the layers that lack what it counts, and the same in all others. Copies that value to
/// `field`, and returns for each layer whether it has it.
fn in_some_layers(file: &mut Translation, key: &str, field: &str) -> Result<Vec<bool>, ConfigError> {
    let counts = file.read_by_layer(key, "whole numbers", Value::as_u64)?.ok_or_else(|| file.missing(key))?;
    let most = counts.iter().copied().max().unwrap_or(0);
    if counts.iter().any(|count| ![0, most].contains(count)) {
        return Err(file.unsupported(key, "the same number in all layers that have one"));
    }
    file.config[field] = most.max(1).into();
    Ok(counts.into_iter().map(|count| count > 0).collect())
}

/// Copies the shape of the Mamba layers to fields with these names. Only the tensors show their biases.
fn mamba(file: &mut Translation, fields: [&str; 7]) -> Applied {
    let [width, state_size, groups, heads, head_size, filter_bias, bias] = fields;
    file.require(Size, "ssm.conv_kernel", width)?;
    file.require(Size, "ssm.state_size", state_size)?;
    file.require(Size, "ssm.group_count", groups)?;
    file.require(Size, "ssm.time_step_rank", heads)?;
    let heads = file.size(heads);
    let channels = file.read(Size, CHANNELS)?.and_then(Value::as_u64).ok_or_else(|| file.missing(CHANNELS))?;
    if !channels.is_multiple_of(heads) {
        return Err(file.invalid(CHANNELS, format!("a multiple of the {heads} Mamba heads")));
    }
    file.config[head_size] = (channels / heads).into();
    file.config[filter_bias] = in_any_layer(file, "ssm_conv1d.bias").into();
    file.config[bias] = in_any_layer(file, "ssm_in.bias").into();
    Ok(())
}

/// The number of layers must have been checked, as reading a key by layer does.
fn in_any_layer(file: &Translation, tensor: &str) -> bool {
    (0..file.size("num_hidden_layers")).any(|layer| file.has_tensor(&format!("blk.{layer}.{tensor}")))
}

/// A layer with neither KV heads nor a feed-forward size has Mamba.
pub(super) fn nemotron_layers(file: &mut Translation) -> Applied {
    let attends = in_some_layers(file, KV_HEADS, "num_key_value_heads")?;
    let has_network = in_some_layers(file, SIZES, "intermediate_size")?;
    without_draft_layers(file)?;
    let network = if file.get("expert_count").is_some_and(|count| count != 0) { "moe" } else { "mlp" };
    let layer_type = |layer: usize| match (has_network[layer], attends[layer]) {
        (true, _) => network,
        (false, true) => "attention",
        (false, false) => "mamba",
    };
    file.config["layers_block_type"] = (0..file.size("num_hidden_layers") as usize).map(layer_type).collect();
    file.config["mlp_bias"] = in_any_layer(file, "ffn_up.bias").into();
    // The first key comes from the field that Transformers reads, and so takes precedence.
    file.ignore(RMS_EPSILON);
    if !file.copy(Positive, "attention.layer_norm_epsilon", "layer_norm_epsilon")? {
        file.require(Positive, RMS_EPSILON, "layer_norm_epsilon")?;
    }
    file.expect(HAS_ROPE, false.into())?;
    let fields =
        ["conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads", "mamba_head_dim", "use_conv_bias", "use_bias"];
    mamba(file, fields)
}

pub(super) fn nemotron_experts(file: &mut Translation) -> Applied {
    sigmoid_routing(file)?;
    file.require(Size, "expert_feed_forward_length", "moe_intermediate_size")?;
    file.require(Size, SHARED_SIZE, "moe_shared_expert_intermediate_size")?;
    file.expect("expert_shared_count", 1.into())?;
    file.copy(Size, "moe_latent_size", "moe_latent_size").map(drop)
}

/// A layer without KV heads has Mamba. Without experts, the "shared expert" is the feed-forward network.
pub(super) fn granite_layers(file: &mut Translation) -> Applied {
    let attends = in_some_layers(file, KV_HEADS, "num_key_value_heads")?;
    file.config["layer_types"] = attends.iter().map(|&attends| if attends { "attention" } else { "mamba" }).collect();
    file.config["attention_bias"] = in_any_layer(file, "attn_q.bias").into();
    let has_rope = file.read(Flag, HAS_ROPE)?.is_none_or(|has_rope| has_rope == true);
    file.config["position_embedding_type"] = if has_rope { "rope" } else { "nope" }.into();
    let fields = [
        "mamba_d_conv",
        "mamba_d_state",
        "mamba_n_groups",
        "mamba_n_heads",
        "mamba_d_head",
        "mamba_conv_bias",
        "mamba_proj_bias",
    ];
    mamba(file, fields)?;
    let channels = file.size("mamba_n_heads") * file.size("mamba_d_head");
    if !channels.is_multiple_of(file.size("hidden_size")) {
        return Err(file.unsupported(CHANNELS, "a multiple of its `embedding_length` there"));
    }
    file.config["mamba_expand"] = (channels / file.size("hidden_size")).into();
    file.require(Size, SHARED_SIZE, "shared_intermediate_size")?;
    file.config["num_local_experts"] = 0.into();
    if file.get("expert_count").is_some_and(|count| count != 0) { experts(file) } else { Ok(()) }
}
