//! Writes a step's keys and values into the cache. A task writes one KV head of one *segment*: the new positions of one
//! sequence that lie in one *slab*, the cache's unit of 16 positions.

use super::operand::CacheOperand;
use super::{Attention, HeadShape, KvCache, SLAB_TOKENS, norm_and_rope};
use crate::memory::{CACHE_LINE, SharedSlice, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};

pub(super) fn run<S: Simd, F: CacheOperand>(simd: S, pool: &mut Pool, attention: &Attention, cache: &mut KvCache) {
    let &Attention { plan, scoring, qkv, key_rotations, .. } = attention;
    let layout = &cache.layout;
    let memory = SharedSlice::new(cache.memory.as_mut_slice::<F::Element>());
    let shape @ HeadShape { heads, kv_heads, head_size, value_head_size } = layout.shape(scoring.layer);
    let len = shape.padded_head_size().max(shape.padded_value_size());
    let norm = scoring.head_norms.map(|[_, keys]| keys);
    let locate = |task: usize| {
        let kv_head = task / plan.segments.len() % kv_heads;
        let segment = &plan.segments[task % plan.segments.len()];
        let slab = layout.slab::<F::Element>(scoring.layer, kv_head, plan.table(segment), segment.positions.start);
        (kv_head, segment, slab)
    };
    pool.run(kv_heads * plan.segments.len(), &|task| {
        let (kv_head, segment, slab) = locate(task);
        // The next task's slab is prefetched whole: a key touches all its keys' cache lines, and attention reads the
        // rest.
        let (.., next_slab) = locate(task + 1);
        next_slab.step_by(CACHE_LINE / size_of::<F::Element>()).for_each(|index| memory.prefetch(index));
        // SAFETY: the plan gives each slab to one segment, and each of its heads belongs to one task.
        let slab = unsafe { memory.part(slab.start, slab.len()) };
        let (keys, values) = slab.split_at_mut(layout.keys_len::<F::Element>(scoring.layer));
        with_scratch(2 * len, |scratch| {
            vectorized!(simd, {
                let (padded, spare) = scratch.split_at_mut(len);
                for (row, position) in (segment.first_row..).zip(segment.positions.clone()) {
                    let (queries_and_keys, row_values) = qkv.row(row).split_at((heads + kv_heads) * head_size);
                    let token = position % SLAB_TOKENS;
                    let key = &queries_and_keys[(heads + kv_head) * head_size..][..head_size];
                    let head = &mut padded[..shape.padded_head_size()];
                    // The padding is cleared each time, since a Hadamard transform spreads values into it.
                    head[head_size..].fill(0.0);
                    norm_and_rope(simd, key, norm, key_rotations.row(row), head, spare);
                    F::hadamard(simd, head);
                    F::write_key(simd, head, spare, token, keys);
                    let head = &mut padded[..shape.padded_value_size()];
                    head[value_head_size..].fill(0.0);
                    head[..value_head_size]
                        .copy_from_slice(&row_values[kv_head * value_head_size..][..value_head_size]);
                    F::hadamard(simd, head);
                    F::write_value(simd, head, spare, token, values);
                }
            });
        });
    });
}
