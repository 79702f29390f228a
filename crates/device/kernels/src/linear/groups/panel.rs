//! Decodes a panel one [`Chunk`] at a time, for the kernels that multiply many rows: in vectors, or on a matrix unit.

use std::mem::MaybeUninit;

use super::chunk::{self, Chunk};
use super::decode::{Cursor, with_bits};
use super::encode::row_words;
use super::product::{MAX_ROWS, scale_columns};
use super::{Groups, LANE_BYTES, UNIT_STEPS};
use crate::linear::encode::Inputs;
use crate::linear::finish::{self, Output};
use crate::linear::product::Tile;
use crate::matrix::padded;
use crate::memory::{CACHE_LINE, prefetch_near, with_scratch};
use crate::simd::{Simd, vectorized};
use crate::tile::{MAX_TILE_VECTORS, RowSums};

/// Adds the products of a chunk and some whole encoded rows to their sums. The flag marks the panel's last chunk.
type AddChunk<'a, S> = dyn FnMut(&mut Chunk, &[&[f32]], &mut [RowSums<S>], Ahead, bool) + 'a;

/// Decodes the tile's panel, gives each chunk to `add`, and stores the results.
pub(super) fn with_chunks<S: Simd>(
    simd: S,
    groups: &Groups,
    inputs: &Inputs,
    tile: &Tile,
    output: &Output,
    add: &mut AddChunk<S>,
) {
    let len = padded(tile.linear.inputs);
    let steps = len / LANE_BYTES;
    let mut rows = [MaybeUninit::uninit(); MAX_ROWS];
    let rows = &mut rows[..tile.rows.len()];
    for (words, row) in rows.iter_mut().zip(tile.rows.chunks(1)) {
        words.write(&inputs.rows::<1>(row)[0][..row_words(len, groups.is_rotated)]);
    }
    // SAFETY: Every element has just been written.
    let rows = unsafe { rows.assume_init_ref() };
    let mut cursor = Cursor::new(tile.linear.panel(tile.panel), groups, len);
    let mut runs = groups.panels[tile.panel].runs.iter();
    let mut run = runs.next().expect("a panel has a run");
    let mut run_end = run.units * UNIT_STEPS;
    with_scratch(chunk::max_words::<S>() + rows.len() * MAX_TILE_VECTORS * S::LANES, |scratch| {
        let (words, sums) = scratch.split_at_mut(chunk::max_words::<S>());
        let mut chunk = Chunk::new(words);
        sums.fill(0.0);
        // SAFETY: A vector is nothing but floats.
        let (_, sums, _) = unsafe { sums.align_to_mut::<[S::Vector; MAX_TILE_VECTORS]>() };
        assert_eq!(sums.len(), rows.len(), "scratch memory is aligned");
        while cursor.step < steps {
            let end = (cursor.step + chunk::max_steps::<S>()).min(steps);
            let own_steps = end - cursor.step;
            let bytes_left = cursor.panel.len();
            chunk.clear(groups);
            vectorized!(simd, {
                while cursor.step < end {
                    if cursor.step == run_end {
                        run = runs.next().expect("the runs cover the panel");
                        run_end += run.units * UNIT_STEPS;
                    }
                    let own = *run;
                    with_bits!(own.layout.codes, |BITS| {
                        while cursor.step < end.min(run_end) {
                            chunk.push::<S, BITS>(simd, &own, cursor.next_group::<S, BITS>(&own));
                        }
                    });
                }
            });
            // The next chunk is taken to be a whole one, with codes as wide as these.
            let next = if end < steps { cursor.panel } else { tile.ahead };
            let next_bytes = (bytes_left - cursor.panel.len()) * chunk::max_steps::<S>() / own_steps;
            let ahead = Ahead { address: next.as_ptr(), step_bytes: next_bytes.min(next.len()).div_ceil(own_steps) };
            add(&mut chunk, rows, sums, ahead, end == steps);
        }
        vectorized!(simd, scale_columns(simd, tile, sums));
        finish::run(simd, sums, inputs, tile, output);
    });
}

/// Spreads the prefetching of the next chunk evenly over the steps of all tiles.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    address: *const u8,
    step_bytes: usize,
}

impl Ahead {
    pub fn shared_by(self, tiles: usize) -> Self {
        Self { step_bytes: self.step_bytes.div_ceil(tiles), ..self }
    }

    #[inline(always)]
    pub fn advance(&mut self, steps: usize) {
        let bytes = steps * self.step_bytes;
        prefetch_near(self.address);
        for line in 1..bytes.div_ceil(CACHE_LINE) {
            prefetch_near(self.address.wrapping_add(line * CACHE_LINE));
        }
        self.address = self.address.wrapping_add(bytes);
    }
}
