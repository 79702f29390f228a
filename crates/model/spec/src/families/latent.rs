//! The rows of the family table that have latent attention.

use crate::Role::Qkv;
use crate::TensorNames;
use crate::families::Family;
use crate::features::hidden_act;
use crate::features::mixtures::{DEEPSEEK_NAMES, SHARED_DOWN, SHARED_GATE_UP, deepseek_experts};
use crate::latent::{latent_attention, own_indexers, shared_indexers};

pub(crate) const LATENT_NAMES: TensorNames = TensorNames {
    own: &[SHARED_GATE_UP, SHARED_DOWN, (Qkv, &["self_attn.q_proj", "self_attn.kv_a_proj_with_mqa"])],
    ..DEEPSEEK_NAMES
};

// Latent attention does not read `head_dim`. Its default only keeps the plain decoder from deriving one.
pub(crate) const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    architectures: &["DeepseekV3ForCausalLM"],
    defaults: r#"{"max_position_embeddings": 4096, "head_dim": 64, "q_lora_rank": 1536, "rope_interleave": true,
        "first_k_dense_replace": 3, "n_shared_experts": 1, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
        "routed_scaling_factor": 2.5}"#,
    names: LATENT_NAMES,
    features: &[hidden_act, latent_attention, deepseek_experts],
    quantization: None,
    rare_fields: &[],
};

pub(crate) const KIMI_K2: Family = Family { model_type: "kimi_k2", ..DEEPSEEK_V3 };

pub(crate) const GLM4_MOE_LITE: Family = Family {
    model_type: "glm4_moe_lite",
    architectures: &["Glm4MoeLiteForCausalLM"],
    defaults: r#"{"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "head_dim": 64, "q_lora_rank": 768,
        "rope_interleave": true, "first_k_dense_replace": 1, "n_shared_experts": 1, "norm_topk_prob": true,
        "topk_group": 1, "routed_scaling_factor": 1.8}"#,
    ..DEEPSEEK_V3
};

pub(crate) const DEEPSEEK_V32: Family = Family {
    model_type: "deepseek_v32",
    architectures: &["DeepseekV32ForCausalLM"],
    defaults: r#"{"max_position_embeddings": 163840, "head_dim": 64, "q_lora_rank": 1536, "rope_interleave": true,
        "first_k_dense_replace": 3, "n_shared_experts": 1, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
        "routed_scaling_factor": 2.5, "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}"#,
    features: &[hidden_act, latent_attention, own_indexers, deepseek_experts],
    ..DEEPSEEK_V3
};

pub(crate) const GLM_MOE_DSA: Family = Family {
    model_type: "glm_moe_dsa",
    architectures: &["GlmMoeDsaForCausalLM"],
    defaults: r#"{"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "head_dim": 64, "q_lora_rank": 2048,
        "rope_interleave": true, "first_k_dense_replace": 3, "n_shared_experts": 1, "norm_topk_prob": true,
        "topk_group": 1, "routed_scaling_factor": 2.5, "index_topk": 2048, "index_head_dim": 128,
        "index_n_heads": 32}"#,
    features: &[hidden_act, latent_attention, shared_indexers, deepseek_experts],
    ..DEEPSEEK_V3
};
