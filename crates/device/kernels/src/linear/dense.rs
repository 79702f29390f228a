//! Splits a dense linear layer into tasks for the pool. A task is one *panel* of weights and some *tiles* of input
//! rows. A tile is the few rows and outputs whose sums fit in registers, and a panel is the packed weights of those
//! outputs.

use std::ops::Range;

use super::encode::Input;
use super::panel::{self, SharedSums};
use super::product::{Product, Tile, TileRow};
use super::{Linear, Store};
use crate::matrix::{COLUMN_MULTIPLE, padded};
use crate::pool::Pool;
use crate::tile::even_part;
use crate::{Kernels, Matrix, Norm};

/// Input rows go through the layer in bands, each of which meets every panel before the next starts. A band may take
/// this many eighths of the L2 cache, which leaves room for two panels and the output.
const BAND_EIGHTHS: usize = 3;
/// Each thread gets about this many tasks. Smaller ones would shorten the wait for the last task, but taking a task is
/// an atomic operation, which stalls until earlier stores are done.
const TASKS_PER_THREAD: usize = 48;
/// With fewer tasks than this for each thread, stealing cannot even out their work.
const MIN_TASKS_PER_THREAD: usize = 12;
/// A thread is woken only for at least this many bytes of weights times rows, which take about a microsecond.
const MIN_SHARE_PRODUCTS: usize = 32 << 10;

impl Kernels {
    /// Applies `norm`, if any, and then `linear` to each of `rows`, and stores the result in the same row of `output`.
    pub fn project(
        &mut self,
        input: &Matrix,
        rows: Range<usize>,
        norm: Option<&Norm>,
        linear: &Linear,
        output: &mut Matrix,
        store: Store,
    ) {
        let input = Input { matrix: input, rows: rows.clone(), norm };
        let rows = Vec::from_iter(rows.map(|row| TileRow::new(row, row, 1.0)));
        let band_bytes = (self.cache_bytes * BAND_EIGHTHS).div_ceil(8);
        let mut shared_sums = std::mem::take(&mut self.shared_sums);
        shared_sums.resize_with(self.threads(), SharedSums::default);
        self.with_product(&input, linear, output, store, &|pool, product| {
            let bands = product.input_bytes.div_ceil(band_bytes).min(rows.len());
            let panels = linear.panel_count;
            let tiles = rows.len().div_ceil(bands * product.max_rows);
            let wanted_parts = (TASKS_PER_THREAD * pool.threads()).div_ceil(bands * panels);
            let parts = wanted_parts.min(rows.len() / bands / panel::MAX_ROWS).min(tiles).max(1);
            let is_coarse = bands * panels * parts < MIN_TASKS_PER_THREAD * pool.threads();
            if rows.len() <= panel::MAX_ROWS || is_coarse {
                return run_equal_shares(pool, product, linear, &rows, &shared_sums);
            }
            // Tasks are ordered by NUMA node, band, panel and part, so threads start on weights in their own node.
            let stripe_panels = panels.div_ceil(pool.nodes().len().max(1));
            pool.run(bands * panels * parts, &|task| {
                let (first, part) = (task / parts / (bands * stripe_panels) * stripe_panels, task % parts);
                let (index, width) = (task / parts - first * bands, stripe_panels.min(panels - first));
                let (band, panel) = (index / width, first + index % width);
                let Range { start, end } = even_part(tiles, parts, part);
                let boundary = |tile: usize| rows.len() * (band * tiles + tile) / (bands * tiles);
                let (rows, next) = (&rows[boundary(start)..boundary(end)], linear.panel(panel + 1));
                let ahead = &next[next.len() * start / tiles..next.len() * end / tiles];
                // SAFETY: Each task has its own pair of a panel and a range of rows, so no two write the same outputs.
                unsafe { product.multiply(&Tile { linear, panel, rows, ahead }) };
            });
        });
        self.shared_sums = shared_sums;
    }
}

/// Gives each thread an equal and contiguous share of the weights, whether or not the threads divide the panels. A
/// panel that two shares meet in is cut along its inner dimension if its sums are exact, and else between its tiles.
fn run_equal_shares(pool: &mut Pool, product: &Product, linear: &Linear, rows: &[TileRow], shared_sums: &[SharedSums]) {
    let has_parts = product.has_parts(rows.len());
    let panel_units =
        if has_parts { padded(linear.inputs) / COLUMN_MULTIPLE } else { rows.len().div_ceil(product.max_rows) };
    let units = linear.panel_count * panel_units;
    let bytes = linear.panel_count * linear.panel(0).len();
    let shares = pool.threads().min(units).min((bytes * rows.len()).div_ceil(MIN_SHARE_PRODUCTS));
    let share_tasks = linear.panel_count.div_ceil(shares) + usize::from(!linear.panel_count.is_multiple_of(shares));
    pool.run(shares * share_tasks, &|task| {
        let share = even_part(units, shares, task / share_tasks);
        let panel = share.start / panel_units + task % share_tasks;
        let first = panel * panel_units;
        if first >= share.end {
            return;
        }
        let own = share.start.saturating_sub(first)..panel_units.min(share.end - first);
        // What follows the share belongs to another thread, whose cache it should come into.
        let next = linear.panel(panel + 1);
        let ahead = if first + panel_units < share.end { next } else { &next[..0] };
        if has_parts && own.len() < panel_units {
            // A share starts at most one panel that it does not end, so its number can name that panel's sums.
            let starter = ((first + 1) * shares - 1) / units;
            let columns = own.start * COLUMN_MULTIPLE..own.end * COLUMN_MULTIPLE;
            // SAFETY: Only tasks that share these sums have this panel.
            unsafe { product.multiply_part(&Tile { linear, panel, rows, ahead }, columns, &shared_sums[starter]) };
        } else {
            let rows = &rows[rows.len() * own.start / panel_units..rows.len() * own.end / panel_units];
            // SAFETY: Each task has its own pair of a panel and a range of rows, so no two write the same outputs.
            unsafe { product.multiply(&Tile { linear, panel, rows, ahead }) };
        }
    });
}
