//! Runs the experts of a mixture-of-experts layer through index lists, with no permuted copy of the input or output.
//!
//! The input is encoded once, and each expert's register tiles gather their rows from it by index. A task of the up
//! projection is one *panel* (the packed weights of one tile's outputs) with all the rows that are routed to it, so
//! each weight is read once in a step.
//!
//! A task of the down projection takes one panel through all experts, and adds straight into the output. If that
//! gives too few tasks, each takes one panel of one expert and stores its *terms*, which are added afterwards. Either
//! way a row adds the same terms in the same order.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;

use super::encode::Input;
use super::product::{Tile, TileRow};
use super::{Linear, Routes, Store};
use crate::isa::with_simd;
use crate::matrix::SharedMatrix;
use crate::simd::{Simd, vectorized};
use crate::tile::even_part;
use crate::{Kernels, Matrix, Norm};

/// With fewer tasks than this for each thread, some threads would wait long for the last task, unless all have as many.
const MIN_TASKS_PER_THREAD: usize = 4;
/// Rows are split between tasks only if each task has this many for an average expert, since each rereads the weights.
const MIN_SHARED_ROWS: usize = 12;

pub struct Expert {
    pub gate_up: Linear,
    pub down: Linear,
}

/// An expert that any row is routed to, with its slots in the [`Routes`].
type Busy<'a> = (&'a Expert, &'a Range<usize>);

fn busy<'a>(routes: &'a Routes, experts: &'a [Expert]) -> Vec<Busy<'a>> {
    assert_eq!(experts.len(), routes.slots.len());
    let mut busy = Vec::with_capacity(experts.len().min(routes.scatters.len()));
    busy.extend(experts.iter().zip(&routes.slots).filter(|(_, slots)| !slots.is_empty()));
    assert!(busy.iter().all(|(own, _)| own.gate_up.is_like(&busy[0].0.gate_up) && own.down.is_like(&busy[0].0.down)));
    busy
}

/// Returns the weights for `task` to prefetch: those of the `next` one, unless another thread starts on that.
fn unless_share_ends(next: &[u8], task: usize, tasks: usize, threads: usize) -> &[u8] {
    if task * threads / tasks == (task + 1) * threads / tasks { next } else { &next[..0] }
}

/// Counts the experts that have stored their terms for a panel. It has a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
struct Stored(AtomicUsize);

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
            let tasks = busy.len() * panels;
            let threads = pool.threads();
            pool.run(tasks, &|task| {
                let (expert, slots) = busy[task / panels];
                let rows = &routes.gathers[slots.clone()];
                let next = busy[(task + 1) / panels % busy.len()].0.gate_up.panel((task + 1) % panels);
                let ahead = unless_share_ends(next, task, tasks, threads);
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
        let input = Input { matrix: inner, rows: routes.inner_rows.clone(), norm: None };
        let panels = first.down.panel_count;
        let threads = self.threads();
        let is_enough = |tasks: usize| tasks.is_multiple_of(threads) || tasks >= MIN_TASKS_PER_THREAD * threads;
        let most_parts = (routes.scatters.len() / busy.len() / MIN_SHARED_ROWS).max(1);
        let parts = (1..=most_parts).find(|parts| is_enough(panels * parts));
        // Terms are needed only while an expert has few rows, which bounds their memory.
        if parts.is_none()
            && let Some(mut terms) = self.take_terms(routes.scatters.len(), output.columns())
        {
            self.add_through_terms(routes, &busy, &input, &mut terms, output);
            self.expert_terms = Some(terms);
            return;
        }
        self.add_directly(routes, &busy, &input, parts.unwrap_or(most_parts), output);
    }

    /// Splits the output's rows into `parts`. Each task goes through all experts, so they are equal under any routing.
    fn add_directly(&mut self, routes: &Routes, busy: &[Busy], input: &Input, parts: usize, output: &mut Matrix) {
        let first = &busy[0].0.down;
        self.with_product(input, first, output, Store::Add, &|pool, product| {
            let panels = first.panel_count;
            pool.run(panels * parts, &|task| {
                let panel = task / parts;
                let Range { start, end } = even_part(routes.rows.len(), parts, task % parts);
                for (index, &(expert, slots)) in busy.iter().enumerate() {
                    let rows = &routes.scatters[slots.clone()];
                    let before =
                        |end: usize| rows.partition_point(|row| (row.output as usize) < routes.rows.start + end);
                    let rows = &rows[before(start)..before(end)];
                    let ahead = busy.get(index + 1).map_or(first.panel(panel + 1), |next| next.0.down.panel(panel));
                    // SAFETY: Each task has its own pair of a panel and a range of output rows.
                    unsafe { product.multiply(&Tile { linear: &expert.down, panel, rows, ahead }) };
                }
            });
        });
    }

    /// Returns a matrix with a row for each of `slots`, unless there is no memory for it.
    fn take_terms(&mut self, slots: usize, columns: usize) -> Option<Matrix> {
        let kept = self.expert_terms.take().filter(|terms| terms.rows() >= slots && terms.columns() == columns);
        kept.or_else(|| self.matrix(slots.next_power_of_two(), columns).ok())
    }

    /// Stores each slot's result in its row of `terms`. The task that completes a panel adds those columns to the
    /// output, which saves a job.
    fn add_through_terms(
        &mut self,
        routes: &Routes,
        busy: &[Busy],
        input: &Input,
        terms: &mut Matrix,
        output: &mut Matrix,
    ) {
        let first = &busy[0].0.down;
        let width = first.isa.tile_columns();
        let output = output.share();
        let to_terms =
            routes.scatters.iter().enumerate().map(|(slot, row)| TileRow::new(row.input as usize, slot, 1.0));
        let to_terms = Vec::from_iter(to_terms);
        let stored = Vec::from_iter((0..first.panel_count).map(|_| Stored::default()));
        self.with_product(input, first, terms, Store::Overwrite, &|pool, product| {
            let tasks = first.panel_count * busy.len();
            let threads = pool.threads();
            // Tasks are ordered by panel, so that few threads count on each, and all panels end at about the same time.
            pool.run(tasks, &|task| {
                let panel = task / busy.len();
                let (expert, slots) = busy[task % busy.len()];
                let next = busy[(task + 1) % busy.len()].0.down.panel((task + 1) / busy.len());
                let ahead = unless_share_ends(next, task, tasks, threads);
                // SAFETY: Each slot belongs to one expert, and each panel of that expert to one task.
                unsafe {
                    product.multiply(&Tile { linear: &expert.down, panel, rows: &to_terms[slots.clone()], ahead })
                };
                if stored[panel].0.fetch_add(1, AcqRel) + 1 == busy.len() {
                    let columns = panel * width..(panel + 1) * width;
                    // SAFETY: The count shows that all other tasks of this panel are done with its columns.
                    with_simd!(first.isa, |simd| unsafe { add_terms(simd, routes, product.output, columns, &output) });
                }
            });
        });
    }
}

/// Adds some columns of each slot's terms to its row of `output`, with the arithmetic of [`Store::Add`].
///
/// # Safety
/// No other task may use these columns of either matrix.
unsafe fn add_terms<S: Simd>(
    simd: S,
    routes: &Routes,
    terms: &SharedMatrix,
    columns: Range<usize>,
    output: &SharedMatrix,
) {
    let Range { start, .. } = columns;
    vectorized!(simd, {
        for (slot, row) in routes.scatters.iter().enumerate() {
            // SAFETY: The caller guarantees that these columns are this task's, and the matrices are distinct.
            let terms = unsafe { terms.read(slot, start, columns.len()) };
            // SAFETY: As above. The part ends with this turn of the loop.
            let sums = unsafe { output.part(row.output as usize, start, columns.len()) };
            for (terms, sums) in terms.chunks_exact(S::LANES).zip(sums.chunks_exact_mut(S::LANES)) {
                simd.store(simd.mul_add(simd.load(terms), simd.splat(row.weight), simd.load(sums)), sums);
            }
        }
    });
}
