//! Solves the packing problem by branch and bound. It takes the open node with the lowest bound and searches depth
//! first from there. Now and then it improves a rounded solution by a *descent*, the local search of
//! [`super::descent`].

use std::collections::BTreeMap;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use super::assignment::Assignment;
use super::basis::Basis;
use super::best::Best;
use super::branching::{self, Branch};
use super::descent::{self, Descent};
use super::linear_program::{Bounds, LinearProgram};
use super::problem::{Problem, Solution};
use super::relaxation::Relaxation;

/// Easy problems are solved within this much work, and do not pay for descents.
const WORK_BEFORE_DESCENTS: u64 = 200_000;

/// An index into [`Search::tree`], or `None` for the whole problem.
type Node = Option<usize>;

struct Search<'a> {
    program: &'a LinearProgram<'a>,
    effort: u64,
    relaxation: Relaxation<'a>,
    best: Best,
    /// Each node's parent, and the branch that leads from there.
    tree: Vec<(Node, Branch)>,
    /// Open nodes are sorted by the bits of their bound, which order as it does since it is not negative, and then by
    /// age.
    open: BTreeMap<(u64, Node), Basis>,
    descent: Option<Descent<'a>>,
    next_descent: u64,
    random: Xoshiro256PlusPlus,
}

impl Problem {
    /// Returns the cheapest solution found within `effort`, which counts steps of work: see `QUICK` and `THOROUGH`.
    ///
    /// Returns `None` if it finds none, which can only happen when supplies are tight, or if the problem is
    /// malformed: no slices, a negative or infinite cost, an unknown supply, or `loads` of unequal lengths.
    pub fn solve(&self, effort: u64) -> Option<Solution> {
        if !self.is_well_formed() {
            return None;
        }
        cheapest(&LinearProgram::new(self)?, effort)
    }
}

fn cheapest(program: &LinearProgram, effort: u64) -> Option<Solution> {
    let mut search = Search {
        program,
        effort,
        relaxation: Relaxation::new(program),
        best: Best::new(program),
        tree: Vec::new(),
        open: BTreeMap::new(),
        descent: None,
        next_descent: WORK_BEFORE_DESCENTS,
        random: Xoshiro256PlusPlus::seed_from_u64(0),
    };
    search.dive(None, 0.0);
    let lower_bound = loop {
        let Some(((bound, node), basis)) = search.open.pop_first() else { break f64::INFINITY };
        let bound = f64::from_bits(bound);
        if bound > search.best.cutoff {
            break f64::INFINITY;
        } else if search.relaxation.work > effort {
            break bound;
        }
        search.relaxation.basis = basis;
        search.dive(node, bound);
    };
    search.best.solution.map(|solution| Solution { lower_bound: lower_bound.min(solution.cost), ..solution })
}

impl Search<'_> {
    /// Follows the nearer side of each split until it can hold nothing better, and leaves the other sides open.
    fn dive(&mut self, mut node: Node, mut bound: f64) {
        let mut bounds = self.bounds_of(node);
        loop {
            self.program.tighten(&mut bounds, self.best.cutoff);
            self.relaxation.work += 3 * bounds.len() as u64 + 100;
            let relaxed = self.relaxation.solve(&bounds, self.best.cutoff, self.effort);
            if relaxed > bound {
                bound = relaxed;
            }
            if bound <= self.best.cutoff {
                self.round();
            }
            if bound > self.best.cutoff {
                return;
            }
            let Some([near, far]) = branching::split(self.program, &bounds, &self.relaxation.values) else { return };
            let [near_node, far_node] = [near, far].map(|branch| {
                self.tree.push((node, branch));
                Some(self.tree.len() - 1)
            });
            self.leave_open(far_node, bound);
            if self.relaxation.work > self.effort {
                return self.leave_open(near_node, bound);
            }
            bounds[near.variable] = near.bounds;
            node = near_node;
        }
    }

    fn leave_open(&mut self, node: Node, bound: f64) {
        self.open.insert((bound.to_bits(), node), self.relaxation.basis.clone());
    }

    fn bounds_of(&mut self, mut node: Node) -> Vec<Bounds> {
        let mut bounds = self.program.bounds.clone();
        while let Some((parent, branch)) = node.map(|index| self.tree[index]) {
            let Bounds { low, high } = bounds[branch.variable];
            bounds[branch.variable] = Bounds { low: low.max(branch.bounds.low), high: high.min(branch.bounds.high) };
            node = parent;
            self.relaxation.work += 1;
        }
        bounds
    }

    /// Tries the assignment nearest to the relaxation, and spends a third of all work on descents from there.
    fn round(&mut self) {
        let mut assignment = Assignment::round(self.program, &self.relaxation.values);
        self.offer(&assignment);
        if self.relaxation.work >= self.next_descent {
            let descent = self.descent.get_or_insert_with(|| Descent::new(self.program, self.best.cutoff));
            descent.improve(&mut assignment, &mut self.random);
            self.offer(&assignment);
            let work = descent::WORK + self.program.routes.len() as u64;
            self.next_descent = self.relaxation.work + 3 * work;
            self.relaxation.work += work;
        }
    }

    fn offer(&mut self, assignment: &Assignment) {
        if self.best.offer(assignment) {
            self.descent = None;
        }
    }
}
