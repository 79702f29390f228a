//! How long the host waits for a learned drafter's rounds.

use std::collections::HashMap;

/// An estimate rises by at most this factor with each round.
const MAX_RISE: f64 = 1.03;

/// Has the least time that recent rounds of each shape took. A mean would not do: after one round that was interrupted,
/// no other would seem to pay, and so none would correct it.
#[derive(Default)]
pub(super) struct RoundTimes(HashMap<(bool, u32), Option<f64>>);

/// The first round only runs the head, and so is shorter than the others.
fn shape(depth: usize, rows: usize) -> (bool, u32) {
    (depth == 0, (rows * rows).max(1).ilog2())
}

impl RoundTimes {
    /// Predicts the time of a round. That is zero for a shape that has not been seen twice, so that it gets tried.
    pub fn seconds(&self, depth: usize, rows: usize) -> f64 {
        self.0.get(&shape(depth, rows)).copied().flatten().unwrap_or(0.0)
    }

    pub fn observe(&mut self, depth: usize, rows: usize, seconds: f64) {
        // The first round of a shape touches memory for the first time, so it is left out.
        let update =
            |estimate: &mut Option<f64>| *estimate = Some(estimate.map_or(seconds, |old| seconds.min(old * MAX_RISE)));
        self.0.entry(shape(depth, rows)).and_modify(update).or_default();
    }
}
