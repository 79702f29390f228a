//! Estimates, without a simulation, the rate that a replica sustains if requests arrive evenly. Bursts only lower that
//! rate, so the estimate serves to rank setups and to bound their cost.

use super::traffic::MeanRequest;
use crate::batch::Batch;
use crate::{Replica, Target};

const HALVINGS: usize = 24;

/// A replica does both phases of a request, or one of them in split serving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duty {
    Both,
    Prefill,
    Decode,
}

/// The reasons why even an idle replica misses the target, each with the best that it can do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Shortfall {
    CacheTokens(usize),
    Tpot(f64),
    Ttft(f64),
}

/// Returns the largest value up to `most` that passes, by bisection. All values below one that passes must pass too.
pub(super) fn largest(most: f64, passes: impl Fn(f64) -> bool) -> f64 {
    let halve = |(low, high): (f64, f64), _| {
        let middle = (low * high).sqrt();
        if passes(middle) { (middle, high) } else { (low, middle) }
    };
    (0..HALVINGS).fold((most * 1e-9, most), halve).0
}

impl Replica {
    /// Returns the time of a step with this many decoding streams and rows of prefill.
    pub(super) fn step_seconds(&self, mean: &MeanRequest, streams: f64, prefill_rows: f64) -> f64 {
        self.seconds(&(mean.decode * streams + part_of(&mean.prompt, prefill_rows)))
    }

    fn lone_ttft(&self, mean: &MeanRequest) -> f64 {
        let Batch { rows, .. } = mean.long_prompt;
        let stages = self.setup.steps_in_flight() as f64;
        let steps =
            (rows / self.setup.scheduled_tokens() as f64).ceil().max(if stages > 1.0 { 2.0 * stages } else { 1.0 });
        let step = self.seconds(&part_of(&mean.long_prompt, (rows / steps).max(1.0)));
        Self::delay(&self.constants, mean.long_prompt_tokens as f64, 0.0) + step * (1.0 + (steps - 1.0) / stages)
    }

    /// Returns the most requests a second for which the mean step keeps the target.
    pub(super) fn sustains(&self, mean: &MeanRequest, target: &Target, duty: Duty) -> Result<f64, Shortfall> {
        let stages = self.setup.steps_in_flight() as f64;
        let step_tokens = self.setup.scheduled_tokens() as f64;
        let steps = if duty == Duty::Prefill { 0.0 } else { mean.steps };
        let prefill_rows = if duty == Duty::Decode { 1.0 } else { mean.prompt.rows };
        if self.max_sequence_len() < mean.longest {
            return Err(Shortfall::CacheTokens(self.max_sequence_len()));
        }
        if steps > 0.0 && self.seconds(&mean.decode) > target.tpot {
            return Err(Shortfall::Tpot(self.seconds(&mean.decode)));
        }
        if duty != Duty::Decode && self.lone_ttft(mean) > target.ttft {
            return Err(Shortfall::Ttft(self.lone_ttft(mean)));
        }
        // Prompts are not spread evenly over the steps, so only a share of the steps have prefill rows.
        let mean_step = |requests: f64| {
            let streams = (requests * steps).max(steps.min(1.0));
            let with_prompts = (requests * (prefill_rows / step_tokens).max(1.0)).min(1.0);
            with_prompts * self.step_seconds(mean, streams, requests * prefill_rows / with_prompts)
                + (1.0 - with_prompts) * self.step_seconds(mean, streams, 0.0)
        };
        let held = self.cache_bytes / self.cost.sequence_bytes(mean.decode.attention[0].reads.max(1.0));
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
