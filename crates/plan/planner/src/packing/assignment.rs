//! An assignment says how many slices of each bucket of requests go to each kind of instance. It is made by rounding a
//! solution of the linear relaxation. [`super::linear_program`] defines bucket, slice, kind, route and supply.

use std::ops::Range;

use super::linear_program::LinearProgram;
use super::problem::Solution;

/// A relaxation's value that is this near a whole number stands for it.
const NEARLY: f64 = 1e-6;

pub struct Assignment<'a> {
    program: &'a LinearProgram<'a>,
    /// The number of slices on each route.
    pub slices: Vec<u32>,
    /// The summed load on each kind, in instances.
    pub loads: Vec<f64>,
}

impl<'a> Assignment<'a> {
    /// Rounds a relaxation's `values` down, then finds a place for the slices that are left over.
    pub fn round(program: &'a LinearProgram, values: &[f64]) -> Self {
        let mut assignment = Self { program, slices: vec![0; program.routes.len()], loads: vec![0.0; program.kinds()] };
        let mut left_over = Vec::new();
        for routes in &program.buckets {
            let mut left = program.problem.slices;
            for route in routes.clone().filter(|&route| values[route] > 0.5) {
                let whole = ((values[route] + NEARLY) as u32).min(left);
                assignment.add(route, whole);
                left -= whole;
            }
            if left > 0 {
                left_over.push((routes.clone(), left));
            }
        }
        left_over.into_iter().for_each(|(routes, slices)| assignment.place(routes, slices, values));
        assignment
    }

    /// Puts a bucket's left-over `slices` on one of its `routes`. It prefers a kind that stays within its limit of
    /// instances, and then the one whose extra instances, beyond its count in `values`, cost least.
    fn place(&mut self, routes: Range<usize>, slices: u32, values: &[f64]) {
        let program = self.program;
        let prices = routes.map(|index| {
            let route = program.routes[index];
            let count = program.count(route.kind);
            let added = route.load * f64::from(slices);
            let paid_for = self.loads[route.kind].max(values[count] - NEARLY).ceil();
            let needed = (self.loads[route.kind] + added).ceil();
            let price = program.cost(route.kind) * ((needed - paid_for).max(0.0) + 1e-3 * added);
            (index, needed > program.bounds[count].high, price)
        });
        if let Some((route, ..)) = prices.min_by(|a, b| a.1.cmp(&b.1).then(a.2.total_cmp(&b.2))) {
            self.add(route, slices);
        }
    }

    fn add(&mut self, route: usize, slices: u32) {
        self.slices[route] += slices;
        self.loads[self.program.routes[route].kind] += self.program.routes[route].load * f64::from(slices);
    }

    /// Sums the loads afresh, since moving slices about leaves rounding errors in them.
    pub fn recount(&mut self) {
        self.loads.fill(0.0);
        for (route, &slices) in self.program.routes.iter().zip(&self.slices) {
            self.loads[route.kind] += route.load * f64::from(slices);
        }
    }

    pub fn cost(&self) -> f64 {
        self.loads.iter().enumerate().fold(0.0, |cost, (kind, load)| cost + self.program.cost(kind) * load.ceil())
    }

    /// Returns `None` if the assignment takes more of a supply than there is.
    pub fn solution(&self) -> Option<Solution> {
        let problem = self.program.problem;
        let counts: Vec<u64> = self.loads.iter().map(|load| load.ceil() as u64).collect();
        let mut left = problem.supplies.clone();
        for (kind, count) in problem.kinds.iter().zip(&counts) {
            if let Some((supply, units)) = kind.takes {
                left[supply] = left[supply].checked_sub(count.checked_mul(units)?)?;
            }
        }
        let mut slices = vec![vec![0; counts.len()]; problem.buckets()];
        for (route, &taken) in self.program.routes.iter().zip(&self.slices) {
            slices[route.bucket][route.kind] = taken;
        }
        Some(Solution { counts, slices, cost: self.cost(), lower_bound: 0.0 })
    }
}
