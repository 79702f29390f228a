//! States the packing problem as the variables and equations of a linear program. A *kind* is a type of instance, a
//! *bucket* is a class of requests that is cut into equal *slices*, and a *load* is measured in instances. A *supply*
//! is a limited resource that instances take units of. A *row* is an equation:
//!
//! - For each kind, a row: the load of its slices - its count + its idle capacity = 0.
//! - For each supply, a row: the units taken + the units left = the supply.
//! - For each bucket: its slices on all kinds = all its slices. These get no row; see [`super::basis`].

use std::ops::Range;

use super::problem::{MAX_LOAD, Problem};

/// Loads shrink by this, so that slices which add up to 3 on paper never add up to more than 3 in floats.
const FORGIVENESS: f64 = 1.0 - 1e-11;

#[derive(Clone, Copy)]
pub struct Bounds {
    pub low: f64,
    pub high: f64,
}

impl Bounds {
    pub fn nearest(self, value: f64) -> f64 {
        value.max(self.low).min(self.high)
    }
}

/// A route is the variable that says how many slices of one bucket go to one kind.
#[derive(Clone, Copy)]
pub struct Route {
    pub bucket: usize,
    pub kind: usize,
    /// The instances that one slice fills.
    pub load: f64,
}

/// The variables are the routes, then each kind's count, then each row's slack.
pub struct LinearProgram<'a> {
    pub problem: &'a Problem,
    pub routes: Vec<Route>,
    /// The range of each bucket's routes.
    pub buckets: Vec<Range<usize>>,
    /// The bounds of each variable, before any branching.
    pub bounds: Vec<Bounds>,
}

impl<'a> LinearProgram<'a> {
    /// Returns `None` if no kind can serve some bucket.
    pub fn new(problem: &'a Problem) -> Option<Self> {
        let slices = f64::from(problem.slices);
        let mut routes = Vec::new();
        let mut buckets = Vec::new();
        let mut most_load = vec![0.0; problem.kinds.len()];
        for bucket in 0..problem.buckets() {
            let start = routes.len();
            for (kind, most_load) in most_load.iter_mut().enumerate() {
                if let Some(load) = problem.kinds[kind].loads[bucket].filter(|load| (0.0..=MAX_LOAD).contains(load)) {
                    // A load is never quite 0, so that any slice rounds up to an instance.
                    let load = (load * FORGIVENESS / slices).max(1e-30);
                    routes.push(Route { bucket, kind, load });
                    *most_load += load * slices;
                }
            }
            buckets.push(Some(start..routes.len()).filter(|routes| !routes.is_empty())?);
        }
        let most_counts = problem.kinds.iter().zip(most_load).map(|(kind, load): (_, f64)| {
            let supplied = kind.takes.and_then(|(supply, units)| problem.supplies[supply].checked_div(units));
            load.ceil().min(supplied.unwrap_or(u64::MAX) as f64)
        });
        let highs = (routes.iter().map(|_| slices))
            .chain(most_counts.clone())
            .chain(most_counts)
            .chain(problem.supplies.iter().map(|&supply| supply as f64));
        let bounds = highs.map(|high| Bounds { low: 0.0, high }).collect();
        Some(Self { problem, routes, buckets, bounds })
    }

    pub fn kinds(&self) -> usize {
        self.problem.kinds.len()
    }

    pub fn rows(&self) -> usize {
        self.kinds() + self.problem.supplies.len()
    }

    /// Returns the cost of one instance.
    pub fn cost(&self, kind: usize) -> f64 {
        self.problem.kinds[kind].cost
    }

    /// Returns what one slice on a route would cost if instances could be split.
    pub fn price(&self, route: usize) -> f64 {
        self.routes[route].load * self.cost(self.routes[route].kind)
    }

    /// Returns the cheapest route of each bucket.
    pub fn cheapest_routes(&self) -> impl Iterator<Item = usize> {
        self.buckets.iter().filter_map(|routes| routes.clone().min_by(|&a, &b| self.price(a).total_cmp(&self.price(b))))
    }

    /// Returns the variable that counts a kind's instances.
    pub fn count(&self, kind: usize) -> usize {
        self.routes.len() + kind
    }

    /// Returns the variable that takes up what a row leaves over.
    pub fn slack(&self, row: usize) -> usize {
        self.routes.len() + self.kinds() + row
    }

    pub fn bucket_of(&self, variable: usize) -> Option<usize> {
        self.routes.get(variable).map(|route| route.bucket)
    }

    pub fn right_side(&self, row: usize) -> f64 {
        row.checked_sub(self.kinds()).map_or(0.0, |supply| self.problem.supplies[supply] as f64)
    }

    /// Visits each row that a variable is in, with its coefficient there.
    #[inline]
    pub fn column(&self, variable: usize, mut visit: impl FnMut(usize, f64)) {
        if let Some(route) = self.routes.get(variable) {
            visit(route.kind, route.load);
        } else if let Some(row) = variable.checked_sub(self.slack(0)) {
            visit(row, 1.0);
        } else {
            let kind = variable - self.count(0);
            visit(kind, -1.0);
            if let Some((supply, units)) = self.problem.kinds[kind].takes {
                visit(self.kinds() + supply, units as f64);
            }
        }
    }

    /// Drops the instances that would cost more than `cutoff`, then the slices that would not fit on the rest.
    pub fn tighten(&self, bounds: &mut [Bounds], cutoff: f64) {
        let (routes, counts) = bounds.split_at_mut(self.count(0));
        let spare = cutoff - (0..self.kinds()).map(|kind| self.cost(kind) * counts[kind].low).sum::<f64>();
        for kind in (0..self.kinds()).filter(|&kind| self.cost(kind) > 0.0) {
            counts[kind].high = counts[kind].nearest(counts[kind].low + (spare / self.cost(kind)).floor());
        }
        for (route, bounds) in self.routes.iter().zip(routes) {
            let room = counts[route.kind].high;
            if route.load * bounds.high > room {
                bounds.high = (room / route.load).floor().max(bounds.low);
            }
        }
    }
}
