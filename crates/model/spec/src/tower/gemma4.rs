//! Gemma 4's tower, and the embedder of `gemma4_unified`, which is a tower without layers.

use super::families::{attention, check_rotated, layer_count, rope_theta, side};
use super::{AxialRope, Merger, MergerNorm, Merging, PatchLayout, Patches, PositionTable, TowerSpec};
use crate::config::{ConfigError, Fields};
use crate::features::encoders::gelu_or_silu;
use crate::features::is_set;
use crate::names::USUAL;
use crate::{Activation, AttentionSpec, FeedForwardSpec, Gate, ModelSpec, NormKind, Role, Root, TensorNames};

pub(super) const DEFAULTS: &str = r#"{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
    "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6, "pooling_kernel_size": 3, "patch_size": 16, "position_embedding_size": 10240}"#;
pub(super) const UNIFIED_DEFAULTS: &str = r#"{"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840,
    "mm_posemb_size": 1120, "rms_norm_eps": 1e-6}"#;
/// The embedder's LayerNorms have PyTorch's default.
const UNIFIED_EPSILON: f32 = 1e-5;

const NAMES: TensorNames = TensorNames {
    roots: &[Root { decoder: "model.vision_tower.", output: "model.embed_vision." }],
    layers: &["encoder.layers"],
    own: &[
        (Role::PatchEmbedding, &["patch_embedder.input_proj"]),
        (Role::PatchPositions, &["patch_embedder.position_embedding_table"]),
        (Role::Qkv, &["self_attn.q_proj.linear", "self_attn.k_proj.linear", "self_attn.v_proj.linear"]),
        (Role::AttentionOutput, &["self_attn.o_proj.linear"]),
        (Role::FeedForwardNorm, &["pre_feedforward_layernorm.weight"]),
        (Role::GateUp, &["mlp.gate_proj.linear", "mlp.up_proj.linear"]),
        (Role::Down, &["mlp.down_proj.linear"]),
        (Role::MergerMeans, &["std_bias"]),
        (Role::MergerScales, &["std_scale"]),
        (Role::MergerOutput, &["embedding_projection"]),
    ],
    ..USUAL
};

const UNIFIED_NAMES: TensorNames = TensorNames {
    roots: &[
        Root { decoder: "model.vision_embedder.", output: "model.embed_vision." },
        Root { decoder: "model.embed_vision.", output: "model.embed_vision.multimodal_embedder." },
    ],
    own: &[
        (Role::PatchInputNorm, &["patch_ln1.weight"]),
        (Role::PatchEmbedding, &["patch_dense"]),
        (Role::PatchOutputNorm, &["patch_ln2.weight"]),
        (Role::PatchPositions, &["pos_embedding"]),
        (Role::FinalNorm, &["pos_norm.weight"]),
        (Role::MergerOutput, &["embedding_projection"]),
    ],
    ..USUAL
};

pub(super) fn tower(_: &Fields, vision: &Fields, text_size: usize) -> Result<TowerSpec, ConfigError> {
    let plain = attention(vision, "num_attention_heads")?;
    check_rotated(vision, "head_dim", &plain)?;
    if vision.required_size("num_key_value_heads")? != plain.heads {
        return Err(vision.unsupported("num_key_value_heads", "as many as `num_attention_heads` there"));
    }
    let attention = AttentionSpec { head_norms: true, value_norm: true, score_scale: 1.0, ..plain };
    if gelu_or_silu(vision, "hidden_activation")? != Gate::GeluTanh {
        return Err(vision.unsupported("hidden_activation", "gelu_pytorch_tanh"));
    }
    let size = vision.required_size("intermediate_size")?;
    let network = FeedForwardSpec { size, bias: false, activation: Activation::Gated(Gate::GeluTanh) };
    let layers = layer_count(vision, "num_hidden_layers")?;
    let epsilon = vision.required_positive("rms_norm_eps")?;
    let mut stack = ModelSpec::stack(vision.required_size("hidden_size")?, layers, attention, network, &NAMES);
    stack.norm_epsilon = epsilon;
    stack.sublayers.iter_mut().for_each(|sublayer| sublayer.has_output_norm = true);

    let patches = Patches::plain(side(vision, "patch_size")?, PatchLayout::Pixels, false);
    let merger = Merger {
        merging: Merging::ScaledMean { is_standardised: is_set(vision, "standardize")? },
        norm: Some(MergerNorm::RmsWithoutGains { epsilon }),
        ..Merger::plain(side(vision, "pooling_kernel_size")?, text_size)
    };
    let len = vision.required_size("position_embedding_size")?;
    Ok(TowerSpec {
        positions: Some(PositionTable::Axes { len, is_interleaved: false }),
        rope: Some(AxialRope { theta: rope_theta(vision, 100.0)?, splits_heads: true }),
        is_clipped: is_set(vision, "use_clipped_linears")?,
        has_final_norm: false,
        ..TowerSpec::plain(stack, Patches { rescaling: [2.0, -1.0], ..patches }, merger)
    })
}

/// The processor joins each token's patches, which makes them one large patch.
pub(super) fn unified(_: &Fields, vision: &Fields, text_size: usize) -> Result<TowerSpec, ConfigError> {
    let network = FeedForwardSpec { size: 0, bias: false, activation: Activation::None };
    let width = vision.required_size("mm_embed_dim")?;
    let stack = ModelSpec {
        norm_kind: NormKind::Layer { has_bias: true },
        norm_epsilon: UNIFIED_EPSILON,
        ..ModelSpec::stack(width, 0, AttentionSpec::plain(1, 1, width), network, &UNIFIED_NAMES)
    };
    let size = side(vision, "patch_size")? * side(vision, "pooling_kernel_size")?;
    let patches = Patches { has_norms: true, ..Patches::plain(size, PatchLayout::Pixels, true) };
    let norm = MergerNorm::RmsWithoutGains { epsilon: vision.required_positive("rms_norm_eps")? };
    let merger = Merger { norm: Some(norm), ..Merger::plain(1, text_size) };
    let positions = Some(PositionTable::Axes { len: vision.required_size("mm_posemb_size")?, is_interleaved: true });
    Ok(TowerSpec { positions, ..TowerSpec::plain(stack, patches, merger) })
}
