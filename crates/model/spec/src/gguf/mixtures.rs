//! Translates the keys of DeepSeek-V3's mixture of experts, which other architectures have taken over.

use serde_json::Value;

use super::architectures::Applied;
use super::translation::Kind::{self, Flag, Index, Positive, Size};
use super::translation::Translation;

pub(super) const GROUPS: &str = "expert_group_count";
const GATING: &str = "expert_gating_func";
const SIGMOID: u32 = 2;

/// A key that is absent has llama.cpp's default, and not the family's.
fn copy_or(file: &mut Translation, kind: Kind, key: &str, field: &str, default: Value) -> Applied {
    file.config[field] = default;
    file.copy(kind, key, field).map(drop)
}

pub(super) fn sigmoid_routing(file: &mut Translation) -> Applied {
    file.expect(GATING, SIGMOID.into())?;
    file.require(Size, "expert_count", "n_routed_experts")?;
    file.require(Size, "expert_used_count", "num_experts_per_tok")?;
    copy_or(file, Size, GROUPS, "n_group", 1.into())?;
    copy_or(file, Size, "expert_group_used_count", "topk_group", 1.into())?;
    copy_or(file, Flag, "expert_weights_norm", "norm_topk_prob", false.into())?;
    copy_or(file, Positive, "expert_weights_scale", "routed_scaling_factor", 1.into())
}

pub(super) fn deepseek_experts(file: &mut Translation) -> Applied {
    // Without that key, only the bias of the choice tells these experts from DeepSeek-V2's, which take a softmax.
    let bias = format!("blk.{}.exp_probs_b.bias", file.size("num_hidden_layers") - 1);
    if file.get(GATING).is_none() && !file.has_tensor(&bias) {
        return Err(file.unsupported(GATING, "sigmoid scores"));
    }
    sigmoid_routing(file)?;
    file.require(Size, "expert_feed_forward_length", "moe_intermediate_size")?;
    copy_or(file, Index, "expert_shared_count", "n_shared_experts", 0.into())?;
    copy_or(file, Index, "leading_dense_block_count", "first_k_dense_replace", 0.into())
}
