//! Decides which steps run as two *nano-batches* (NanoFlow), which are the runner's microbatches side by side on one
//! GPU. One's attention, which is bound by memory, then runs beside the other's products, which are bound by
//! arithmetic. Each reads all weights, so this pays only for some steps on some GPUs, and the tuner has to find them.

mod samples;

use std::io;

use flowrig_program::{Operation, Program};
use flowrig_step::Span;
use serde::{Deserialize, Serialize};

pub(crate) use self::samples::sample_steps;

const VARIABLE: &str = "FLOWRIG_CUDA_NANO_BATCHES";
/// A span of up to so many tokens decodes, or verifies a draft.
const DECODING_TOKENS: usize = 8;
/// A split step must take at most this share of the whole one's time, so that noise does not decide.
const CLEAR_GAIN: f64 = 0.96;

/// Says which steps a GPU runs as two nano-batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NanoBatches {
    Never,
    /// This splits every step with two rows or more, for tests and comparisons.
    Always,
    WhereFaster,
}

impl NanoBatches {
    /// Returns what the environment asks for, or else the default of a GPU that `tunes` or does not.
    pub(crate) fn of_environment(tunes: bool) -> io::Result<Self> {
        match std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) {
            None => Ok(if tunes { Self::WhereFaster } else { Self::Never }),
            Some(text) if text == "0" => Ok(Self::Never),
            Some(text) if text == "1" => Ok(Self::Always),
            Some(text) => Err(io::Error::other(format!("{VARIABLE} must be 0 or 1, not {text:?}"))),
        }
    }
}

/// Says whether an operation reads or writes a cache. These are the ones that run beside the other's products.
pub(crate) fn uses_cache(operation: &Operation) -> bool {
    matches!(operation, Operation::Attend(_) | Operation::Index(_) | Operation::Convolve(_) | Operation::Scan(_))
}

/// Returns the most rows of a second nano-batch, unless the program cannot have one. Ranks split their steps
/// themselves.
pub(crate) fn second_rows(program: &Program, step_tokens: usize) -> Option<usize> {
    let has_exchanges = program.forward.iter().any(|operation| matches!(operation, Operation::Exchange(_)));
    (!has_exchanges && program.forward.iter().any(uses_cache)).then_some(step_tokens.div_ceil(2))
}

/// The multiprocessors that the operations with a cache get, and those that the others get. Most kernels fill a
/// multiprocessor's shared memory, so two run at once only if they leave each other some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shares {
    pub attention: usize,
    pub products: usize,
}

impl Shares {
    /// Returns the divisions that the tuner times. In the last, a kernel only fills the gaps that the other leaves.
    pub fn candidates(all: usize) -> [Self; 3] {
        let dividing =
            |attention: usize| Self { attention: attention.max(1), products: (all - attention.max(1)).max(1) };
        [dividing(all / 4), dividing(all / 2), Self { attention: all, products: all }]
    }
}

/// The size of a step, as far as the gain of a split depends on it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct StepSize {
    pub rows: usize,
    /// The spans that decode have contexts of so many positions together.
    pub positions: usize,
}

impl StepSize {
    pub fn of(spans: &[Span]) -> Self {
        let decoding = spans.iter().filter(|span| span.tokens.len() <= DECODING_TOKENS);
        Self {
            rows: spans.iter().map(|span| span.tokens.len()).sum(),
            positions: decoding.map(|span| span.positions().end).sum(),
        }
    }
}

/// What the tuner has found for one size of step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub size: StepSize,
    pub whole_seconds: f64,
    /// These two belong to the fastest split.
    pub split_seconds: f64,
    pub shares: Shares,
}

impl Timing {
    pub fn gains(&self) -> bool {
        self.split_seconds <= CLEAR_GAIN * self.whole_seconds
    }
}

pub(crate) enum Rule {
    Always(Shares),
    /// The timings are in rising order of their rows.
    Timed(Vec<Timing>),
}

impl Rule {
    /// Returns the shares of a step's nano-batches, or `None` if it stays whole. It is split if the timed sizes on both
    /// sides of it gain, and it has at least half as much attention to hide as the smaller of them.
    pub fn shares(&self, step: StepSize) -> Option<Shares> {
        match self {
            Self::Always(shares) => (step.rows > 1).then_some(*shares),
            Self::Timed(timings) => {
                let below = timings.iter().rfind(|timing| timing.size.rows <= step.rows)?;
                let above = timings.iter().find(|timing| timing.size.rows >= step.rows)?;
                (below.gains() && above.gains() && 2 * step.positions >= below.size.positions).then_some(below.shares)
            }
        }
    }
}

#[test]
fn a_step_is_split_only_between_clear_gains_and_with_enough_attention() {
    let shares = Shares::candidates(132)[0];
    let timing = |(rows, split_seconds)| Timing {
        size: StepSize { rows, positions: 1000 },
        whole_seconds: 1.0,
        split_seconds,
        shares,
    };
    let rule = Rule::Timed([(256, 0.99), (512, 0.9), (1024, 0.9), (2048, 1.1)].map(timing).into());
    let splits = |rows, positions| rule.shares(StepSize { rows, positions }).is_some();
    let rows = [1, 256, 511, 512, 700, 1024, 1025, 2048, 4096];
    assert_eq!(Vec::from_iter(rows.into_iter().filter(|&rows| splits(rows, 500))), [512, 700, 1024]);
    assert!(!splits(700, 499));
}
