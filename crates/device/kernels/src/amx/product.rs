//! Multiplies up to 32 input rows by a panel in AMX's tile registers.
//!
//! The panel is AVX-512's: a step holds four bytes of each of 64 columns. Sixteen steps of sixteen columns are just the
//! tile that AMX wants, so both kernels share one packing. A *block* is those sixteen steps of the inner dimension.
//!
//! A row's sum takes one instruction for each block, in order, in both loops here. So its bits do not depend on the
//! number of rows, even in bf16.

use super::{Amx, Instructions, ROW_BYTES, RowSums, TILE_ROWS, with_instructions};
use crate::memory::{CACHE_LINE, prefetch};
use crate::unit::UnitFormat;

pub(crate) const MAX_ROWS: usize = 2 * TILE_ROWS;
/// The steps in a block, each of which takes one 32-bit word from an input row.
pub(crate) const BLOCK_STEPS: usize = ROW_BYTES / 4;
const STEP_BYTES: usize = size_of::<RowSums>();
const BLOCK_BYTES: usize = BLOCK_STEPS * STEP_BYTES;

/// Sixteen input rows. Both strides count words.
#[derive(Clone, Copy)]
pub(crate) struct InputTile<'a> {
    pub words: &'a [f32],
    pub row_stride: usize,
    pub block_stride: usize,
}

impl InputTile<'_> {
    #[inline(always)]
    fn load<const TILE: usize>(self, instructions: impl Instructions, step: usize) {
        let words = &self.words[step / BLOCK_STEPS * self.block_stride + step % BLOCK_STEPS..];
        instructions.load::<TILE>(bytemuck::cast_slice(words), 4 * self.row_stride);
    }
}

/// Input rows in whole tiles. The rows that fill the last tile hold anything, and nobody reads their sums.
#[derive(Clone, Copy)]
pub(crate) struct InputTiles<'a> {
    pub first: InputTile<'a>,
    pub tile_stride: usize,
}

impl<'a> InputTiles<'a> {
    #[inline(always)]
    pub fn get(self, index: usize) -> InputTile<'a> {
        InputTile { words: &self.first.words[index * self.tile_stride..], ..self.first }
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
    /// The weights to prefetch meanwhile.
    pub ahead: &'a [u8],
}

impl Amx {
    /// Prepares this thread's tile registers for products of so many `steps`. Each task must call it before them.
    pub fn configure(self, steps: usize) {
        with_instructions!(self, |instructions| instructions.configure(steps));
    }

    /// Overwrites 16 or 32 rows of `sums`. The tiles must be configured for whole blocks.
    pub fn sum(self, factors: &Factors, sums: &mut [RowSums]) {
        with_instructions!(self, |instructions| multiply(instructions, factors, sums));
    }

    /// Starts the int8 product of the configured number of steps, which begin at `step` of `inputs` and at the start of
    /// `weights`. It goes on beside the vector instructions that follow, until [`Self::take_sums`].
    #[inline(always)]
    pub fn start_group(self, inputs: InputTile, step: usize, weights: &[u8]) {
        with_instructions!(self, |instructions| start_group(instructions, inputs, step, weights));
    }

    #[inline(always)]
    pub fn take_sums(self, sums: &mut [RowSums]) {
        with_instructions!(self, |instructions| store_four(instructions, sums));
    }
}

pub(super) fn multiply(instructions: impl Instructions, factors: &Factors, sums: &mut [RowSums]) {
    match (factors.lower, factors.format) {
        (Some(lower), UnitFormat::Int8) => two_by_two::<false>(instructions, *factors, lower, sums),
        (Some(lower), UnitFormat::Bf16) => two_by_two::<true>(instructions, *factors, lower, sums),
        (None, UnitFormat::Int8) => one_by_four::<false>(instructions, *factors, sums),
        (None, UnitFormat::Bf16) => one_by_four::<true>(instructions, *factors, sums),
    }
}

/// Returns a function that prefetches a share of `ahead`, to call once for each tile of `panel`. Between the products,
/// the prefetches neither delay them nor come all at once.
#[inline(always)]
fn fetcher(panel: &[u8], ahead: &[u8]) -> impl FnMut() {
    let lines = ahead.len().div_ceil(panel.len() / TILE_ROWS / ROW_BYTES * CACHE_LINE);
    let mut next_line = ahead.as_ptr();
    #[inline(always)]
    move || {
        for _ in 0..lines {
            prefetch(next_line);
            next_line = next_line.wrapping_add(CACHE_LINE);
        }
    }
}

/// Takes half the panel at a time, with two tiles of inputs and two of weights. Each loaded tile then serves two
/// products, which is the most that eight registers allow. Weights are streamed, so that the inputs can stay in the L1
/// cache for the second half.
#[inline(never)]
fn two_by_two<const BF16: bool>(
    instructions: impl Instructions,
    Factors { upper, panel, ahead, .. }: Factors,
    lower: InputTile,
    sums: &mut [RowSums],
) {
    let sums = bytes_of(sums);
    let mut fetch = fetcher(panel, ahead);
    for left in [0, 2 * ROW_BYTES] {
        let right = left + ROW_BYTES;
        zero_sums(instructions);
        for (block, weights) in panel.as_chunks::<BLOCK_BYTES>().0.iter().enumerate() {
            // Tile registers are not renamed, so a load waits for the last product that reads its register. In this
            // order, at least one other product is in flight meanwhile.
            instructions.stream::<6>(&weights[left..], STEP_BYTES);
            upper.load::<4>(instructions, block * BLOCK_STEPS);
            instructions.dot::<BF16, 0, 4, 6>();
            lower.load::<5>(instructions, block * BLOCK_STEPS);
            instructions.dot::<BF16, 2, 5, 6>();
            fetch();
            instructions.stream::<7>(&weights[right..], STEP_BYTES);
            instructions.dot::<BF16, 1, 4, 7>();
            instructions.dot::<BF16, 3, 5, 7>();
            fetch();
        }
        instructions.store::<0>(&mut sums[left..], STEP_BYTES);
        instructions.store::<2>(&mut sums[TILE_ROWS * STEP_BYTES + left..], STEP_BYTES);
        instructions.store::<1>(&mut sums[right..], STEP_BYTES);
        instructions.store::<3>(&mut sums[TILE_ROWS * STEP_BYTES + right..], STEP_BYTES);
    }
}

/// Takes the whole panel at once, and so reads it front to back. Sixteen rows or fewer wait mostly for memory.
#[inline(never)]
fn one_by_four<const BF16: bool>(
    instructions: impl Instructions,
    Factors { upper, panel, ahead, .. }: Factors,
    sums: &mut [RowSums],
) {
    let mut fetch = fetcher(panel, ahead);
    zero_sums(instructions);
    for (block, weights) in panel.as_chunks::<BLOCK_BYTES>().0.iter().enumerate() {
        upper.load::<4>(instructions, block * BLOCK_STEPS);
        add_four::<BF16>(instructions, weights, &mut fetch);
    }
    store_four(instructions, sums);
}

#[inline(always)]
pub(super) fn start_group(instructions: impl Instructions, inputs: InputTile, step: usize, weights: &[u8]) {
    zero_sums(instructions);
    inputs.load::<4>(instructions, step);
    add_four::<false>(instructions, weights, || ());
}

/// Adds the products of the inputs in tile 4 with all four tiles of a block's weights.
#[inline(always)]
fn add_four<const BF16: bool>(instructions: impl Instructions, weights: &[u8], mut between: impl FnMut()) {
    instructions.load::<5>(weights, STEP_BYTES);
    instructions.dot::<BF16, 0, 4, 5>();
    between();
    instructions.load::<6>(&weights[ROW_BYTES..], STEP_BYTES);
    instructions.dot::<BF16, 1, 4, 6>();
    between();
    instructions.load::<7>(&weights[2 * ROW_BYTES..], STEP_BYTES);
    instructions.dot::<BF16, 2, 4, 7>();
    between();
    instructions.load::<5>(&weights[3 * ROW_BYTES..], STEP_BYTES);
    instructions.dot::<BF16, 3, 4, 5>();
    between();
}

#[inline(always)]
pub(super) fn store_four(instructions: impl Instructions, sums: &mut [RowSums]) {
    let sums = bytes_of(&mut sums[..TILE_ROWS]);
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

#[inline(always)]
fn bytes_of(sums: &mut [RowSums]) -> &mut [u8] {
    // SAFETY: Vectors have no padding, and any bits are valid in them.
    unsafe { std::slice::from_raw_parts_mut(sums.as_mut_ptr().cast(), size_of_val(sums)) }
}
