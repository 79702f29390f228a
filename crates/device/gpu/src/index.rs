//! The indexer of sparse attention.
//!
//! Attention's `prepare` rotates the queries, and `index_keys` stores the keys. Then the rows are taken in *rounds*
//! whose scores fit into the scratch memory: `index_scores` scores every candidate, and `index_choose` finds the best.
//! So that a long context is not left to one workgroup, it is cut into *slices*, whose best are the *finalists* of a
//! second pass.

use flowrig_program::{Index, Program, Selection};

use crate::attention::{Blocks, Queries, query_need};
use crate::attention_plan::AttentionPlan;
use crate::cache::Caches;
use crate::geometry::*;
use crate::kernel::Kernel;
use crate::model::Model;
use crate::stream::{Cost, Stream};
use crate::workspace::{Need, Scratch, Workspace};

/// This holds the scores of about 60 rows at 200,000 positions, and of one row at ten million.
const MAX_SCORE_BYTES: usize = 64 << 20;
/// A workgroup scores its keys against this many rows.
const TASK_ROWS: usize = 16;
/// A slice has this many candidates for each that is chosen, and at least `MIN_SLICE`.
const SLICE_FACTOR: usize = 8;
const MIN_SLICE: usize = 4096;

pub(crate) fn kernels(program: &Program, index: &Index) -> Vec<Kernel> {
    let shape = HeadShape::of_index(program, index);
    vec![Kernel::Prepare(shape), Kernel::IndexKeys(shape), Kernel::IndexScores(shape), Kernel::IndexChoose]
}

/// Returns the scratch buffers for the rotated queries and for the scores.
pub(crate) fn scratch_needs(program: &Program, index: &Index, rows: usize, max_buffer_bytes: usize) -> [Need; 2] {
    let scores = (Scratch::IndexScores, MAX_SCORE_BYTES.min(max_buffer_bytes));
    [query_need(rows, HeadShape::of_index(program, index)), scores]
}

/// What each row of a round has in the scratch memory, in words: the scores of its candidates, and if it has several
/// slices, the scores and then the numbers of its finalists.
#[derive(Clone, Copy)]
struct RowLayout {
    scores: usize,
    slice: usize,
    finalists: usize,
}

impl RowLayout {
    fn new(selection: Selection, position: usize) -> Self {
        let scores = selection.candidates(position).next_multiple_of(TILE_POSITIONS);
        let slice = (SLICE_FACTOR * selection.groups).max(MIN_SLICE);
        Self { scores, slice, finalists: if scores > slice { scores.div_ceil(slice) * selection.groups } else { 0 } }
    }

    fn words(self) -> usize {
        self.scores + 2 * self.finalists
    }
}

pub(crate) fn index(gpu: &mut Workspace, model: &Model, caches: &Caches, index: &Index, plan: &AttentionPlan) {
    let shape = HeadShape::of_index(&model.program, index);
    let selection @ Selection { group_len, groups, .. } = index.selection;
    let rows = plan.rows.len();
    let blocks = Blocks::of(caches, index.cache, plan).pop().expect("an indexer's cache has one head");
    let output = &model.buffers[selection.buffer];
    let weights = index.weights.map(|own| (&model.buffers[own.buffer], own.first));
    assert!(output.columns == groups && plan.rows.end <= output.rows && plan.holds(usize::MAX));
    assert!(weights.is_none_or(|(own, first)| first + index.heads <= own.columns && plan.rows.end <= own.rows));
    store_keys(&mut gpu.stream, model, index, &blocks, plan);
    let is_sparse = |&(position, _): &(usize, usize)| position >= selection.first_sparse_position();
    if plan.positions.iter().any(is_sparse) {
        let rotations = index.rotations[0];
        let queries =
            Queries { shape, input: index.queries, norm: index.query_norm, rotations: Some(rotations), factor: 1.0 };
        queries.prepare(gpu, model, None, &blocks, rows);
    }

    let [queries, (_, max_bytes)] = scratch_needs(&model.program, index, rows, gpu.stream.connection.max_buffer_bytes);
    let queries = gpu.scratch(queries);
    let mut start = 0;
    while start < rows {
        let furthest = plan.positions[start..].iter().scan(0, |furthest, &(position, _)| {
            *furthest = position.max(*furthest);
            Some(RowLayout::new(selection, *furthest))
        });
        let fitting =
            (1..).zip(furthest).take_while(|&(count, own)| count == 1 || 4 * count * own.words() <= max_bytes);
        let (count, layout) = fitting.last().expect("a round has a row");
        let scores = gpu.scratch((Scratch::IndexScores, max_bytes.max(4 * layout.words())));
        let stream = &mut gpu.stream;

        // A task is a few rows of one sequence. Rows within the budget take all their candidates, and need no scores.
        let mut tasks = Vec::new();
        let mut end = start;
        for positions in plan.pieces(start..start + count) {
            end += positions.len();
            let sparse = positions.end.saturating_sub(selection.first_sparse_position().max(positions.start));
            tasks.extend((end - sparse..end).step_by(TASK_ROWS).flat_map(|row| [row, TASK_ROWS.min(end - row)]));
        }
        let sparse = plan.positions[start..end].iter().filter(|row| is_sparse(row));
        let pairs: usize = sparse.map(|&(position, _)| selection.candidates(position)).sum();
        if !tasks.is_empty() {
            let tiles = layout.scores / shape.index_tile();
            let grid = [tiles.min(MAX_WORKGROUPS), tasks.len() / 2, tiles.div_ceil(MAX_WORKGROUPS)];
            let [weight_stride, first_weight] = weights.map_or([0; 2], |(own, first)| [own.stride(), first]);
            let own = [start, stream.add_table(tasks), group_len, layout.words(), weight_stride, first_weight];
            let weights = weights.map_or(&stream.nothing, |(own, _)| &own.buffer).clone();
            stream.dispatch(
                Kernel::IndexScores(shape),
                &[&stream.tables(), &queries, blocks.buffer, &weights, &scores],
                &blocks.arguments(&own),
                grid,
                Cost {
                    operations: 2 * pairs * index.heads * shape.key_size,
                    ..Cost::moving(4 * pairs + 2 * shape.key_size * pairs / count * grid[1])
                },
            );
        }
        let RowLayout { scores: first_finalist, slice, finalists } = layout;
        let passes = (finalists > 0).then_some((finalists / groups, false)).into_iter().chain([(1, true)]);
        for (slices, is_last) in passes {
            let rows =
                [plan.places.wrapping_add(2 * start), plan.rows.start + start, output.stride(), group_len, groups];
            stream.dispatch(
                Kernel::IndexChoose,
                &[&stream.tables(), &scores, &output.buffer],
                &[rows, [layout.words(), slice, first_finalist, finalists, is_last.into()]].concat(),
                [slices, count, 1],
                Cost::moving(4 * (count * groups + if is_last && finalists > 0 { count * finalists } else { pairs })),
            );
        }
        start = end;
    }
}

/// A group's other keys may come from any row of the batch, so they are stored by a launch of their own.
fn store_keys(stream: &mut Stream, model: &Model, index: &Index, blocks: &Blocks, plan: &AttentionPlan) {
    let shape = HeadShape::of_index(&model.program, index);
    let group_len = index.selection.group_len;
    let [input, rotations] = [index.key.buffer, index.rotations[1]].map(|id| &model.buffers[id]);
    assert!(index.key.first + shape.key_size <= input.columns && rotations.columns <= shape.key_size);
    assert!(plan.rows.end <= input.rows.min(rotations.rows));
    let bias = index.key_bias.map_or(&stream.nothing, |id| &model.vectors[id]).clone();
    assert!(index.key_bias.is_none() || bias.size() as usize >= 4 * shape.key_size);
    for ends_group in [false, true] {
        let rows = plan.positions.iter().filter(|row| (row.0 + 1).is_multiple_of(group_len) == ends_group).count();
        let own = [
            ends_group.into(),
            group_len,
            input.stride(),
            index.key.first,
            rotations.columns,
            rotations.stride(),
            model.head_norm(Some(index.key_norm), shape.key_size),
            index.key_bias.is_some().into(),
        ];
        if rows > 0 {
            stream.dispatch(
                Kernel::IndexKeys(shape),
                &[&stream.tables(), &input.buffer, &rotations.buffer, &model.head_norms, &bias, blocks.buffer],
                &blocks.arguments(&own),
                [plan.rows.len(), 1, 1],
                Cost::moving(6 * rows * shape.key_size),
            );
        }
    }
}
