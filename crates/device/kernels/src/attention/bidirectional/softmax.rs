//! The online softmax of a group of queries, one register tile and one stretch of keys at a time.

use std::ops::Range;

use bytemuck::cast_slice;

use super::{STRETCH, Task};
use crate::format::FloatOperand;
use crate::matrix::SharedMatrix;
use crate::simd::{Simd, math, vectorized};
use crate::tile::{self, MAX_TILE_VECTORS, Operands, even_part, with_tile_rows};

impl<S: Simd, F: FloatOperand> Task<'_, S, F> {
    pub(super) fn attend(&mut self, group: Range<usize>) {
        let simd = self.simd;
        let seen = self.seen_by(&group);
        let tiles = group.len().div_ceil(S::FLOAT_TILE_ROWS);
        for stretch in (seen.start / STRETCH * STRETCH..seen.end).step_by(STRETCH) {
            for Range { start, end } in (0..tiles).map(|index| even_part(group.len(), tiles, index)) {
                let positions = group.start + start..group.start + end;
                let seen = self.seen_by(&positions);
                let keys = seen.start.max(stretch)..seen.end.min(stretch + STRETCH);
                if !keys.is_empty() {
                    with_tile_rows!(end - start, S::FLOAT_TILE_ROWS, |QUERIES| {
                        vectorized!(simd, self.score::<QUERIES>(start, keys.clone()));
                        self.weigh(start, positions, keys.clone());
                        vectorized!(simd, self.add_values::<QUERIES>(start, keys));
                    });
                }
            }
        }
    }

    /// Multiplies the group's queries from the `first` on with some keys.
    #[inline(always)]
    fn score<const QUERIES: usize>(&mut self, first: usize, keys: Range<usize>) {
        let simd = self.simd;
        let inputs = tile::strided(&self.queries[first * self.width..], self.width);
        for start in keys.clone().step_by(S::TILE_COLUMNS) {
            let panel = cast_slice(&self.keys[start * self.width / F::GROUP..]);
            let operands = Operands::<F, QUERIES>::of_panel::<S>(inputs, panel, self.job.head_size.div_ceil(F::GROUP));
            let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; QUERIES];
            tile::multiply(simd, &mut sums, S::TILE_VECTORS, operands, || {});
            let scores = &mut self.scores[start - keys.start..][..(QUERIES - 1) * STRETCH + S::TILE_COLUMNS];
            for query in 0..QUERIES {
                for vector in 0..S::TILE_VECTORS {
                    simd.store(sums[query][vector], &mut scores[query * STRETCH + vector * S::LANES..]);
                }
            }
        }
    }

    /// Turns scores into weights, and rescales what their queries have summed so far. Tiles of all heights share it.
    #[inline(never)]
    fn weigh(&mut self, first: usize, positions: Range<usize>, keys: Range<usize>) {
        let simd = self.simd;
        let reach = self.job.reach.unwrap_or(usize::MAX);
        let len = keys.len().next_multiple_of(S::LANES);
        vectorized!(simd, {
            let rows = (first..).zip(positions).zip(self.scores.chunks_exact_mut(STRETCH));
            for ((query, position), scores) in rows {
                let scores = &mut scores[..len];
                if !self.biases.is_empty() {
                    let biases = &self.biases[keys.start + self.text.len() - 1 - position..][..len];
                    for (scores, biases) in scores.chunks_exact_mut(S::LANES).zip(biases.chunks_exact(S::LANES)) {
                        simd.store(simd.add(simd.load(scores), simd.load(biases)), scores);
                    }
                }
                let index = |key: usize| key.clamp(keys.start, keys.end) - keys.start;
                scores[..index(position.saturating_sub(reach))].fill(f32::NEG_INFINITY);
                scores[index((position + 1).saturating_add(reach))..].fill(f32::NEG_INFINITY);

                let earlier = self.maxima[query];
                let mut peak = simd.splat(earlier);
                for scores in scores.chunks_exact(S::LANES) {
                    peak = simd.max(simd.load(scores), peak);
                }
                self.maxima[query] = math::max_lanes(simd, peak);
                let peak = simd.splat(self.maxima[query]);
                let denominator = &mut self.denominators[query * S::LANES..];
                let mut sum = simd.load(denominator);
                if earlier > f32::MIN {
                    let shrink = math::exp2(simd, simd.sub(simd.splat(earlier), peak));
                    sum = simd.mul(sum, shrink);
                    for sums in self.numerators[query * self.width..][..self.width].chunks_exact_mut(S::LANES) {
                        simd.store(simd.mul(simd.load(sums), shrink), sums);
                    }
                }
                for key in (0..len).step_by(S::LANES) {
                    let weights = math::exp2(simd, simd.sub(simd.load(&scores[key..]), peak));
                    sum = simd.add(sum, weights);
                    F::store_input(simd, weights, scores, key);
                }
                simd.store(sum, denominator);
            }
        });
    }

    /// Adds the values of some keys, times their weights, to the numerators of the queries from the `first` on.
    #[inline(always)]
    fn add_values<const QUERIES: usize>(&mut self, first: usize, keys: Range<usize>) {
        let channels = self.job.head_size.next_multiple_of(S::LANES);
        let mut channel = 0;
        while channel + S::TILE_COLUMNS <= channels {
            channel += self.add_channels::<QUERIES>(first, &keys, channel, S::TILE_VECTORS);
        }
        if S::TILE_VECTORS > 2 && channel + 2 * S::LANES <= channels {
            channel += self.add_channels::<QUERIES>(first, &keys, channel, 2);
        }
        if channel < channels {
            self.add_channels::<QUERIES>(first, &keys, channel, 1);
        }
    }

    /// Does that for some `vectors` of channels, and returns how many channels those are.
    #[inline(always)]
    fn add_channels<const QUERIES: usize>(
        &mut self,
        first: usize,
        keys: &Range<usize>,
        channel: usize,
        vectors: usize,
    ) -> usize {
        let simd = self.simd;
        let width = self.width;
        let numerators = &mut self.numerators[first * width + channel..];
        let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; QUERIES];
        let mut stationary = [&[][..]; MAX_TILE_VECTORS];
        for vector in 0..vectors {
            stationary[vector] =
                cast_slice(&self.values[keys.start / F::GROUP * width + channel + vector * S::LANES..]);
            for query in 0..QUERIES {
                sums[query][vector] = simd.load(&numerators[query * width + vector * S::LANES..]);
            }
        }
        let inputs = tile::strided(self.scores, STRETCH);
        let steps = keys.len().div_ceil(F::GROUP);
        let operands = Operands::<F, QUERIES> { inputs, stationary, stationary_stride: width * F::GROUP, steps };
        tile::multiply(simd, &mut sums, vectors, operands, || {});
        for query in 0..QUERIES {
            for vector in 0..vectors {
                simd.store(sums[query][vector], &mut numerators[query * width + vector * S::LANES..]);
            }
        }
        vectors * S::LANES
    }

    #[inline(always)]
    pub(super) fn write(&self, group: Range<usize>, output: &SharedMatrix) {
        let simd = self.simd;
        let size = self.job.head_size;
        for (query, position) in group.enumerate() {
            let factor = simd.splat(math::sum_lanes(simd, simd.load(&self.denominators[query * S::LANES..])).recip());
            // SAFETY: Texts do not overlap, and each head of each of their rows belongs to one task.
            let head = unsafe { output.part(self.text.start + position, self.head * size, size) };
            for (results, sums) in head.chunks_mut(S::LANES).zip(self.numerators[query * self.width..].chunks(S::LANES))
            {
                simd.store_part(simd.mul(simd.load(sums), factor), results);
            }
        }
    }
}
