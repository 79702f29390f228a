//! Where a GGUF file keeps its tensors.

use crate::{ExpertNames, Root, TensorNames};

pub(super) const ROPE_FACTORS: &str = "rope_freqs.weight";
pub(super) const LONG_ROPE_FACTORS: &str = "rope_factors_long.weight";
pub(super) const SHORT_ROPE_FACTORS: &str = "rope_factors_short.weight";

pub(super) const PLAIN: TensorNames = TensorNames {
    roots: &[Root { decoder: "", output: "output" }],
    // These are read into the spec.
    foreign: &[ROPE_FACTORS, LONG_ROPE_FACTORS, SHORT_ROPE_FACTORS],
    is_exhaustive: true,
    embeddings: "token_embd",
    final_norm: "output_norm",
    layers: "blk",
    attention_norm: "attn_norm",
    qkv: &["attn_q", "attn_k", "attn_v"],
    has_paired_heads: false,
    head_norms: ["attn_q_norm", "attn_k_norm"],
    sinks: "attn_sinks.weight",
    attention_output: "attn_output",
    feed_forward_norm: "ffn_norm",
    gate_up: &["ffn_gate", "ffn_up"],
    down: "ffn_down",
    output_norms: ["post_attention_norm", "post_ffw_norm"],
    routers: &["ffn_gate_inp"],
    experts: &[ExpertNames::StackedModules { gate_up: ["ffn_gate_exps", "ffn_up_exps"], down: "ffn_down_exps" }],
};

pub(super) const LLAMA: TensorNames = TensorNames { has_paired_heads: true, ..PLAIN };
pub(super) const PHI: TensorNames = TensorNames { qkv: &["attn_qkv"], gate_up: &["ffn_up"], ..PLAIN };
pub(super) const GPT_OSS: TensorNames = TensorNames { feed_forward_norm: "post_attention_norm", ..PLAIN };
