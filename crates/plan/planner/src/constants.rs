//! The numbers of the cost model that no data sheet gives. Catalogs store them by name, and `Us` stands for
//! microseconds.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constant {
    /// The share of the memory's bandwidth that reading weights reaches.
    WeightReadShare,
    /// The share of that bandwidth that reading the KV cache reaches.
    CacheReadShare,
    /// The share of the peak arithmetic that products with weights reach.
    ProductShare,
    /// The share of that peak that experts reach, whose rows are scattered.
    ExpertShare,
    /// The share of the 16-bit peak that attention reaches.
    AttentionShare,
    /// The share of a link's bandwidth that an all-reduce reaches.
    LinkShare,
    /// Rows pick experts as if only this share of them were independent.
    RoutingShare,
    /// How often a layer's norms, sums and conversions move a row of the residual stream.
    RowPasses,
    /// The fixed time of a layer's kernels, however few rows they have.
    LayerUs,
    /// The fixed time that routing adds to a layer.
    ExpertLayerUs,
    /// The fixed time that the projections of latent attention add.
    LatentLayerUs,
    /// The fixed time that quantizing activations in groups adds, as mixtures of experts in fp8 do.
    BlockScaleLayerUs,
    /// The latency of an all-reduce, for each doubling of the ranks.
    AllReduceUs,
    /// The host's time to launch a step with prefill, which runs outside CUDA graphs, as a multiple of the four
    /// `LayerUs` times above, summed over the layers.
    LaunchFactor,
    /// The host's time between steps.
    StepUs,
    /// The time to sample and hand out one token.
    TokenUs,
    /// The time for a request to reach the scheduler, and for its first token to get out.
    RequestUs,
    /// The time that each token of the prompt adds to `RequestUs`.
    PromptTokenUs,
    /// The decode steps that a busy engine adds to `RequestUs`, since it plans steps ahead and hands out tokens later.
    RequestSteps,
}

pub const COUNT: usize = Constant::ALL.len();

impl Constant {
    pub const ALL: [Self; 19] = [
        Self::WeightReadShare,
        Self::CacheReadShare,
        Self::ProductShare,
        Self::ExpertShare,
        Self::AttentionShare,
        Self::LinkShare,
        Self::RoutingShare,
        Self::RowPasses,
        Self::LayerUs,
        Self::ExpertLayerUs,
        Self::LatentLayerUs,
        Self::BlockScaleLayerUs,
        Self::AllReduceUs,
        Self::LaunchFactor,
        Self::StepUs,
        Self::TokenUs,
        Self::RequestUs,
        Self::PromptTokenUs,
        Self::RequestSteps,
    ];

    /// Returns whether this is a share, which is at most 1, so that no fit makes a device faster than its data sheet.
    pub fn is_share(self) -> bool {
        self <= Self::RoutingShare
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<Constant, f64>", into = "BTreeMap<Constant, f64>")]
pub struct Constants([f64; COUNT]);

impl Constants {
    /// A fit for a GPU starts from these values, and keeps those that no measurement bears on.
    pub const GPU_GUESS: Self = Self([
        0.85, 0.8, 0.7, 0.5, 0.5, 0.75, 0.7, 15.0, 40.0, 20.0, 20.0, 10.0, 4.0, 5.0, 300.0, 10.0, 20_000.0, 2.0, 1.5,
    ]);
    /// A fit for flowrig on a CPU starts from these.
    pub const CPU_GUESS: Self = Self([
        0.9, 0.8, 0.75, 0.6, 0.6, 0.75, 0.9, 15.0, 20.0, 10.0, 1.0, 1.0, 20.0, 0.1, 100.0, 50.0, 1000.0, 0.5, 0.01,
    ]);

    /// Maps the constants to a scale without bounds, on which they are fitted: the logarithm, or the logit for a share.
    pub fn to_free(self) -> [f64; COUNT] {
        Constant::ALL.map(|name| (self[name] / if name.is_share() { (1.0 - self[name]).max(1e-3) } else { 1.0 }).ln())
    }

    pub fn from_free(free: [f64; COUNT]) -> Self {
        Self(Constant::ALL.map(|name| {
            let value = free[name as usize].clamp(-20.0, 20.0).exp();
            if name.is_share() { value / (1.0 + value) } else { value }
        }))
    }

    /// Rounds to three digits, which is more than any fit knows.
    pub fn rounded(self) -> Self {
        Self(self.0.map(|value| format!("{value:.2e}").parse().unwrap_or(value)))
    }

    pub(crate) fn seconds(&self, name: Constant) -> f64 {
        self[name] * 1e-6
    }
}

impl Index<Constant> for Constants {
    type Output = f64;

    fn index(&self, name: Constant) -> &f64 {
        &self.0[name as usize]
    }
}

impl IndexMut<Constant> for Constants {
    fn index_mut(&mut self, name: Constant) -> &mut f64 {
        &mut self.0[name as usize]
    }
}

impl From<Constants> for BTreeMap<Constant, f64> {
    fn from(constants: Constants) -> Self {
        Constant::ALL.into_iter().zip(constants.0).collect()
    }
}

impl TryFrom<BTreeMap<Constant, f64>> for Constants {
    type Error = String;

    fn try_from(given: BTreeMap<Constant, f64>) -> Result<Self, String> {
        let mut constants = Self([0.0; COUNT]);
        for name in Constant::ALL {
            let most = if name.is_share() { 1.0 } else { 1e9 };
            constants[name] = *given.get(&name).filter(|value| (1e-9..=most).contains(*value)).ok_or_else(|| {
                format!("the constant {} must be a number above 0 and at most {most}", serde_json::json!(name))
            })?;
        }
        Ok(constants)
    }
}
