//! Runs one task: it adds up the tiles of each of its stripes, and makes the merges that it is the last to reach.

use std::f32::consts::LOG2_E;
use std::ptr;

use bytemuck::cast_slice_mut;

use super::bundles::{Bundle, Row};
use super::levels::Levels;
use super::operand::CacheOperand;
use super::prefetch::Prefetcher;
use super::products::Slabs;
use super::queries::Queries;
use super::schedule::Schedule;
use super::softmax::Softmax;
use super::tiles::{Tile, Tiles};
use super::{Attention, HeadShape, TILE_TOKENS, partial};
use crate::matrix::SharedMatrix;
use crate::memory::{SharedSlice, prefetch_all};
use crate::simd::{MAX_LANES, Simd, vectorized};

/// A bundle's rows are too far apart for the hardware to guess, so each is prefetched this many rows before its turn.
const ROWS_AHEAD: usize = 4;

/// Where a task gets its keys and values from.
pub(super) trait TileSource<F: CacheOperand> {
    /// Returns the slabs of `tile`, and what to prefetch meanwhile for the tile that the task reads `next`.
    fn read(&mut self, tile: &Tile, next: Option<&Tile>) -> (Slabs<'_, F::Element>, [Prefetcher; 2]);
}

/// What all the tasks of one layer share.
pub(super) struct Job<'a> {
    pub attention: &'a Attention<'a>,
    pub schedule: &'a Schedule,
    pub shape: HeadShape,
    /// The schedule's slots, for each KV head.
    pub slots: SharedSlice<'a, f32>,
    pub output: SharedMatrix<'a>,
}

impl Job<'_> {
    pub fn scratch_len(&self, task: usize) -> usize {
        let stripe_len = |index| {
            let (_, stripe) = self.schedule.stripe(index);
            let queries = self.schedule.bundles[stripe.bundle].queries();
            let slots = (stripe.tiles.len().ilog2() as usize + 1) * queries;
            Queries::scratch_len(self.shape, queries) + queries.next_multiple_of(MAX_LANES) + slots * self.slot_len()
        };
        Softmax::SCRATCH_LEN + self.schedule.task(task).map(stripe_len).max().unwrap_or(0)
    }

    fn slot_len(&self) -> usize {
        partial::slot_len(self.shape.padded_value_size())
    }

    pub fn run<S: Simd, F: CacheOperand>(
        &self,
        simd: S,
        task: usize,
        source: &mut impl TileSource<F>,
        scratch: &mut [f32],
    ) {
        let Self { attention, schedule, shape, .. } = *self;
        let stripes = schedule.task(task);
        // The next task's first tile is listed only so that it is prefetched during this task's last.
        let listed = stripes.start..stripes.end + usize::from(schedule.is_continued(task));
        let mut tiles = Tiles::new(schedule, listed).peekable();
        let (scores, scratch) = scratch.split_at_mut(Softmax::SCRATCH_LEN);
        let mut softmax = Softmax::new(attention.scoring.cap, shape, scores);
        let mut loaded = None;
        // What the last tile's products have left to prefetch keeps the memory busy until the next tile's start.
        let mut between_tiles = Prefetcher::IDLE;
        for index in stripes {
            let (kv_head, stripe) = schedule.stripe(index);
            let bundle = &schedule.bundles[stripe.bundle];
            let count = bundle.queries();
            let (queries, scratch) = scratch.split_at_mut(Queries::scratch_len(shape, count));
            let mut queries = Queries::new::<F>(shape, count, queries);
            if loaded.replace((kv_head, stripe.bundle)) != loaded {
                for row in 0..bundle.rows.len() {
                    self.prefetch_inputs(kv_head, bundle, row + ROWS_AHEAD);
                    vectorized!(simd, queries.load::<S, F>(simd, attention, shape, kv_head, bundle, row));
                }
            }
            let (filled, slots) = scratch.split_at_mut(count.next_multiple_of(MAX_LANES));
            let mut levels = Levels { slots, slot_len: self.slot_len(), filled: cast_slice_mut(&mut filled[..count]) };
            levels.filled.fill(0);
            while let Some(tile) = tiles.next_if(|tile| tile.stripe == index) {
                if let Some(next) = tiles.peek().filter(|next| next.kv_head != kv_head || !ptr::eq(next.bundle, bundle))
                {
                    for row in 0..ROWS_AHEAD {
                        self.prefetch_inputs(next.kv_head, next.bundle, row);
                        self.prefetch_output(next.kv_head, next.bundle, row);
                    }
                }
                between_tiles.top_up();
                let (slabs, mut prefetchers) = source.read(&tile, tiles.peek());
                between_tiles.finish();
                let level = (tile.start / TILE_TOKENS - stripe.tiles.start).trailing_ones() as usize;
                let slots = &mut levels.slots[level * count * levels.slot_len..];
                softmax.run::<S, F>(simd, &queries, &tile, &slabs, &mut prefetchers, slots);
                [_, between_tiles] = prefetchers;
                levels.carry(simd, tile.queries(), level);
                between_tiles.top_up();
            }
            let mut totals = Some(levels);
            if let Some(destination) = stripe.destination {
                totals = totals.and_then(|levels| self.merge(simd, kv_head, destination, levels));
            }
            if let Some(totals) = totals {
                vectorized!(simd, self.write::<S, F>(simd, kv_head, bundle, totals));
            }
            between_tiles.top_up();
        }
        between_tiles.finish();
    }

    /// Prefetches what a bundle reads from one of its rows, if it has so many.
    fn prefetch_inputs(&self, kv_head: usize, Bundle { rows, heads, .. }: &Bundle, row: usize) {
        let Self { attention: Attention { inputs, .. }, schedule, shape, .. } = *self;
        let Some(&Row { index, .. }) = rows.get(row) else { return };
        let first = (kv_head * shape.group() + heads.start) * shape.query_size();
        prefetch_all(&inputs.queries.row(index)[first..][..heads.len() * shape.query_size()]);
        prefetch_all(inputs.rotations.row(index));
        if let Some(new) = inputs.new.as_ref().filter(|_| schedule.can_store) {
            new.prefetch(shape, kv_head, index);
        }
    }

    fn prefetch_output(&self, kv_head: usize, Bundle { rows, heads, .. }: &Bundle, row: usize) {
        let Some(&Row { index, .. }) = rows.get(row) else { return };
        let size = self.shape.value_head_size;
        self.output.prefetch(index, (kv_head * self.shape.group() + heads.start) * size, heads.len() * size);
    }

    /// Hands a stripe's sums to its merge, and makes each merge from there on whose other half is finished. Returns the
    /// sums of all the bundle's tiles, if it gets that far.
    fn merge<'a, S: Simd>(
        &'a self,
        simd: S,
        kv_head: usize,
        (mut merge, slot): (usize, usize),
        mut levels: Levels<'a>,
    ) -> Option<Levels<'a>> {
        let slot_len = levels.slot_len;
        let len = levels.filled.len() * slot_len;
        // SAFETY: A stripe's slots are its own until it arrives at its merge. The slots of both halves then belong to
        // the task that arrives second, until that arrives at the next merge.
        let shared = |slot: usize| unsafe { self.slots.part((kv_head * self.schedule.slots + slot) * slot_len, len) };
        vectorized!(simd, {
            for (query, slot) in shared(slot).chunks_exact_mut(slot_len).enumerate() {
                slot.copy_from_slice(levels.total(simd, query));
            }
        });
        while self.schedule.arrive(kv_head, merge) {
            let [sums, others] = self.schedule.merges[merge].slots.map(shared);
            vectorized!(simd, {
                for (sum, other) in sums.chunks_exact_mut(slot_len).zip(others.chunks_exact(slot_len)) {
                    partial::add(simd, sum, other);
                }
            });
            let Some(parent) = self.schedule.merges[merge].parent else {
                levels.filled.fill(1);
                return Some(Levels { slots: sums, ..levels });
            };
            merge = parent;
        }
        None
    }

    /// Divides the numerators by the denominators, and writes the result.
    #[inline(always)]
    fn write<S: Simd, F: CacheOperand>(&self, simd: S, kv_head: usize, bundle: &Bundle, mut totals: Levels) {
        let size = self.shape.value_head_size;
        let first_head = kv_head * self.shape.group() + bundle.heads.start;
        let mut queries = 0..;
        for (at, row) in bundle.rows.iter().enumerate() {
            self.prefetch_output(kv_head, bundle, at + ROWS_AHEAD);
            for (head, query) in (first_head..first_head + bundle.heads.len()).zip(&mut queries) {
                let total = totals.total(simd, query);
                let sink = self.attention.scoring.sinks.map(|sinks| sinks[head] * LOG2_E);
                let factor = simd.splat(partial::normaliser(simd, total, sink));
                F::hadamard(simd, &mut total[..self.shape.padded_value_size()]);
                // SAFETY: Each head of each row is in one bundle, and only one task gets that bundle's totals.
                let output = unsafe { self.output.part(row.index, head * size, size) };
                for (output, numerators) in output.chunks_mut(S::LANES).zip(total.chunks_exact(S::LANES)) {
                    // Adding an empty result turns -0 into 0, and adding zero here does the same for all others.
                    simd.store_part(simd.mul_add(simd.load(numerators), factor, simd.zero()), output);
                }
            }
        }
    }
}
