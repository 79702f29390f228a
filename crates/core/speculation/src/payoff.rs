//! Whether draft tokens save more time than their rows take.
//!
//! An accepted draft token saves its request's share of a later step. With few requests that is most of a step, and a
//! row is nearly free. With many, a share is little more than a row, so only likely draft tokens pay.

use std::collections::HashMap;
use std::time::Duration;

use flowrig_scheduler::{Capacity, RequestId, SequenceView, StepTimes, Work};

use crate::acceptance::{AcceptanceRates, DraftToken};

/// Savings are discounted by this, since predictions are rough and breaking even makes the output uneven for nothing.
const CAUTION: f64 = 0.9;

/// A draft token that might get a row.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub request: RequestId,
    pub position: usize,
    /// The chance that this and the request's draft tokens before it are accepted.
    pub chance: f64,
}

/// Returns a candidate for each draft token of each sequence.
pub(crate) fn candidates(
    sequences: &[SequenceView],
    drafts: &[Vec<DraftToken>],
    rates: &AcceptanceRates,
) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for (sequence, drafts) in sequences.iter().zip(drafts) {
        let positions = (sequence.tokens.len()..).zip(rates.chances(drafts));
        candidates.extend(positions.map(|(position, chance)| Candidate { request: sequence.id, position, chance }));
    }
    candidates
}

/// Returns the time that an accepted draft token saves, if a step without any has the work of these `decodes`.
pub(crate) fn seconds_per_token(decodes: Work, times: &StepTimes, capacity: &Capacity) -> f64 {
    // A model with states computes an accepted draft token again in the next step.
    let replay = Work { rows: usize::from(capacity.states > 0), ..Work::default() };
    let replay_seconds = times.seconds(decodes + replay) - times.seconds(decodes);
    CAUTION * times.seconds(decodes) / decodes.rows.max(1) as f64 - replay_seconds
}

/// The costs and savings of adding draft tokens to one step of the target model.
pub(crate) struct Payoff<'a> {
    times: &'a StepTimes,
    /// The step's work without draft tokens.
    pub work: Work,
    /// The time that an accepted draft token saves.
    pub seconds_per_token: f64,
    max_rows: usize,
    max_seconds: f64,
}

impl<'a> Payoff<'a> {
    pub fn new(
        work: Work,
        sampling: &[SequenceView],
        times: &'a StepTimes,
        capacity: &Capacity,
        step_target: Option<Duration>,
    ) -> Self {
        let decodes: Work = sampling.iter().map(|sequence| Work::of_decode(sequence.tokens.len())).sum();
        Self {
            times,
            work,
            seconds_per_token: seconds_per_token(decodes, times, capacity),
            max_rows: capacity.max_step_tokens,
            max_seconds: step_target.map_or(f64::INFINITY, |time| times.safely_within(time)),
        }
    }

    pub fn step_seconds(&self) -> f64 {
        self.times.seconds(self.work)
    }

    /// Returns how long drafting and the extra rows may take before the step misses its latency target.
    pub fn spare_seconds(&self) -> f64 {
        self.max_seconds - self.step_seconds()
    }

    /// Charges the time that drafting has taken.
    pub fn spend(&mut self, seconds: f64) {
        self.max_seconds -= seconds;
    }

    /// Sorts the likeliest candidates first. Returns how many of these save the most while adding at most `max_seconds`
    /// to the step, and the seconds that they save.
    pub fn best(&self, candidates: &mut [Candidate], max_seconds: f64) -> (usize, f64) {
        candidates.sort_by(|a, b| b.chance.total_cmp(&a.chance).then(a.position.cmp(&b.position)));
        let plain_seconds = self.step_seconds();
        let mut work = self.work;
        let mut expected_tokens = 0.0;
        let mut best = (0, 0.0);
        for (count, candidate) in (1..).zip(candidates) {
            work = work + Work::of_draft(candidate.position);
            expected_tokens += candidate.chance;
            let extra = self.times.seconds(work) - plain_seconds;
            if work.rows + work.encoded > self.max_rows || extra > max_seconds {
                break;
            }
            let saving = expected_tokens * self.seconds_per_token - extra;
            if saving > best.1 {
                best = (count, saving);
            }
        }
        best
    }

    /// Returns how many of each request's draft tokens get a row.
    pub fn choose(&self, mut candidates: Vec<Candidate>) -> HashMap<RequestId, usize> {
        let (count, _) = self.best(&mut candidates, self.spare_seconds());
        let mut counts = HashMap::new();
        candidates[..count].iter().for_each(|candidate| *counts.entry(candidate.request).or_default() += 1);
        counts
    }
}
