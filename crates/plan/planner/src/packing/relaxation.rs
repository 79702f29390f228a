//! Solves the linear relaxation, in which counts and slices may be fractions, by the dual simplex method.
//! [`super::linear_program`] defines the variables and their terms.
//!
//! Every variable has two bounds, so any basis will do to start from, and any prices give a true lower bound. A solve
//! that stalls or is cut short therefore only gives a weaker bound.

use super::basis::{Basis, Prices};
use super::linear_program::{Bounds, LinearProgram};

/// How far outside its bounds a variable may be.
const TOLERANCE: f64 = 1e-9;
/// The part of its instances' cost that a slice is charged on top. Where the counts have room to spare, this prefers
/// the assignment that leaves the most, and breaks the ties on which the method would stall.
const NUDGE: f64 = 1e-8;

pub struct Relaxation<'a> {
    program: &'a LinearProgram<'a>,
    costs: Vec<f64>,
    nudged_costs: Vec<f64>,
    pub basis: Basis,
    /// The value of each variable after a solve, within its bounds.
    pub values: Vec<f64>,
    /// The steps of work so far.
    pub work: u64,
}

impl<'a> Relaxation<'a> {
    pub fn new(program: &'a LinearProgram) -> Self {
        let kinds = &program.problem.kinds;
        let mut costs = vec![0.0; program.bounds.len()];
        kinds.iter().enumerate().for_each(|(index, kind)| costs[program.count(index)] = kind.cost);
        let least_cost = kinds.iter().map(|kind| kind.cost).filter(|&cost| cost > 0.0).reduce(f64::min).unwrap_or(1.0);
        let mut nudged_costs = costs.clone();
        for (index, route) in program.routes.iter().enumerate() {
            // Without a jitter, kinds that are alike would still tie.
            let jitter = 1.0 + 1e-3 * (index as f64).sin();
            nudged_costs[index] = NUDGE * jitter * route.load * kinds[route.kind].cost.max(least_cost);
        }
        let values = vec![0.0; costs.len()];
        Self { program, costs, nudged_costs, basis: Basis::cheapest(program), values, work: 0 }
    }

    /// Returns a lower bound on the cost within `bounds`. It stops early once that passes `cutoff`, or work passes
    /// `effort`.
    pub fn solve(&mut self, bounds: &[Bounds], cutoff: f64, effort: u64) -> f64 {
        let program = self.program;
        let most_pivots = 10 * (program.rows() + program.buckets.len());
        let mut pivots = 0;
        let prices = loop {
            self.work += self.work_of_pivot();
            let Some(inverse) = self.basis.invert(program) else {
                self.basis = Basis::cheapest(program);
                pivots = most_pivots;
                continue;
            };
            let prices = inverse.prices(|variable| self.nudged_costs[variable]);
            if pivots == 0 {
                for (variable, (value, bounds)) in self.values.iter_mut().zip(bounds).enumerate() {
                    let pays = self.nudged_costs[variable] < prices.worth(program, variable);
                    *value = if pays { bounds.high } else { bounds.low };
                }
            }
            inverse.balance(&mut self.values);
            if pivots == most_pivots || self.work > effort || self.cost() > cutoff * (1.0 + 100.0 * NUDGE) {
                break prices;
            }
            let Some(leaving) = self.furthest_out(bounds) else { break prices };
            let direction = if self.values[leaving] < bounds[leaving].low { -1.0 } else { 1.0 };
            let effects = inverse.prices(|variable| if variable == leaving { direction } else { 0.0 });
            let Some(entering) = self.entering(&prices, &effects, bounds) else {
                // Farkas's lemma tells a program without a solution from a rounding error.
                if effects.lower_bound(program, bounds, |_| 0.0) > 0.0 {
                    return f64::INFINITY;
                }
                break prices;
            };
            self.values[leaving] = bounds[leaving].nearest(self.values[leaving]);
            self.basis.exchange(program, leaving, entering);
            pivots += 1;
        };
        self.values.iter_mut().zip(bounds).for_each(|(value, bounds)| *value = bounds.nearest(*value));
        prices.lower_bound(program, bounds, |variable| self.costs[variable])
    }

    /// Returns the work that one pivot counts as. The formula was fitted to measured times, so that a given effort
    /// takes about as long on any size of problem.
    fn work_of_pivot(&self) -> u64 {
        let rows = self.program.rows() as u64;
        (self.values.len() + 2 * self.program.buckets.len()) as u64 + 15 * rows + rows.saturating_pow(3) / 16 + 50
    }

    fn cost(&self) -> f64 {
        (0..self.program.kinds()).map(|kind| self.program.cost(kind) * self.values[self.program.count(kind)]).sum()
    }

    /// Returns the basic variable that is furthest outside its bounds, measured in instances.
    fn furthest_out(&self, bounds: &[Bounds]) -> Option<usize> {
        let outside = self.basis.variables().filter_map(|variable| {
            let value = self.values[variable];
            let Bounds { low, high } = bounds[variable];
            let distance = (low - value).max(value - high);
            (distance > TOLERANCE)
                .then(|| (variable, distance * self.program.routes.get(variable).map_or(1.0, |route| route.load)))
        });
        outside.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(variable, _)| variable)
    }

    /// Returns the variable that most cheaply brings the leaving one towards its bounds, given their `effects` on it.
    fn entering(&self, prices: &Prices, effects: &Prices, bounds: &[Bounds]) -> Option<usize> {
        let mut best = (None, f64::INFINITY);
        for (variable, (&value, &Bounds { low, high })) in self.values.iter().zip(bounds).enumerate() {
            let room = if value == low { high - low } else { low - high };
            let effect = effects.worth(self.program, variable);
            if effect * room > 1e-2 * TOLERANCE {
                let ratio = (self.nudged_costs[variable] - prices.worth(self.program, variable)) / effect;
                if ratio < best.1 && !self.basis.variables().any(|basic| basic == variable) {
                    best = (Some(variable), ratio);
                }
            }
        }
        best.0
    }
}
