//! Causal attention over the paged cache, in the manner of Flash-Decoding.
//!
//! It takes three kernels. `prepare` rotates the heads and stores the keys and values. `fold` runs an online softmax
//! over each *split* of a context, in a workgroup of its own. `merge` joins the splits in order. Which split a position
//! belongs to depends only on the position, so prefill and decode do the same arithmetic.
//!
//! *The tables* are the step's one buffer of integer lists for kernels (see [`crate::stream`]), of which block tables
//! are only a part. [`crate::geometry`] defines quads and stripes.

use std::collections::HashMap;
use std::ops::Range;

use flowrig_device::Batch;
use flowrig_program::Attend;

use crate::cache::{Bank, Caches, HeadRun};
use crate::geometry::*;
use crate::kernel::{Kernel, word};
use crate::model::Model;
use crate::stream::{Cost, Stream};
use crate::workspace::{Need, Scratch, Workspace};

/// What all the layers of one block table share in a batch. It refers to the tables, so it is valid until the step
/// ends.
pub(crate) struct AttentionPlan {
    rows: Range<usize>,
    /// For each span, this has its positions and the first position that its block table covers.
    spans: Vec<(Range<usize>, usize)>,
    last_block: usize,
    /// From this index on, the tables hold each row's position and the start of its block table.
    places: usize,
    /// The tasks are listed on first use, for each number of queries that share a KV head and for each window.
    tasks: HashMap<(usize, usize), Tasks>,
}

/// The work of the `fold` kernel for one KV head. A task is one split of the context for a few queries.
#[derive(Clone, Copy, Default)]
struct Tasks {
    /// From this index on, the tables hold each task's first query, its number of queries, and its first position.
    start: usize,
    count: usize,
    /// For the kernel's cost, these count the positions that are read, and the pairs of a row and a position that it
    /// sees.
    reads: usize,
    pairs: usize,
}

impl AttentionPlan {
    pub fn new(stream: &mut Stream, Batch { rows, spans, .. }: &Batch, table: usize, block_size: usize) -> Self {
        let blocks = spans.iter().flat_map(|span| &span.tables[table].blocks).map(|&block| block as usize);
        let mut start = stream.add_table(blocks.clone());
        let mut places = Vec::new();
        for span in *spans {
            let table = &span.tables[table];
            assert!(span.positions().end <= table.end() * block_size);
            // This is where the sequence's first block would be listed. If it wraps round, adding an index wraps it
            // back.
            places.extend(span.positions().flat_map(|position| [position, start.wrapping_sub(table.first)]));
            start += table.blocks.len();
        }
        assert_eq!(places.len(), 2 * rows.len());
        Self {
            rows: rows.clone(),
            spans: spans.iter().map(|span| (span.positions(), span.tables[table].first * block_size)).collect(),
            last_block: blocks.max().unwrap_or(0),
            places: stream.add_table(places),
            tasks: HashMap::new(),
        }
    }

    fn tasks(&mut self, stream: &mut Stream, group: usize, window: usize) -> Tasks {
        *self.tasks.entry((group, window)).or_insert_with(|| {
            let first_seen = |position: usize| (position + 1).saturating_sub(window);
            let mut tasks = Tasks::default();
            let mut words = Vec::new();
            let mut first_query = 0;
            for (positions, first_held) in &self.spans {
                assert!(*first_held <= first_seen(positions.start));
                let queries = positions.len() * group;
                // The longest tasks come first, so that short ones fill the gaps at the end.
                for start in (0..queries).step_by(TASK_QUERIES).rev() {
                    let count = TASK_QUERIES.min(queries - start);
                    let first = first_seen(positions.start + start / group) / TILE_POSITIONS * TILE_POSITIONS;
                    let last = positions.start + (start + count - 1) / group;
                    let stripes = (first / STRIPE..=last / STRIPE).take(SPLITS);
                    words.extend(stripes.flat_map(|stripe| [first_query + start, count, first.max(stripe * STRIPE)]));
                }
                first_query += queries;
                tasks.reads += positions.end - first_seen(positions.start);
                tasks.pairs += positions.clone().map(|position| position + 1 - first_seen(position)).sum::<usize>();
            }
            Tasks { count: words.len() / 3, start: stream.add_table(words), ..tasks }
        })
    }
}

/// Returns the scratch buffers for the rotated queries and for the partial result of each split.
pub(crate) fn scratch_needs(rows: usize, shape: HeadShape) -> [Need; 2] {
    [
        (Scratch::Queries, rows * shape.heads * head_quads(shape.key_size) * HALF_QUAD_BYTES),
        (Scratch::Partials, rows * shape.heads * SPLITS * (head_quads(shape.value_size) + 1) * size_of::<[f32; 4]>()),
    ]
}

pub(crate) fn attend(gpu: &mut Workspace, model: &Model, caches: &Caches, attend: &Attend, plan: &mut AttentionPlan) {
    let shape @ HeadShape { heads, kv_heads, key_size, value_size, .. } = HeadShape::of(&model.program, attend);
    let (rotations, norms) =
        attend.plain(&model.program.paged_caches[attend.cache]).expect("the device has only plain attention");
    let [qkv, output] = [attend.queries, attend.output].map(|id| &model.buffers[id]);
    let [rotations, key_rotations] = rotations.map(|id| &model.buffers[id]);
    let head_norms = norms.map(|norms| norms.map(|id| &model.norms[id]));
    assert!(qkv.columns >= shape.qkv_columns() && output.columns == heads * value_size);
    assert!(plan.rows.end <= qkv.rows.min(rotations.rows).min(output.rows) && rotations.columns <= key_size);
    assert!(key_rotations.rows == rotations.rows && key_rotations.columns == rotations.columns);
    assert!(plan.last_block < caches.size.blocks && head_norms.iter().flatten().all(|norm| norm.len == key_size));

    let rows = plan.rows.len();
    let group = heads / kv_heads;
    let window = attend.window.unwrap_or(usize::MAX).min(u32::MAX as usize);
    let [queries, partials] = scratch_needs(rows, shape).map(|need| gpu.scratch(need));
    let stream = &mut gpu.stream;
    let tasks = plan.tasks(stream, group, window);
    let tables = stream.tables();
    let nothing = stream.nothing.clone();
    let [query_gains, key_gains] = head_norms.map_or([&nothing; 2], |norms| norms.map(|norm| &norm.gains));
    let arguments = [
        plan.places,
        tasks.start,
        tasks.count,
        plan.rows.start,
        caches.block_size,
        window,
        rotations.columns,
        rotations.stride(),
        word(attend.score_scale),
        word(attend.score_cap.unwrap_or(0.0)),
        head_norms.is_some().into(),
        word(head_norms.map_or(0.0, |[norm, _]| norm.epsilon)),
        attend.sinks.is_some().into(),
    ];
    for HeadRun { heads: bound, bank, offset } in &caches.head_runs[attend.cache] {
        let Bank { buffer, part_bytes } = &caches.block_banks[*bank];
        let count = bound.len();
        let of_run = [bound.start, count, part_bytes / HALF_QUAD_BYTES, offset / HALF_QUAD_BYTES];
        let arguments = [&arguments[..], &of_run].concat();
        stream.dispatch(
            Kernel::Prepare(shape),
            &[&tables, &qkv.buffer, &rotations.buffer, &key_rotations.buffer, query_gains, key_gains, buffer, &queries],
            &arguments,
            [rows, (count * (group + 2) * HEAD_LANES).div_ceil(HEAD_THREADS), 1],
            Cost::moving(6 * rows * count * shape.qkv_columns() / kv_heads),
        );
        stream.dispatch(
            Kernel::Fold(shape),
            &[&tables, &queries, buffer, &partials],
            &arguments,
            [tasks.count.min(MAX_WORKGROUPS), count, tasks.count.div_ceil(MAX_WORKGROUPS)],
            Cost {
                operations: 2 * tasks.pairs * count * group * (key_size + value_size),
                ..Cost::moving(2 * tasks.reads * count * (key_size + value_size))
            },
        );
    }
    stream.dispatch(
        Kernel::Merge(shape),
        &[&tables, &partials, attend.sinks.map_or(&nothing, |id| &model.vectors[id]), &output.buffer],
        &arguments,
        [rows, (heads * head_quads(value_size)).div_ceil(128), 1],
        Cost::moving(8 * rows * output.columns),
    );
}
