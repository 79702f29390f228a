//! What is left of a step while it is planned: tokens, and with a latency target also time.
//!
//! A request is *interactive* if its priority is zero or less, and the latency target protects only such requests.
//! Their decodes always run. Prefills and all other requests share what those decodes leave.

use std::time::Duration;

use crate::sequence::Sequence;
use crate::{RequestId, StepTimes, Work};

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
    /// More tokens, which only this request may use.
    kept: Option<(RequestId, usize)>,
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
    /// The same for the work of the image encoder.
    owed_encoding: usize,
    has_decodes: bool,
    /// Whether a sequence has got less than it wanted, in which case those behind it get nothing.
    is_spent: bool,
}

impl<'a> Budget<'a> {
    pub fn new(tokens: usize, portion: Portion) -> Self {
        Self { tokens, kept: None, portion, time: None }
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
            owed_encoding: decodes.len().div_ceil(DECODES_PER_OWED_ROW),
            has_decodes: !decodes.is_empty(),
            is_spent: false,
        };
        Self { time: Some(time), ..self }
    }

    pub fn has_tokens(&self) -> bool {
        self.tokens > 0 || self.kept.is_some()
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn has_target(&self) -> bool {
        self.time.is_some()
    }

    /// Sets tokens aside for one request, before any are spent.
    pub fn keep(&mut self, id: RequestId, tokens: usize) {
        if tokens <= self.tokens {
            self.tokens -= tokens;
            self.kept = Some((id, tokens));
        }
    }

    /// Makes the tokens available that were set aside for this request. Returns whether there were any.
    pub fn release_kept(&mut self, id: RequestId) -> bool {
        self.kept.take_if(|(owner, _)| *owner == id).map(|(_, tokens)| self.tokens += tokens).is_some()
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
        let fits = |tokens| time.times.seconds(time.work + sequence.work(tokens)) <= time.max_seconds;
        most_that_fit(wanted.min(owed), wanted.min(predictable), fits)
    }

    /// Takes at most `wanted` units of work for the image encoder, and at most `share` of the time that is left.
    pub fn take_for_encoder(&mut self, wanted: usize, share: f64, is_interactive: bool) -> usize {
        let mut units = wanted.min(self.tokens);
        if let Some(time) = &mut self.time {
            if time.has_decodes || !is_interactive {
                let spare = time.max_seconds - time.times.seconds(time.work);
                let max_seconds = time.max_seconds - (1.0 - share) * spare.max(0.0);
                let fits = |encoded| time.times.seconds(time.work + Work { encoded, ..Work::default() }) <= max_seconds;
                let owed = if is_interactive { time.owed_encoding } else { 0 };
                let predictable = time.times.max_predictable_encoding().saturating_sub(time.work.encoded);
                units = most_that_fit(units.min(owed), units.min(predictable), fits);
            }
            time.owed_encoding = time.owed_encoding.saturating_sub(units);
            time.work.encoded += units;
        }
        self.tokens -= units;
        units
    }

    /// Charges `tokens` of those that `sequence` has `wanted`, before it advances by them.
    pub fn spend(&mut self, sequence: &Sequence, tokens: usize, wanted: usize) {
        self.tokens -= tokens;
        if sequence.is_decoding() {
            self.portion.decodes -= tokens.min(1);
        } else {
            self.portion.prefill_rows = self.portion.prefill_rows.saturating_sub(tokens);
        }
        match &mut self.time {
            Some(time) if sequence.is_interactive_decode() => {
                time.unplanned_decodes = time.unplanned_decodes.saturating_sub(1);
            }
            Some(time) => {
                time.is_spent |= tokens < wanted;
                time.owed_rows = time.owed_rows.saturating_sub(tokens);
                if tokens > 0 {
                    time.work = time.work + sequence.work(tokens);
                }
            }
            None => {}
        }
    }
}

/// Finds by a binary search the largest amount up to `most` that `fits`, but returns at least `least`.
fn most_that_fit(mut least: usize, mut most: usize, fits: impl Fn(usize) -> bool) -> usize {
    while least < most {
        let middle = (least + most).div_ceil(2);
        if fits(middle) {
            least = middle;
        } else {
            most = middle - 1;
        }
    }
    least
}
