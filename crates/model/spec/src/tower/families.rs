//! The table of checkpoints whose towers are known, and what their readers share.

use serde_json::Value;

use super::{TowerSpec, gemma4, qwen, siglip};
use crate::config::{ConfigError, Fields};
use crate::{AttentionSpec, MAX_LAYERS, ModelSpec};

/// The sides of patches and of tokens are multiplied with each other, which this keeps from overflowing.
const MAX_SIDE: usize = 256;

/// A reader gets the whole config, its `vision_config`, and the width of the language model.
type Reader = fn(&Fields, &Fields, usize) -> Result<TowerSpec, ConfigError>;

/// Each row has some model types, the defaults of their `vision_config` in Transformers, and their reader.
const TOWERS: &[(&[&str], &str, Reader)] = &[
    (&["idefics3", "smolvlm"], siglip::SMOLVLM_DEFAULTS, siglip::smolvlm),
    (&["gemma3"], siglip::GEMMA3_DEFAULTS, siglip::gemma3),
    (&["gemma4"], gemma4::DEFAULTS, gemma4::tower),
    (&["gemma4_unified"], gemma4::UNIFIED_DEFAULTS, gemma4::unified),
    (&["qwen2_5_vl"], qwen::QWEN2_5_DEFAULTS, qwen::qwen2_5_vl),
    (&["qwen3_vl", "qwen3_vl_moe"], qwen::QWEN3_DEFAULTS, qwen::qwen3_vl),
    (&["qwen3_5", "qwen3_5_moe"], qwen::QWEN3_DEFAULTS, qwen::qwen3_5),
    (&["qwen4", "qwen4_moe", "qwen4_exp"], qwen::QWEN3_DEFAULTS, qwen::qwen4),
];

impl TowerSpec {
    /// Reads the tower of the checkpoint whose language model is `text`, or returns `None` if it has none.
    pub fn from_config(config: &Value, text: &ModelSpec) -> Result<Option<Self>, ConfigError> {
        let root = Fields::root(config)?;
        let Some(vision) = root.object("vision_config")? else { return Ok(None) };
        let model_type = root.text("model_type")?.unwrap_or_default();
        let Some((_, defaults, read)) = TOWERS.iter().find(|(types, ..)| types.contains(&model_type)) else {
            let known = Vec::from_iter(TOWERS.iter().map(|(types, ..)| *types)).concat().join(", ");
            return Err(root.unsupported("model_type", format!("the image encoder of {known}")));
        };
        let defaults = defaults.parse().expect("a tower's defaults are JSON");
        let vision = vision.with_defaults(&defaults);
        for name in ["num_channels", "in_channels"] {
            if vision.size(name)?.is_some_and(|channels| channels != 3) {
                return Err(vision.unsupported(name, "three colours"));
            }
        }
        let mut tower = read(&root, &vision, text.hidden_size)?;
        tower.stack.quantization = text.quantization.clone();
        Ok(Some(tower))
    }
}

fn at_most(config: &Fields, name: &str, limit: usize) -> Result<usize, ConfigError> {
    let size = config.required_size(name)?;
    if size > limit { Err(config.invalid(name, format!("at most {limit}"))) } else { Ok(size) }
}

/// Reads the number of pixels along a patch, or of patches along a token.
pub(super) fn side(config: &Fields, name: &str) -> Result<usize, ConfigError> {
    at_most(config, name, MAX_SIDE)
}

pub(super) fn layer_count(config: &Fields, name: &str) -> Result<usize, ConfigError> {
    at_most(config, name, MAX_LAYERS)
}

/// Returns attention in both directions. Its heads share out the `hidden_size`, unless the config has a `head_dim`.
pub(super) fn attention(config: &Fields, heads_field: &str) -> Result<AttentionSpec, ConfigError> {
    let hidden_size = config.required_size("hidden_size")?;
    let heads = config.required_size(heads_field)?;
    let head_size = match config.size("head_dim")? {
        Some(size) => size,
        None if hidden_size.is_multiple_of(heads) => hidden_size / heads,
        None => return Err(config.invalid(heads_field, format!("a divisor of the width {hidden_size}"))),
    };
    Ok(AttentionSpec::of_encoder(heads, head_size, false))
}

/// Refuses heads that RoPE cannot share out between two axes. The field `name` decides their size.
pub(super) fn check_rotated(config: &Fields, name: &str, attention: &AttentionSpec) -> Result<(), ConfigError> {
    let fits = attention.head_size.is_multiple_of(4);
    if fits { Ok(()) } else { Err(config.invalid(name, "a number that gives heads of a multiple of four channels")) }
}

/// Reads the base of axial RoPE from either place in which Transformers has had it.
pub(super) fn rope_theta(config: &Fields, default: f32) -> Result<f32, ConfigError> {
    let parameters = config.object("rope_parameters")?.unwrap_or_else(|| config.clone());
    if parameters.text("rope_type")?.is_some_and(|kind| !["axial", "default"].contains(&kind)) {
        return Err(parameters.unsupported("rope_type", "axial RoPE"));
    }
    Ok(parameters.positive("rope_theta")?.unwrap_or(default))
}
