//! Runs the experts of a mixture-of-experts layer through index lists, with no permuted copy of the input or output.
//!
//! The input is encoded once, and each expert's register tiles gather their rows from it by index. The down projection
//! adds straight into the output. A task is one *panel* (the packed weights of one tile's outputs) with all the rows
//! that are routed to it, so each weight is read once in a step.

use std::ops::Range;

use super::encode::Input;
use super::product::Tile;
use super::{Linear, Routes, Store};
use crate::tile::even_part;
use crate::{Kernels, Matrix, Norm};

/// With fewer tasks than this for each thread, some threads would wait long for the last task.
const MIN_TASKS_PER_THREAD: usize = 2;
/// Rows are split between tasks only if each task has this many for an average expert, since each rereads the weights.
const MIN_SHARED_ROWS: usize = 12;

pub struct Expert {
    pub gate_up: Linear,
    pub down: Linear,
}

/// Returns the experts that any row is routed to, each with its slots in `routes`.
fn busy<'a>(routes: &'a Routes, experts: &'a [Expert]) -> Vec<(&'a Expert, &'a Range<usize>)> {
    assert_eq!(experts.len(), routes.slots.len());
    let busy = Vec::from_iter(experts.iter().zip(&routes.slots).filter(|(_, slots)| !slots.is_empty()));
    assert!(busy.iter().all(|(own, _)| own.gate_up.is_like(&busy[0].0.gate_up) && own.down.is_like(&busy[0].0.down)));
    busy
}

impl Kernels {
    /// Applies `norm` and the up projection, with its activation, of `experts`, which are the held experts of `routes`
    /// in order. `inner` receives the results, and needs one row for each pair of an input row and a chosen expert.
    pub fn gate_experts(
        &mut self,
        routes: &Routes,
        norm: Option<&Norm>,
        experts: &[Expert],
        input: &Matrix,
        inner: &mut Matrix,
    ) {
        let busy = busy(routes, experts);
        let Some(&(first, _)) = busy.first() else { return };
        // A busy expert is still one task for each panel, so idle threads can steal part of its work.
        let input = Input { matrix: input, rows: routes.rows.clone(), norm };
        self.with_product(&input, &first.gate_up, inner, Store::Overwrite, &|pool, product| {
            let panels = first.gate_up.panel_count;
            let weights = |task: usize| busy[task / panels % busy.len()].0.gate_up.panel(task % panels);
            pool.run(busy.len() * panels, &|task| {
                let (expert, slots) = busy[task / panels];
                let (rows, ahead) = (&routes.gathers[slots.clone()], weights(task + 1));
                // SAFETY: Each inner row belongs to one expert, and each panel of that expert to one task.
                unsafe { product.multiply(&Tile { linear: &expert.gate_up, panel: task % panels, rows, ahead }) };
            });
        });
    }

    /// Applies the down projections to `inner`, and adds the weighted results to `output`. A row adds its experts in
    /// the order of `experts`, whatever else is in the step.
    pub fn add_experts(&mut self, routes: &Routes, experts: &[Expert], inner: &Matrix, output: &mut Matrix) {
        let busy = busy(routes, experts);
        let Some(&(first, _)) = busy.first() else { return };
        // A task owns some columns of the output and goes through all experts, so tasks are equal under any routing.
        let input = Input { matrix: inner, rows: routes.inner_rows.clone(), norm: None };
        self.with_product(&input, &first.down, output, Store::Add, &|pool, product| {
            let panels = first.down.panel_count;
            let wanted = (MIN_TASKS_PER_THREAD * pool.threads()).div_ceil(panels);
            let parts = wanted.min(routes.scatters.len() / busy.len() / MIN_SHARED_ROWS).max(1);
            pool.run(panels * parts, &|task| {
                let (panel, Range { start, end }) = (task / parts, even_part(routes.rows.len(), parts, task % parts));
                for (index, &(expert, slots)) in busy.iter().enumerate() {
                    let rows = &routes.scatters[slots.clone()];
                    let before =
                        |end: usize| rows.partition_point(|row| (row.output as usize) < routes.rows.start + end);
                    let rows = &rows[before(start)..before(end)];
                    let ahead =
                        busy.get(index + 1).map_or(first.down.panel(panel + 1), |next| next.0.down.panel(panel));
                    // SAFETY: Each task has its own pair of a panel and a range of output rows.
                    unsafe { product.multiply(&Tile { linear: &expert.down, panel, rows, ahead }) };
                }
            });
        });
    }
}
