//! A *chunk* is some consecutive groups of a panel, decoded into the L1 cache for many rows to share.

use std::mem::MaybeUninit;

use flowrig_quant::groups::UNIT;
use flowrig_quant::mxfp4;
use half::f16;

use super::decode::{ORIGIN, PackedGroup, Place, decode, unit_bytes};
use super::{Groups, LANE_BYTES, Run, UNIT_STEPS};
use crate::simd::Simd;
use crate::tile::RowSums;

/// A chunk has at most this many weights, and this many inputs.
const MAX_WEIGHTS: usize = 16 << 10;
const MAX_INPUTS: usize = 1024;
pub(super) const MXFP4_STEPS: usize = mxfp4::BLOCK_LEN / LANE_BYTES;

// A decoded group is the levels of its steps, and then these rows of one word for each column.
pub(super) const SCALES: usize = 0;
/// This is `-ORIGIN * scale`.
pub(super) const BIASES: usize = 1;
/// This is written only if the group has minima.
pub(super) const MINIMA: usize = 2;
pub(super) const SCALING_ROWS: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Group {
    pub place: Place,
    pub negated_offset: f32,
    pub top_level: u8,
    pub has_minima: bool,
}

impl Group {
    /// Returns the size of the decoded group.
    #[inline(always)]
    pub fn words<S: Simd>(&self) -> usize {
        (self.place.steps + SCALING_ROWS) * S::TILE_COLUMNS
    }

    /// Scales the `integers` that a matrix unit has summed for encoded `rows` and the group's decoded `words`, and adds
    /// them to `sums`. It rounds where the vector kernels do.
    #[inline(always)]
    pub fn add_scaled<S: Simd>(
        &self,
        simd: S,
        words: &[f32],
        integers: &[RowSums<S>],
        rows: &[&[f32]],
        sums: &mut [RowSums<S>],
    ) {
        let scaling = &words[self.place.steps * S::TILE_COLUMNS..][..SCALING_ROWS * S::TILE_COLUMNS];
        let mut columns: [RowSums<S>; SCALING_ROWS] = [[simd.zero(); _]; _];
        for index in 0..SCALING_ROWS {
            for vector in 0..S::TILE_VECTORS {
                columns[index][vector] = simd.load(&scaling[index * S::TILE_COLUMNS + vector * S::LANES..]);
            }
        }
        let Self { place, negated_offset, has_minima, .. } = *self;
        for ((integers, row), sums) in integers.iter().zip(rows).zip(sums) {
            let input_scale = simd.splat(row[place.input_scale]);
            let input_sum = simd.splat(row[place.input_sum]);
            let start = simd.mul_add(input_sum, simd.splat(negated_offset), simd.splat(ORIGIN));
            for vector in 0..S::TILE_VECTORS {
                let sum = simd.add_int(integers[vector], start);
                let mut product = simd.mul_add(sum, columns[SCALES][vector], columns[BIASES][vector]);
                if has_minima {
                    product = simd.mul_add(columns[MINIMA][vector], input_sum, product);
                }
                sums[vector] = simd.mul_add(product, input_scale, sums[vector]);
            }
        }
    }
}

pub(super) struct Chunk<'a> {
    /// The first `len` groups are those in `words`.
    groups: [MaybeUninit<Group>; MAX_INPUTS / UNIT],
    len: usize,
    pub words: &'a mut [f32],
    used_words: usize,
    /// Whether the layer is in MXFP4, and all these scales are powers of two. Zero is not one.
    pub is_mxfp4: bool,
}

pub(super) const fn max_steps<S: Simd>() -> usize {
    let inputs = MAX_WEIGHTS / S::TILE_COLUMNS;
    (if inputs < MAX_INPUTS { inputs } else { MAX_INPUTS }) / LANE_BYTES
}

pub(super) const fn max_words<S: Simd>() -> usize {
    max_steps::<S>() / UNIT_STEPS * (UNIT_STEPS + SCALING_ROWS) * S::TILE_COLUMNS
}

/// Whether all `scales` are positive, normal and finite powers of two.
#[inline(always)]
fn are_powers(scales: &[f16]) -> bool {
    // Four are tested at once. Zero and infinity reach the sign bit if their exponents are lowered or raised.
    const SIGNS_AND_FRACTIONS: u64 = 0x83FF_83FF_83FF_83FF;
    const ONES: u64 = 0x0400_0400_0400_0400;
    let words = scales.as_chunks::<4>().0.iter().map(|&four| bytemuck::cast::<_, u64>(four));
    words.fold(0, |all, word| all | word | word.wrapping_sub(ONES) | word.wrapping_add(ONES)) & SIGNS_AND_FRACTIONS == 0
}

impl<'a> Chunk<'a> {
    #[inline(always)]
    pub fn new(words: &'a mut [f32]) -> Self {
        Self { groups: [const { MaybeUninit::uninit() }; _], len: 0, words, used_words: 0, is_mxfp4: true }
    }

    #[inline(always)]
    pub fn clear(&mut self, groups: &Groups) {
        self.len = 0;
        self.used_words = 0;
        self.is_mxfp4 = groups.is_mxfp4;
    }

    #[inline(always)]
    pub fn groups(&self) -> &[Group] {
        // SAFETY: `push` has written each group that it counted.
        unsafe { self.groups[..self.len].assume_init_ref() }
    }

    /// Decodes a group of `run`, and appends it.
    #[inline(always)]
    pub fn push<S: Simd, const BITS: usize>(&mut self, simd: S, run: &Run, packed: PackedGroup) {
        let PackedGroup { place, codes, scales, minima } = packed;
        let has_minima = run.layout.has_minima;
        let width = S::TILE_COLUMNS;
        let words = &mut self.words[self.used_words..][..(place.steps + SCALING_ROWS) * width];
        self.used_words += words.len();
        let (levels, scaling) = words.split_at_mut(place.steps * width);
        let table = simd.load_table(&run.table);
        for (unit, levels) in codes.chunks_exact(unit_bytes::<S>(BITS)).zip(levels.chunks_exact_mut(UNIT_STEPS * width))
        {
            for step in 0..UNIT_STEPS {
                for vector in 0..S::TILE_VECTORS {
                    let decoded = decode::<S, BITS>(simd, unit, table, step, vector);
                    simd.store(decoded, &mut levels[step * width + vector * S::LANES..]);
                }
            }
        }
        for vector in 0..S::TILE_VECTORS {
            let column = vector * S::LANES;
            let scale = simd.load_f16(&scales[column..]);
            simd.store(scale, &mut scaling[SCALES * width + column..]);
            simd.store(simd.mul(scale, simd.splat(-ORIGIN)), &mut scaling[BIASES * width + column..]);
            if has_minima {
                simd.store(simd.load_f16(&minima[column..]), &mut scaling[MINIMA * width + column..]);
            }
        }
        self.is_mxfp4 = self.is_mxfp4 && are_powers(scales);
        let negated_offset = -f32::from(run.offset);
        self.groups[self.len].write(Group { place, negated_offset, top_level: run.top_level, has_minima });
        self.len += 1;
    }
}
