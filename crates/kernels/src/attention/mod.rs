//! Causal attention over a paged cache, with RoPE fused in.
//!
//! Prefill and decode are one computation. All keys and values, this step's too, are read back from the cache, in tiles
//! at fixed absolute positions that are folded left to right. So a row's result is the same bits however its sequence
//! was cut into steps or blocks.

mod cache;
mod fold;
mod plan;
mod store;

pub use cache::{HeadShape, KvCache, KvLayout, MAX_HEAD_SIZE, SLAB_TOKENS};
pub use plan::{AttentionPlan, SequenceRows};

use crate::format::{FloatOperand, with_float_operand};
use crate::isa::with_simd;
use crate::pool::Pool;
use crate::simd::Simd;
use crate::{Kernels, Matrix};

/// The arguments of [`Kernels::attend`].
struct Attention<'a> {
    plan: &'a AttentionPlan,
    layer: usize,
    qkv: &'a Matrix,
    rotations: &'a Matrix,
}

impl Kernels {
    /// Stores the keys and values of the plan's rows in `layer` of the cache, then attends from their queries.
    ///
    /// A row of `qkv` holds all query heads, then the keys, then the values. A row of `rotations` holds the cosines and
    /// then the sines of its position; channel `i` of a head pairs with channel `i + rotations.columns() / 2`.
    pub fn attend(
        &mut self,
        plan: &AttentionPlan,
        cache: &mut KvCache,
        layer: usize,
        qkv: &Matrix,
        rotations: &Matrix,
        output: &mut Matrix,
    ) {
        let HeadShape { heads, kv_heads, head_size } = cache.layout.shape(layer);
        assert_eq!((qkv.columns(), output.columns()), ((heads + 2 * kv_heads) * head_size, heads * head_size));
        assert!(rotations.columns() <= head_size && plan.block_size == cache.layout.block_size());
        let attention = Attention { plan, layer, qkv, rotations };
        with_simd!(cache.isa, |simd| attend(simd, &mut self.pool, &attention, cache, output));
    }
}

fn attend<S: Simd>(simd: S, pool: &mut Pool, attention: &Attention, cache: &mut KvCache, output: &mut Matrix) {
    fn float<S: Simd, F: FloatOperand>(
        simd: S,
        pool: &mut Pool,
        attention: &Attention,
        cache: &mut KvCache,
        output: &mut Matrix,
    ) {
        // Two jobs, because a sequence may read a shared block that another writes in the same step.
        store::run::<S, F>(simd, pool, attention, cache);
        fold::run::<S, F>(simd, pool, attention, cache, output);
    }
    with_float_operand!(cache.layout.format(), float::<S, _>(simd, pool, attention, cache, output));
}

/// Copies `head` to the start of `rotated`, turned by the angles of `rotation`.
#[inline(always)]
fn apply_rope(head: &[f32], rotation: &[f32], rotated: &mut [f32]) {
    let half = rotation.len() / 2;
    let (cosines, sines) = (&rotation[..half], &rotation[half..][..half]);
    let (low, high, rest) = (&head[..half], &head[half..][..half], &head[2 * half..]);
    let (rotated_low, rotated) = rotated.split_at_mut(half);
    let (rotated_high, rotated_rest) = rotated.split_at_mut(half);
    for index in 0..half {
        rotated_low[index] = low[index] * cosines[index] - high[index] * sines[index];
        rotated_high[index] = high[index] * cosines[index] + low[index] * sines[index];
    }
    if !rest.is_empty() {
        rotated_rest[..rest.len()].copy_from_slice(rest);
    }
}
