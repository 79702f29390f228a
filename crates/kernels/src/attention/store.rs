//! Writes a step's keys and values into the cache.

use bytemuck::{Zeroable, cast_slice_mut};

use super::{Attention, HeadShape, KvCache, SLAB_TOKENS, prepare_head};
use crate::format::FloatOperand;
use crate::memory::{SharedSlice, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};

pub(super) fn run<S: Simd, F: FloatOperand>(simd: S, pool: &mut Pool, attention: &Attention, cache: &mut KvCache) {
    let (layout, memory) = (&cache.layout, SharedSlice::new(cache.memory.as_mut_slice::<F::Element>()));
    let shape = layout.shape(attention.scoring.layer);
    let (HeadShape { heads, kv_heads, head_size }, len) = (shape, shape.padded_head_size());
    let norm = attention.scoring.head_norms.map(|[_, keys]| keys);
    pool.run(attention.plan.task_count(kv_heads), &|task| {
        let (kv_head, piece, table) = attention.plan.task(task);
        let start = layout.slab_start(attention.scoring.layer, kv_head, table, piece.positions.start);
        // SAFETY: the plan gives each slab to one piece, and each of its heads to one task.
        let slab = unsafe { memory.part(start, 2 * shape.half_slab_len()) };
        let (keys, values) = slab.split_at_mut(shape.half_slab_len());
        with_scratch(2 * len, |scratch| {
            vectorized!(simd, {
                let (head, spare) = scratch.split_at_mut(len);
                head[head_size..].fill(0.0);
                for (row, position) in (piece.first_row..).zip(piece.positions.clone()) {
                    let (qkv, slot) = (attention.qkv.row(row), position % SLAB_TOKENS);
                    let key = &qkv[(heads + kv_head) * head_size..][..head_size];
                    prepare_head(simd, key, norm, attention.rotations.row(row), (head, spare));
                    let narrowed = &mut cast_slice_mut(spare)[..len];
                    F::narrow(simd, head, narrowed);
                    write_key::<F>(narrowed, slot, keys);
                    head[..head_size].copy_from_slice(&qkv[(heads + kv_heads + kv_head) * head_size..][..head_size]);
                    F::narrow(simd, head, narrowed);
                    write_value::<F>(narrowed, slot, values);
                }
            });
        });
    });
}

#[inline(always)]
fn write_key<F: FloatOperand>(key: &[F::Element], slot: usize, keys: &mut [F::Element]) {
    for (step, lane) in keys.chunks_exact_mut(SLAB_TOKENS * F::GROUP).zip(key.chunks_exact(F::GROUP)) {
        step[slot * F::GROUP..][..F::GROUP].copy_from_slice(lane);
    }
}

#[inline(always)]
fn write_value<F: FloatOperand>(value: &[F::Element], slot: usize, values: &mut [F::Element]) {
    let step_len = value.len() * F::GROUP;
    let lanes = values[slot / F::GROUP * step_len..][..step_len].chunks_exact_mut(F::GROUP);
    if slot.is_multiple_of(F::GROUP) {
        // The rest of the lane is multiplied too, with weight zero. A NaN left there by an earlier owner would spread.
        for (lane, &element) in lanes.zip(value) {
            lane.fill(F::Element::zeroed());
            lane[0] = element;
        }
    } else {
        for (lane, &element) in lanes.zip(value) {
            lane[slot % F::GROUP] = element;
        }
    }
}
