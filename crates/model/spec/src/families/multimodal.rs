//! The table of checkpoints that hold a language model beside encoders of images or sound.

use super::*;

/// A checkpoint whose `text_config` describes a model of one of the families. Its other parts are left out.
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

pub(crate) const MULTIMODAL: &[Multimodal] = &[
    Multimodal {
        model_type: "gemma3",
        architectures: &["Gemma3ForConditionalGeneration"],
        text_types: &["gemma3_text"],
        names: GEMMA_NAMES,
        features: &[outer_output_layer],
    },
    Multimodal {
        model_type: "gemma4",
        architectures: &["Gemma4ForConditionalGeneration"],
        text_types: &["gemma4_text"],
        names: GEMMA4_NAMES,
        features: &[outer_tying],
    },
    Multimodal {
        model_type: "gemma4_unified",
        architectures: &["Gemma4UnifiedForConditionalGeneration"],
        text_types: &["gemma4_unified_text"],
        names: GEMMA4_NAMES,
        features: &[outer_tying],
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
