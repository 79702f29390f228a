//! A *descent* is a local search that improves an assignment by moving and swapping single slices at random.
//! [`super::linear_program`] defines bucket, slice, kind and route.
//!
//! With hundreds of instances, the best solutions fill the last instance of every kind almost exactly. This stumbles on
//! such fits sooner than branching reaches them.

use rand::prelude::*;

use super::assignment::Assignment;
use super::linear_program::LinearProgram;

const TRIES: u64 = 3000;
/// The work of one descent, in the units in which the search counts its effort.
pub const WORK: u64 = 7 * TRIES;

pub struct Descent<'a> {
    program: &'a LinearProgram<'a>,
    /// For each bucket, the routes that are cheap enough to be in a better solution.
    options: Vec<Vec<usize>>,
}

impl<'a> Descent<'a> {
    /// Looks for solutions that cost at most `cutoff`.
    pub fn new(program: &'a LinearProgram, cutoff: f64) -> Self {
        let least: Vec<f64> = program.cheapest_routes().map(|route| program.price(route)).collect();
        let spare = cutoff - least.iter().sum::<f64>() * f64::from(program.problem.slices);
        let options = (program.buckets.iter().zip(least))
            .map(|(routes, least)| routes.clone().filter(|&route| program.price(route) - least <= spare).collect());
        Self { program, options: options.collect() }
    }

    pub fn improve(&self, assignment: &mut Assignment, random: &mut impl Rng) {
        let routes = &self.program.routes;
        let mut movable = vec![Vec::new(); self.program.kinds()];
        for (index, route) in routes.iter().enumerate() {
            if assignment.slices[index] > 0 && self.options[route.bucket].iter().any(|&option| option != index) {
                movable[route.kind].push(index);
            }
        }
        for attempt in 0..TRIES {
            let Some(&from) = movable.choose(random).and_then(|routes| routes.choose(random)) else { continue };
            let Some(&to) = self.options[routes[from].bucket].choose(random).filter(|&&to| to != from) else {
                continue;
            };
            let kinds = [routes[from].kind, routes[to].kind];
            let back = movable[kinds[1]].choose(random).filter(|_| attempt % 3 != 0).and_then(|&from| {
                Some((from, *self.options[routes[from].bucket].iter().find(|&&to| routes[to].kind == kinds[0])?))
            });
            let (freed, added) = back.map_or((0.0, 0.0), |(from, to)| (routes[from].load, routes[to].load));
            let before = kinds.map(|kind| assignment.loads[kind]);
            let after = [before[0] - routes[from].load + added, before[1] + routes[to].load - freed];
            if self.smooth_cost(kinds, after) > self.smooth_cost(kinds, before) {
                continue;
            }
            [assignment.loads[kinds[0]], assignment.loads[kinds[1]]] = after;
            for (from, to) in [(from, to)].into_iter().chain(back) {
                assignment.slices[from] -= 1;
                assignment.slices[to] += 1;
                if assignment.slices[from] == 0 {
                    movable[routes[from].kind].retain(|&route| route != from);
                }
                if assignment.slices[to] == 1 {
                    movable[routes[to].kind].push(to);
                }
            }
        }
        assignment.recount();
    }

    /// Returns a smoothed cost of two kinds at these loads, since the true cost is a staircase with no slope to follow.
    /// It falls when a barely used instance is emptied, and a little with any load saved.
    fn smooth_cost(&self, kinds: [usize; 2], loads: [f64; 2]) -> f64 {
        let instances = |load: f64| {
            let full = load as i64 as f64;
            0.7 * (full + (3.0 * (load - full)).min(1.0)) + 0.3 * load
        };
        self.program.cost(kinds[0]) * instances(loads[0]) + self.program.cost(kinds[1]) * instances(loads[1])
    }
}
