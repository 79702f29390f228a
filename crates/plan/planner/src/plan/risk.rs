//! Finds out whether the cost model's error could make a plan miss its target.
//!
//! Slower steps also make queues longer, so adding the error to a predicted latency would say too little. The plan is
//! simulated again instead, with steps that take longer by the error in TPOT. The error in TTFT is mostly not one of
//! speed, so the predicted TTFT must also leave room for that.

use super::Question;
use super::sizing::{Trial, first_passing};
use crate::{Deployment, Prediction, Target};

/// What becomes of a plan, at the traffic that was asked for, if the prediction errs on the fast side.
pub struct Risk {
    /// These are the latencies at the target's percentile with the expected (median) error, in seconds.
    pub ttft: f64,
    pub tpot: f64,
    pub misses_at_median: bool,
    /// Whether the target is missed with the error that one case in ten exceeds.
    pub misses_at_p90: bool,
    /// If the expected error misses the target, this has the fewest of the same replicas that were found to meet it.
    pub cover: Option<Deployment>,
}

impl Question<'_> {
    pub(super) fn risk(&self, plan: &Prediction, trial: &Trial) -> Risk {
        let [median_tpot, p90_tpot] = plan.confidence.errors.tpot.map(|error| 1.0 + error);
        let [median_ttft, p90_ttft] = plan.confidence.errors.ttft.map(|error| 1.0 + error);
        let exact = trial.without_spare();
        let holds = |deployment: &Deployment, tpot_factor: f64, ttft_factor: f64| {
            let sooner = Target { ttft: self.target.ttft / ttft_factor, ..self.target };
            exact.passes(&deployment.slowed(tpot_factor)) && exact.with_target(sooner).passes(deployment)
        };
        let slowed = self.predict(&plan.deployment.slowed(median_tpot));
        let ttft = slowed.ttft.at(self.target.share).max(median_ttft * plan.ttft.at(self.target.share));
        let tpot = slowed.tpot.at(self.target.share);
        let misses_at_median = ttft > self.target.ttft || tpot > self.target.tpot;
        let misses_at_p90 = misses_at_median || !holds(&plan.deployment, p90_tpot, p90_ttft);
        let larger = if misses_at_median { trial.enlargements(&plan.deployment) } else { Vec::new() };
        let first = first_passing(larger.len(), 0, |size| holds(&larger[size], median_tpot, median_ttft));
        Risk { ttft, tpot, misses_at_median, misses_at_p90, cover: larger.into_iter().nth(first) }
    }
}
