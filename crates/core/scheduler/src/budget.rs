//! What is left of a step while it is planned: tokens, and with a latency target also time.
//!
//! A request is *interactive* if its priority is zero or less, and the latency target protects only such requests.
//! Their decodes always run. Prefills and all other requests share what those decodes leave.

use std::time::Duration;

use crate::sequence::Sequence;
use crate::{StepTimes, Work};

/// Even if that misses the target, a step may take this many times as long as one decode, so that other work
/// progresses.
const LEAST_STRETCH: f64 = 1.25;
/// Even if decodes fill the target, interactive prefills get one row for this many decodes, so that none waits for
/// ever.
const DECODES_PER_OWED_ROW: usize = 8;

/// In a pipeline, a prompt is spread over about this many rounds of the steps in flight.
const ROUNDS_PER_PROMPT: usize = 4;
/// A prefill of fewer rows would not be worth reading the weights for.
const LEAST_PREFILL_ROWS: usize = 32;

/// The share of the waiting work that one step may take. A stage of a pipeline idles whenever a step is longer than its
/// neighbours, so the steps in flight get about equal shares, as in gLLM.
#[derive(Clone, Copy)]
pub(crate) struct Portion {
    pub decodes: usize,
    prefill_rows: usize,
}

impl Portion {
    /// Divides the work that `sequences` have left among `steps` steps in flight.
    pub fn of<'a>(sequences: impl Iterator<Item = &'a Sequence>, steps: usize) -> Self {
        if steps == 1 {
            return Self { decodes: usize::MAX, prefill_rows: usize::MAX };
        }
        let mut decodes = 0_usize;
        let mut prefill_rows = 0;
        for sequence in sequences.filter(|sequence| sequence.status.pause().is_none()) {
            if sequence.is_decoding() || sequence.has_output() && sequence.uncomputed() == 0 {
                decodes += 1;
            } else {
                prefill_rows += sequence.uncomputed();
            }
        }
        let prefill_rows = prefill_rows.div_ceil(steps * ROUNDS_PER_PROMPT).max(LEAST_PREFILL_ROWS);
        Self { decodes: decodes.div_ceil(steps).max(1), prefill_rows }
    }
}

pub(crate) struct Budget<'a> {
    tokens: usize,
    portion: Portion,
    time: Option<TimeBudget<'a>>,
}

struct TimeBudget<'a> {
    times: &'a StepTimes,
    max_seconds: f64,
    /// The work planned so far, and that of all interactive decodes, also those whose turn has not come yet.
    work: Work,
    unplanned_decodes: usize,
    /// The rows that interactive prefills get even beyond the target.
    owed_rows: usize,
    has_decodes: bool,
    /// Whether a sequence has got less than it wanted, in which case those behind it get nothing.
    is_spent: bool,
}

impl<'a> Budget<'a> {
    pub fn new(tokens: usize, portion: Portion) -> Self {
        Self { tokens, portion, time: None }
    }

    /// Adds a latency target. `decodes` is the work of each interactive request that is decoding.
    pub fn with_target(self, times: &'a StepTimes, target: Duration, decodes: &[Work]) -> Self {
        let longest_decode = decodes.iter().map(|&work| times.seconds(work)).fold(0.0, f64::max);
        let least = if times.has_seen_a_small_step() { LEAST_STRETCH * longest_decode } else { 0.0 };
        let time = TimeBudget {
            times,
            max_seconds: times.safely_within(target).max(least),
            work: decodes.iter().copied().sum(),
            unplanned_decodes: decodes.len(),
            owed_rows: decodes.len().div_ceil(DECODES_PER_OWED_ROW),
            has_decodes: !decodes.is_empty(),
            is_spent: false,
        };
        Self { time: Some(time), ..self }
    }

    pub fn has_tokens(&self) -> bool {
        self.tokens > 0
    }

    /// Returns how many tokens `sequence` may compute.
    pub fn offer(&self, sequence: &Sequence) -> usize {
        let portion = match sequence.is_decoding() {
            true if self.portion.decodes == 0 => 0,
            true => usize::MAX,
            false => self.portion.prefill_rows,
        };
        let wanted = sequence.uncomputed().min(self.tokens).min(portion);
        let Some(time) = &self.time else { return wanted };
        if sequence.is_interactive_decode() || sequence.ticket.is_interactive() && !time.has_decodes {
            return wanted;
        }
        if time.is_spent {
            return 0;
        }
        let predictable = time.times.max_predictable_rows().saturating_sub(time.work.rows);
        let wanted = wanted.min(self.tokens.saturating_sub(time.unplanned_decodes));
        let owed = if sequence.ticket.is_interactive() { time.owed_rows } else { 0 };
        // A binary search finds the most tokens that keep the step within the target.
        let mut fitting = wanted.min(owed);
        let mut most = wanted.min(predictable);
        while fitting < most {
            let middle = (fitting + most).div_ceil(2);
            if time.times.seconds(time.work + sequence.work(middle)) <= time.max_seconds {
                fitting = middle;
            } else {
                most = middle - 1;
            }
        }
        fitting
    }

    /// Charges the `tokens` that were offered to `sequence`, before it advances by them.
    pub fn spend(&mut self, sequence: &Sequence, tokens: usize) {
        self.tokens -= tokens;
        if sequence.is_decoding() {
            self.portion.decodes -= tokens.min(1);
        } else {
            self.portion.prefill_rows -= tokens;
        }
        match &mut self.time {
            Some(time) if sequence.is_interactive_decode() => {
                time.unplanned_decodes = time.unplanned_decodes.saturating_sub(1);
            }
            Some(time) => {
                time.is_spent |= tokens < sequence.uncomputed();
                time.owed_rows = time.owed_rows.saturating_sub(tokens);
                if tokens > 0 {
                    time.work = time.work + sequence.work(tokens);
                }
            }
            None => {}
        }
    }
}
