//! The one inner loop of matrix multiplication, behind float and int8 linear layers and both products of attention.
//!
//! It computes a *tile*: the sums of a few input rows and a few vectors of columns, which all stay in registers. A
//! *step* is one iteration along the inner dimension. Between steps the caller prefetches the next weights or KV, so
//! memory and arithmetic overlap within a core.

use std::sync::atomic::{Ordering, compiler_fence};

use crate::format::Operand;
use crate::simd::Simd;

pub(crate) const MAX_TILE_VECTORS: usize = 4;

/// The sums of one input row. An instruction set with a narrower tile leaves the last vectors unused.
pub(crate) type RowSums<S> = [<S as Simd>::Vector; MAX_TILE_VECTORS];
pub(crate) type Sums<S, const ROWS: usize> = [RowSums<S>; ROWS];

/// The two sides of a tile's product, over `steps` lane-sized steps of the inner dimension.
pub(crate) struct Operands<'a, F: Operand, const ROWS: usize> {
    pub inputs: [&'a [f32]; ROWS],
    /// The weights, keys or values for each vector of the tile. Step `k` starts at `k * stationary_stride`.
    pub stationary: [&'a [F::Element]; MAX_TILE_VECTORS],
    pub stationary_stride: usize,
    pub steps: usize,
}

impl<'a, F: Operand, const ROWS: usize> Operands<'a, F, ROWS> {
    /// Takes the stationary operand from a panel, in which the vectors of each step are contiguous.
    #[inline(always)]
    pub fn of_panel<S: Simd>(inputs: [&'a [f32]; ROWS], panel: &'a [F::Element], steps: usize) -> Self {
        let mut stationary = [panel; MAX_TILE_VECTORS];
        for vector in 0..S::TILE_VECTORS {
            stationary[vector] = &panel[vector * S::LANES * F::GROUP..];
        }
        Self { inputs, stationary, stationary_stride: S::TILE_COLUMNS * F::GROUP, steps }
    }

    /// Keeps only some of the steps.
    #[inline(always)]
    pub fn part(mut self, steps: std::ops::Range<usize>) -> Self {
        self.inputs.iter_mut().for_each(|row| *row = &row[steps.start * F::INPUT_WORDS..]);
        self.stationary.iter_mut().for_each(|vector| *vector = &vector[steps.start * self.stationary_stride..]);
        Self { steps: steps.len(), ..self }
    }
}

/// Splits `words` into rows that start every `stride` words.
#[inline(always)]
pub(crate) fn strided<const ROWS: usize>(words: &[f32], stride: usize) -> [&[f32]; ROWS] {
    let mut rows = [words; ROWS];
    for row in 1..ROWS {
        rows[row] = &words[row * stride..];
    }
    rows
}

/// Adds the product to the first `vectors` of each row of `sums`, and calls `each_step` once a step.
///
/// Each sum takes its terms in the order of the inner dimension, so it does not depend on the shape of the tile.
#[inline(always)]
pub(crate) fn multiply<S: Simd, F: Operand, const ROWS: usize>(
    simd: S,
    sums: &mut Sums<S, ROWS>,
    vectors: usize,
    operands: Operands<F, ROWS>,
    mut each_step: impl FnMut(),
) {
    let Operands { inputs, stationary, stationary_stride, steps } = operands;
    let vector_len = S::LANES * F::GROUP;
    for row in 0..ROWS {
        assert!(steps > 0 && steps * F::INPUT_WORDS <= inputs[row].len());
    }
    for vector in 0..vectors {
        assert!((steps - 1) * stationary_stride + vector_len <= stationary[vector].len());
    }
    for step in 0..steps {
        each_step();
        for part in 0..F::PARTS {
            if F::PARTS > 1 {
                // Otherwise the compiler keeps what the parts share in registers, and runs out of them.
                compiler_fence(Ordering::SeqCst);
            }
            let mut loaded = [simd.zero(); MAX_TILE_VECTORS];
            for vector in 0..vectors {
                let start = step * stationary_stride;
                // SAFETY: The assertions above checked the range of the last step, which ends furthest.
                let elements = unsafe { stationary[vector].get_unchecked(start..start + vector_len) };
                loaded[vector] = F::load(simd, elements, part);
            }
            for row in 0..ROWS {
                let start = step * F::INPUT_WORDS;
                // SAFETY: The assertions above checked that each row has the words of all steps.
                let input = unsafe { inputs[row].get_unchecked(start + part..start + F::INPUT_WORDS) };
                for vector in 0..vectors {
                    sums[row][vector] = F::multiply_add(simd, sums[row][vector], loaded[vector], input);
                }
            }
        }
    }
}

/// Evaluates `$body` with the constant `$constant` set to `$rows`, a height from 1 to `$max`.
macro_rules! with_tile_rows {
    ($rows:expr, $max:expr, |$constant:ident| $body:expr) => {
        $crate::tile::with_tile_rows!(@arms $rows, $max, $constant, $body, 1 2 3 4 5 6)
    };
    (@arms $rows:expr, $max:expr, $constant:ident, $body:expr, $($height:literal)*) => {
        match $rows {
            $($height if const { $height <= $max } => {
                const $constant: usize = $height;
                $body
            })*
            rows => unreachable!("no tile is {rows} rows high"),
        }
    };
}
pub(crate) use with_tile_rows;

/// Cuts `len` items into `parts` as evenly as possible, and returns the range of part `index`.
#[inline(always)]
pub(crate) fn even_part(len: usize, parts: usize, index: usize) -> std::ops::Range<usize> {
    len * index / parts..len * (index + 1) / parts
}
