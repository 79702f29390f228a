//! Computes the partial results of some queries over one tile: their scores, the softmax weights of those, and the
//! weighted sums of the values (`weights`, `products`).

use std::ops::Range;

use super::operand::CacheOperand;
use super::partial;
use super::prefetch::Prefetcher;
use super::products::{KeyProduct, Slabs, ValueProduct, Weights};
use super::queries::Queries;
use super::tiles::Tile;
use super::weights::{CHUNK_VECTORS, Weigher};
use super::{HeadShape, SLAB_TOKENS, TILE_TOKENS};
use crate::simd::{MAX_LANES, Simd, vectorized};
use crate::tile::with_tile_rows;

/// Queries go through the three stages in *rounds* of this many. Their scores then stay in the L1 cache with the tile.
const ROUND_QUERIES: usize = 12;

pub(super) struct Softmax<'a> {
    cap: Option<f32>,
    value_len: usize,
    /// These have a tile's length for each query of a round.
    scores: &'a mut [f32],
    weights: &'a mut [f32],
    /// See [`Weights::minima`].
    minima: [f32; ROUND_QUERIES],
}

/// Cuts some queries as evenly as possible into ranges of at most `max_len`.
#[inline(always)]
fn even_ranges(mut queries: Range<usize>, max_len: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let left = queries.len();
        let len = if left >= 2 * max_len {
            max_len
        } else if left > max_len {
            left.div_ceil(2)
        } else {
            left
        };
        queries.start += len;
        (len > 0).then(|| queries.start - len..queries.start)
    })
}

impl<'a> Softmax<'a> {
    pub const SCRATCH_LEN: usize = 2 * ROUND_QUERIES * TILE_TOKENS;

    pub fn new(cap: Option<f32>, shape: HeadShape, scratch: &'a mut [f32]) -> Self {
        let (scores, weights) = scratch.split_at_mut(Self::SCRATCH_LEN / 2);
        Self { cap, value_len: shape.padded_value_size(), scores, weights, minima: [0.0; _] }
    }

    /// Writes the result of each of the tile's queries to its slot. One prefetcher runs during each product. The
    /// second is left for the caller to top up and finish.
    pub fn run<S: Simd, F: CacheOperand>(
        &mut self,
        simd: S,
        queries: &Queries,
        tile: &Tile,
        slabs: &Slabs<F::Element>,
        [during_keys, during_values]: &mut [Prefetcher; 2],
        slots: &mut [f32],
    ) {
        let slot_len = partial::slot_len(self.value_len);
        let columns = tile.visible.start * SLAB_TOKENS / S::TILE_COLUMNS..tile.len.div_ceil(S::TILE_COLUMNS);
        let values = ValueProduct::new::<F>(&slabs.values, self.value_len, tile.visible.clone(), tile.len);
        let whole_channels = self.value_len / S::TILE_COLUMNS * S::TILE_COLUMNS;
        let batches = tile.queries().len().div_ceil(S::FLOAT_TILE_ROWS);
        if tile.queries().len() <= ROUND_QUERIES {
            during_keys.keep_reserve();
            during_values.keep_reserve();
        }
        during_keys.spread_over(batches * columns.len());
        during_values.spread_over(batches * self.value_len.div_ceil(S::TILE_COLUMNS));
        let weigher = Weigher::<F> { cap: self.cap, first_position: tile.start, values: &slabs.values };
        for round in even_ranges(tile.queries(), ROUND_QUERIES) {
            for Range { start, end } in even_ranges(round.clone(), S::FLOAT_TILE_ROWS) {
                let product = KeyProduct {
                    queries: &queries.words[start * queries.stride..],
                    stride: queries.stride,
                    query_sums: &queries.sums[start..],
                    keys: &slabs.keys,
                };
                let scores = &mut self.scores[(start - round.start) * TILE_TOKENS..];
                with_tile_rows!(end - start, S::FLOAT_TILE_ROWS, |ROWS| vectorized!(simd, {
                    for column in columns.clone() {
                        product.run::<S, F, ROWS>(simd, column * S::TILE_COLUMNS, scores, during_keys);
                    }
                }));
            }
            let slots = &mut slots[round.start * slot_len..round.end * slot_len];
            vectorized!(simd, {
                let len = tile.len.next_multiple_of(CHUNK_VECTORS * S::LANES);
                for (query, &seen) in queries.seen[round.clone()].iter().enumerate() {
                    let scores = &mut self.scores[query * TILE_TOKENS..][..len];
                    let weights = &mut self.weights[query * TILE_TOKENS..][..TILE_TOKENS];
                    let slot = &mut slots[query * slot_len..][..slot_len];
                    during_keys.top_up();
                    self.minima[query] = weigher.run(simd, seen, scores, weights, slot);
                }
            });
            for Range { start, end } in even_ranges(0..round.len(), S::FLOAT_TILE_ROWS) {
                let weights = Weights { words: &self.weights[start * TILE_TOKENS..], minima: &self.minima[start..] };
                let slots = &mut slots[start * slot_len..];
                with_tile_rows!(end - start, S::FLOAT_TILE_ROWS, |ROWS| vectorized!(simd, {
                    for column in 0..whole_channels / S::TILE_COLUMNS {
                        let channels = (column * S::TILE_COLUMNS, S::TILE_VECTORS);
                        values.run::<S, F, ROWS>(simd, &weights, channels, (slots, slot_len), during_values);
                    }
                }));
                if const { S::TILE_COLUMNS > MAX_LANES } && whole_channels < self.value_len {
                    with_tile_rows!(end - start, S::FLOAT_TILE_ROWS, |ROWS| vectorized!(simd, {
                        for channel in (whole_channels..self.value_len).step_by(S::LANES) {
                            values.run::<S, F, ROWS>(simd, &weights, (channel, 1), (slots, slot_len), during_values);
                        }
                    }));
                }
            }
        }
        during_keys.finish();
    }
}
