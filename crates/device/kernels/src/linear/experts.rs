//! A mixture of experts, without a permuted copy of its input or output.
//!
//! The input is encoded once, and each expert's tiles gather their rows from it by index. The second layer's tiles add
//! straight into the output. A task is one panel of weights for all its rows, so each weight is read from memory once.

use std::ops::Range;

use super::encode::Input;
use super::product::Tile;
use super::{Linear, Routes, Store};
use crate::tile::even_part;
use crate::{Kernels, Matrix, Norm};

/// With fewer tasks than this for each thread, some would wait long for the last.
const MIN_TASKS_PER_THREAD: usize = 2;
/// Rows are shared out only if this many of each part meet an expert on average, since each part reads all weights.
const MIN_SHARED_ROWS: usize = 12;

pub struct Expert {
    pub gate_up: Linear,
    pub down: Linear,
}

/// Those that have rows, with their slots.
fn busy<'a>(routes: &'a Routes, experts: &'a [Expert]) -> Vec<(&'a Expert, &'a Range<usize>)> {
    assert_eq!(experts.len(), routes.slots.len());
    let busy = Vec::from_iter(experts.iter().zip(&routes.slots).filter(|(_, slots)| !slots.is_empty()));
    assert!(busy.iter().all(|(own, _)| own.gate_up.is_like(&busy[0].0.gate_up) && own.down.is_like(&busy[0].0.down)));
    busy
}

impl Kernels {
    /// Runs the first layers of `experts`, which are those that the routes list. `inner` has as many rows for each row
    /// of `input` as experts are chosen.
    pub fn gate_experts(
        &mut self,
        routes: &Routes,
        norm: &Norm,
        experts: &[Expert],
        input: &Matrix,
        inner: &mut Matrix,
    ) {
        let busy = busy(routes, experts);
        let Some(&(first, _)) = busy.first() else { return };
        // However many rows an expert has, its panels are as many tasks, which idle threads steal.
        let input = Input { matrix: input, rows: routes.rows.clone(), norm: Some(norm) };
        self.with_product(&input, &first.gate_up, inner, Store::Overwrite, &|pool, product| {
            let panels = first.gate_up.panel_count;
            let weights = |task: usize| busy[task / panels % busy.len()].0.gate_up.panel(task % panels);
            pool.run(busy.len() * panels, &|task| {
                let (expert, slots) = busy[task / panels];
                let (rows, ahead) = (&routes.gathers[slots.clone()], weights(task + 1));
                // SAFETY: each inner row belongs to one expert, and each panel of that to one task.
                unsafe { product.multiply(&Tile { linear: &expert.gate_up, panel: task % panels, rows, ahead }) };
            });
        });
    }

    /// Then adds to each routed row of `output` its experts' outputs, by their weights and in the order of `experts`.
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
                    // SAFETY: no two tasks have an output row and a panel in common.
                    unsafe { product.multiply(&Tile { linear: &expert.down, panel, rows, ahead }) };
                }
            });
        });
    }
}
