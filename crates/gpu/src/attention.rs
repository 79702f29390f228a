//! Causal attention over a paged cache of f16: store, fold, merge.
//!
//! A long context is split among workgroups. Which split a position belongs to depends only on the position, so
//! prefill and decode do the same arithmetic.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::ops::Range;

use flowrig_model::{Attention, CacheSettings};
use flowrig_scheduler::{BlockId, Span};
use flowrig_spec::AttentionSpec;
use serde::Serialize;

use crate::matrix::MAX_WORKGROUPS;
use crate::shaders::Kernel;
use crate::{Gpu, Matrix};

/// The positions whose keys, and then values, lie together for one KV head.
pub(crate) const SLAB: usize = 16;
/// Runs of this many positions go to the splits in turn.
pub(crate) const STRIPE: usize = 256;
pub(crate) const SPLITS: usize = 8;
const QUERIES_PER_TASK: usize = 16;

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

    fn cache_bytes_per_token(self) -> usize {
        2 * self.kv_heads * self.head_quads() * 8
    }

    pub fn partial_bytes_per_row(self) -> usize {
        self.heads * SPLITS * (self.head_quads() + 1) * 16
    }
}

pub struct Cache {
    layers: Vec<(Heads, wgpu::Buffer)>,
    blocks: usize,
    block_size: usize,
}

impl Cache {
    /// Each layer's buffer, and the words of it that belong to `block`.
    pub(crate) fn parts(&self, block: BlockId) -> impl Iterator<Item = (&wgpu::Buffer, Range<usize>)> {
        self.layers.iter().map(move |(shape, buffer)| {
            let words = self.block_size * shape.cache_bytes_per_token() / 4;
            (buffer, block as usize * words..(block as usize + 1) * words)
        })
    }
}

/// Valid until the step ends.
pub struct Batch {
    first_row: usize,
    block_size: usize,
    positions: Vec<Range<usize>>,
    last_block: usize,
    /// Where the tables hold each row's position and block table.
    places: usize,
    /// For each size of a KV head's group: where its tasks are, and their number.
    tasks: RefCell<HashMap<usize, (usize, usize)>>,
}

impl Batch {
    /// For each task: its first query, its number of queries, and its split.
    fn task_words(&self, group: usize) -> Vec<usize> {
        let (mut words, mut first_query) = (Vec::new(), 0);
        for positions in &self.positions {
            let queries = positions.len() * group;
            // The longest first, so that short ones fill the gaps at the end.
            for start in (0..queries).step_by(QUERIES_PER_TASK).rev() {
                let count = QUERIES_PER_TASK.min(queries - start);
                let splits = ((positions.start + (start + count - 1) / group) / STRIPE + 1).min(SPLITS);
                words.extend((0..splits).flat_map(|split| [first_query + start, count, split]));
            }
            first_query += queries;
        }
        words
    }
}

impl Gpu {
    /// Drivers do not say how much memory is free, so this asks for less until it gets it.
    pub(crate) fn kv_cache(&mut self, shapes: &[Heads], settings: CacheSettings) -> io::Result<(Cache, usize, usize)> {
        let block_size = settings.block_size;
        assert!(block_size.is_multiple_of(SLAB));
        let layer_bytes = shapes.iter().map(|shape| block_size * shape.cache_bytes_per_token());
        let (block_bytes, widest) = (layer_bytes.clone().sum::<usize>(), layer_bytes.max().unwrap_or(1));
        let mut blocks =
            (settings.max_bytes / block_bytes).min(settings.max_blocks).min(self.stream.max_buffer_bytes / widest);
        for &shape in shapes {
            [Kernel::Store(shape), Kernel::Fold(shape), Kernel::Merge(shape)]
                .into_iter()
                .for_each(|kernel| self.stream.prepare(kernel));
        }
        loop {
            let layer =
                |&shape: &Heads| Ok((shape, self.stream.buffer(blocks * block_size * shape.cache_bytes_per_token())?));
            // Held meanwhile, to leave room for the small buffers that steps make.
            let spare = self.stream.buffer(self.stream.max_buffer_bytes.min(512 << 20));
            match spare.and_then(|_held| shapes.iter().map(layer).collect::<io::Result<_>>()) {
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory && blocks > 1 => blocks = blocks * 7 / 8,
                layers => return Ok((Cache { layers: layers?, blocks, block_size }, blocks, block_bytes)),
            }
            self.stream.read(&[])?;
        }
    }

    pub(crate) fn plan(&mut self, block_size: usize, first_row: usize, spans: &[Span], index: usize) -> Batch {
        let blocks = spans.iter().flat_map(|span| &span.tables[index].blocks).map(|&block| block as usize);
        let positions: Vec<_> = spans.iter().map(Span::positions).collect();
        let (mut table, mut places) = (self.stream.table(blocks.clone()), Vec::new());
        for (span, positions) in spans.iter().zip(&positions) {
            assert!(span.tables[index].first == 0 && positions.end <= span.tables[index].end() * block_size);
            places.extend(positions.clone().flat_map(|position| [position, table]));
            table += span.tables[index].blocks.len();
        }
        let (places, last_block) = (self.stream.table(places), blocks.max().unwrap_or(0));
        Batch { first_row, block_size, positions, last_block, places, tasks: RefCell::default() }
    }

    pub(crate) fn attention(
        &mut self,
        batch: &Batch,
        cache: &Cache,
        Attention { spec, layer, .. }: &Attention<Self>,
        qkv: &Matrix,
        rotations: &Matrix,
        output: &Matrix,
    ) {
        let (shape, kv) = (cache.layers[*layer].0, &cache.layers[*layer].1);
        let (Heads { heads, kv_heads, head_size }, rows) = (shape, batch.positions.iter().map(Range::len).sum());
        let partials = &self.scratch.as_ref().expect("it is made with the cache").partials;
        assert_eq!((qkv.columns, output.columns), ((heads + 2 * kv_heads) * head_size, heads * head_size));
        assert!(
            batch.first_row + rows <= qkv.rows.min(rotations.rows).min(output.rows) && rotations.columns <= head_size
        );
        assert!(batch.block_size == cache.block_size && batch.last_block < cache.blocks);
        assert!(rows * shape.partial_bytes_per_row() <= partials.size() as usize);

        let (tasks, task_count) = *batch.tasks.borrow_mut().entry(heads / kv_heads).or_insert_with_key(|&group| {
            let words = batch.task_words(group);
            (self.stream.table(words.iter().copied()), words.len() / 3)
        });
        let arguments = [
            batch.places,
            tasks,
            task_count,
            batch.first_row,
            batch.block_size,
            rotations.columns,
            rotations.stride(),
            spec.score_scale.to_bits() as usize,
        ];
        let (tables, stream) = (self.stream.tables(), &mut self.stream);
        stream.dispatch(Kernel::Store(shape), &[&tables, &qkv.buffer, &rotations.buffer, kv], &arguments, [rows, 1, 1]);
        let folds = [task_count.min(MAX_WORKGROUPS), kv_heads, task_count.div_ceil(MAX_WORKGROUPS)];
        stream.dispatch(
            Kernel::Fold(shape),
            &[&tables, &qkv.buffer, &rotations.buffer, kv, partials],
            &arguments,
            folds,
        );
        let merges = [rows, (heads * shape.head_quads()).div_ceil(128), 1];
        stream.dispatch(Kernel::Merge(shape), &[&tables, partials, &output.buffer], &arguments, merges);
    }
}
