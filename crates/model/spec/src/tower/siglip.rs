//! The towers that are SigLIP's: those of SmolVLM and of Gemma 3. They take crops of one size.

use super::families::{attention, layer_count, side};
use super::{Merger, MergerNorm, Merging, PatchLayout, Patches, PositionTable, TowerSpec};
use crate::config::{ConfigError, Fields};
use crate::features::encoders::gelu_or_silu;
use crate::names::{NameTable, USUAL};
use crate::{Activation, AttentionSpec, FeedForwardSpec, ModelSpec, NormKind, Role, Root, TensorNames};

pub(super) const SMOLVLM_DEFAULTS: &str = r#"{"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 16, "image_size": 224, "patch_size": 32, "hidden_act": "gelu_pytorch_tanh"}"#;
pub(super) const GEMMA3_DEFAULTS: &str = r#"{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 12, "image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh"}"#;

const SIGLIP: NameTable = &[
    (Role::PatchEmbedding, &["embeddings.patch_embedding"]),
    (Role::PatchPositions, &["embeddings.position_embedding.weight"]),
    (Role::AttentionNorm, &["layer_norm1.weight"]),
    (Role::Qkv, &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    (Role::AttentionOutput, &["self_attn.out_proj"]),
    (Role::FeedForwardNorm, &["layer_norm2.weight"]),
    (Role::GateUp, &["mlp.fc1"]),
    (Role::Down, &["mlp.fc2"]),
    (Role::FinalNorm, &["post_layernorm.weight"]),
];

const SMOLVLM_NAMES: TensorNames = TensorNames {
    roots: &[Root { decoder: "model.vision_model.", output: "model.connector." }],
    layers: &["encoder.layers"],
    usual: SIGLIP,
    own: &[(Role::MergerOutput, &["modality_projection.proj"])],
    ..USUAL
};

const GEMMA3_NAMES: TensorNames = TensorNames {
    roots: &[
        Root { decoder: "vision_tower.vision_model.", output: "multi_modal_projector." },
        Root { decoder: "vision_tower.", output: "multi_modal_projector." },
        Root { decoder: "model.vision_tower.vision_model.", output: "model.multi_modal_projector." },
        Root { decoder: "model.vision_tower.", output: "model.multi_modal_projector." },
    ],
    own: &[(Role::MergerNorm, &["mm_soft_emb_norm.weight"]), (Role::MergerOutput, &["mm_input_projection_weight"])],
    ..SMOLVLM_NAMES
};

pub(super) fn smolvlm(root: &Fields, vision: &Fields, text_size: usize) -> Result<TowerSpec, ConfigError> {
    const FIELD: &str = "scale_factor";
    let side = root.get(FIELD).map_or(Ok(2), |_| side(root, FIELD))?;
    let patches = patches_per_side(vision)?;
    if !patches.is_multiple_of(side) {
        return Err(root.invalid(FIELD, format!("a divisor of the {patches} patches along a side")));
    }
    siglip(vision, &SMOLVLM_NAMES, Merger::plain(side, text_size))
}

pub(super) fn gemma3(root: &Fields, vision: &Fields, text_size: usize) -> Result<TowerSpec, ConfigError> {
    const FIELD: &str = "mm_tokens_per_image";
    let tokens = root.size(FIELD)?.unwrap_or(256);
    let patches = patches_per_side(vision)?;
    if tokens.isqrt().pow(2) != tokens || !patches.is_multiple_of(tokens.isqrt()) {
        return Err(root.invalid(FIELD, format!("the square of a divisor of the {patches} patches along a side")));
    }
    let plain = Merger::plain(patches / tokens.isqrt(), text_size);
    let merger = Merger { merging: Merging::Mean, norm: Some(MergerNorm::OffsetRms), is_transposed: true, ..plain };
    siglip(vision, &GEMMA3_NAMES, merger)
}

fn patches_per_side(vision: &Fields) -> Result<usize, ConfigError> {
    let patches = vision.required_size("image_size")? / side(vision, "patch_size")?;
    let is_valid = (1..=1024).contains(&patches);
    if is_valid { Ok(patches) } else { Err(vision.invalid("image_size", "from 1 to 1024 times `patch_size`")) }
}

fn siglip(vision: &Fields, names: &'static TensorNames, merger: Merger) -> Result<TowerSpec, ConfigError> {
    let attention = AttentionSpec { qkv_bias: true, output_bias: true, ..attention(vision, "num_attention_heads")? };
    let network = FeedForwardSpec {
        size: vision.required_size("intermediate_size")?,
        bias: true,
        activation: Activation::Ungated(gelu_or_silu(vision, "hidden_act")?),
    };
    let layers = layer_count(vision, "num_hidden_layers")?;
    let stack = ModelSpec {
        norm_kind: NormKind::Layer { has_bias: true },
        norm_epsilon: vision.positive("layer_norm_eps")?.unwrap_or(1e-6),
        ..ModelSpec::stack(vision.required_size("hidden_size")?, layers, attention, network, names)
    };
    let patches = Patches::plain(side(vision, "patch_size")?, PatchLayout::Planes, true);
    let positions = Some(PositionTable::Square(patches_per_side(vision)?));
    Ok(TowerSpec { positions, ..TowerSpec::plain(stack, patches, merger) })
}
