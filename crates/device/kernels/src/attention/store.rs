//! Writes a step's keys and values into the cache.

use super::operand::CacheOperand;
use super::{Attention, HeadShape, KvCache, SLAB_TOKENS, prepare_head};
use crate::memory::{CACHE_LINE, SharedSlice, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};

pub(super) fn run<S: Simd, F: CacheOperand>(simd: S, pool: &mut Pool, attention: &Attention, cache: &mut KvCache) {
    let (layout, memory) = (&cache.layout, SharedSlice::new(cache.memory.as_mut_slice::<F::Element>()));
    let shape = layout.shape(attention.scoring.layer);
    let (HeadShape { heads, kv_heads, head_size }, len) = (shape, shape.padded_head_size());
    let norm = attention.scoring.head_norms.map(|[_, keys]| keys);
    let pieces = &attention.plan.pieces;
    let place = |task: usize| {
        let (kv_head, piece) = (task / pieces.len() % kv_heads, &pieces[task % pieces.len()]);
        let table = attention.plan.table(piece);
        (kv_head, piece, layout.slab::<F::Element>(attention.scoring.layer, kv_head, table, piece.positions.start))
    };
    pool.run(kv_heads * pieces.len(), &|task| {
        let ((kv_head, piece, slab), (.., next_slab)) = (place(task), place(task + 1));
        // One key is spread over all lines of the keys, and the rest is about to be read.
        next_slab.step_by(CACHE_LINE / size_of::<F::Element>()).for_each(|index| memory.prefetch(index));
        // SAFETY: the plan gives each slab to one piece, and each of its heads to one task.
        let slab = unsafe { memory.part(slab.start, slab.len()) };
        let (keys, values) = slab.split_at_mut(slab.len() / 2);
        with_scratch(2 * len, |scratch| {
            vectorized!(simd, {
                let (head, spare) = scratch.split_at_mut(len);
                for (row, position) in (piece.first_row..).zip(piece.positions.clone()) {
                    let (qkv, slot) = (attention.qkv.row(row), position % SLAB_TOKENS);
                    let key = &qkv[(heads + kv_head) * head_size..][..head_size];
                    // The rotation spreads into the padding.
                    head[head_size..].fill(0.0);
                    prepare_head(simd, key, norm, attention.rotations[1].row(row), (head, spare));
                    F::rotate(simd, head);
                    F::write_key(simd, head, spare, slot, keys);
                    head[head_size..].fill(0.0);
                    head[..head_size].copy_from_slice(&qkv[(heads + kv_heads + kv_head) * head_size..][..head_size]);
                    F::rotate(simd, head);
                    F::write_value(simd, head, spare, slot, values);
                }
            });
        });
    });
}
