//! The built-in constants, which the `fit` example writes to `fitted.toml`, and a summary of the measurements behind
//! them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::{Constants, Engine, Generation, Precision};

pub(crate) static FITTED: LazyLock<Fitted> =
    LazyLock::new(|| toml_edit::de::from_str(include_str!("fitted.toml")).expect("the tool has written it"));

/// The relative errors on measurements that were left out of a fit, each as its median and its 90th percentile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Errors {
    pub tpot: [f64; 2],
    pub ttft: [f64; 2],
}

/// The smallest and the largest value that was measured.
pub type Range = [usize; 2];

/// Summarises what has been measured of one engine on one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    pub engine: Engine,
    pub device: String,
    /// Whether clients of a server timed its tokens. If not, there are only times of whole batches, on an older
    /// release.
    pub is_served: bool,
    /// The errors in those times of whole batches, as in [`Errors`].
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
    /// The errors when all the measurements of a GPU generation are left out.
    pub new_generation: Errors,
    pub evidence: Vec<Evidence>,
    pub constants: BTreeMap<Engine, BTreeMap<Generation, Constants>>,
}

pub(crate) fn constants(engine: Engine, generation: Generation) -> Option<Constants> {
    FITTED.constants.get(&engine)?.get(&generation).copied()
}
