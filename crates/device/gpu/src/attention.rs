//! Causal attention over the paged cache: prepare, fold, merge.
//!
//! A long context is split among workgroups. Which split a position belongs to depends only on the position, so
//! prefill and decode do the same arithmetic.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use flowrig_model::Attention;
use flowrig_scheduler::Span;
use flowrig_spec::AttentionSpec;
use serde::Serialize;

use crate::cache::{Bank, Cache, Layer};
use crate::kernel::{Kernel, word};
use crate::matrix::MAX_WORKGROUPS;
use crate::scratch::Use;
use crate::stream::Cost;
use crate::{Gpu, Matrix};

/// What fits into workgroup memory on every adapter.
pub(crate) const MAX_HEAD_SIZE: usize = 256;
/// Runs of this many positions go to the splits in turn.
pub(crate) const STRIPE: usize = 256;
pub(crate) const SPLITS: usize = 8;
/// A workgroup folds tiles of so many queries and positions.
pub(crate) const TASK_QUERIES: usize = 16;
pub(crate) const TILE_POSITIONS: usize = 64;
/// A workgroup prepares heads with these threads, and so many for each head.
pub(crate) const HEAD_THREADS: usize = 128;
pub(crate) const HEAD_LANES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct Heads {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl Heads {
    pub fn of(&AttentionSpec { heads, kv_heads, head_size, .. }: &AttentionSpec) -> Self {
        Self { heads, kv_heads, head_size }
    }

    pub fn head_quads(self) -> usize {
        self.head_size.next_multiple_of(16) / 4
    }

    /// Of one position.
    pub fn cache_bytes_per_head(self) -> usize {
        2 * self.head_quads() * 8
    }

    pub fn partial_bytes_per_row(self) -> usize {
        self.heads * SPLITS * (self.head_quads() + 1) * 16
    }
}

/// Valid until the step ends.
pub struct Batch {
    first_row: usize,
    block_size: usize,
    /// Of each span: its positions, and the first that its table covers.
    spans: Vec<(Range<usize>, usize)>,
    last_block: usize,
    /// Where the tables hold each row's position and block table.
    places: usize,
    /// For each size of a KV head's group, and each window.
    tasks: RefCell<HashMap<(usize, usize), Tasks>>,
}

#[derive(Clone, Copy, Default)]
struct Tasks {
    /// In the tables, for each: its first query, its number of queries, and the first position of its split.
    start: usize,
    count: usize,
    /// The positions that are read, and the pairs of a row and a position that it sees.
    reads: usize,
    pairs: usize,
}

impl Gpu {
    pub(crate) fn plan(&mut self, block_size: usize, first_row: usize, spans: &[Span], index: usize) -> Batch {
        let blocks = spans.iter().flat_map(|span| &span.tables[index].blocks).map(|&block| block as usize);
        let (mut start, mut places) = (self.stream.table(blocks.clone()), Vec::new());
        for span in spans {
            let table = &span.tables[index];
            assert!(span.positions().end <= table.end() * block_size);
            // It may wrap round, and the index of a block that the table has then wraps back.
            places.extend(span.positions().flat_map(|position| [position, start.wrapping_sub(table.first)]));
            start += table.blocks.len();
        }
        let (places, last_block) = (self.stream.table(places), blocks.max().unwrap_or(0));
        let spans = spans.iter().map(|span| (span.positions(), span.tables[index].first * block_size)).collect();
        Batch { first_row, block_size, spans, last_block, places, tasks: RefCell::default() }
    }

    fn list_tasks(&mut self, batch: &Batch, group: usize, window: usize) -> Tasks {
        let first_seen = |position: usize| (position + 1).saturating_sub(window);
        let (mut words, mut first_query, mut tasks) = (Vec::new(), 0, Tasks::default());
        for (positions, first_held) in &batch.spans {
            assert!(*first_held <= first_seen(positions.start));
            let queries = positions.len() * group;
            // The longest first, so that short ones fill the gaps at the end.
            for start in (0..queries).step_by(TASK_QUERIES).rev() {
                let count = TASK_QUERIES.min(queries - start);
                let first = first_seen(positions.start + start / group) / TILE_POSITIONS * TILE_POSITIONS;
                let stripes = (first / STRIPE..=(positions.start + (start + count - 1) / group) / STRIPE).take(SPLITS);
                words.extend(stripes.flat_map(|stripe| [first_query + start, count, first.max(stripe * STRIPE)]));
            }
            first_query += queries;
            tasks.reads += positions.end - first_seen(positions.start);
            tasks.pairs += positions.clone().map(|position| position + 1 - first_seen(position)).sum::<usize>();
        }
        Tasks { count: words.len() / 3, start: self.stream.table(words), ..tasks }
    }

    pub(crate) fn attention(
        &mut self,
        batch: &Batch,
        cache: &Cache,
        Attention { spec, layer, head_norms, .. }: &Attention<Self>,
        qkv: &Matrix,
        rotations: &Matrix,
        output: &Matrix,
    ) {
        let Layer { shape, slot, ref sinks } = cache.layers[*layer];
        let Heads { heads, kv_heads, head_size } = shape;
        let (rows, group) = (batch.spans.iter().map(|(positions, _)| positions.len()).sum(), heads / kv_heads);
        assert_eq!((qkv.columns, output.columns), ((heads + 2 * kv_heads) * head_size, heads * head_size));
        assert!(
            batch.first_row + rows <= qkv.rows.min(rotations.rows).min(output.rows) && rotations.columns <= head_size
        );
        assert!(batch.block_size == cache.block_size && batch.last_block < cache.blocks);
        assert!(head_norms.iter().flatten().all(|norm| norm.len == head_size));

        let window = spec.window.unwrap_or(usize::MAX).min(u32::MAX as usize);
        let tasks =
            *batch.tasks.borrow_mut().entry((group, window)).or_insert_with(|| self.list_tasks(batch, group, window));
        let [queries, partials] = Use::attention(rows, shape).map(|need| self.scratch(need));
        let (tables, nothing, stream) = (self.stream.tables(), self.stream.nothing(), &mut self.stream);
        let [query_gains, key_gains] =
            head_norms.as_ref().map_or([&nothing; 2], |norms| norms.each_ref().map(|norm| &norm.gains));
        let arguments = [
            batch.places,
            tasks.start,
            tasks.count,
            batch.first_row,
            batch.block_size,
            window,
            rotations.columns,
            rotations.stride(),
            word(spec.score_scale),
            word(spec.score_cap.unwrap_or(0.0)),
            head_norms.is_some().into(),
            word(head_norms.as_ref().map_or(0.0, |[norm, _]| norm.epsilon)),
            sinks.is_some().into(),
        ];
        for Bank { heads: bound, block_bytes, buffer } in
            cache.banks[slot].iter().filter(|bank| bank.heads.start < kv_heads)
        {
            let count = bound.end.min(kv_heads) - bound.start;
            let arguments = [&arguments[..], &[bound.start, count, block_bytes / 8]].concat();
            stream.dispatch(
                Kernel::Prepare(shape),
                &[&tables, &qkv.buffer, &rotations.buffer, query_gains, key_gains, buffer, &queries],
                &arguments,
                [rows, (count * (group + 2) * HEAD_LANES).div_ceil(HEAD_THREADS), 1],
                Cost::moving(6 * rows * count * (group + 2) * head_size),
            );
            stream.dispatch(
                Kernel::Fold(shape),
                &[&tables, &queries, buffer, &partials],
                &arguments,
                [tasks.count.min(MAX_WORKGROUPS), count, tasks.count.div_ceil(MAX_WORKGROUPS)],
                Cost {
                    operations: 4 * tasks.pairs * count * group * head_size,
                    ..Cost::moving(4 * tasks.reads * count * head_size)
                },
            );
        }
        stream.dispatch(
            Kernel::Merge(shape),
            &[&tables, &partials, sinks.as_ref().unwrap_or(&nothing), &output.buffer],
            &arguments,
            [rows, (heads * shape.head_quads()).div_ceil(128), 1],
            Cost::moving(8 * rows * heads * head_size),
        );
    }
}
