//! Whether guesses save more time than their rows take.
//!
//! A right guess saves a request's share of a later step. With few requests that is most of a step, and a row is
//! nearly free. With many, a share is little more than a row, so only sure guesses pay.

use std::collections::HashMap;

use flowrig_scheduler::{Known, RequestId, StepTimes, Work};

use crate::Bounds;

/// Predictions are rough, and a guess that only breaks even makes the stream uneven for nothing.
const CAUTION: f64 = 0.9;

#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub id: RequestId,
    pub position: usize,
    /// That it and the request's guesses before it are right.
    pub chance: f64,
}

pub(crate) struct Worth<'a> {
    times: &'a StepTimes,
    /// The step without guesses.
    work: Work,
    seconds_per_token: f64,
    max_rows: usize,
    max_seconds: f64,
}

impl<'a> Worth<'a> {
    pub fn new(work: Work, drawing: &[Known], times: &'a StepTimes, bounds: Bounds) -> Self {
        let decodes = drawing.iter().map(|known| Work::of_decode(known.tokens.len())).sum();
        Self {
            times,
            work,
            seconds_per_token: CAUTION * times.seconds(decodes) / drawing.len().max(1) as f64,
            max_rows: bounds.tokens,
            max_seconds: bounds.time.map_or(f64::INFINITY, |time| times.safely_within(time)),
        }
    }

    pub fn step_seconds(&self) -> f64 {
        self.times.seconds(self.work)
    }

    /// How long guessing may take before the step misses its target.
    pub fn spare_seconds(&self) -> f64 {
        self.max_seconds - self.step_seconds()
    }

    pub fn spend(&mut self, seconds: f64) {
        self.max_seconds -= seconds;
    }

    /// Sorts the likeliest first. Returns how many of these save the most, and the seconds that they save.
    pub fn best(&self, candidates: &mut [Candidate], max_seconds: f64) -> (usize, f64) {
        candidates.sort_by(|a, b| b.chance.total_cmp(&a.chance).then(a.position.cmp(&b.position)));
        let (mut work, mut tokens, mut best, before) = (self.work, 0.0, (0, 0.0), self.step_seconds());
        for (count, candidate) in (1..).zip(candidates) {
            (work, tokens) = (work + Work::of_guess(candidate.position), tokens + candidate.chance);
            let extra = self.times.seconds(work) - before;
            if work.rows > self.max_rows || extra > max_seconds {
                break;
            }
            let saving = tokens * self.seconds_per_token - extra;
            if saving > best.1 {
                best = (count, saving);
            }
        }
        best
    }

    /// How many of each request's guesses get a row.
    pub fn choose(&self, mut candidates: Vec<Candidate>) -> HashMap<RequestId, usize> {
        let (count, mut counts) = (self.best(&mut candidates, self.spare_seconds()).0, HashMap::new());
        candidates[..count].iter().for_each(|candidate| *counts.entry(candidate.id).or_default() += 1);
        counts
    }
}
