//! Prepares a bundle's queries for their products with the keys.

use std::f32::consts::LOG2_E;

use bytemuck::cast_slice_mut;
use flowrig_quant::cache::HEAD_MULTIPLE;

use super::bundles::{Bundle, Row};
use super::operand::CacheOperand;
use super::rope::norm_and_rope;
use super::{Attention, HeadShape};
use crate::format::{FloatOperand, Operand};
use crate::simd::{MAX_LANES, Simd, math};

/// Each slice but `spare` has an equal part for each query.
pub(super) struct Queries<'a> {
    /// The queries after their norm, RoPE and scale, in the input format of the products. The scale includes `log2(e)`,
    /// since powers of two are cheaper to compute than powers of `e`.
    pub words: &'a mut [f32],
    /// The number of words in a query.
    pub stride: usize,
    /// In an integer format, a key's minimum adds the same to each channel, so a score needs the sum of the query.
    pub sums: &'a mut [f32],
    /// The start and the end of the positions that a query sees.
    pub seen: &'a mut [[u32; 2]],
    /// Scratch space for two padded heads.
    spare: &'a mut [f32],
}

fn padded_size(shape: HeadShape) -> usize {
    shape.query_size().next_multiple_of(HEAD_MULTIPLE)
}

impl<'a> Queries<'a> {
    pub fn scratch_len(shape: HeadShape, count: usize) -> usize {
        ((count + 2) * padded_size(shape) + 3 * count).next_multiple_of(MAX_LANES)
    }

    /// Lays out `count` queries. Any that were loaded into this scratch space before are still there.
    #[inline(always)]
    pub fn new<F: CacheOperand>(shape: HeadShape, count: usize, scratch: &'a mut [f32]) -> Self {
        let stride = padded_size(shape) / F::Input::GROUP;
        let (spare, scratch) = scratch.split_at_mut(2 * padded_size(shape));
        let (words, scratch) = scratch.split_at_mut(count * stride);
        let (sums, scratch) = scratch.split_at_mut(count);
        Self { words, stride, sums, seen: cast_slice_mut(&mut scratch[..2 * count]), spare }
    }

    /// Loads the queries of one of a bundle's rows.
    #[inline(always)]
    pub fn load<S: Simd, F: CacheOperand>(
        &mut self,
        simd: S,
        Attention { scoring, inputs, .. }: &Attention,
        shape: HeadShape,
        kv_head: usize,
        bundle: &Bundle,
        row: usize,
    ) {
        let size = shape.query_size();
        let scale = simd.splat(LOG2_E * scoring.scale);
        let (rotated, spare) = self.spare.split_at_mut(padded_size(shape));
        let Row { index, ref seen } = bundle.rows[row];
        let heads = &inputs.queries.row(index)[kv_head * shape.group() * size..];
        let rotation = inputs.rotations.row(index);
        for (head, query) in bundle.heads.clone().zip(row * bundle.heads.len()..) {
            norm_and_rope(simd, &heads[head * size..][..size], scoring.query_norm, rotation, rotated, spare);
            F::hadamard(simd, rotated);
            let words = &mut self.words[query * self.stride..][..self.stride];
            let mut sum = simd.zero();
            for (vector, values) in rotated.chunks_exact(S::LANES).enumerate() {
                let scaled = simd.mul(simd.load(values), scale);
                F::Input::store_input(simd, scaled, words, vector * S::LANES);
                sum = simd.add(sum, scaled);
            }
            if F::HAS_GRIDS {
                self.sums[query] = math::sum_lanes(simd, sum);
            }
            self.seen[query] = [seen.start as u32, seen.end as u32];
        }
    }
}
