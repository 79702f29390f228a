//! Writes a step's keys and values into the cache. A task writes one KV head of one *segment*: the new positions of one
//! sequence that lie in one *slab*, the cache's unit of 16 positions.

use bytemuck::cast_slice_mut;
use flowrig_profile::Phase;

use super::operand::CacheOperand;
use super::plan::Segment;
use super::rope::norm_and_rope;
use super::{AttentionPlan, HeadKind, HeadShape, KvCache, KvLayout, SLAB_TOKENS, rows, with_cache_operand};
use crate::isa::with_simd;
use crate::memory::{CACHE_LINE, SharedSlice, prefetch_all, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};
use crate::{Kernels, Matrix, Norm};

/// Says where a step's keys and values are, and what happens to each head on its way into the cache.
#[derive(Clone, Copy)]
pub struct KeysAndValues<'a> {
    /// An index into the layers that the cache's layout was made from.
    pub layer: usize,
    pub matrix: &'a Matrix,
    /// The columns at which the keys and the values start. They may overlap.
    pub first_key: usize,
    pub first_value: usize,
    /// The norm of each key head, which comes before the rotation.
    pub key_norm: Option<&'a Norm>,
    pub value_norm: Option<&'a Norm>,
    /// The rotations of the keys, in the form that [`super::AttentionInputs`] describes.
    pub rotations: &'a Matrix,
}

impl KeysAndValues<'_> {
    /// Prefetches one KV head of a row. The rows are too far apart for the hardware to guess.
    pub(super) fn prefetch(&self, shape: HeadShape, kv_head: usize, row: usize) {
        for (first, size) in [(self.first_key, shape.head_size), (self.first_value, shape.value_head_size)] {
            prefetch_all(&self.matrix.row(row)[first + kv_head * size..][..size]);
        }
    }

    pub(super) fn check(&self, plan: &AttentionPlan, layout: &KvLayout) {
        let HeadShape { head_size, value_head_size, .. } = layout.shape(self.layer);
        assert!(self.rotations.columns() <= head_size && plan.block_size == layout.block_size);
        plan.assert_single_writers();
        assert!(self.key_norm.is_none_or(|norm| norm.len == head_size));
        assert!(self.value_norm.is_none_or(|norm| norm.len == value_head_size));
    }
}

impl Kernels {
    /// Stores the keys and values of all the plan's rows. This comes before any of them is attended to, since a
    /// sequence may read a shared block that another writes in the same step.
    pub fn store_kv(&mut self, plan: &AttentionPlan, cache: &mut KvCache, new: &KeysAndValues) {
        fn of_format<S: Simd>(
            simd: S,
            pool: &mut Pool,
            plan: &AttentionPlan,
            cache: &mut KvCache,
            new: &KeysAndValues,
        ) {
            with_cache_operand!(cache.layout.format, run::<S, _>(simd, pool, plan, cache, new));
        }
        new.check(plan, &cache.layout);
        let _span = Phase::CacheWrite.span();
        with_simd!(cache.isa, |simd| of_format(simd, &mut self.pool, plan, cache, new));
    }
}

fn run<S: Simd, F: CacheOperand>(
    simd: S,
    pool: &mut Pool,
    plan: &AttentionPlan,
    cache: &mut KvCache,
    new: &KeysAndValues,
) {
    let layout = &cache.layout;
    let memory = SharedSlice::new(cache.memory.as_mut_slice::<F::Element>());
    let shape @ HeadShape { kv_heads, .. } = layout.shape(new.layer);
    let locate = |task: usize| {
        let kv_head = task / plan.segments.len() % kv_heads;
        let segment = &plan.segments[task % plan.segments.len()];
        let slab = layout.slab::<F::Element>(new.layer, kv_head, plan.table(segment), segment.positions.start);
        (kv_head, segment, slab)
    };
    pool.run(kv_heads * plan.segments.len(), &|task| {
        let (kv_head, segment, slab) = locate(task);
        // The next task's slab is prefetched whole: a key touches all its keys' cache lines, and attention reads the
        // rest.
        let (next_head, next_segment, next_slab) = locate(task + 1);
        next_segment.rows().for_each(|(row, _)| new.prefetch(shape, next_head, row));
        next_slab.step_by(CACHE_LINE / size_of::<F::Element>()).for_each(|index| memory.prefetch(index));
        // SAFETY: the plan gives each slab to one segment, and each of its heads belongs to one task.
        let slab = unsafe { memory.part(slab.start, slab.len()) };
        with_scratch(scratch_len(shape), |scratch| {
            write_segment::<S, F>(simd, layout, new, kv_head, segment, slab, scratch)
        });
    });
}

pub(super) fn scratch_len(shape: HeadShape) -> usize {
    3 * shape.padded_head_size().max(shape.padded_value_size())
}

/// Writes one KV head of a segment to its `slab`.
pub(super) fn write_segment<S: Simd, F: CacheOperand>(
    simd: S,
    layout: &KvLayout,
    new: &KeysAndValues,
    kv_head: usize,
    segment: &Segment,
    slab: &mut [F::Element],
    scratch: &mut [f32],
) {
    let shape @ HeadShape { head_size, value_head_size, kind, .. } = layout.shape(new.layer);
    let keys_len = layout.keys_len::<F::Element>(new.layer);
    let entry_len = slab.len() / SLAB_TOKENS;
    let (key, scratch) = scratch.split_at_mut(shape.padded_head_size());
    let (value, spare) = scratch.split_at_mut(shape.padded_value_size());
    vectorized!(simd, {
        for (row, position) in segment.rows() {
            let head = |first: usize, size: usize| &new.matrix.row(row)[first + kv_head * size..][..size];
            norm_and_rope(simd, head(new.first_key, head_size), new.key_norm, new.rotations.row(row), key, spare);
            norm_and_rope(simd, head(new.first_value, value_head_size), new.value_norm, &[], value, spare);
            let token = position % SLAB_TOKENS;
            if kind == HeadKind::Dense {
                let (keys, values) = slab.split_at_mut(keys_len);
                F::hadamard(simd, key);
                F::write_key(simd, key, spare, token, keys);
                F::hadamard(simd, value);
                F::write_value(simd, value, spare, token, values);
            } else {
                let entry = cast_slice_mut(&mut slab[token * entry_len..][..entry_len]);
                let (key_bytes, value_bytes) = entry.split_at_mut(shape.key_bytes(layout.format));
                rows::encode(simd, layout.format, key, spare, key_bytes);
                rows::encode(simd, layout.format, value, spare, value_bytes);
            }
        }
    });
}
