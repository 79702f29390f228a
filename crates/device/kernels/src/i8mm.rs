//! Arm's int8 matrix instructions (Graviton 3, Grace, Cobalt, Axion, Apple M2 and later).
//!
//! `SMMLA` multiplies eight codes of each of two columns by eight of each of two rows, which is twice the work of
//! `SDOT`. A vector of sums holds the first column's two and then the second's. The sums are exact, as NEON's are.

use std::arch::aarch64::*;
use std::arch::asm;
use std::hint::black_box;

use crate::format::Operand;
use crate::simd::{Neon, Simd};
use crate::tile::{MAX_TILE_VECTORS, RowSums};
use crate::unit::UnitFormat;

/// 24 vectors of sums and 3 of inputs leave 5 of the 32 registers for the weights to pass through.
pub(crate) const MAX_ROWS: usize = 6;
/// A step is this many codes of each row and column.
pub(crate) const STEP_CODES: usize = 8;
pub(crate) const STEP_BYTES: usize = Neon::TILE_COLUMNS * STEP_CODES;
const COLUMN_PAIRS: usize = Neon::TILE_COLUMNS / 2;

/// The packing of the weights. Two columns' codes of a step fill a vector, so the product needs no shuffles for them.
pub(crate) struct Int8Octets;

impl Operand for Int8Octets {
    type Element = i8;
    const GROUP: usize = STEP_CODES;
    const INPUT_WORDS: usize = 2;
    const INTEGER: bool = true;

    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[i8], _: usize) -> S::Vector {
        simd.load_i8_quads(elements)
    }
}

/// A token that proves that the CPU has the instruction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct I8mm {
    pub vectors: Neon,
}

/// Runs `SMMLA`, or `USMMLA` if the weights are `UNSIGNED`. Their intrinsics are not stable yet.
#[target_feature(enable = "neon,i8mm")]
#[inline]
fn multiply_add<const UNSIGNED: bool>(mut sums: int32x4_t, columns: int8x16_t, rows: int8x16_t) -> int32x4_t {
    macro_rules! run {
        ($template:literal) => {
            // SAFETY: The instruction touches only these registers.
            unsafe {
                asm!($template, inout(vreg) sums, in(vreg) columns, in(vreg) rows, options(pure, nomem, nostack))
            }
        };
    }
    match UNSIGNED {
        true => run!("usmmla {:v}.4s, {:v}.16b, {:v}.16b"),
        false => run!("smmla {:v}.4s, {:v}.16b, {:v}.16b"),
    }
    sums
}

/// Returns the first `len` of the rows that `row` gives, two by two. An odd row is paired with itself.
#[inline(always)]
pub(crate) fn pairs<'a, const PAIRS: usize>(len: usize, row: impl Fn(usize) -> &'a [f32]) -> [[&'a [f32]; 2]; PAIRS] {
    std::array::from_fn(|pair| [row(2 * pair), row((2 * pair + 1).min(len - 1))])
}

/// Evaluates `$body` with the constant `$pairs` set to the number of pairs that hold `$rows`, which fit one tile.
macro_rules! with_pairs {
    ($rows:expr, |$pairs:ident| $body:expr) => {
        $crate::tile::with_tile_rows!(@arms $rows.div_ceil(2), $crate::i8mm::MAX_ROWS / 2, $pairs, $body, 1 2 3)
    };
}
pub(crate) use with_pairs;

impl I8mm {
    pub fn detect() -> Option<Self> {
        Some(Self { vectors: Neon::detect().filter(|_| std::arch::is_aarch64_feature_detected!("i8mm"))? })
    }

    pub fn name(self) -> &'static str {
        "neon-i8mm"
    }

    pub fn multiplies(self, format: UnitFormat) -> bool {
        format == UnitFormat::Int8
    }

    pub fn spin(self, _: UnitFormat, cycles: usize) -> usize {
        /// Cores with four vector pipes start four products a cycle, each of which takes three.
        const CHAINS: usize = 16;

        #[target_feature(enable = "neon,i8mm")]
        fn spin(turns: usize) {
            let (mut sums, codes) = black_box(([vdupq_n_s32(0); CHAINS], vdupq_n_s8(0)));
            for _ in 0..turns {
                for chain in 0..CHAINS {
                    sums[chain] = multiply_add::<false>(sums[chain], codes, codes);
                }
            }
            for chain in 0..CHAINS {
                black_box(sums[chain]);
            }
        }
        let turns = cycles / (CHAINS / 4);
        // SAFETY: The token proves that the CPU has the instruction.
        unsafe { spin(turns) };
        2 * turns * CHAINS * 4 * STEP_CODES
    }

    /// Calls `work` from a function that is compiled for these instructions, as [`Simd::vectorize`] does.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod,i8mm")]
        #[inline(never)]
        fn call<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` can only come from `detect`, which found these features.
        unsafe { call(work) }
    }

    /// Returns the sums of `PAIRS` pairs of rows with some steps of weights, and calls `each_step` once a step.
    #[inline(always)]
    pub fn sums<const PAIRS: usize, const UNSIGNED: bool>(
        self,
        inputs: [[&[f32]; 2]; PAIRS],
        first_word: usize,
        weights: &[i8],
        mut each_step: impl FnMut(),
    ) -> [[RowSums<Neon>; 2]; PAIRS] {
        let (steps, _) = weights.as_chunks::<STEP_BYTES>();
        let end = first_word.saturating_add(steps.len() * Int8Octets::INPUT_WORDS);
        for pair in 0..PAIRS {
            assert!(end <= inputs[pair][0].len() && end <= inputs[pair][1].len());
        }
        // SAFETY: The token proves that the CPU has the instructions. The assertion above checked that each row has the
        // words of all steps, and a step has sixteen bytes for each pair of columns.
        unsafe {
            let mut sums = [[vdupq_n_s32(0); COLUMN_PAIRS]; PAIRS];
            for (step, weights) in steps.iter().enumerate() {
                each_step();
                // Pairing rows here costs one operation for eight products, and lets experts take any rows uncopied.
                let word = first_word + step * Int8Octets::INPUT_WORDS;
                let mut rows = [vdupq_n_s8(0); PAIRS];
                for pair in 0..PAIRS {
                    let first = vld1_s8(inputs[pair][0].as_ptr().add(word).cast());
                    rows[pair] = vcombine_s8(first, vld1_s8(inputs[pair][1].as_ptr().add(word).cast()));
                }
                for index in 0..COLUMN_PAIRS {
                    let columns = vld1q_s8(weights.as_ptr().add(2 * STEP_CODES * index));
                    for pair in 0..PAIRS {
                        sums[pair][index] = multiply_add::<UNSIGNED>(sums[pair][index], columns, rows[pair]);
                    }
                }
            }
            let mut by_row = [[[vdupq_n_f32(0.0); MAX_TILE_VECTORS]; 2]; PAIRS];
            for pair in 0..PAIRS {
                for vector in 0..MAX_TILE_VECTORS {
                    let (left, right) = (sums[pair][2 * vector], sums[pair][2 * vector + 1]);
                    by_row[pair][0][vector] = vreinterpretq_f32_s32(vuzp1q_s32(left, right));
                    by_row[pair][1][vector] = vreinterpretq_f32_s32(vuzp2q_s32(left, right));
                }
            }
            by_row
        }
    }

    /// Turns steps of NEON's packing, with four codes of a column, into half as many of this one.
    #[inline(always)]
    pub fn repack(self, words: &mut [f32]) {
        let neon = self.vectors;
        for step in words.as_chunks_mut::<{ 2 * Neon::TILE_COLUMNS }>().0 {
            let old = *step;
            for vector in 0..Neon::TILE_VECTORS {
                let column = vector * Neon::LANES;
                let [left, right] = neon.zip(neon.load(&old[column..]), neon.load(&old[Neon::TILE_COLUMNS + column..]));
                neon.store(left, &mut step[2 * column..]);
                neon.store(right, &mut step[2 * column + Neon::LANES..]);
            }
        }
    }
}
