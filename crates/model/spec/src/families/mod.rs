//! The family table: each row says how the checkpoints of one `model_type` differ from a plain decoder like Llama.
//!
//! A family that combines existing features needs only a row here. `docs/families.md` has the steps.

pub(crate) mod encoders;
pub(crate) mod latent;
pub(crate) mod mamba;
pub(crate) mod multimodal;
pub(crate) mod qwen_vl;

use crate::ExpertNames::{Interleaved, Separate, Stacked};
use crate::Role::*;
use crate::TensorNames;
use crate::families::latent::*;
use crate::families::mamba::{GRANITE_HYBRID, NEMOTRON_H};
use crate::families::qwen_vl::*;
use crate::features::gemma4::*;
use crate::features::mixtures::*;
use crate::features::muse_glimmer::*;
use crate::features::partial_attention::*;
use crate::features::qwen_hybrids::*;
use crate::features::*;
use crate::names::{BESIDE_IMAGE_ENCODER, STACKED_EXPERTS, USUAL};
use crate::qwen4::{QWEN4, QWEN4_MOE, QWEN4_NAMES};

pub(crate) struct Family {
    pub model_type: &'static str,
    pub architectures: &'static [&'static str],
    /// This JSON has what Transformers' config class assumes for fields that a file leaves out.
    pub defaults: &'static str,
    pub names: TensorNames,
    /// A `quant_method` that this family's checkpoints may have, besides those that all may.
    pub quantization: Option<&'static str>,
    /// Its features read these fields, which all other families refuse.
    pub rare_fields: &'static [&'static str],
    /// Each feature reads some fields and changes the spec. They are applied in this order.
    pub features: &'static [Feature],
}

pub(crate) const LLAMA: Family = Family {
    model_type: "llama",
    architectures: &["LlamaForCausalLM"],
    defaults: "{}",
    names: USUAL,
    quantization: None,
    rare_fields: &[],
    features: &[hidden_act, attention_bias, mlp_bias, rope],
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    architectures: &["MistralForCausalLM"],
    defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}"#,
    features: &[hidden_act, windows_unless_listed, rope],
    ..LLAMA
};

const GEMMA_NAMES: TensorNames =
    TensorNames { own: &[(FeedForwardNorm, &["pre_feedforward_layernorm.weight"])], ..BESIDE_IMAGE_ENCODER };

pub(crate) const GRANITE_MOE_NAMES: TensorNames = TensorNames {
    routers: &["block_sparse_moe.router.layer", "block_sparse_moe.router"],
    experts: &[
        Stacked { gate_up: "block_sparse_moe.input_linear.weight", down: "block_sparse_moe.output_linear.weight" },
        Stacked { gate_up: "block_sparse_moe.experts.gate_up_proj", down: "block_sparse_moe.experts.down_proj" },
        // Some quantizers take the stacks apart.
        Separate { experts: "block_sparse_moe.experts", gate_up: &["gate_proj", "up_proj"], down: "down_proj" },
    ],
    ..USUAL
};

const GEMMA4: Family = Family {
    model_type: "gemma4_text",
    architectures: &["Gemma4ForCausalLM"],
    defaults: r#"{"num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131072,
        "tie_word_embeddings": true, "sliding_window": 512, "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144, "rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
    names: GEMMA4_NAMES,
    rare_fields: GEMMA4_FIELDS,
    features: &[attention_bias, head_norms, logit_cap, gemma4, experts_beside_dense, per_layer_embeddings],
    ..LLAMA
};

const QWEN_NAMES: TensorNames = TensorNames {
    routers: &["mlp.gate"],
    experts: &[
        Separate { experts: "mlp.experts", gate_up: &["gate_proj", "up_proj"], down: "down_proj" },
        STACKED_EXPERTS,
    ],
    ..USUAL
};

/// The tensors under `mtp.` are a head that drafts tokens, which Transformers leaves out too.
pub(crate) const QWEN_HYBRID_NAMES: TensorNames = TensorNames {
    roots: BESIDE_IMAGE_ENCODER.roots,
    foreign: &["visual.", "mtp."],
    grouped_by_head: &[Qkv],
    ..QWEN_NAMES
};

const LFM2_NAMES: TensorNames = TensorNames {
    own: &[
        (FinalNorm, &["embedding_norm.weight"]),
        (AttentionNorm, &["operator_norm.weight"]),
        (QueryNorm, &["self_attn.q_layernorm.weight"]),
        (KeyNorm, &["self_attn.k_layernorm.weight"]),
        (AttentionOutput, &["self_attn.out_proj"]),
        (ConvolutionNorm, &["operator_norm.weight"]),
        (ConvolutionInput, &["conv.in_proj"]),
        (Filters, &["conv.conv.weight"]),
        (FilterBias, &["conv.conv.bias"]),
        (ConvolutionOutput, &["conv.out_proj"]),
        (FeedForwardNorm, &["ffn_norm.weight"]),
        (ChoiceBias, &["feed_forward.expert_bias"]),
        (GateUp, &["feed_forward.w1", "feed_forward.w3"]),
        (Down, &["feed_forward.w2"]),
    ],
    routers: &["feed_forward.gate"],
    experts: &[
        Separate { experts: "feed_forward.experts", gate_up: &["w1", "w3"], down: "w2" },
        Stacked { gate_up: "feed_forward.experts.gate_up_proj", down: "feed_forward.experts.down_proj" },
    ],
    ..USUAL
};

const MIXTRAL_NAMES: TensorNames = TensorNames {
    routers: &["block_sparse_moe.gate", "mlp.gate"],
    experts: &[
        Separate { experts: "block_sparse_moe.experts", gate_up: &["w1", "w3"], down: "w2" },
        Separate { experts: "mlp.experts", gate_up: &["w1", "w3"], down: "w2" },
        STACKED_EXPERTS,
    ],
    ..USUAL
};

/// Each of these types was published before its family had the type beside it, and has the same maths.
pub(crate) const EARLIER_TYPES: [(&str, &str); 2] = [("qwen4_exp", "qwen4_moe"), ("qwen4_exp_text", "qwen4_moe_text")];

pub(crate) const FAMILIES: &[Family] = &[
    LLAMA,
    MISTRAL,
    // Transformers changes the type of a Mistral config that has `layer_types`, and leaves its architecture.
    Family { model_type: "ministral", architectures: &["MinistralForCausalLM", "MistralForCausalLM"], ..MISTRAL },
    Family {
        model_type: "ministral3",
        architectures: &["Ministral3ForCausalLM"],
        defaults: r#"{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
            "rope_scaling": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
                "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}}"#,
        features: &[hidden_act, windows_everywhere, rope_with_query_scale],
        ..LLAMA
    },
    Family {
        model_type: "mixtral",
        architectures: &["MixtralForCausalLM"],
        defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}"#,
        names: MIXTRAL_NAMES,
        features: &[hidden_act, windows_everywhere, rope, experts],
        ..LLAMA
    },
    Family {
        model_type: "qwen2",
        architectures: &["Qwen2ForCausalLM"],
        defaults: r#"{"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096,
            "max_window_layers": 28}"#,
        features: &[hidden_act, qkv_bias, windows_in_late_layers_if_used, rope],
        ..LLAMA
    },
    Family {
        model_type: "qwen3",
        architectures: &["Qwen3ForCausalLM"],
        defaults: r#"{"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096,
            "max_window_layers": 28, "head_dim": 128}"#,
        features: &[hidden_act, attention_bias, head_norms, windows_in_late_layers_if_used, rope],
        ..LLAMA
    },
    Family {
        model_type: "qwen3_moe",
        architectures: &["Qwen3MoeForCausalLM"],
        defaults: r#"{"num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096,
            "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}"#,
        names: QWEN_NAMES,
        features: &[hidden_act, attention_bias, head_norms, windows_everywhere_if_used, rope, experts_in_some_layers],
        ..LLAMA
    },
    Family {
        model_type: "qwen3_next",
        architectures: &["Qwen3NextForCausalLM"],
        defaults: r#"{"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
            "partial_rotary_factor": 0.25, "norm_topk_prob": true}"#,
        names: TensorNames {
            own: &[(DeltaInput, &["linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"])],
            grouped_by_head: &[Qkv, DeltaInput],
            ..QWEN_HYBRID_NAMES
        },
        features: &[attention_bias, head_norms, gated_attention, delta_nets, experts_in_some_layers, shared_experts],
        ..LLAMA
    },
    Family {
        model_type: "qwen3_5_text",
        architectures: &["Qwen3_5ForCausalLM"],
        defaults: r#"{"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
            "partial_rotary_factor": 0.25}"#,
        names: QWEN_HYBRID_NAMES,
        features: &[attention_bias, head_norms, gated_attention, delta_nets],
        ..LLAMA
    },
    Family {
        model_type: "qwen3_5_moe_text",
        architectures: &["Qwen3_5MoeForCausalLM"],
        // Its configs have no `intermediate_size`, since no layer is dense.
        defaults: r#"{"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
            "partial_rotary_factor": 0.25, "norm_topk_prob": true, "intermediate_size": 1}"#,
        names: QWEN_HYBRID_NAMES,
        features: &[
            attention_bias,
            head_norms,
            gated_attention,
            delta_nets,
            only_usual_mixtures,
            experts_in_some_layers,
            shared_experts,
        ],
        ..LLAMA
    },
    QWEN2_5_VL,
    QWEN3_VL,
    QWEN3_VL_MOE,
    QWEN4,
    QWEN4_MOE,
    Family {
        model_type: "gemma2",
        architectures: &["Gemma2ForCausalLM"],
        defaults: r#"{"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
            "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            "attn_logit_softcapping": 50, "final_logit_softcapping": 30}"#,
        names: GEMMA_NAMES,
        features: &[gemma, attention_bias, score_cap, logit_cap, windows_in_even_layers, rope],
        ..LLAMA
    },
    Family {
        model_type: "gemma3_text",
        architectures: &["Gemma3ForCausalLM"],
        // Inside a multimodal config, even the sizes are left out where they are the default.
        defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
            "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            "sliding_window_pattern": 6, "rope_theta": 1e6}"#,
        names: GEMMA_NAMES,
        features: &[gemma, attention_bias, head_norms, logit_cap, windows_by_pattern, rope_by_layer_type],
        ..LLAMA
    },
    GEMMA4,
    Family {
        model_type: "gemma4_unified_text",
        architectures: &["Gemma4UnifiedForCausalLM"],
        defaults: r#"{"num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "sliding_window": 1024,
            "max_position_embeddings": 262144, "tie_word_embeddings": true,
            "rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
        features: &[attention_bias, head_norms, logit_cap, gemma4, only_dense_layers],
        ..GEMMA4
    },
    Family {
        model_type: "muse_glimmer_text",
        // Transformers has no class for the text part alone.
        architectures: &["MuseGlimmerForConditionalGeneration"],
        defaults: r#"{"num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5, "sliding_window": 2048, "final_logit_softcapping": 20, "qk_scale_factor": 3.87,
            "output_multiplier": 0.19611613513818404, "post_norm_eps": 1e-8}"#,
        names: MUSE_GLIMMER_NAMES,
        features: &[logit_cap, muse_glimmer],
        ..LLAMA
    },
    Family {
        model_type: "phi3",
        architectures: &["Phi3ForCausalLM"],
        defaults: r#"{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5}"#,
        names: TensorNames { own: &[(Qkv, &["self_attn.qkv_proj"]), (GateUp, &["mlp.gate_up_proj"])], ..USUAL },
        features: &[hidden_act, windows_everywhere, partial_rope],
        ..LLAMA
    },
    Family {
        model_type: "granite",
        architectures: &["GraniteForCausalLM"],
        features: &[hidden_act, attention_bias, mlp_bias, multipliers, rope],
        ..LLAMA
    },
    Family {
        model_type: "granitemoe",
        architectures: &["GraniteMoeForCausalLM"],
        defaults: r#"{"num_local_experts": 8, "num_experts_per_tok": 2}"#,
        names: GRANITE_MOE_NAMES,
        features: &[hidden_act, attention_bias, multipliers, rope, experts],
        ..LLAMA
    },
    GRANITE_HYBRID,
    NEMOTRON_H,
    Family {
        model_type: "gpt_oss",
        architectures: &["GptOssForCausalLM"],
        defaults: r#"{"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5, "attention_bias": true, "sliding_window": 128, "num_local_experts": 128,
            "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7, "rope_theta": 150000,
            "rope_scaling": {"rope_type": "yarn", "factor": 32, "truncate": false,
                "original_max_position_embeddings": 4096}}"#,
        names: TensorNames {
            routers: &["mlp.router"],
            experts: &[Interleaved { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" }],
            ..USUAL
        },
        quantization: Some("mxfp4"),
        features: &[attention_bias, sinks, windows_in_even_layers, rope, clamped_experts],
        ..LLAMA
    },
    Family {
        model_type: "lfm2",
        architectures: &["Lfm2ForCausalLM"],
        defaults: r#"{"intermediate_size": 12288, "num_key_value_heads": 8, "max_position_embeddings": 128000,
            "norm_eps": 1e-5, "tie_word_embeddings": true, "rope_theta": 1e6, "conv_L_cache": 3,
            "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256}"#,
        names: LFM2_NAMES,
        features: &[head_norms, rope, lfm2_fields, lfm2_size, convolutions],
        ..LLAMA
    },
    Family {
        model_type: "lfm2_moe",
        architectures: &["Lfm2MoeForCausalLM"],
        defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5,
            "tie_word_embeddings": true, "rope_theta": 1e6, "conv_L_cache": 3, "num_dense_layers": 2, "num_experts": 32,
            "num_experts_per_tok": 4, "moe_intermediate_size": 1792, "use_expert_bias": true, "norm_topk_prob": true}"#,
        names: LFM2_NAMES,
        features: &[head_norms, rope, lfm2_fields, convolutions, lfm2_experts],
        ..LLAMA
    },
    Family {
        model_type: "glm4_moe",
        architectures: &["Glm4MoeForCausalLM"],
        defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5, "n_routed_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "topk_group": 1, "moe_intermediate_size": 1408, "first_k_dense_replace": 1, "norm_topk_prob": true}"#,
        names: DEEPSEEK_NAMES,
        features: &[hidden_act, glm_attention, deepseek_experts],
        ..LLAMA
    },
    Family {
        model_type: "minimax_m2",
        architectures: &["MiniMaxM2ForCausalLM"],
        defaults: r#"{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196608, "rope_theta": 5e6,
            "num_local_experts": 256, "num_experts_per_tok": 8}"#,
        names: TensorNames {
            own: &[(ChoiceBias, &["block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"])],
            ..MIXTRAL_NAMES
        },
        features: &[hidden_act, minimax_attention, minimax_experts],
        ..LLAMA
    },
    DEEPSEEK_V3,
    KIMI_K2,
    GLM4_MOE_LITE,
    DEEPSEEK_V32,
    GLM_MOE_DSA,
];
