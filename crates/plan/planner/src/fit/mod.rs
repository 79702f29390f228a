//! Fits the cost model's constants to measurements, for `flowrig bench` and for the tool that writes the built-in ones.

mod calibrate;
mod probe;

pub use calibrate::{Measured, calibrate};
use faer::linalg::solvers::Solve;
use faer::{Mat, Side};
pub use probe::{Figure, Probe};

use crate::Constants;
pub use crate::constants::COUNT;
pub use crate::fitted::{Errors, Evidence, Fitted, Range};

/// A relative error counts by its square up to about this, and less and less beyond, since measurements have outliers.
const TYPICAL_ERROR: f64 = 0.08;
/// Gradients are taken by finite differences of this size.
const DIFFERENCE: f64 = 1e-4;
const MAX_ROUNDS: usize = 40;
/// The fit ends when a round lowers the loss by less than this share.
const ENOUGH_GAIN: f64 = 2e-4;

/// One measured time, with the [`Probe`] that predicts it from the constants.
pub struct Observation<'a> {
    pub probe: &'a Probe,
    pub seconds: f64,
    pub weight: f64,
    /// The constants for this observation are the prior ones, moved by each of the factors with these indices.
    pub factors: &'a [usize],
}

/// An offset for every constant, on the scale of [`Constants::to_free`].
pub type Factor = [f64; COUNT];

pub fn constants_with(prior: &Constants, factors: impl Iterator<Item = Factor>) -> Constants {
    Constants::from_free(factors.fold(prior.to_free(), |sum, factor| std::array::from_fn(|at| sum[at] + factor[at])))
}

pub struct Problem<'a> {
    pub prior: Constants,
    /// These say how far each factor is expected to move each constant. A spread of zero holds the constant still.
    pub spreads: &'a [Factor],
    pub observations: &'a [Observation<'a>],
}

impl Observation<'_> {
    fn error(&self, constants: &Constants) -> f64 {
        (self.probe.seconds(constants) / self.seconds).ln() / TYPICAL_ERROR
    }
}

impl Problem<'_> {
    /// Scales `moves`, which are in units of the spreads, to factors.
    fn factors(&self, moves: &[f64]) -> Vec<Factor> {
        let factor = |(spreads, moves): (&Factor, &[f64])| std::array::from_fn(|at| spreads[at] * moves[at]);
        self.spreads.iter().zip(moves.chunks(COUNT)).map(factor).collect()
    }

    fn constants(&self, observation: &Observation, factors: &[Factor]) -> Constants {
        constants_with(&self.prior, observation.factors.iter().map(|&factor| factors[factor]))
    }

    /// Returns the Cauchy loss of the errors, plus a normal prior on the moves.
    fn loss(&self, moves: &[f64]) -> f64 {
        let factors = self.factors(moves);
        let loss = |one: &Observation| one.weight * one.error(&self.constants(one, &factors)).powi(2).ln_1p();
        self.observations.iter().map(loss).sum::<f64>() + moves.iter().map(|step| step * step).sum::<f64>()
    }

    /// Returns the Gauss-Newton matrix and gradient, reweighted so that squared errors stand in for the Cauchy loss.
    fn normal_equations(&self, moves: &[f64]) -> (Mat<f64>, Mat<f64>) {
        let factors = self.factors(moves);
        let mut curvature = Mat::identity(moves.len(), moves.len());
        let mut slope = Mat::from_fn(moves.len(), 1, |at, _| moves[at]);
        for observation in self.observations {
            let constants = self.constants(observation, &factors);
            let error = observation.error(&constants);
            let free = constants.to_free();
            let gradient: Factor = std::array::from_fn(|at| {
                let mut moved = constants;
                let mut nudged = free;
                nudged[at] += DIFFERENCE;
                moved[crate::Constant::ALL[at]] = Constants::from_free(nudged)[crate::Constant::ALL[at]];
                (observation.error(&moved) - error) / DIFFERENCE
            });
            let terms = observation.factors.iter().flat_map(|&factor| {
                (0..COUNT).map(move |at| (factor * COUNT + at, gradient[at] * self.spreads[factor][at]))
            });
            let terms = Vec::from_iter(terms.filter(|&(_, term)| term != 0.0));
            let weight = observation.weight / (1.0 + error * error);
            for &(column, term) in &terms {
                slope[(column, 0)] += weight * term * error;
                terms.iter().for_each(|&(row, other)| curvature[(row, column)] += weight * term * other);
            }
        }
        (curvature, slope)
    }

    pub fn solve(&self) -> Vec<Factor> {
        let mut moves = vec![0.0; self.spreads.len() * COUNT];
        let mut loss = self.loss(&moves);
        for _ in 0..MAX_ROUNDS {
            let (curvature, slope) = self.normal_equations(&moves);
            let Ok(triangles) = curvature.llt(Side::Lower) else { break };
            let step = triangles.solve(&slope);
            // Several step lengths are tried, since reweighting makes a step too short, and nonlinearity may make it
            // too long.
            let tries = [2.0, 1.0, 0.3, 0.05].into_iter().map(|length| {
                let next = Vec::from_iter(moves.iter().enumerate().map(|(at, was)| was - length * step[(at, 0)]));
                (self.loss(&next), next)
            });
            let best = tries.min_by(|one, other| one.0.total_cmp(&other.0));
            let Some((next_loss, next)) = best.filter(|(next, _)| *next < loss * (1.0 - ENOUGH_GAIN)) else { break };
            (loss, moves) = (next_loss, next);
        }
        self.factors(&moves)
    }
}
