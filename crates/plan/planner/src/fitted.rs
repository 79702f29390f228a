//! The constants that the `fit` example has found, and what it has found them from.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::{Constants, Engine, Generation, Precision};

pub(crate) static FITTED: LazyLock<Fitted> =
    LazyLock::new(|| toml_edit::de::from_str(include_str!("fitted.toml")).expect("the tool has written it"));

/// Relative errors on what was left out of a fit: the median, and the one that nine in ten stay below.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Errors {
    pub tpot: [f64; 2],
    pub ttft: [f64; 2],
}

/// The least and the most.
pub type Range = [usize; 2];

/// What has been measured of one engine on one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    pub engine: Engine,
    pub device: String,
    /// Otherwise there are only the times of whole batches, on an older release. The rest describes the better kind.
    pub is_served: bool,
    /// Of those times, as in [`Errors`].
    pub batch_error: Option<[f64; 2]>,
    pub has_dense: bool,
    pub has_experts: bool,
    pub has_latent: bool,
    pub precisions: Vec<Precision>,
    pub active_weights: Range,
    pub clients: Range,
    pub input: Range,
    pub output: Range,
    pub tensor_parallel: usize,
    pub pipeline_parallel: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fitted {
    pub dense: Errors,
    pub experts: Errors,
    /// With all of a generation left out.
    pub new_generation: Errors,
    pub evidence: Vec<Evidence>,
    pub constants: BTreeMap<Engine, BTreeMap<Generation, Constants>>,
}

pub(crate) fn constants(engine: Engine, generation: Generation) -> Option<Constants> {
    FITTED.constants.get(&engine)?.get(&generation).copied()
}
