//! Folds tiles of keys and values into a running softmax.
//!
//! One task is the query heads of one KV head at up to 16 positions, of one sequence or of several that share a
//! prefix. They form one small matrix, so each tile of the cache is read once for all of them.

use std::f32::consts::LOG2_E;
use std::marker::PhantomData;
use std::ops::Range;
use std::slice::from_ref;

use super::operand::CacheOperand;
use super::plan::Piece;
use super::tiles::{self, Fetcher, KvTile};
use super::{Attention, HeadShape, KvCache, SLAB_TOKENS, Scoring, TILE_TOKENS, prepare_head};
use crate::Matrix;
use crate::format::{FloatOperand, Operand};
use crate::matrix::SharedMatrix;
use crate::memory::with_scratch;
use crate::pool::Pool;
use crate::simd::{MAX_LANES, Simd, math, vectorized};
use crate::tile::{self, MAX_TILE_VECTORS, Operands, with_tile_rows};

/// How far, in powers of two, a score may exceed its row's reference before the row is rescaled. Any reference gives
/// the same softmax, and a stale one saves a reduction across lanes in nearly every tile.
const HEADROOM: f32 = 8.0;

pub(super) fn run<S: Simd, F: CacheOperand>(
    simd: S,
    pool: &mut Pool,
    attention: &Attention,
    cache: &KvCache,
    output: &mut Matrix,
) {
    let (scoring, output) = (&attention.scoring, output.share());
    let shape = cache.layout.shape(scoring.layer);
    let tasks = attention.plan.task_count(shape.kv_heads);
    pool.run(tasks, &|task| {
        let (kv_head, stretches) = attention.plan.task(task);
        let pieces = &attention.plan.pieces[stretches[0].pieces.clone()];
        with_scratch(Fold::<S, F>::scratch_len(shape, pieces), |scratch| {
            let mut fold = Fold::<S, F>::new(simd, shape, scoring, kv_head, pieces, scratch);
            vectorized!(simd, fold.load_queries(attention));
            let of_next_task = tiles::of_task::<F>(attention, cache, (task + 1) % tasks).take(1);
            let mut tiles = tiles::of_task(attention, cache, task).chain(of_next_task);
            let mut tile = tiles.next().expect("a task has a tile");
            for next in tiles {
                fold.add_tile(&tile, &next);
                tile = next;
            }
            vectorized!(simd, fold.write(&output));
        });
    });
}

/// The rows that consecutive pieces have in their task.
#[inline(always)]
fn rows_of(shape: HeadShape, pieces: &[Piece]) -> Range<usize> {
    let (group, last) = (shape.heads / shape.kv_heads, &pieces[pieces.len() - 1]);
    pieces[0].offset * group..(last.offset + last.positions.len()) * group
}

/// The running softmax of one task. A row is one query head at one position, with the heads of a position adjacent.
struct Fold<'a, S, F> {
    simd: S,
    shape: HeadShape,
    scoring: &'a Scoring<'a>,
    kv_head: usize,
    pieces: &'a [Piece],
    /// Scaled so that scores are in powers of two, in the operand's input format.
    queries: &'a mut [f32],
    /// The current tile's scores, which are then overwritten with their weights in the operand's input format.
    scores: &'a mut [f32],
    weighted_values: &'a mut [f32],
    /// One vector for each row, summed across its lanes only at the end.
    weight_sums: &'a mut [f32],
    references: &'a mut [f32],
    /// For codes, whose minima add the same to every channel: each query's sum, and a vector of weighted minima.
    query_sums: &'a mut [f32],
    weighted_minima: &'a mut [f32],
    /// As long as one head.
    spare: &'a mut [f32],
    operand: PhantomData<F>,
}

impl<'a, S: Simd, F: CacheOperand> Fold<'a, S, F> {
    fn scratch_len(shape: HeadShape, pieces: &[Piece]) -> usize {
        rows_of(shape, pieces).len() * (2 * shape.padded_head_size() + TILE_TOKENS + 2 * MAX_LANES + 2)
            + shape.padded_head_size()
    }

    fn new(
        simd: S,
        shape: HeadShape,
        scoring: &'a Scoring,
        kv_head: usize,
        pieces: &'a [Piece],
        scratch: &'a mut [f32],
    ) -> Self {
        let (rows, len) = (rows_of(shape, pieces).len(), shape.padded_head_size());
        let (scores, scratch) = scratch.split_at_mut(rows * TILE_TOKENS);
        let (weighted_values, scratch) = scratch.split_at_mut(rows * len);
        let (weight_sums, scratch) = scratch.split_at_mut(rows * S::LANES);
        let (weighted_minima, scratch) = scratch.split_at_mut(rows * S::LANES);
        let (spare, scratch) = scratch.split_at_mut(len);
        let (queries, scratch) = scratch.split_at_mut(rows * len / F::Input::GROUP);
        let (references, query_sums) = scratch[..2 * rows].split_at_mut(rows);
        weighted_values.fill(0.0);
        weight_sums.fill(0.0);
        if F::HAS_GRIDS {
            weighted_minima.fill(0.0);
        }
        // Finite, since a row's window may leave it nothing of the task's first tile.
        references.fill(f32::MIN);
        if let Some(sinks) = scoring.sinks {
            let group = shape.heads / shape.kv_heads;
            for row in 0..rows {
                (references[row], weight_sums[row * S::LANES]) = (sinks[kv_head * group + row % group] * LOG2_E, 1.0);
            }
        }
        let operand = PhantomData;
        Self {
            simd,
            shape,
            scoring,
            kv_head,
            pieces,
            queries,
            scores,
            weighted_values,
            weight_sums,
            references,
            query_sums,
            weighted_minima,
            spare,
            operand,
        }
    }

    /// For each row: its row in the step, and the first column of its head.
    #[inline(always)]
    fn places(&self) -> impl Iterator<Item = (usize, usize)> + use<'a, S, F> {
        let (group, head_size) = (self.shape.heads / self.shape.kv_heads, self.shape.head_size);
        let first_head = self.kv_head * group;
        let rows = self.pieces.iter().flat_map(|piece| piece.first_row..piece.first_row + piece.positions.len());
        rows.flat_map(move |row| (first_head..first_head + group).map(move |head| (row, head * head_size)))
    }

    #[inline(always)]
    fn load_queries(&mut self, attention: &Attention) {
        let (simd, head_size, len) = (self.simd, self.shape.head_size, self.shape.padded_head_size());
        let (scale, norm) =
            (simd.splat(LOG2_E * self.scoring.scale), self.scoring.head_norms.map(|[queries, _]| queries));
        let places = self.places();
        // Borrows a row of sums, which is zero before and after.
        let rotated = &mut self.weighted_values[..len];
        let rows = self.queries.chunks_exact_mut(len / F::Input::GROUP).zip(self.query_sums.iter_mut());
        for ((row, column), (words, query_sum)) in places.zip(rows) {
            let query = &attention.qkv.row(row)[column..][..head_size];
            prepare_head(simd, query, norm, attention.rotations[0].row(row), (rotated, self.spare));
            F::rotate(simd, rotated);
            let mut sum = simd.zero();
            for (index, values) in rotated.chunks_exact(S::LANES).enumerate() {
                let scaled = simd.mul(simd.load(values), scale);
                F::Input::store_input(simd, scaled, words, index * S::LANES);
                sum = simd.add(sum, scaled);
            }
            if F::HAS_GRIDS {
                *query_sum = math::sum_lanes(simd, sum);
                rotated[head_size..].fill(0.0);
            }
        }
        rotated.fill(0.0);
    }

    /// Folds in `tile`, and meanwhile fetches `next`.
    fn add_tile(&mut self, tile: &KvTile<F>, next: &KvTile<F>) {
        let (simd, rows) = (self.simd, rows_of(self.shape, tile.pieces));
        let row_tiles = rows.clone().step_by(S::FLOAT_TILE_ROWS).map(|row| row..rows.end.min(row + S::FLOAT_TILE_ROWS));
        let (mut keys, mut values) = (Fetcher::new(next.keys), Fetcher::new(next.values));
        for Range { start, end } in row_tiles.clone() {
            with_tile_rows!(end - start, S::FLOAT_TILE_ROWS, |ROWS| {
                vectorized!(simd, self.score::<ROWS>(start, tile, &mut keys))
            });
        }
        keys.finish();
        vectorized!(simd, self.weigh(tile));
        for Range { start, end } in row_tiles {
            with_tile_rows!(end - start, S::FLOAT_TILE_ROWS, |ROWS| {
                vectorized!(simd, self.mix::<ROWS>(start, tile, &mut values))
            });
        }
        values.finish();
    }

    #[inline(always)]
    fn score<const ROWS: usize>(&mut self, first_row: usize, tile: &KvTile<F>, ahead: &mut Fetcher) {
        let (simd, len) = (self.simd, self.shape.padded_head_size());
        let (words, steps) = (len / F::Input::GROUP, len / F::STEP);
        let scores = &mut self.scores[first_row * TILE_TOKENS..][..ROWS * TILE_TOKENS];
        for first_token in (0..TILE_TOKENS).step_by(S::TILE_COLUMNS) {
            if first_token >= tile.len {
                break;
            }
            let mut stationary = tile.keys;
            for vector in 0..S::TILE_VECTORS {
                let token = first_token + vector * S::LANES;
                stationary[vector] = &tile.keys[token / SLAB_TOKENS][token % SLAB_TOKENS * F::GROUP..];
            }
            let inputs = tile::strided(&self.queries[first_row * words..], words);
            let operands = Operands::<F, ROWS> { inputs, stationary, stationary_stride: SLAB_TOKENS * F::GROUP, steps };
            let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
            tile::multiply(simd, &mut sums, S::TILE_VECTORS, operands, || ahead.step());
            if F::HAS_GRIDS {
                for vector in 0..S::TILE_VECTORS {
                    let token = first_token + vector * S::LANES;
                    let [scales, minima] = F::grids(simd, tile.keys[token / SLAB_TOKENS], token % SLAB_TOKENS);
                    for row in 0..ROWS {
                        let offsets = simd.mul(minima, simd.splat(self.query_sums[first_row + row]));
                        sums[row][vector] = simd.mul_add(sums[row][vector], scales, offsets);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..S::TILE_VECTORS {
                    simd.store(sums[row][vector], &mut scores[row * TILE_TOKENS + first_token + vector * S::LANES..]);
                }
            }
        }
    }

    /// Caps the scores, and hides from each row what lies after it or before its window.
    #[inline(always)]
    fn mask(&mut self, tile: &KvTile<F>, piece: &Piece) {
        let (simd, positions, rows) = (self.simd, piece.positions.clone(), rows_of(self.shape, from_ref(piece)));
        let scores = &mut self.scores[rows.start * TILE_TOKENS..rows.end * TILE_TOKENS];
        if let Some(cap) = self.scoring.cap {
            for scores in scores.chunks_exact_mut(S::LANES) {
                simd.store(math::soft_cap(simd, simd.load(scores), cap * LOG2_E), scores);
            }
        }
        if positions.start + 1 < tile.start + TILE_TOKENS || self.scoring.first_seen(positions.end - 1) > tile.start {
            let group = self.shape.heads / self.shape.kv_heads;
            let in_tile = |position: usize| position.saturating_sub(tile.start).min(TILE_TOKENS);
            for (position, scores) in positions.zip(scores.chunks_exact_mut(group * TILE_TOKENS)) {
                let (start, end) = (in_tile(self.scoring.first_seen(position)), in_tile(position + 1));
                for scores in scores.chunks_exact_mut(TILE_TOKENS) {
                    scores[..start].fill(f32::NEG_INFINITY);
                    scores[end..].fill(f32::NEG_INFINITY);
                }
            }
        }
    }

    /// Turns each row's scores into weights.
    #[inline(always)]
    fn weigh(&mut self, tile: &KvTile<F>) {
        let (simd, len) = (self.simd, self.shape.padded_head_size());
        for piece in tile.pieces {
            self.mask(tile, piece);
        }
        for row in rows_of(self.shape, tile.pieces) {
            let (scores, reference) = (&mut self.scores[row * TILE_TOKENS..][..TILE_TOKENS], &mut self.references[row]);
            let weight_sum = &mut self.weight_sums[row * S::LANES..][..S::LANES];
            let mut sum = simd.load(weight_sum);
            let mut minima_sum =
                if F::HAS_GRIDS { simd.load(&self.weighted_minima[row * S::LANES..]) } else { simd.zero() };
            let mut peak = simd.load(scores);
            for token in (S::LANES..TILE_TOKENS).step_by(S::LANES) {
                peak = simd.max(peak, simd.load(&scores[token..]));
            }
            if simd.any_greater(peak, simd.splat(*reference + HEADROOM)) {
                let peak = math::max_lanes(simd, peak);
                let shrink = math::exp2(simd, simd.splat(*reference - peak));
                for values in self.weighted_values[row * len..][..len].chunks_exact_mut(S::LANES) {
                    simd.store(simd.mul(simd.load(values), shrink), values);
                }
                (sum, minima_sum, *reference) = (simd.mul(sum, shrink), simd.mul(minima_sum, shrink), peak);
            }
            let reference = simd.splat(*reference);
            for token in (0..TILE_TOKENS).step_by(S::LANES) {
                let mut weights = math::exp2(simd, simd.sub(simd.load(&scores[token..]), reference));
                sum = simd.add(sum, weights);
                if F::HAS_GRIDS {
                    let [scales, minima] = F::grids(simd, tile.values[token / SLAB_TOKENS], token % SLAB_TOKENS);
                    // A hidden position may have an earlier owner's grid, whose NaN a weight of zero would not stop.
                    let least = simd.splat(f32::MIN_POSITIVE);
                    minima_sum = simd.mul_add(weights, simd.zero_where_less(minima, weights, least), minima_sum);
                    weights = simd.mul(weights, simd.zero_where_less(scales, weights, least));
                }
                F::Input::store_input(simd, weights, scores, token);
            }
            simd.store(sum, weight_sum);
            if F::HAS_GRIDS {
                simd.store(minima_sum, &mut self.weighted_minima[row * S::LANES..]);
            }
        }
    }

    /// Adds the tile's values by their weights.
    #[inline(always)]
    fn mix<const ROWS: usize>(&mut self, first_row: usize, tile: &KvTile<F>, ahead: &mut Fetcher) {
        let (len, mut channel) = (self.shape.padded_head_size(), 0);
        while channel + S::TILE_COLUMNS <= len {
            self.mix_channels::<ROWS>(first_row, tile, channel, S::TILE_VECTORS, ahead);
            channel += S::TILE_COLUMNS;
        }
        while S::TILE_COLUMNS > MAX_LANES && channel < len {
            self.mix_channels::<ROWS>(first_row, tile, channel, 1, ahead);
            channel += S::LANES;
        }
    }

    #[inline(always)]
    fn mix_channels<const ROWS: usize>(
        &mut self,
        first_row: usize,
        tile: &KvTile<F>,
        channel: usize,
        vectors: usize,
        ahead: &mut Fetcher,
    ) {
        let (simd, len) = (self.simd, self.shape.padded_head_size());
        let weighted = &mut self.weighted_values[first_row * len + channel..];
        let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
        for row in 0..ROWS {
            let weighted = &weighted[row * len..][..vectors * S::LANES];
            for vector in 0..vectors {
                sums[row][vector] = simd.load(&weighted[vector * S::LANES..]);
            }
        }
        for index in tile.seen.clone() {
            let (slab, first_token) = (tile.values[index], index * SLAB_TOKENS);
            let mut stationary = [slab; MAX_TILE_VECTORS];
            for vector in 0..vectors {
                stationary[vector] = &slab[(channel + vector * S::LANES) * F::GROUP..];
            }
            let operands = Operands::<F, ROWS> {
                inputs: tile::strided(
                    &self.scores[first_row * TILE_TOKENS + first_token / F::Input::GROUP..],
                    TILE_TOKENS,
                ),
                stationary,
                stationary_stride: len * F::GROUP,
                steps: (tile.len - first_token).min(SLAB_TOKENS).div_ceil(F::STEP),
            };
            tile::multiply(simd, &mut sums, vectors, operands, || ahead.step());
        }
        for row in 0..ROWS {
            let weighted = &mut weighted[row * len..][..vectors * S::LANES];
            for vector in 0..vectors {
                simd.store(sums[row][vector], &mut weighted[vector * S::LANES..]);
            }
        }
    }

    #[inline(always)]
    fn write(&mut self, output: &SharedMatrix) {
        let (simd, len) = (self.simd, self.shape.padded_head_size());
        if F::HAS_GRIDS {
            for (weighted, minima) in
                self.weighted_values.chunks_exact_mut(len).zip(self.weighted_minima.chunks_exact(S::LANES))
            {
                let offset = math::sum_lanes(simd, simd.load(minima));
                for value in weighted.iter_mut() {
                    *value += offset;
                }
                F::rotate(simd, weighted);
            }
        }
        let rows = self.weighted_values.chunks_exact(len).zip(self.weight_sums.chunks_exact(S::LANES));
        for ((row, column), (weighted, weight_sum)) in self.places().zip(rows) {
            let factor = math::sum_lanes(simd, simd.load(weight_sum)).recip();
            // SAFETY: each head of each row belongs to one task.
            let head = unsafe { output.part(row, column, self.shape.head_size) };
            for (value, weighted) in head.iter_mut().zip(weighted) {
                *value = weighted * factor;
            }
        }
    }
}
