//! The table of checkpoints that hold a language model beside encoders of images or sound.

use super::*;
use crate::Root;
use crate::crops::{deepstack, gemma4_crops, gemma4_unified_crops, whole_crops_everywhere};

/// A checkpoint whose `text_config` describes a model of one of the families.
pub(crate) struct Multimodal {
    pub model_type: &'static str,
    pub architectures: &'static [&'static str],
    /// The families that the text part may belong to. It has the first unless it says otherwise.
    pub text_types: &'static [&'static str],
    /// These replace the family's names.
    pub names: TensorNames,
    /// These read the outer config, after the family's features have read `text_config`.
    pub features: &'static [Feature],
}

/// The older configs of these types have the text's fields at the top, and no `text_config`.
pub(crate) const FLAT_TYPES: [&str; 1] = ["qwen2_5_vl"];

const IDEFICS_NAMES: TensorNames = TensorNames {
    roots: &[Root { decoder: "model.text_model.", output: "lm_head" }],
    foreign: &["vision_model.", "connector."],
    ..USUAL
};

pub(crate) const MULTIMODAL: &[Multimodal] = &[
    Multimodal {
        model_type: "gemma3",
        architectures: &["Gemma3ForConditionalGeneration"],
        text_types: &["gemma3_text"],
        names: GEMMA_NAMES,
        features: &[outer_output_layer, whole_crops_everywhere],
    },
    Multimodal {
        model_type: "gemma4",
        architectures: &["Gemma4ForConditionalGeneration"],
        text_types: &["gemma4_text"],
        names: GEMMA4_NAMES,
        features: &[outer_tying, gemma4_crops],
    },
    Multimodal {
        model_type: "gemma4_unified",
        architectures: &["Gemma4UnifiedForConditionalGeneration"],
        text_types: &["gemma4_unified_text"],
        names: GEMMA4_NAMES,
        features: &[outer_tying, gemma4_unified_crops],
    },
    Multimodal {
        model_type: "muse_glimmer",
        architectures: &["MuseGlimmerForConditionalGeneration"],
        text_types: &["muse_glimmer_text"],
        names: MUSE_GLIMMER_NAMES,
        features: &[outer_tying],
    },
    Multimodal {
        model_type: "kimi_k25",
        architectures: &["KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"],
        text_types: &["deepseek_v3", "kimi_k2"],
        names: TensorNames {
            roots: BESIDE_IMAGE_ENCODER.roots,
            foreign: &["vision_tower.", "mm_projector.", ".inv_freq"],
            // When Transformers saves this model, it gives the text's layers the name of the image encoder's.
            layers: &["layers", "blocks"],
            ..LATENT_NAMES
        },
        features: &[outer_output_layer],
    },
    Multimodal {
        model_type: "mistral3",
        architectures: &["Mistral3ForConditionalGeneration"],
        text_types: &["mistral", "ministral3"],
        names: BESIDE_IMAGE_ENCODER,
        features: &[outer_output_layer],
    },
    Multimodal {
        model_type: "idefics3",
        architectures: &["Idefics3ForConditionalGeneration"],
        text_types: &["llama"],
        names: IDEFICS_NAMES,
        features: &[outer_tying],
    },
    Multimodal {
        model_type: "smolvlm",
        architectures: &["SmolVLMForConditionalGeneration"],
        text_types: &["llama"],
        names: IDEFICS_NAMES,
        features: &[outer_tying],
    },
    Multimodal {
        model_type: "qwen2_5_vl",
        architectures: &["Qwen2_5_VLForConditionalGeneration"],
        text_types: &["qwen2_5_vl_text"],
        names: QWEN_VL_NAMES,
        features: &[tying_in_either_config],
    },
    Multimodal {
        model_type: "qwen3_vl",
        architectures: &["Qwen3VLForConditionalGeneration"],
        text_types: &["qwen3_vl_text"],
        names: QWEN_VL_NAMES,
        features: &[outer_tying, deepstack],
    },
    Multimodal {
        model_type: "qwen3_vl_moe",
        architectures: &["Qwen3VLMoeForConditionalGeneration"],
        text_types: &["qwen3_vl_moe_text"],
        names: QWEN_VL_NAMES,
        features: &[outer_tying, deepstack],
    },
    Multimodal {
        model_type: "qwen3_5",
        architectures: &["Qwen3_5ForConditionalGeneration"],
        text_types: &["qwen3_5_text"],
        names: QWEN_HYBRID_NAMES,
        features: &[outer_output_layer],
    },
    Multimodal {
        model_type: "qwen3_5_moe",
        architectures: &["Qwen3_5MoeForConditionalGeneration"],
        text_types: &["qwen3_5_moe_text"],
        names: QWEN_HYBRID_NAMES,
        features: &[outer_output_layer],
    },
    Multimodal {
        model_type: "qwen4",
        architectures: &["Qwen4ForConditionalGeneration"],
        text_types: &["qwen4_text"],
        names: QWEN4_NAMES,
        features: &[outer_output_layer],
    },
    Multimodal {
        model_type: "qwen4_moe",
        architectures: &["Qwen4MoeForConditionalGeneration", "Qwen4ExpForConditionalGeneration"],
        text_types: &["qwen4_moe_text"],
        names: QWEN4_NAMES,
        features: &[outer_output_layer],
    },
];
