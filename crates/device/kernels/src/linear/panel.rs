//! Multiplies any number of encoded rows by one panel of float or int8 weights, in register tiles.
//!
//! A panel is larger than the L1 cache, so whatever a tile reads before or after its inner loop has been evicted by the
//! tile before. The tiles of many rows therefore leave their sums in a buffer, and share one epilogue.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::cast_slice;

use super::encode::Inputs;
use super::finish::{self, Output};
use super::product::Tile;
use crate::format::Operand;
use crate::matrix::padded;
use crate::simd::{Simd, vectorized};
use crate::tile::{MAX_TILE_VECTORS, Operands, RowSums, Sums, with_tile_rows};

/// The most rows that share an epilogue. Their sums take a quarter of the L1 cache or less.
pub(super) const MAX_ROWS: usize = 48;
/// With at most this many rows, memory is about as slow as the arithmetic, and has to be kept busy all the time.
/// The tiles then take turns on each *chunk* of the panel, and prefetch the next chunk.
const MAX_STREAMING_ROWS: usize = 24;
const CHUNK_BYTES: usize = 16 << 10;

/// Collects the integer sums of a panel whose inner dimension several threads share. They are exact in any order.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct SharedSums(Mutex<(usize, Vec<f32>)>);

/// Multiplies the rows of `tile`, and stores the results.
pub(super) fn run<S: Simd, F: Operand>(simd: S, inputs: &Inputs, tile: &Tile, output: &Output) {
    let mut room = [MaybeUninit::uninit(); MAX_ROWS];
    let is_streaming = tile.rows.len() <= MAX_STREAMING_ROWS;
    for tile in tile.chunks(MAX_ROWS) {
        let sums =
            multiply::<S, F>(simd, inputs, &tile, 0..padded(tile.linear.inputs), is_streaming, output, &mut room);
        finish::run(simd, sums, inputs, &tile, output);
    }
}

/// Multiplies some columns of the int8 rows of `tile`. The call that completes `shared` stores the results.
pub(super) fn run_part<S: Simd>(
    simd: S,
    inputs: &Inputs,
    tile: &Tile,
    columns: Range<usize>,
    shared: &SharedSums,
    output: &Output,
) {
    let mut room = [MaybeUninit::uninit(); MAX_ROWS];
    let is_streaming = tile.rows.len() <= MAX_STREAMING_ROWS;
    let sums = multiply::<S, S::Int8>(simd, inputs, tile, columns.clone(), is_streaming, output, &mut room);
    let mut guard = shared.0.lock().unwrap_or_else(PoisonError::into_inner);
    let (done, earlier) = &mut *guard;
    earlier.resize(sums.len() * S::TILE_COLUMNS, 0.0);
    let is_first = *done == 0;
    *done = (*done + columns.len()) % padded(tile.linear.inputs);
    let is_last = *done == 0;
    vectorized!(simd, {
        for (sums, earlier) in sums.iter_mut().zip(earlier.chunks_exact_mut(S::TILE_COLUMNS)) {
            for (sum, earlier) in sums.iter_mut().zip(earlier.chunks_exact_mut(S::LANES)) {
                if !is_first {
                    *sum = simd.add_int(*sum, simd.load(earlier));
                }
                if !is_last {
                    simd.store(*sum, earlier);
                }
            }
        }
    });
    drop(guard);
    if is_last {
        finish::run(simd, sums, inputs, tile, output);
    }
}

/// Returns each row's sums over some of its `columns`, which start and end at whole rotation blocks.
fn multiply<'a, S: Simd, F: Operand>(
    simd: S,
    inputs: &Inputs,
    tile: &Tile,
    columns: Range<usize>,
    is_streaming: bool,
    output: &Output,
    room: &'a mut [MaybeUninit<RowSums<S>>],
) -> &'a mut [RowSums<S>] {
    let max_rows = if F::INTEGER { S::INT8_TILE_ROWS } else { S::FLOAT_TILE_ROWS };
    let step_bytes = step_bytes::<S, F>();
    let panel = tile.linear.panel(tile.panel);
    let steps = columns.start / F::GROUP..columns.end / F::GROUP;
    let chunk_steps = if is_streaming { CHUNK_BYTES / step_bytes } else { steps.len() };
    let room = &mut room[..tile.rows.len()];
    vectorized!(simd, room.fill(MaybeUninit::new([simd.zero(); MAX_TILE_VECTORS])));
    // SAFETY: Every element has just been written.
    let sums = unsafe { room.assume_init_mut() };
    finish::fetch_columns::<S>(tile);
    let mut start = steps.start;
    while start < steps.end {
        // The short chunk comes first, so that what lies a chunk ahead is either all in this panel or all in the next.
        let end = start + (steps.end - start - 1) % chunk_steps + 1;
        let ahead = match is_streaming {
            true if end < steps.end => &panel[(start + chunk_steps) * step_bytes..(end + chunk_steps) * step_bytes],
            true => &tile.ahead[..tile.ahead.len().min((end - start) * step_bytes)],
            false => tile.ahead,
        };
        let mut first = 0;
        for part in (Tile { ahead, ..*tile }).split(max_rows) {
            if end == steps.end {
                finish::fetch_rows::<S>(&part, output);
            }
            let rows = part.rows.len();
            with_tile_rows!(rows, if F::INTEGER { S::INT8_TILE_ROWS } else { S::FLOAT_TILE_ROWS }, |ROWS| {
                let sums = sums[first..].first_chunk_mut().expect("each row has sums");
                vectorized!(simd, add_tile::<S, F, ROWS>(simd, sums, inputs.rows(part.rows), panel, start..end, &part))
            });
            first += rows;
        }
        start = end;
    }
    sums
}

#[inline(always)]
fn step_bytes<S: Simd, F: Operand>() -> usize {
    S::TILE_COLUMNS * F::GROUP * size_of::<F::Element>()
}

/// Adds some `steps` of one register tile's product to its sums, and prefetches for the `tile` meanwhile.
#[inline(always)]
fn add_tile<S: Simd, F: Operand, const ROWS: usize>(
    simd: S,
    saved: &mut Sums<S, ROWS>,
    rows: [&[f32]; ROWS],
    panel: &[u8],
    steps: Range<usize>,
    tile: &Tile,
) {
    let operands = Operands::<F, ROWS>::of_panel::<S>(rows, cast_slice(panel), panel.len() / step_bytes::<S, F>());
    let fetch = tile.fetcher(steps.len(), step_bytes::<S, F>());
    let mut sums = *saved;
    F::multiply_panel(simd, &mut sums, operands, steps, fetch);
    *saved = sums;
}
