//! Qwen's towers, which take crops of any size. Qwen3.5 and Qwen4 have that of Qwen3-VL, without DeepStack.

use super::families::{attention, check_rotated, layer_count, rope_theta, side};
use super::{AxialRope, Merger, PatchLayout, Patches, PositionTable, TowerSpec, Windows};
use crate::config::{ConfigError, Fields, as_index};
use crate::crops::{DEEPSTACK, DEFAULT_DEEPSTACK};
use crate::features::encoders::gelu_or_silu;
use crate::names::{NameTable, USUAL};
use crate::qwen4::GROUP_LEN;
use crate::{
    Activation, AttentionSpec, BlockIndexer, FeedForwardSpec, Gate, ModelSpec, NormKind, Role, Root, TensorNames,
};

pub(super) const QWEN2_5_DEFAULTS: &str = r#"{"depth": 32, "hidden_size": 3584, "intermediate_size": 3420,
    "num_heads": 16, "hidden_act": "silu", "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2,
    "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}"#;
pub(super) const QWEN3_DEFAULTS: &str = r#"{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304,
    "num_heads": 16, "hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "spatial_merge_size": 2,
    "temporal_patch_size": 2, "num_position_embeddings": 2304}"#;

const BLOCKS: NameTable = &[
    (Role::PatchEmbedding, &["patch_embed.proj"]),
    (Role::AttentionNorm, &["norm1.weight"]),
    (Role::Qkv, &["attn.qkv"]),
    (Role::AttentionOutput, &["attn.proj"]),
    (Role::FeedForwardNorm, &["norm2.weight"]),
];

/// The main merger normalises the patches before it joins them, so that is the tower's final norm.
const QWEN2_5_NAMES: TensorNames = TensorNames {
    roots: &[
        Root { decoder: "model.visual.", output: "model.visual.merger." },
        Root { decoder: "visual.", output: "visual.merger." },
    ],
    layers: &["blocks"],
    usual: BLOCKS,
    own: &[
        (Role::GateUp, &["mlp.gate_proj", "mlp.up_proj"]),
        (Role::Down, &["mlp.down_proj"]),
        (Role::FinalNorm, &["merger.ln_q.weight"]),
        (Role::MergerInner, &["mlp.0"]),
        (Role::MergerOutput, &["mlp.2"]),
    ],
    ..USUAL
};

const QWEN3_NAMES: TensorNames = TensorNames {
    own: &[
        (Role::PatchPositions, &["pos_embed.weight"]),
        (Role::GateUp, &["mlp.linear_fc1"]),
        (Role::Down, &["mlp.linear_fc2"]),
        (Role::FinalNorm, &["merger.norm.weight"]),
        (Role::MergerNorm, &["norm.weight"]),
        (Role::MergerInner, &["linear_fc1"]),
        (Role::MergerOutput, &["linear_fc2"]),
    ],
    ..QWEN2_5_NAMES
};

/// Reads what all of Qwen's towers have in common.
fn tower(
    vision: &Fields,
    names: &'static TensorNames,
    inner: Activation,
    text_size: usize,
) -> Result<TowerSpec, ConfigError> {
    if vision.size("out_hidden_size")?.is_some_and(|size| size != text_size) {
        return Err(vision.invalid("out_hidden_size", format!("the language model's width of {text_size}")));
    }
    let heads = vision.either("num_heads", "num_attention_heads");
    let attention = AttentionSpec { qkv_bias: true, output_bias: true, ..attention(vision, heads)? };
    check_rotated(vision, heads, &attention)?;
    let network = FeedForwardSpec { size: vision.required_size("intermediate_size")?, bias: true, activation: inner };
    let layers = layer_count(vision, vision.either("depth", "num_hidden_layers"))?;
    let stack = ModelSpec::stack(vision.required_size("hidden_size")?, layers, attention, network, names);
    let stack = ModelSpec { norm_epsilon: 1e-6, ..stack };
    let layout = PatchLayout::Frames(side(vision, "temporal_patch_size")?);
    let patches = Patches::plain(side(vision, "patch_size")?, layout, false);
    let merger = Merger {
        activation: Some(Activation::Ungated(Gate::Gelu)),
        has_bias: true,
        ..Merger::plain(side(vision, "spatial_merge_size")?, text_size)
    };
    let rope = AxialRope { theta: rope_theta(vision, 1e4)?, splits_heads: false };
    Ok(TowerSpec { rope: Some(rope), ..TowerSpec::plain(stack, patches, merger) })
}

pub(super) fn qwen2_5_vl(_: &Fields, vision: &Fields, text_size: usize) -> Result<TowerSpec, ConfigError> {
    let tower = tower(vision, &QWEN2_5_NAMES, Activation::Gated(gelu_or_silu(vision, "hidden_act")?), text_size)?;
    let side = vision.required_size("window_size")? / tower.token_side();
    if side == 0 {
        return Err(vision.invalid("window_size", format!("at least a token's {} pixels", tower.token_side())));
    }
    let full_layers = vision.list("fullatt_block_indexes", "layer numbers", as_index)?.unwrap_or_default();
    Ok(TowerSpec { windows: Some(Windows { side, full_layers }), ..tower })
}

pub(super) fn qwen3_5(_: &Fields, vision: &Fields, text_size: usize) -> Result<TowerSpec, ConfigError> {
    const PLACES: &str = "num_position_embeddings";
    let places = vision.required_size(PLACES)?;
    if places.isqrt().pow(2) != places {
        return Err(vision.invalid(PLACES, "the square of a whole number"));
    }
    let mut tower = tower(vision, &QWEN3_NAMES, Activation::Ungated(gelu_or_silu(vision, "hidden_act")?), text_size)?;
    tower.stack.norm_kind = NormKind::Layer { has_bias: true };
    tower.patches.has_bias = true;
    Ok(TowerSpec { positions: Some(PositionTable::Interpolated(places.isqrt())), ..tower })
}

pub(super) fn qwen3_vl(root: &Fields, vision: &Fields, text_size: usize) -> Result<TowerSpec, ConfigError> {
    let tower = qwen3_5(root, vision, text_size)?;
    let deepstack = vision.list(DEEPSTACK, "layer numbers", as_index)?.unwrap_or(DEFAULT_DEEPSTACK.into());
    let layers = tower.stack.layer_count();
    if !deepstack.is_sorted_by(|a, b| a < b) || deepstack.last().is_some_and(|&last| last >= layers) {
        return Err(vision.invalid(DEEPSTACK, format!("a list of rising numbers below {layers}")));
    }
    Ok(TowerSpec { deepstack, ..tower })
}

pub(super) fn qwen4(root: &Fields, vision: &Fields, text_size: usize) -> Result<TowerSpec, ConfigError> {
    const LIMIT: usize = BlockIndexer::MAX_GROUP_LEN_WITH_CROPS;
    if let Some(text) = root.object("text_config")?
        && text.size(GROUP_LEN)?.is_some_and(|len| len > LIMIT)
    {
        return Err(text.unsupported(GROUP_LEN, format!("groups of at most {LIMIT} positions")));
    }
    qwen3_5(root, vision, text_size)
}
