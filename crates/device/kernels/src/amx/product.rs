//! Multiplies up to 32 input rows by a panel in AMX's tile registers.
//!
//! The panel is AVX-512's: a step holds four bytes of each of 64 columns. Sixteen steps of sixteen columns are just the
//! tile that AMX wants, so both kernels share one packing. A *block* is those sixteen steps of the inner dimension.
//!
//! A row's sum takes one instruction for each block, in order, in both loops here. So its bits do not depend on the
//! number of rows, even in bf16.

use super::{Amx, Instructions, ROW_BYTES, RowSums, TILE_ROWS, with_instructions};
use crate::unit::UnitFormat;

pub(crate) const MAX_ROWS: usize = 2 * TILE_ROWS;
/// The 32-bit words that one block takes from an input row.
pub(crate) const BLOCK_WORDS: usize = ROW_BYTES / 4;
/// The caller's prefetching runs once for this many bytes of weights, which are one tile.
pub(crate) const PREFETCH_BYTES: usize = TILE_ROWS * ROW_BYTES;
const STEP_BYTES: usize = size_of::<RowSums>();
const BLOCK_BYTES: usize = TILE_ROWS * STEP_BYTES;

/// Sixteen input rows. Both strides count words.
#[derive(Clone, Copy)]
pub(crate) struct InputTile<'a> {
    pub words: &'a [f32],
    pub row_stride: usize,
    pub block_stride: usize,
}

impl InputTile<'_> {
    #[inline(always)]
    fn load<const TILE: usize>(self, instructions: impl Instructions, block: usize) {
        instructions.load::<TILE>(bytemuck::cast_slice(&self.words[block * self.block_stride..]), 4 * self.row_stride);
    }
}

/// The operands of one call.
#[derive(Clone, Copy)]
pub(crate) struct Factors<'a> {
    pub format: UnitFormat,
    pub upper: InputTile<'a>,
    /// The rows after the first sixteen, if there are any.
    pub lower: Option<InputTile<'a>>,
    pub panel: &'a [u8],
}

impl Amx {
    /// Prepares this thread's tile registers. It must come before [`Self::multiply`] in each task.
    pub fn configure(self) {
        with_instructions!(self, |instructions| instructions.configure());
    }

    /// Overwrites 16 or 32 rows of `sums`. Calling `fetch` between the products hides it behind them.
    #[inline(always)]
    pub fn multiply(self, factors: Factors, sums: &mut [RowSums], fetch: impl FnMut()) {
        with_instructions!(self, |instructions| multiply(instructions, factors, sums, fetch));
    }
}

#[inline(always)]
pub(super) fn multiply(instructions: impl Instructions, factors: Factors, sums: &mut [RowSums], fetch: impl FnMut()) {
    // SAFETY: Vectors have no padding, and any bits are valid in them.
    let sums = unsafe { std::slice::from_raw_parts_mut(sums.as_mut_ptr().cast(), size_of_val(sums)) };
    match factors.lower {
        Some(lower) => two_by_two(instructions, factors, lower, sums, fetch),
        None => one_by_four(instructions, factors, sums, fetch),
    }
}

/// Takes half the panel at a time, with two tiles of inputs and two of weights. Each loaded tile then serves two
/// products, which is the most that eight registers allow. Weights are streamed, so that the inputs can stay in the L1
/// cache for the second half.
#[inline(always)]
fn two_by_two(
    instructions: impl Instructions,
    Factors { format, upper, panel, .. }: Factors,
    lower: InputTile,
    sums: &mut [u8],
    mut fetch: impl FnMut(),
) {
    for left in [0, 2 * ROW_BYTES] {
        let right = left + ROW_BYTES;
        zero_sums(instructions);
        for (block, weights) in panel.chunks_exact(BLOCK_BYTES).enumerate() {
            // Tile registers are not renamed, so a load waits for the last product that reads its register. In this
            // order, at least one other product is in flight meanwhile.
            instructions.stream::<6>(&weights[left..], STEP_BYTES);
            upper.load::<4>(instructions, block);
            instructions.dot::<0, 4, 6>(format);
            lower.load::<5>(instructions, block);
            instructions.dot::<2, 5, 6>(format);
            fetch();
            instructions.stream::<7>(&weights[right..], STEP_BYTES);
            instructions.dot::<1, 4, 7>(format);
            instructions.dot::<3, 5, 7>(format);
            fetch();
        }
        instructions.store::<0>(&mut sums[left..], STEP_BYTES);
        instructions.store::<2>(&mut sums[TILE_ROWS * STEP_BYTES + left..], STEP_BYTES);
        instructions.store::<1>(&mut sums[right..], STEP_BYTES);
        instructions.store::<3>(&mut sums[TILE_ROWS * STEP_BYTES + right..], STEP_BYTES);
    }
}

/// Takes the whole panel at once, and so reads it front to back. Sixteen rows or fewer wait mostly for memory.
#[inline(always)]
fn one_by_four(
    instructions: impl Instructions,
    Factors { format, upper, panel, .. }: Factors,
    sums: &mut [u8],
    mut fetch: impl FnMut(),
) {
    zero_sums(instructions);
    for (block, weights) in panel.chunks_exact(BLOCK_BYTES).enumerate() {
        instructions.stream::<5>(weights, STEP_BYTES);
        upper.load::<4>(instructions, block);
        instructions.dot::<0, 4, 5>(format);
        fetch();
        instructions.stream::<6>(&weights[ROW_BYTES..], STEP_BYTES);
        instructions.dot::<1, 4, 6>(format);
        fetch();
        instructions.stream::<7>(&weights[2 * ROW_BYTES..], STEP_BYTES);
        instructions.dot::<2, 4, 7>(format);
        fetch();
        instructions.stream::<5>(&weights[3 * ROW_BYTES..], STEP_BYTES);
        instructions.dot::<3, 4, 5>(format);
        fetch();
    }
    instructions.store::<0>(sums, STEP_BYTES);
    instructions.store::<1>(&mut sums[ROW_BYTES..], STEP_BYTES);
    instructions.store::<2>(&mut sums[2 * ROW_BYTES..], STEP_BYTES);
    instructions.store::<3>(&mut sums[3 * ROW_BYTES..], STEP_BYTES);
}

#[inline(always)]
fn zero_sums(instructions: impl Instructions) {
    instructions.zero::<0>();
    instructions.zero::<1>();
    instructions.zero::<2>();
    instructions.zero::<3>();
}
