//! The operations of models that have several residual streams. A row holds its streams one after the other.

use crate::ids::BufferId;
use crate::operation::{Columns, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StreamOperation {
    Mix(Mix),
    Inject(Inject),
    Compare(Compare),
}

/// Multiplies each column of `streams` by the sigmoid of the same column of `gates`, and sums the streams in their
/// order. With a single stream that is also the gates, this is SiLU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mix {
    /// A row starts with `count` streams, each as wide as `output`. Further columns may follow.
    pub streams: BufferId,
    pub count: usize,
    /// This is as wide as `streams`, and may be the same buffer.
    pub gates: BufferId,
    pub output: BufferId,
}

/// Stores `input` in each stream of `output`, times a weight that follows from the stream's score.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inject {
    /// These columns reach to the end of their buffer, and are as many as a stream has.
    pub input: Columns,
    /// There is a score for each stream. Without scores, each weight is one.
    pub scores: Option<(Columns, Weighting)>,
    pub output: BufferId,
    pub store: Store,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Weighting {
    /// The weight is twice the sigmoid of the score.
    Doubled,
    /// The weight is the sigmoid of `sign(score) * sqrt(max(abs(score), Weighting::LEAST_SCORE))`.
    Rooted,
}

impl Weighting {
    pub const LEAST_SCORE: f32 = 1e-6;

    /// Returns a stream's weight. This is the plain definition, which GPUs implement in their own ways.
    pub fn weight(self, score: f32) -> f32 {
        let sigmoid = |value: f32| 1.0 / (1.0 + (-value).exp());
        match self {
            Self::Doubled => 2.0 * sigmoid(score),
            Self::Rooted if score == 0.0 => 0.5,
            Self::Rooted => sigmoid(score.signum() * score.abs().max(Self::LEAST_SCORE).sqrt()),
        }
    }
}

/// Computes the dot product of each stream of `queries` with the same stream of `keys`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Compare {
    pub queries: BufferId,
    /// A row starts with the streams. Further columns may follow.
    pub keys: BufferId,
    /// This has a column for each stream.
    pub output: BufferId,
}

impl StreamOperation {
    /// Returns the buffer that the operation writes, and how.
    pub fn output(self) -> (BufferId, Store) {
        match self {
            Self::Mix(Mix { output, .. }) | Self::Compare(Compare { output, .. }) => (output, Store::Overwrite),
            Self::Inject(Inject { output, store, .. }) => (output, store),
        }
    }
}
