//! Keeps the best solution so far, and knows what another must cost to beat it.

use super::assignment::Assignment;
use super::linear_program::LinearProgram;
use super::problem::Solution;

/// A saving of less than this part of the cost is too small for the bounds to show.
const PRECISION: f64 = 1e-7;

pub struct Best {
    pub solution: Option<Solution>,
    /// The most that a better solution can cost.
    pub cutoff: f64,
    cost_step: f64,
}

impl Best {
    pub fn new(program: &LinearProgram) -> Self {
        Self { solution: None, cutoff: f64::MAX, cost_step: cost_step(program) }
    }

    /// Keeps the assignment if it is better, and returns whether it was.
    pub fn offer(&mut self, assignment: &Assignment) -> bool {
        let cost = assignment.cost();
        let Some(solution) = (cost <= self.cutoff).then(|| assignment.solution()).flatten() else { return false };
        self.cutoff = (cost - (0.99 * self.cost_step).max(PRECISION * cost)).next_down();
        self.solution = Some(solution);
        true
    }
}

/// Returns the largest amount that every cost is a multiple of, or 0 if they have more than six decimals.
fn cost_step(program: &LinearProgram) -> f64 {
    let mut step = 0;
    for kind in &program.problem.kinds {
        let millionths = kind.cost * 1e6;
        if (millionths - millionths.round()).abs() > 1e-14 * millionths || millionths > 1e13 {
            return 0.0;
        }
        let mut rest = millionths.round() as u64;
        while rest > 0 {
            (step, rest) = (rest, step % rest);
        }
    }
    step as f64 / 1e6
}
