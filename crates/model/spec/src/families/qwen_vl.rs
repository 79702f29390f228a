//! The language models of Qwen2.5-VL and Qwen3-VL, which are those of Qwen2.5 and Qwen3 with a multimodal RoPE.

use serde_json::json;

use super::{Family, LLAMA, QWEN_NAMES};
use crate::config::Fields;
use crate::features::mixtures::experts_in_some_layers;
use crate::features::qwen_hybrids::require;
use crate::features::*;
use crate::names::BESIDE_IMAGE_ENCODER;
use crate::rope::Dialect;
use crate::{ModelSpec, RopeSections, TensorNames};

pub(crate) const QWEN_VL_NAMES: TensorNames =
    TensorNames { roots: BESIDE_IMAGE_ENCODER.roots, foreign: &["visual."], ..QWEN_NAMES };

pub(crate) const QWEN2_5_VL: Family = Family {
    model_type: "qwen2_5_vl_text",
    // Transformers has no class for the text part alone.
    architectures: &["Qwen2_5_VLForConditionalGeneration"],
    defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "sliding_window": 4096, "max_window_layers": 80}"#,
    names: QWEN_VL_NAMES,
    features: &[hidden_act, qkv_bias, windows_in_late_layers_if_used, rope_in_sections],
    ..LLAMA
};

pub(crate) const QWEN3_VL: Family = Family {
    model_type: "qwen3_vl_text",
    architectures: &["Qwen3VLForConditionalGeneration"],
    defaults: r#"{"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 128000, "rope_theta": 5e5}"#,
    names: QWEN_VL_NAMES,
    features: &[hidden_act, attention_bias, head_norms, interleaved_rope],
    ..LLAMA
};

pub(crate) const QWEN3_VL_MOE: Family = Family {
    model_type: "qwen3_vl_moe_text",
    architectures: &["Qwen3VLMoeForConditionalGeneration"],
    defaults: r#"{"num_key_value_heads": 16, "max_position_embeddings": 128000, "rope_theta": 5e5,
        "num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "norm_topk_prob": true}"#,
    features: &[hidden_act, attention_bias, head_norms, interleaved_rope, normalised_experts],
    ..QWEN3_VL
};

fn rope_in_sections(config: &Fields, spec: &mut ModelSpec) -> Applied {
    shared_rope(config, spec, Dialect::QwenVl(RopeSections::QWEN2_5_VL))
}

fn interleaved_rope(config: &Fields, spec: &mut ModelSpec) -> Applied {
    shared_rope(config, spec, Dialect::QwenVl(RopeSections::QWEN3_VL))
}

/// Transformers does not read `norm_topk_prob` for this family, and computes as if it were true.
fn normalised_experts(config: &Fields, spec: &mut ModelSpec) -> Applied {
    require(config, "norm_topk_prob", &[json!(true)], "weights that are normalised over the chosen experts")?;
    experts_in_some_layers(config, spec)
}

/// Qwen2.5-VL's tables are tied if either its outer config or its text's says so.
pub(crate) fn tying_in_either_config(config: &Fields, spec: &mut ModelSpec) -> Applied {
    spec.tied_embeddings |= is_set(config, "tie_word_embeddings")?;
    Ok(())
}
