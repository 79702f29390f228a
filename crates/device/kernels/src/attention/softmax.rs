//! Computes attention as an online softmax over tiles of keys and values, as FlashAttention does.
//!
//! A task has the query heads of one KV head at up to 16 positions, of one sequence or of several that share a prefix.
//! These queries form one small matrix, so each tile of the cache is read once for all of them. Scores are scaled by
//! `log2(e)`, since powers of two are cheaper to compute than powers of `e`. A *tile* is 64 positions, and a *segment*
//! is the new positions of one sequence within one 16-position *slab* of the cache.

use std::f32::consts::LOG2_E;
use std::marker::PhantomData;
use std::ops::Range;
use std::slice::from_ref;

use super::operand::CacheOperand;
use super::plan::Segment;
use super::tiles::{self, KvTile, Prefetcher};
use super::{Attention, HeadShape, KvCache, SLAB_TOKENS, Scoring, TILE_TOKENS, norm_and_rope};
use crate::Matrix;
use crate::format::{FloatOperand, Operand};
use crate::matrix::SharedMatrix;
use crate::memory::with_scratch;
use crate::pool::Pool;
use crate::simd::{MAX_LANES, Simd, math, vectorized};
use crate::tile::{self, MAX_TILE_VECTORS, Operands, with_tile_rows};

/// A query's running maximum is only updated when a score exceeds it by more than this. Any offset gives the same
/// softmax, and a stale one saves a reduction across lanes and a rescaling in nearly every tile.
const HEADROOM: f32 = 8.0;

pub(super) fn run<S: Simd, F: CacheOperand>(
    simd: S,
    pool: &mut Pool,
    attention: &Attention,
    cache: &KvCache,
    output: &mut Matrix,
) {
    let scoring = &attention.scoring;
    let output = output.share();
    let shape = cache.layout.shape(scoring.layer);
    let tasks = attention.plan.task_count(shape.kv_heads);
    pool.run(tasks, &|task| {
        let (kv_head, runs) = attention.plan.task(task);
        let segments = &attention.plan.segments[runs[0].segments.clone()];
        with_scratch(OnlineSoftmax::<S, F>::scratch_len(shape, segments), |scratch| {
            let mut softmax = OnlineSoftmax::<S, F>::new(simd, shape, scoring, kv_head, segments, scratch);
            vectorized!(simd, softmax.load_queries(attention));
            // The next task's first tile is appended only so that it is prefetched during this task's last.
            let of_next_task = tiles::of_task::<F>(attention, cache, (task + 1) % tasks).take(1);
            let mut tiles = tiles::of_task(attention, cache, task).chain(of_next_task);
            let mut tile = tiles.next().expect("a task has a tile");
            for next in tiles {
                softmax.add_tile(&tile, [next.keys, next.values].map(Prefetcher::new));
                tile = next;
            }
            vectorized!(simd, softmax.write(&output));
        });
    });
}

/// Returns the indices, within their task, of the queries of consecutive segments.
#[inline(always)]
fn queries_of(shape: HeadShape, segments: &[Segment]) -> Range<usize> {
    let last = &segments[segments.len() - 1];
    segments[0].offset * shape.group()..(last.offset + last.positions.len()) * shape.group()
}

/// The state of one task. A query is one head at one position, and the heads of a position are neighbours. Each slice
/// but `spare` has an equal part for each query.
pub(super) struct OnlineSoftmax<'a, S, F> {
    simd: S,
    shape: HeadShape,
    scoring: &'a Scoring<'a>,
    kv_head: usize,
    segments: &'a [Segment],
    /// The queries after their norm, RoPE and scale, in the format `F::Input`.
    queries: &'a mut [f32],
    /// The current tile's scores, which are then overwritten with their weights in the format `F::Input`.
    scores: &'a mut [f32],
    /// The numerators of the result.
    weighted_values: &'a mut [f32],
    /// The denominators. Each is a vector, which is summed across its lanes only at the end.
    weight_sums: &'a mut [f32],
    /// The running maxima, which are subtracted from the scores.
    maxima: &'a mut [f32],
    /// In an integer format, a key's minimum adds the same to each channel, so a score needs the sum of the query.
    query_sums: &'a mut [f32],
    /// In an integer format, this is the weighted sum of the values' minima, in one vector for each query. It is added
    /// to every channel at the end.
    weighted_minima: &'a mut [f32],
    /// Scratch space for two padded heads.
    spare: &'a mut [f32],
    operand: PhantomData<F>,
}

impl<'a, S: Simd, F: CacheOperand> OnlineSoftmax<'a, S, F> {
    pub fn scratch_len(shape: HeadShape, segments: &[Segment]) -> usize {
        let len = shape.padded_head_size();
        queries_of(shape, segments).len() * (len + shape.padded_value_size() + TILE_TOKENS + 2 * MAX_LANES + 2)
            + 2 * len
    }

    pub fn new(
        simd: S,
        shape: HeadShape,
        scoring: &'a Scoring,
        kv_head: usize,
        segments: &'a [Segment],
        mut scratch: &'a mut [f32],
    ) -> Self {
        let count = queries_of(shape, segments).len();
        let len = shape.padded_head_size();
        let mut take = |len: usize| scratch.split_off_mut(..len).expect("`scratch_len` covers all parts");
        let softmax = Self {
            simd,
            shape,
            scoring,
            kv_head,
            segments,
            scores: take(count * TILE_TOKENS),
            weighted_values: take(count * shape.padded_value_size()),
            weight_sums: take(count * S::LANES),
            weighted_minima: take(count * S::LANES),
            spare: take(2 * len),
            queries: take(count * len / F::Input::GROUP),
            maxima: take(count),
            query_sums: take(count),
            operand: PhantomData,
        };
        softmax.weighted_values.fill(0.0);
        softmax.weight_sums.fill(0.0);
        if F::HAS_GRIDS {
            softmax.weighted_minima.fill(0.0);
        }
        // This is finite, since a window may hide all of the first tile from a query, and infinities would then give
        // NaN.
        softmax.maxima.fill(f32::MIN);
        if let Some(sinks) = scoring.sinks {
            for query in 0..count {
                softmax.maxima[query] = sinks[kv_head * shape.group() + query % shape.group()] * LOG2_E;
                softmax.weight_sums[query * S::LANES] = 1.0;
            }
        }
        softmax
    }

    /// Returns the row of the step and the head that each query belongs to.
    #[inline(always)]
    fn locations(&self) -> impl Iterator<Item = (usize, usize)> + use<'a, S, F> {
        let heads = self.kv_head * self.shape.group()..(self.kv_head + 1) * self.shape.group();
        let rows =
            self.segments.iter().flat_map(|segment| segment.first_row..segment.first_row + segment.positions.len());
        rows.flat_map(move |row| heads.clone().map(move |head| (row, head)))
    }

    #[inline(always)]
    pub fn load_queries(&mut self, attention: &Attention) {
        let simd = self.simd;
        let head_size = self.shape.head_size;
        let len = self.shape.padded_head_size();
        let scale = simd.splat(LOG2_E * self.scoring.scale);
        let norm = self.scoring.query_norm;
        let locations = self.locations();
        let (rotated, spare) = self.spare.split_at_mut(len);
        rotated[head_size..].fill(0.0);
        let queries = self.queries.chunks_exact_mut(len / F::Input::GROUP).zip(self.query_sums.iter_mut());
        for ((row, head), (words, query_sum)) in locations.zip(queries) {
            let query = &attention.queries.row(row)[head * head_size..][..head_size];
            norm_and_rope(simd, query, norm, attention.rotations.row(row), rotated, spare);
            F::hadamard(simd, rotated);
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
    }

    /// Adds `tile` to the softmax, and meanwhile prefetches the keys and the values of the next.
    pub fn add_tile(&mut self, tile: &KvTile<F>, [mut keys, mut values]: [Prefetcher; 2]) {
        let simd = self.simd;
        let queries = queries_of(self.shape, tile.segments);
        // The products keep the sums of a few queries at a time in registers.
        let batches =
            queries.clone().step_by(S::FLOAT_TILE_ROWS).map(|at| at..queries.end.min(at + S::FLOAT_TILE_ROWS));
        for Range { start, end } in batches.clone() {
            with_tile_rows!(end - start, S::FLOAT_TILE_ROWS, |QUERIES| {
                vectorized!(simd, self.compute_scores::<QUERIES>(start, tile, &mut keys))
            });
        }
        keys.finish();
        vectorized!(simd, self.exponentiate_scores(tile));
        for Range { start, end } in batches {
            with_tile_rows!(end - start, S::FLOAT_TILE_ROWS, |QUERIES| {
                vectorized!(simd, self.add_values::<QUERIES>(start, tile, &mut values))
            });
        }
        values.finish();
    }

    /// Multiplies some queries with the tile's keys.
    #[inline(always)]
    fn compute_scores<const QUERIES: usize>(&mut self, first: usize, tile: &KvTile<F>, prefetcher: &mut Prefetcher) {
        let simd = self.simd;
        let len = self.shape.padded_head_size();
        let words = len / F::Input::GROUP;
        let steps = len / F::STEP;
        let scores = &mut self.scores[first * TILE_TOKENS..][..QUERIES * TILE_TOKENS];
        for first_token in (0..TILE_TOKENS).step_by(S::TILE_COLUMNS) {
            if first_token >= tile.len {
                break;
            }
            let mut stationary = tile.keys;
            for vector in 0..S::TILE_VECTORS {
                let token = first_token + vector * S::LANES;
                stationary[vector] = &tile.keys[token / SLAB_TOKENS][token % SLAB_TOKENS * F::GROUP..];
            }
            let inputs = tile::strided(&self.queries[first * words..], words);
            let operands =
                Operands::<F, QUERIES> { inputs, stationary, stationary_stride: SLAB_TOKENS * F::GROUP, steps };
            let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; QUERIES];
            tile::multiply(simd, &mut sums, S::TILE_VECTORS, operands, || prefetcher.step());
            if F::HAS_GRIDS {
                for vector in 0..S::TILE_VECTORS {
                    let token = first_token + vector * S::LANES;
                    let [scales, minima] = F::grids(simd, tile.keys[token / SLAB_TOKENS], token % SLAB_TOKENS);
                    for query in 0..QUERIES {
                        let offsets = simd.mul(minima, simd.splat(self.query_sums[first + query]));
                        sums[query][vector] = simd.mul_add(sums[query][vector], scales, offsets);
                    }
                }
            }
            for query in 0..QUERIES {
                let start = query * TILE_TOKENS + first_token;
                for vector in 0..S::TILE_VECTORS {
                    simd.store(sums[query][vector], &mut scores[start + vector * S::LANES..]);
                }
            }
        }
    }

    /// Caps the scores of a segment, and hides from each query the positions that it does not see.
    #[inline(always)]
    fn mask(&mut self, tile: &KvTile<F>, segment: &Segment) {
        let simd = self.simd;
        let positions = segment.positions.clone();
        let queries = queries_of(self.shape, from_ref(segment));
        let scores = &mut self.scores[queries.start * TILE_TOKENS..queries.end * TILE_TOKENS];
        if let Some(cap) = self.scoring.cap {
            for scores in scores.chunks_exact_mut(S::LANES) {
                simd.store(math::soft_cap(simd, simd.load(scores), cap * LOG2_E), scores);
            }
        }
        if positions.start + 1 < tile.start + TILE_TOKENS || self.scoring.first_visible(positions.end - 1) > tile.start
        {
            let in_tile = |position: usize| position.saturating_sub(tile.start).min(TILE_TOKENS);
            for ((position, ahead), scores) in
                positions.zip(segment.ahead).zip(scores.chunks_exact_mut(self.shape.group() * TILE_TOKENS))
            {
                let start = in_tile(self.scoring.first_visible(position));
                let end = in_tile(position + 1 + ahead as usize);
                for scores in scores.chunks_exact_mut(TILE_TOKENS) {
                    scores[..start].fill(f32::NEG_INFINITY);
                    scores[end..].fill(f32::NEG_INFINITY);
                }
            }
        }
    }

    /// Turns each query's scores into weights, and rescales what it has summed so far if its maximum rises.
    #[inline(always)]
    fn exponentiate_scores(&mut self, tile: &KvTile<F>) {
        let simd = self.simd;
        let len = self.shape.padded_value_size();
        for segment in tile.segments {
            self.mask(tile, segment);
        }
        for query in queries_of(self.shape, tile.segments) {
            let scores = &mut self.scores[query * TILE_TOKENS..][..TILE_TOKENS];
            let maximum = &mut self.maxima[query];
            let weight_sum = &mut self.weight_sums[query * S::LANES..][..S::LANES];
            let mut sum = simd.load(weight_sum);
            let mut minima_sum =
                if F::HAS_GRIDS { simd.load(&self.weighted_minima[query * S::LANES..]) } else { simd.zero() };
            let mut peak = simd.load(scores);
            for token in (S::LANES..TILE_TOKENS).step_by(S::LANES) {
                peak = simd.max(peak, simd.load(&scores[token..]));
            }
            if simd.any_greater(peak, simd.splat(*maximum + HEADROOM)) {
                let peak = math::max_lanes(simd, peak);
                let shrink = math::exp2(simd, simd.splat(*maximum - peak));
                for values in self.weighted_values[query * len..][..len].chunks_exact_mut(S::LANES) {
                    simd.store(simd.mul(simd.load(values), shrink), values);
                }
                sum = simd.mul(sum, shrink);
                minima_sum = simd.mul(minima_sum, shrink);
                *maximum = peak;
            }
            let maximum = simd.splat(*maximum);
            for token in (0..TILE_TOKENS).step_by(S::LANES) {
                let mut weights = math::exp2(simd, simd.sub(simd.load(&scores[token..]), maximum));
                sum = simd.add(sum, weights);
                if F::HAS_GRIDS {
                    let [scales, minima] = F::grids(simd, tile.values[token / SLAB_TOKENS], token % SLAB_TOKENS);
                    // A hidden position may have a NaN from the block's earlier owner, which survives a weight of zero.
                    let least = simd.splat(f32::MIN_POSITIVE);
                    minima_sum = simd.mul_add(weights, simd.zero_where_less(minima, weights, least), minima_sum);
                    weights = simd.mul(weights, simd.zero_where_less(scales, weights, least));
                }
                F::Input::store_input(simd, weights, scores, token);
            }
            simd.store(sum, weight_sum);
            if F::HAS_GRIDS {
                simd.store(minima_sum, &mut self.weighted_minima[query * S::LANES..]);
            }
        }
    }

    /// Adds the tile's values, times their weights, to the numerators of some queries.
    #[inline(always)]
    fn add_values<const QUERIES: usize>(&mut self, first: usize, tile: &KvTile<F>, prefetcher: &mut Prefetcher) {
        let len = self.shape.padded_value_size();
        let mut channel = 0;
        while channel + S::TILE_COLUMNS <= len {
            self.add_channels::<QUERIES>(first, tile, channel, S::TILE_VECTORS, prefetcher);
            channel += S::TILE_COLUMNS;
        }
        while S::TILE_COLUMNS > MAX_LANES && channel < len {
            self.add_channels::<QUERIES>(first, tile, channel, 1, prefetcher);
            channel += S::LANES;
        }
    }

    /// Does the work of [`Self::add_values`] for `vectors` SIMD vectors of channels, from `channel` on.
    #[inline(always)]
    fn add_channels<const QUERIES: usize>(
        &mut self,
        first: usize,
        tile: &KvTile<F>,
        channel: usize,
        vectors: usize,
        prefetcher: &mut Prefetcher,
    ) {
        let simd = self.simd;
        let len = self.shape.padded_value_size();
        let weighted = &mut self.weighted_values[first * len + channel..];
        let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; QUERIES];
        for query in 0..QUERIES {
            let weighted = &weighted[query * len..][..vectors * S::LANES];
            for vector in 0..vectors {
                sums[query][vector] = simd.load(&weighted[vector * S::LANES..]);
            }
        }
        for index in tile.visible.clone() {
            let slab = tile.values[index];
            let first_token = index * SLAB_TOKENS;
            let mut stationary = [slab; MAX_TILE_VECTORS];
            for vector in 0..vectors {
                stationary[vector] = &slab[(channel + vector * S::LANES) * F::GROUP..];
            }
            let operands = Operands::<F, QUERIES> {
                inputs: tile::strided(&self.scores[first * TILE_TOKENS + first_token / F::Input::GROUP..], TILE_TOKENS),
                stationary,
                stationary_stride: len * F::GROUP,
                steps: (tile.len - first_token).min(SLAB_TOKENS).div_ceil(F::STEP),
            };
            tile::multiply(simd, &mut sums, vectors, operands, || prefetcher.step());
        }
        for query in 0..QUERIES {
            let weighted = &mut weighted[query * len..][..vectors * S::LANES];
            for vector in 0..vectors {
                simd.store(sums[query][vector], &mut weighted[vector * S::LANES..]);
            }
        }
    }

    /// Divides the numerators by the denominators, and writes the result.
    #[inline(always)]
    pub fn write(&mut self, output: &SharedMatrix) {
        let simd = self.simd;
        let len = self.shape.padded_value_size();
        if F::HAS_GRIDS {
            for (weighted, minima) in
                self.weighted_values.chunks_exact_mut(len).zip(self.weighted_minima.chunks_exact(S::LANES))
            {
                let offset = math::sum_lanes(simd, simd.load(minima));
                for value in weighted.iter_mut() {
                    *value += offset;
                }
                F::hadamard(simd, weighted);
            }
        }
        let sums = self.weighted_values.chunks_exact(len).zip(self.weight_sums.chunks_exact(S::LANES));
        for ((row, head), (weighted, weight_sum)) in self.locations().zip(sums) {
            let factor = math::sum_lanes(simd, simd.load(weight_sum)).recip();
            // SAFETY: each head of each row belongs to one task.
            let head = unsafe { output.part(row, head * self.shape.value_head_size, self.shape.value_head_size) };
            for (value, weighted) in head.iter_mut().zip(weighted) {
                *value = weighted * factor;
            }
        }
    }
}
