//! An exact int8 product for x86 CPUs without VNNI, whose `maddubs` multiplies bytes into saturating 16-bit sums.
//!
//! A *step* is four input codes, and the products of two steps are added in 16 bits. Codes that could overflow that sum
//! are zeroed in the encoded row and listed after it as *spills*, which are multiplied separately.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use crate::format::Operand;
use crate::integer::{Int8Bytes, Int8Operand};
use crate::simd::Simd;
use crate::tile::{MAX_TILE_VECTORS, Operands, Sums};

/// A pair of steps has at most this many spills: the odd codes of each step, and then the rest of the second step.
const MAX_SPILLS_PER_PAIR: usize = 3;
const ODD_CODES: u32 = 0xFF00_FF00;

/// An encoded row is one word for each step, then the number of spills, then the step and the word of each spill.
pub(crate) struct Int8Paired;

/// Whether multiplying these two steps of input codes by some weights could overflow a 16-bit sum.
#[inline(always)]
fn overflows(pair: u64) -> bool {
    const LOW_BYTES: u64 = 0x00FF_00FF_00FF_00FF;
    let signs = pair >> 7 & 0x0101_0101_0101_0101;
    let negative = (signs << 8).wrapping_sub(signs);
    let raised_sums = |magnitudes: u64| {
        let halves = (magnitudes & LOW_BYTES) + (magnitudes >> 8 & LOW_BYTES);
        (halves + (halves >> 32)).wrapping_add(0x7F7F_7F7F)
    };
    (raised_sums(pair & !negative) | raised_sums((!pair & negative) + signs)) & 0x8000_8000 != 0
}

impl Operand for Int8Paired {
    type Element = i8;
    const GROUP: usize = 4;
    const INTEGER: bool = true;

    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[i8], _: usize) -> S::Vector {
        simd.load_i8_quads(elements)
    }

    #[inline(always)]
    fn multiply_panel<S: Simd, const ROWS: usize>(
        simd: S,
        sums: &mut Sums<S, ROWS>,
        Operands { inputs, stationary: [panel, ..], steps, .. }: Operands<Self, ROWS>,
        part: Range<usize>,
        mut each_step: impl FnMut(),
    ) {
        let (vector_len, step_len) = (S::LANES * Self::GROUP, S::TILE_COLUMNS * Self::GROUP);
        assert!(part.start.is_multiple_of(2) && part.end.is_multiple_of(2) && part.end <= steps);
        assert!(inputs.iter().all(|row| steps < row.len()));
        let pairs = panel[part.start * step_len..part.end * step_len].chunks_exact(2 * step_len);
        for (pair, weights) in (part.start / 2..).zip(pairs) {
            let mut loaded = [[simd.zero(); 2]; MAX_TILE_VECTORS];
            for step in 0..2 {
                each_step();
                for vector in 0..S::TILE_VECTORS {
                    loaded[vector][step] = simd.load_i8_quads(&weights[step * step_len + vector * vector_len..]);
                }
            }
            for row in 0..ROWS {
                // SAFETY: The assertion above checked that each row has a word for every step.
                let input = unsafe { inputs[row].get_unchecked(2 * pair..2 * pair + 2) };
                for vector in 0..S::TILE_VECTORS {
                    sums[row][vector] = simd.dot_i8_twice(sums[row][vector], loaded[vector], input);
                }
            }
        }
        // The rows are written out, since the compiler would not unroll their loop and would keep the sums in memory.
        macro_rules! add_spills {
            ($($row:literal)*) => {$(
                if let (Some(sums), Some(input)) = (sums.get_mut($row), inputs.get($row)) {
                    for spill in input[steps + 1..][..2 * input[steps].to_bits() as usize].chunks_exact(2) {
                        let weights = &panel[spill[0].to_bits() as usize * step_len..][..step_len];
                        for vector in 0..S::TILE_VECTORS {
                            let weights = simd.load_i8_quads(&weights[vector * vector_len..]);
                            sums[vector] = simd.dot_i8(sums[vector], weights, &spill[1..]);
                        }
                    }
                }
            )*};
        }
        if part.end == steps {
            add_spills!(0 1 2 3 4 5);
        }
    }
}

impl Int8Operand for Int8Paired {
    const WEIGHT_OFFSET: u8 = 128;

    fn row_words(len: usize) -> usize {
        let steps = len / Self::GROUP;
        steps + 1 + 2 * MAX_SPILLS_PER_PAIR * steps / 2
    }

    #[inline(always)]
    fn store_inputs(codes: &[i8], words: &mut [f32]) -> i32 {
        let (steps, rest) = cast_slice_mut::<_, u32>(words).split_at_mut(codes.len() / Self::GROUP);
        let surplus = Int8Bytes::<128>::store_inputs(codes, cast_slice_mut(steps));
        let (count, spills) = rest.split_first_mut().expect("a row has room for spills");
        *count = 0;
        let mut spill = |step: usize, word: &mut u32, part: u32| {
            spills[2 * *count as usize..][..2].copy_from_slice(&[step as u32, *word & part]);
            (*count, *word) = (*count + 1, *word & !part);
        };
        // Testing many pairs at once vectorizes, and avoids branches that would be mispredicted.
        for (chunk, pairs) in cast_slice::<_, u64>(codes).chunks(u64::BITS as usize).enumerate() {
            let mut found =
                (0..).zip(pairs).fold(0, |found, (index, &pair)| found | u64::from(overflows(pair)) << index);
            while found != 0 {
                let first = 2 * (chunk * u64::BITS as usize + found.trailing_zeros() as usize);
                found &= found - 1;
                for step in first..first + 2 {
                    if overflows(steps[step].into()) {
                        spill(step, &mut steps[step], ODD_CODES);
                    }
                }
                if overflows(cast([steps[first], steps[first + 1]])) {
                    spill(first + 1, &mut steps[first + 1], u32::MAX);
                }
            }
        }
        surplus
    }
}
