//! What a replica sustains if requests arrive evenly. Bursts only make it less, so this ranks setups and bounds their cost.

use super::traffic::Lengths;
use crate::batch::Batch;
use crate::{Replica, Target};

const HALVINGS: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duty {
    Both,
    Prefill,
    Decode,
}

/// Why a replica misses the target however little it has to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Shortfall {
    CacheTokens(usize),
    Tpot(f64),
    Ttft(f64),
}

/// The largest value up to `most` that passes a test which all smaller ones pass.
pub(super) fn largest(most: f64, passes: impl Fn(f64) -> bool) -> f64 {
    let halve = |(low, high): (f64, f64), _| {
        let middle = (low * high).sqrt();
        if passes(middle) { (middle, high) } else { (low, middle) }
    };
    (0..HALVINGS).fold((most * 1e-9, most), halve).0
}

impl Replica {
    /// Of a step with so many streams and rows of prompts.
    pub(super) fn step_seconds(&self, lengths: &Lengths, streams: f64, prefill_rows: f64) -> f64 {
        self.seconds(&(lengths.stream * streams + part_of(&lengths.prompt, prefill_rows)))
    }

    fn lone_ttft(&self, lengths: &Lengths) -> f64 {
        let Batch { rows, .. } = lengths.long_prompt;
        let stages = self.setup.steps_in_flight() as f64;
        let steps =
            (rows / self.setup.scheduled_tokens() as f64).ceil().max(if stages > 1.0 { 2.0 * stages } else { 1.0 });
        let step = self.seconds(&part_of(&lengths.long_prompt, (rows / steps).max(1.0)));
        Self::delay(&self.constants, lengths.long_prompt_tokens as f64, 0.0) + step * (1.0 + (steps - 1.0) / stages)
    }

    /// Requests a second.
    pub(super) fn sustains(&self, lengths: &Lengths, target: &Target, duty: Duty) -> Result<f64, Shortfall> {
        let (stages, step_tokens) = (self.setup.steps_in_flight() as f64, self.setup.scheduled_tokens() as f64);
        let steps = if duty == Duty::Prefill { 0.0 } else { lengths.steps };
        let prefill_rows = if duty == Duty::Decode { 1.0 } else { lengths.prompt.rows };
        if self.max_sequence_len() < lengths.longest {
            return Err(Shortfall::CacheTokens(self.max_sequence_len()));
        }
        if steps > 0.0 && self.seconds(&lengths.stream) > target.tpot {
            return Err(Shortfall::Tpot(self.seconds(&lengths.stream)));
        }
        if duty != Duty::Decode && self.lone_ttft(lengths) > target.ttft {
            return Err(Shortfall::Ttft(self.lone_ttft(lengths)));
        }
        // Prompts come whole, so only some steps have rows of one.
        let mean_step = |requests: f64| {
            let streams = (requests * steps).max(steps.min(1.0));
            let with_prompts = (requests * (prefill_rows / step_tokens).max(1.0)).min(1.0);
            with_prompts * self.step_seconds(lengths, streams, requests * prefill_rows / with_prompts)
                + (1.0 - with_prompts) * self.step_seconds(lengths, streams, 0.0)
        };
        let held = self.cache_bytes / self.cost.sequence_bytes(lengths.stream.attention[0].reads.max(1.0));
        let places = held.max(1.0).min(self.setup.max_running as f64) / stages;
        let requests_per_step =
            largest((step_tokens / (prefill_rows + steps)).min(places / steps.max(1.0)), |requests| {
                mean_step(requests) <= if steps > 0.0 { target.tpot } else { target.ttft }
            });
        Ok(stages * requests_per_step / mean_step(requests_per_step))
    }
}

fn part_of(prompt: &Batch, rows: f64) -> Batch {
    *prompt * (rows / prompt.rows)
}
