//! Runs a mixture of experts in two parts, so that ranks can move rows between choosing experts and applying them.

use std::ops::Range;

use flowrig_device::ExpertCounter;
use flowrig_kernels::{Choice, Expert, Kernels, Matrix, Norm, Pick, Routes};
use flowrig_program::Store;

/// The experts that this rank holds of one sublayer, with the norm before them.
pub struct CpuMixture<'a> {
    pub(crate) choice: Choice<'a>,
    pub(crate) experts: &'a [Expert],
    pub(crate) norm: Option<&'a Norm>,
    pub(crate) counter: &'a ExpertCounter,
}

impl CpuMixture<'_> {
    /// Returns how many experts each row chooses.
    pub fn chosen(&self) -> usize {
        self.choice.count
    }

    /// Returns the experts that each of `rows` chooses by its scores, with their weights.
    pub fn pick(&self, kernels: &mut Kernels, scores: &Matrix, rows: Range<usize>) -> Vec<Pick> {
        kernels.pick(scores, rows, self.choice)
    }

    /// Runs `rows` through those of their picked experts that this rank holds. The weighted sum of the results is
    /// stored in `output`. Without an `input`, the rows of `output` are the input too.
    pub fn run(
        &self,
        kernels: &mut Kernels,
        rows: Range<usize>,
        picks: &[Pick],
        input: Option<&Matrix>,
        inner: &mut Matrix,
        (output, store): (&mut Matrix, Store),
    ) {
        let routes = self.route(rows.clone(), picks);
        kernels.gate_experts(&routes, self.norm, self.experts, input.unwrap_or(output), inner);
        self.finish(kernels, rows, &routes, inner, (output, store));
    }

    /// Sorts `rows` by their experts, and counts them.
    pub(crate) fn route(&self, rows: Range<usize>, picks: &[Pick]) -> Routes {
        let routes = Routes::new(rows, picks, &self.counter.experts);
        self.counter.add(routes.row_counts());
        routes
    }

    /// Applies the down projections to `inner`, and stores their weighted sum.
    pub(crate) fn finish(
        &self,
        kernels: &mut Kernels,
        rows: Range<usize>,
        routes: &Routes,
        inner: &Matrix,
        (output, store): (&mut Matrix, Store),
    ) {
        if store == Store::Overwrite {
            // A sum of no terms clears the rows.
            kernels.sum_rows(output, rows, flowrig_kernels::Store::Overwrite, &|_, _| {});
        }
        kernels.add_experts(routes, self.experts, inner, output);
    }
}
