//! The names of the tensors in a GGUF file, which are nearly the same for all architectures.

use crate::Role::*;
use crate::{DeltaOrder, ExpertNames, Role, Root, TensorNames};

pub(super) const ROPE_FACTORS: &str = "rope_freqs.weight";
pub(super) const LONG_ROPE_FACTORS: &str = "rope_factors_long.weight";
pub(super) const SHORT_ROPE_FACTORS: &str = "rope_factors_short.weight";

pub(super) const PLAIN: TensorNames = TensorNames {
    roots: &[Root { decoder: "", output: "output" }],
    // These tensors are read into the spec, and so are no parameters of the program.
    foreign: &[ROPE_FACTORS, LONG_ROPE_FACTORS, SHORT_ROPE_FACTORS],
    is_exhaustive: true,
    layers: &["blk"],
    usual: &[
        (Embeddings, &["token_embd"]),
        (FinalNorm, &["output_norm.weight"]),
        (AttentionNorm, &["attn_norm.weight"]),
        (Qkv, &["attn_q", "attn_k", "attn_v"]),
        (QueryNorm, &["attn_q_norm.weight"]),
        (KeyNorm, &["attn_k_norm.weight"]),
        (Sinks, &["attn_sinks.weight"]),
        (QueryDown, &["attn_q_a"]),
        (QueryLatentNorm, &["attn_q_a_norm.weight"]),
        (QueryUp, &["attn_q_b"]),
        (KvDown, &["attn_kv_a_mqa"]),
        (KvLatentNorm, &["attn_kv_a_norm.weight"]),
        (KeyUp, &["attn_k_b"]),
        (ValueUp, &["attn_v_b"]),
        (IndexerQueries, &["indexer.attn_q_b"]),
        (IndexerInput, &["indexer.attn_k", "indexer.proj"]),
        (IndexerNorm, &["indexer.k_norm.weight"]),
        (IndexerNormBias, &["indexer.k_norm.bias"]),
        (AttentionOutput, &["attn_output"]),
        (AttentionOutputNorm, &["post_attention_norm.weight"]),
        (DeltaNorm, &["attn_norm.weight"]),
        (Filters, &["ssm_conv1d.weight"]),
        (ALog, &["ssm_a"]),
        (DtBias, &["ssm_dt.bias"]),
        (DeltaHeadNorm, &["ssm_norm.weight"]),
        (DeltaOutput, &["ssm_out"]),
        (MambaNorm, &["attn_norm.weight"]),
        (MambaInput, &["ssm_in"]),
        (FilterBias, &["ssm_conv1d.bias"]),
        (Skips, &["ssm_d"]),
        (MambaGroupNorm, &["ssm_norm.weight"]),
        (MambaOutput, &["ssm_out"]),
        (FeedForwardNorm, &["ffn_norm.weight"]),
        (GateUp, &["ffn_gate", "ffn_up"]),
        (Down, &["ffn_down"]),
        (SharedScore, &["ffn_gate_inp_shexp"]),
        (ChoiceBias, &["exp_probs_b.bias"]),
        (ExpertScales, &["ffn_down_exps.scale"]),
        (SharedGateUp, &["ffn_gate_shexp", "ffn_up_shexp"]),
        (SharedDown, &["ffn_down_shexp"]),
        (FeedForwardOutputNorm, &["post_ffw_norm.weight"]),
    ],
    own: &[],
    has_paired_heads: false,
    grouped_by_head: &[],
    delta_order: DeltaOrder::Unchanged,
    has_exponentiated_a_log: true,
    draft_marker: Some("nextn.eh_proj.weight"),
    routers: &["ffn_gate_inp"],
    experts: &[
        ExpertNames::StackedModules { gate_up: &["ffn_gate_exps", "ffn_up_exps"], down: "ffn_down_exps" },
        // The converter writes this with `--fuse-gate-up-exps`.
        ExpertNames::Stacked { gate_up: "ffn_gate_up_exps.weight", down: "ffn_down_exps.weight" },
    ],
};

pub(super) const LLAMA: TensorNames = TensorNames { has_paired_heads: true, ..PLAIN };
pub(super) const PHI: TensorNames = TensorNames { own: &[(Qkv, &["attn_qkv"]), (GateUp, &["ffn_up"])], ..PLAIN };

/// In these architectures, the norm that is named for following attention comes before the feed-forward network.
const NORM_BETWEEN: (Role, &[&str]) = (FeedForwardNorm, &["post_attention_norm.weight"]);

pub(super) const GPT_OSS: TensorNames = TensorNames { own: &[NORM_BETWEEN], ..PLAIN };
pub(super) const GLM: TensorNames = GPT_OSS;

pub(super) const QWEN3_NEXT: TensorNames = TensorNames {
    own: &[NORM_BETWEEN, (DeltaInput, &["attn_qkv", "attn_gate", "ssm_ba"])],
    grouped_by_head: &[Qkv, DeltaInput],
    delta_order: DeltaOrder::SortedChannels,
    ..PLAIN
};
/// The first converters left the input projection of Qwen3-Next as it is published.
pub(super) const EARLY_QWEN3_NEXT: TensorNames = TensorNames {
    own: &[NORM_BETWEEN, (DeltaInput, &["ssm_in", "ssm_ba"])],
    delta_order: DeltaOrder::Unchanged,
    ..QWEN3_NEXT
};
pub(super) const QWEN3_5: TensorNames = TensorNames {
    own: &[NORM_BETWEEN, (DeltaInput, &["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"])],
    grouped_by_head: &[Qkv],
    delta_order: DeltaOrder::TiledHeads,
    ..PLAIN
};
/// Recent converters join the input projections of a dense Qwen3.5 in pairs.
pub(super) const FUSED_QWEN3_5: TensorNames =
    TensorNames { own: &[NORM_BETWEEN, (DeltaInput, &["attn_qkv_gate", "ssm_beta_alpha"])], ..QWEN3_5 };

const UNCOMPRESSED_QUERIES: (Role, &[&str]) = (Qkv, &["attn_q", "attn_kv_a_mqa"]);

/// Some converters write the heads' matrices both joined and split.
pub(super) const DEEPSEEK: TensorNames =
    TensorNames { own: &[UNCOMPRESSED_QUERIES], foreign: &[".attn_kv_b."], ..PLAIN };
pub(super) const EARLY_DEEPSEEK: TensorNames = TensorNames {
    own: &[UNCOMPRESSED_QUERIES, (KeyUp, &["attn_kv_b"]), (ValueUp, &["attn_kv_b"])],
    foreign: &[".attn_k_b.", ".attn_v_b."],
    ..PLAIN
};
/// A layer that shares an indexer may still have the tensors of one.
pub(super) const GLM_DSA: TensorNames = TensorNames { foreign: &[".indexer."], ..PLAIN };

pub(super) const LFM2: TensorNames = TensorNames {
    own: &[
        // Despite its name, this norm follows the last layer.
        (FinalNorm, &["token_embd_norm.weight"]),
        (ConvolutionNorm, &["attn_norm.weight"]),
        (ConvolutionInput, &["shortconv.in_proj"]),
        (Filters, &["shortconv.conv.weight"]),
        (ConvolutionOutput, &["shortconv.out_proj"]),
    ],
    ..PLAIN
};
