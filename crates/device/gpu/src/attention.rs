//! Causal attention over the paged cache, in the manner of Flash-Decoding.
//!
//! It takes three kernels. `prepare` rotates the heads and stores the keys and values. `fold` runs an online softmax
//! over each *split* of a context, in a workgroup of its own. `merge` joins the splits in order. Which split a position
//! belongs to depends only on the position, so prefill and decode do the same arithmetic.
//!
//! In sparse attention, `gather` first copies the positions that a row sees into a block of scratch memory. The other
//! kernels take that block for a short sequence, so they can load whole matrices from it.
//!
//! [`crate::attention_plan`] defines rounds, and [`crate::geometry`] quads and stripes.

use std::ops::Range;

use flowrig_program::{Attend, BufferId, Columns, KeysAndValues, NormId, PagedCacheId, Program, Selection};

use crate::attention_plan::{AttentionPlan, Pattern, Sparsity};
use crate::cache::{Bank, Caches, HeadRun};
use crate::geometry::*;
use crate::kernel::{Kernel, word};
use crate::model::Model;
use crate::stream::Cost;
use crate::workspace::{Need, Scratch, Workspace};

/// A round's partial results and its gathered positions take at most this much memory, unless one row needs more.
const MAX_PARTIAL_BYTES: usize = 512 << 20;
const MAX_GATHERED_BYTES: usize = 128 << 20;

/// Returns the number of positions in a gathered block, and its size for one KV head.
fn gathered_block(shape: HeadShape, selection: Selection) -> (usize, usize) {
    let positions = selection.first_sparse_position().next_multiple_of(SLAB);
    (positions, positions * shape.cached_quads() * HALF_QUAD_BYTES)
}

fn partial_bytes(shape: HeadShape) -> usize {
    shape.heads * SPLITS * (head_quads(shape.value_size) + 1) * size_of::<[f32; 4]>()
}

fn pattern(shape: HeadShape, attend: &Attend, max_buffer_bytes: usize) -> Pattern {
    let rows_in = |limit: usize, row_bytes: usize| (limit.min(max_buffer_bytes) / row_bytes).max(1);
    let sparsity = |own| Sparsity::of(own, rows_in(MAX_GATHERED_BYTES, shape.kv_heads * gathered_block(shape, own).1));
    Pattern {
        group: shape.heads / shape.kv_heads,
        window: attend.window.unwrap_or(usize::MAX).min(u32::MAX as usize),
        sees_whole_crops: attend.sees_whole_crops,
        max_rows: rows_in(MAX_PARTIAL_BYTES, partial_bytes(shape)),
        sparsity: attend.selection.map(sparsity),
    }
}

/// A kernel may load a whole matrix of queries that starts at the last one.
pub(crate) fn query_need(rows: usize, shape: HeadShape) -> Need {
    (Scratch::Queries, (rows * shape.heads + TASK_QUERIES) * shape.query_quads() * HALF_QUAD_BYTES)
}

/// Returns the scratch buffers for the rotated queries, for the partial result of each split, and for gathered blocks.
pub(crate) fn scratch_needs(program: &Program, attend: &Attend, rows: usize, max_buffer_bytes: usize) -> [Need; 3] {
    let shape = HeadShape::of(program, attend);
    let Pattern { max_rows, sparsity, .. } = pattern(shape, attend, max_buffer_bytes);
    let gathered = |(selection, sparsity): (Selection, Sparsity)| {
        rows.min(sparsity.max_rows) * shape.kv_heads * gathered_block(shape, selection).1
    };
    [
        query_need(rows, shape),
        (Scratch::Partials, rows.min(max_rows) * partial_bytes(shape)),
        (Scratch::Gathered, attend.selection.zip(sparsity).map_or(0, gathered)),
    ]
}

pub(crate) fn kernels(program: &Program, attend: &Attend) -> Vec<Kernel> {
    let shape = HeadShape::of(program, attend);
    let dense = [Kernel::Prepare(shape), Kernel::Fold(shape), Kernel::Merge(shape)];
    dense.into_iter().chain(attend.selection.map(|_| Kernel::Gather(shape))).collect()
}

/// Some KV heads in one buffer of blocks, with the rows that use them, as `parts/heads.wgsl` addresses them.
#[derive(Clone)]
pub(crate) struct Blocks<'a> {
    pub buffer: &'a wgpu::Buffer,
    places: usize,
    first_row: usize,
    block_size: usize,
    heads: Range<usize>,
    block_bytes: usize,
    offset: usize,
}

impl<'a> Blocks<'a> {
    /// Returns one for each buffer that the heads of a cache are spread over.
    pub fn of(caches: &'a Caches, cache: PagedCacheId, plan: &AttentionPlan) -> Vec<Self> {
        assert!(plan.last_block < caches.size.blocks);
        let of_run = |HeadRun { heads, bank, offset }: &HeadRun| {
            let Bank { buffer, part_bytes } = &caches.block_banks[*bank];
            Self {
                buffer,
                places: plan.places,
                first_row: plan.rows.start,
                block_size: caches.block_size,
                heads: heads.clone(),
                block_bytes: *part_bytes,
                offset: *offset,
            }
        };
        caches.head_runs[cache].iter().map(of_run).collect()
    }

    /// Returns blocks of one slab each, which have all the heads and fill a buffer.
    pub fn of_slabs(buffer: &'a wgpu::Buffer, shape: HeadShape, places: usize, first_row: usize) -> Self {
        let block_bytes = shape.slab_bytes();
        Self { buffer, places, first_row, block_size: SLAB, heads: 0..shape.kv_heads, block_bytes, offset: 0 }
    }

    /// Returns the arguments that all these kernels start with, followed by a kernel's `own`.
    pub fn arguments(&self, own: &[usize]) -> Vec<usize> {
        let [block_quads, first_quad] = [self.block_bytes, self.offset].map(|bytes| bytes / HALF_QUAD_BYTES);
        let Self { places, first_row, block_size, ref heads, .. } = *self;
        [&[places, first_row, block_size, heads.start, heads.len(), block_quads, first_quad], own].concat()
    }
}

/// What `prepare` leaves in the scratch memory: queries that are normalised, rotated and multiplied by `factor`.
pub(crate) struct Queries {
    pub shape: HeadShape,
    pub input: Columns,
    pub norm: Option<NormId>,
    /// Without these, the keys are not rotated either.
    pub rotations: Option<BufferId>,
    pub factor: f32,
}

impl Queries {
    /// Prepares the queries of the KV heads in `blocks`, and stores their keys and values if there are any.
    pub fn prepare(
        &self,
        gpu: &mut Workspace,
        model: &Model,
        stored: Option<KeysAndValues>,
        blocks: &Blocks,
        rows: usize,
    ) {
        let shape @ HeadShape { heads, kv_heads, key_size, value_size, .. } = self.shape;
        let rotations = self.rotations.unwrap_or(self.input.buffer);
        let (source, key_rotations) = stored.map_or((self.input.buffer, rotations), |own| (own.buffer, own.rotations));
        let inputs = [self.input.buffer, source, rotations, key_rotations].map(|id| &model.buffers[id]);
        let [input, source, rotations, key_rotations] = inputs;
        assert!(inputs.iter().all(|input| blocks.first_row + rows <= input.rows));
        assert!(self.input.first + heads * shape.query_size() <= input.columns);
        let rotary_size = self.rotations.map_or(0, |_| rotations.columns);
        assert!(rotary_size <= key_size && key_rotations.columns == rotations.columns);
        let [first_key, first_value] = stored.map_or([0; 2], |own| [own.first_key, own.first_value]);
        let end = (first_key + kv_heads * key_size).max(first_value + kv_heads * value_size);
        assert!(stored.is_none() || end <= source.columns);

        let members = heads / kv_heads + if stored.is_some() { 2 } else { 0 };
        let own = [
            members,
            input.stride(),
            self.input.first,
            source.stride(),
            first_key,
            first_value,
            rotary_size,
            rotations.stride(),
            word(self.factor),
            model.head_norm(self.norm, key_size),
            model.head_norm(stored.and_then(|own| own.key_norm), key_size),
            model.head_norm(stored.and_then(|own| own.value_norm), value_size),
        ];
        let queries = gpu.scratch(query_need(rows, shape));
        let inputs = inputs.map(|input| &input.buffer);
        let count = blocks.heads.len();
        gpu.stream.dispatch(
            Kernel::Prepare(shape),
            &[&[&gpu.stream.tables()], &inputs[..], &[&model.head_norms, blocks.buffer, &queries]].concat(),
            &blocks.arguments(&own),
            [rows, (count * members * HEAD_LANES).div_ceil(HEAD_THREADS), 1],
            Cost::moving(6 * rows * count * (heads / kv_heads * shape.query_size() + key_size + value_size)),
        );
    }
}

pub(crate) fn attend(gpu: &mut Workspace, model: &Model, caches: &Caches, attend: &Attend, plan: &mut AttentionPlan) {
    let shape @ HeadShape { heads, key_size, value_size, .. } = HeadShape::of(&model.program, attend);
    let output = &model.buffers[attend.output];
    assert!(output.columns == heads * value_size && plan.rows.end <= output.rows);
    let max_buffer_bytes = gpu.stream.connection.max_buffer_bytes;
    let needs = scratch_needs(&model.program, attend, plan.rows.len(), max_buffer_bytes);
    let [queries, partials, gathered] = needs.map(|need| gpu.scratch(need));
    let all_blocks = Blocks::of(caches, attend.cache, plan);
    let own_queries = Queries {
        shape,
        input: Columns { buffer: attend.queries, first: 0 },
        norm: attend.query_norm,
        rotations: Some(attend.rotations),
        // The softmax can then use `exp2`.
        factor: std::f32::consts::LOG2_E * attend.score_scale,
    };
    all_blocks.iter().for_each(|blocks| own_queries.prepare(gpu, model, attend.stored, blocks, plan.rows.len()));

    let pattern @ Pattern { group, window, .. } = pattern(shape, attend, max_buffer_bytes);
    let stream = &mut gpu.stream;
    let sinks = attend.sinks.map_or(&stream.nothing, |id| &model.vectors[id]).clone();
    let last_seen = plan.crop_ends.as_ref().filter(|_| attend.sees_whole_crops).map(|ends| ends.listed);
    let ahead = [last_seen.is_some().into(), last_seen.unwrap_or(0)];
    for round in plan.rounds(stream, pattern) {
        let tables = stream.tables();
        let cap = word(attend.score_cap.unwrap_or(0.0));
        let own = [round.rows.start, window, round.tasks, round.task_count, cap, attend.sinks.is_some().into()];
        let mut arguments = Vec::new();
        for mut blocks in all_blocks.iter().cloned() {
            let count = blocks.heads.len();
            let read_bytes = 2 * round.reads * count * (key_size + value_size);
            if let Some(selection @ Selection { group_len, groups, .. }) =
                attend.selection.filter(|_| round.is_gathered)
            {
                let chosen = &model.buffers[selection.buffer];
                assert!(chosen.columns == groups && plan.rows.end <= chosen.rows);
                let (block_size, head_bytes) = gathered_block(shape, selection);
                stream.dispatch(
                    Kernel::Gather(shape),
                    &[&tables, &chosen.buffer, blocks.buffer, &gathered],
                    &blocks.arguments(&[round.rows.start, chosen.stride(), group_len, groups]),
                    [block_size / SLAB, count, round.rows.len()],
                    Cost::moving(2 * read_bytes),
                );
                let block_bytes = count * head_bytes;
                blocks =
                    Blocks { buffer: &gathered, places: round.places, block_size, block_bytes, offset: 0, ..blocks };
            }
            arguments = blocks.arguments(&[&own[..], &ahead].concat());
            stream.dispatch(
                Kernel::Fold(shape),
                &[&tables, &queries, blocks.buffer, &partials],
                &arguments,
                [round.task_count.min(MAX_WORKGROUPS), count, round.task_count.div_ceil(MAX_WORKGROUPS)],
                Cost {
                    operations: 2 * round.pairs * count * group * (shape.query_size() + value_size),
                    ..Cost::moving(read_bytes)
                },
            );
        }
        stream.dispatch(
            Kernel::Merge(shape),
            &[&tables, &partials, &sinks, &output.buffer],
            &arguments,
            [round.rows.len(), (heads * head_quads(value_size)).div_ceil(128), 1],
            Cost::moving(8 * round.rows.len() * output.columns),
        );
    }
}
