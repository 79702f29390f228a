//! Arm's int8 matrix instruction, `SMMLA` (Graviton 3, Grace, Cobalt, Axion, Apple M2 and later).
//!
//! It multiplies eight codes of each of two rows by eight of each of two columns, which is twice the work of `SDOT`.
//! A vector of sums holds the first row's two and then the second row's. The sums are exact, as NEON's are.

use std::arch::aarch64::*;
use std::arch::asm;
use std::hint::black_box;

use crate::format::Operand;
use crate::simd::{Neon, Simd};
use crate::tile::MAX_TILE_VECTORS;
use crate::unit::UnitFormat;

/// 24 vectors of sums and 3 of inputs leave 5 of the 32 registers for the weights to pass through.
pub(crate) const MAX_ROWS: usize = 6;
/// A step is this many codes of each row and column.
pub(crate) const STEP_CODES: usize = 8;
pub(crate) const STEP_BYTES: usize = Neon::TILE_COLUMNS * STEP_CODES;
const COLUMN_PAIRS: usize = Neon::TILE_COLUMNS / 2;

/// One input row's sums with all the columns of a panel.
pub(crate) type RowSums = [<Neon as Simd>::Vector; MAX_TILE_VECTORS];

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

/// The intrinsic is not stable yet.
#[target_feature(enable = "neon,i8mm")]
#[inline]
fn multiply_add(mut sums: int32x4_t, rows: int8x16_t, columns: int8x16_t) -> int32x4_t {
    // SAFETY: The instruction touches only these registers.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums,
            in(vreg) rows,
            in(vreg) columns,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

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
                    sums[chain] = multiply_add(sums[chain], codes, codes);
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

    /// Returns the sums of `PAIRS` pairs of rows with a panel, and calls `each_step` once a step.
    #[inline(always)]
    pub fn multiply<const PAIRS: usize>(
        self,
        inputs: [[&[i8]; 2]; PAIRS],
        panel: &[i8],
        each_step: impl FnMut(),
    ) -> [[RowSums; 2]; PAIRS] {
        // SAFETY: The token proves that the CPU has the instruction.
        unsafe { multiply(inputs, panel, each_step) }
    }
}

#[target_feature(enable = "neon,i8mm")]
#[inline(never)]
fn multiply<const PAIRS: usize>(
    inputs: [[&[i8]; 2]; PAIRS],
    panel: &[i8],
    mut each_step: impl FnMut(),
) -> [[RowSums; 2]; PAIRS] {
    let (steps, _) = panel.as_chunks::<STEP_BYTES>();
    assert!(inputs.as_flattened().iter().all(|row| row.len() >= steps.len() * STEP_CODES));
    let mut sums = [[vdupq_n_s32(0); COLUMN_PAIRS]; PAIRS];
    for (step, weights) in steps.iter().enumerate() {
        each_step();
        // Pairing rows here costs one operation for eight products, and lets experts take any rows without a copy.
        let mut rows = [vdupq_n_s8(0); PAIRS];
        for pair in 0..PAIRS {
            // SAFETY: The assertion above checked that each row has the codes of all steps.
            rows[pair] = unsafe {
                let first = vld1_s8(inputs[pair][0].as_ptr().add(step * STEP_CODES));
                vcombine_s8(first, vld1_s8(inputs[pair][1].as_ptr().add(step * STEP_CODES)))
            };
        }
        for column_pair in 0..COLUMN_PAIRS {
            // SAFETY: A step has sixteen bytes for each pair of columns.
            let columns = unsafe { vld1q_s8(weights.as_ptr().add(2 * STEP_CODES * column_pair)) };
            for pair in 0..PAIRS {
                sums[pair][column_pair] = multiply_add(sums[pair][column_pair], rows[pair], columns);
            }
        }
    }
    let mut by_row = [[[vdupq_n_f32(0.0); MAX_TILE_VECTORS]; 2]; PAIRS];
    for pair in 0..PAIRS {
        for vector in 0..MAX_TILE_VECTORS {
            let left = vreinterpretq_s64_s32(sums[pair][2 * vector]);
            let right = vreinterpretq_s64_s32(sums[pair][2 * vector + 1]);
            by_row[pair][0][vector] = vreinterpretq_f32_s64(vzip1q_s64(left, right));
            by_row[pair][1][vector] = vreinterpretq_f32_s64(vzip2q_s64(left, right));
        }
    }
    by_row
}
