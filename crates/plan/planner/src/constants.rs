//! The few numbers of the cost model that no data sheet gives.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constant {
    /// Of the memory's bandwidth, in reading weights.
    WeightReadShare,
    /// The same for the KV cache.
    CacheReadShare,
    /// Of the peak operations, in products with weights.
    ProductShare,
    /// The same for experts, whose rows are scattered.
    ExpertShare,
    /// The same for attention, at 16 bits.
    AttentionShare,
    /// Of the link's bandwidth, in an all-reduce.
    LinkShare,
    /// Rows pick experts as if only this share of them were independent.
    RoutingShare,
    /// How often a layer's norms, sums and conversions move a row of the residual stream.
    RowPasses,
    /// What a layer's kernels take however little they do.
    LayerUs,
    /// What routing adds to that.
    ExpertLayerUs,
    /// What the projections of latent attention add.
    LatentLayerUs,
    /// What it adds to quantize activations in blocks, as mixtures of experts in fp8 do.
    BlockScaleLayerUs,
    /// The latency of an all-reduce, for each doubling of the ranks.
    AllReduceUs,
    /// The host takes this many times those four to launch the kernels of a step with prompts, which is in no graph.
    LaunchFactor,
    /// The host's time between steps.
    StepUs,
    /// Drawing and handing out one token.
    TokenUs,
    /// A request's way in, and its first token's way out.
    RequestUs,
    /// What each token of the prompt adds to that.
    PromptTokenUs,
    /// How many steps without prompts it adds on a busy engine, since steps are planned ahead and their tokens are handed out later.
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

    /// No fit can then make a device faster than its data sheet.
    pub fn is_share(self) -> bool {
        self <= Self::RoutingShare
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<Constant, f64>", into = "BTreeMap<Constant, f64>")]
pub struct Constants([f64; COUNT]);

impl Constants {
    /// Where fits start, and what they keep of a constant that no measurement shows.
    pub const GPU_GUESS: Self = Self([
        0.85, 0.8, 0.7, 0.5, 0.5, 0.75, 0.7, 15.0, 40.0, 20.0, 20.0, 10.0, 4.0, 5.0, 300.0, 10.0, 20_000.0, 2.0, 1.5,
    ]);
    /// The same for flowrig on a CPU.
    pub const CPU_GUESS: Self = Self([
        0.9, 0.8, 0.75, 0.6, 0.6, 0.75, 0.9, 15.0, 20.0, 10.0, 1.0, 1.0, 20.0, 0.1, 100.0, 50.0, 1000.0, 0.5, 0.01,
    ]);

    /// On a scale where each may take any value: the logarithm, or for a share that of its odds.
    pub fn to_free(self) -> [f64; COUNT] {
        Constant::ALL.map(|name| (self[name] / if name.is_share() { (1.0 - self[name]).max(1e-3) } else { 1.0 }).ln())
    }

    pub fn from_free(free: [f64; COUNT]) -> Self {
        Self(Constant::ALL.map(|name| {
            let value = free[name as usize].clamp(-20.0, 20.0).exp();
            if name.is_share() { value / (1.0 + value) } else { value }
        }))
    }

    /// To three digits, which is more than any fit knows.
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
