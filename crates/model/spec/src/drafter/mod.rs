//! Learned drafters: small heads that predict a model's later tokens from its hidden rows. That model is the *target*.

mod eagle3;
mod mtp;

use crate::config::{ConfigError, Fields};
use crate::{ModelSpec, Role};

/// Everything about a drafter but its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct DrafterSpec {
    /// Its layers are described as a model of their own, whose first sublayer is attention. It has the target's
    /// vocabulary.
    pub stack: ModelSpec,
    /// Without these, it reads what the target's final norm gives, or all its last residual streams if there are
    /// several.
    pub taps: Option<Taps>,
    pub joining: Joining,
    /// Whether the hidden row that one round passes to the next has been through the drafter's final norm.
    pub carries_normalised: bool,
    /// The number of its logits. If that is not the size of the target's vocabulary, a table maps them to tokens.
    pub draft_vocab_size: usize,
    /// It shares those of the target's two tables that it does not have itself.
    pub has_own_embeddings: bool,
    pub has_own_output: bool,
    /// The names of its tensors that belong to no layer start with this.
    pub root: String,
    /// Those of each layer start with these.
    pub layer_prefixes: Vec<String>,
}

/// The target's residual stream at several depths, which one projection turns into the drafter's hidden row.
#[derive(Clone, Debug, PartialEq)]
pub struct Taps {
    /// The stream is read after so many layers. These numbers rise.
    pub depths: Vec<usize>,
    /// Whether all taps are normalised together, and whether each is then normalised by itself.
    pub has_joint_norm: bool,
    pub has_own_norms: bool,
}

/// What a drafter does with the normalised embedding and the normalised hidden row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Joining {
    /// A projection of the two side by side starts the residual stream, as in MTP.
    Projected,
    /// Each of several streams starts as a projection of its part of the hidden row, plus one of the embedding, as in
    /// Qwen4's MTP.
    Added,
    /// The first attention reads the two side by side, and the hidden row starts the residual stream, as in EAGLE-3.
    Attended { normalises_residual: bool },
}

impl DrafterSpec {
    /// Returns what the name of a parameter's tensor starts with. The norm of a tap has the tap's index as its layer.
    pub fn prefix(&self, layer: Option<usize>, role: Role) -> String {
        match (layer, role) {
            (Some(tap), Role::TapNorm) => format!("fc_norm.{tap}."),
            (Some(layer), _) => self.layer_prefixes[layer].clone(),
            (None, _) => self.root.clone(),
        }
    }

    pub fn is_mtp(&self) -> bool {
        !matches!(self.joining, Joining::Attended { .. })
    }

    /// Returns the number of the target's layers that have to run on all rows.
    pub fn deepest_input(&self, target: &ModelSpec) -> usize {
        self.taps.as_ref().and_then(|taps| taps.depths.last().copied()).unwrap_or(target.layer_count())
    }
}

/// Refuses a head's config unless this field has the value of the target's `thing`.
fn require_same(config: &Fields, name: &str, [own, of_target]: [usize; 2], thing: &str) -> Result<(), ConfigError> {
    if own == of_target {
        return Ok(());
    }
    let (field, value) = config.describe(name);
    Err(ConfigError::OfAnotherModel { field, value, expected: format!("the served model's {thing}, {of_target}") })
}
