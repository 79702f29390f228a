//! Translates the keys of GLM-4.5, MiniMax-M2 and LFM2-MoE, which route by sigmoids as DeepSeek-V3 does.

use super::architectures::Applied;
use super::mixtures::{deepseek_experts, sigmoid_routing};
use super::translation::Kind::{Index, Size};
use super::translation::Translation;

pub(super) fn glm(file: &mut Translation) -> Applied {
    file.config["use_qk_norm"] = file.has_tensor("blk.0.attn_q_norm.weight").into();
    deepseek_experts(file)
}

/// Reads the routing of a family that has no groups, and whose files do not say that its weights are normalised.
fn ungrouped_routing(file: &mut Translation) -> Applied {
    file.expect("expert_group_count", 1.into())?;
    file.expect("expert_weights_norm", true.into())?;
    sigmoid_routing(file)?;
    file.config["norm_topk_prob"] = true.into();
    file.config["num_experts"] = file.config["n_routed_experts"].take();
    Ok(())
}

pub(super) fn minimax(file: &mut Translation) -> Applied {
    file.expect("expert_weights_scale", 1.0.into())?;
    file.expect("expert_feed_forward_length", file.config["intermediate_size"].clone())?;
    ungrouped_routing(file)
}

pub(super) fn lfm2(file: &mut Translation) -> Applied {
    file.require(Size, "expert_feed_forward_length", "moe_intermediate_size")?;
    file.require(Index, "leading_dense_block_count", "num_dense_layers")?;
    let bias = format!("blk.{}.exp_probs_b.bias", file.size("num_hidden_layers") - 1);
    file.config["use_expert_bias"] = file.has_tensor(&bias).into();
    ungrouped_routing(file)
}
