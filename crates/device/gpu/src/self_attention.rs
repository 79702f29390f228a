//! An encoder's attention, in which a row sees its segment in both directions.
//!
//! It takes two kernels. `prepare` is that of [`crate::attention`], and takes each segment for a sequence whose blocks
//! lie in scratch memory and have one slab each. `self_attend` runs the same online softmax as `fold`, but over a whole
//! segment, since an encoder has enough queries to fill a GPU without splits.
//!
//! Each segment starts a block, so its tiles and its bits do not depend on its rows. Short segments then leave gaps,
//! and a batch is taken in *rounds* of as many segments as the scratch memory holds.

use std::ops::Range;

use flowrig_program::{Columns, KeysAndValues, SelfAttend};

use crate::attention::{Blocks, Queries, query_need};
use crate::geometry::{HeadShape, MAX_WORKGROUPS, SLAB, TASK_QUERIES, TILE_POSITIONS};
use crate::kernel::Kernel;
use crate::model::Model;
use crate::stream::{Cost, OPERATIONS_PER_PART, Stream};
use crate::workspace::{Need, Scratch, Workspace};

/// The segments of a batch, and the rounds that all its layers share. Those refer to the stream's tables, so they are
/// valid until the step ends.
pub(crate) struct Segments {
    pub ranges: Vec<Range<usize>>,
    /// The rounds are listed on first use, for each reach.
    rounds: Vec<(usize, Vec<Round>)>,
}

struct Round {
    /// These are all rows of the round's segments, of which the batch may have only some.
    rows: Range<usize>,
    /// From this index on, the tables hold each row's position and the start of its block table. The word before a
    /// block table is the segment's length.
    places: usize,
    /// From this index on, they hold each task's first query, its number of queries, and its first position.
    tasks: usize,
    /// For each task, this has its number of pairs of a query and a position.
    pairs: Vec<usize>,
}

impl Segments {
    pub fn new(ranges: Vec<Range<usize>>) -> Self {
        Self { ranges, rounds: Vec::new() }
    }

    fn rounds(&mut self, stream: &mut Stream, rows: &Range<usize>, reach: usize, max_blocks: usize) -> &[Round] {
        let index = self.rounds.iter().position(|own| own.0 == reach).unwrap_or_else(|| {
            let wanted = self.ranges.iter().filter(|own| own.start < rows.end && rows.start < own.end);
            let wanted = Vec::from_iter(wanted.cloned());
            let mut rest = &wanted[..];
            let mut rounds = Vec::new();
            while !rest.is_empty() {
                let mut blocks = 0;
                let fitting = rest.iter().take_while(|segment| {
                    blocks += segment.len().div_ceil(SLAB);
                    blocks <= max_blocks
                });
                let (own, later) = rest.split_at(fitting.count());
                rounds.push(Round::new(stream, own, rows, reach));
                rest = later;
            }
            self.rounds.push((reach, rounds));
            self.rounds.len() - 1
        });
        &self.rounds[index].1
    }
}

impl Round {
    fn new(stream: &mut Stream, segments: &[Range<usize>], batch_rows: &Range<usize>, reach: usize) -> Self {
        assert!(segments.windows(2).all(|pair| pair[0].end == pair[1].start));
        let rows = segments[0].start..segments[segments.len() - 1].end;
        let mut places = Vec::new();
        let mut tasks = Vec::new();
        let mut pairs = Vec::new();
        let mut blocks = 0..0;
        for segment in segments {
            blocks = blocks.end..blocks.end + segment.len().div_ceil(SLAB);
            let block_table = stream.add_table([segment.len()].into_iter().chain(blocks.clone())) + 1;
            places.extend((0..segment.len()).flat_map(|position| [position, block_table]));
            let end = segment.end.min(batch_rows.end);
            for first in (segment.start.max(batch_rows.start)..end).step_by(TASK_QUERIES) {
                let count = TASK_QUERIES.min(end - first);
                let position = first - segment.start;
                let seen = position.saturating_sub(reach)..segment.len().min(position + count + reach);
                tasks.extend([first - rows.start, count, seen.start / TILE_POSITIONS * TILE_POSITIONS]);
                pairs.push(count * seen.len());
            }
        }
        Self { rows, places: stream.add_table(places), tasks: stream.add_table(tasks), pairs }
    }
}

pub(crate) fn scratch_needs(attend: &SelfAttend, step_rows: usize) -> [Need; 2] {
    let shape = HeadShape::of_encoder(attend);
    let blocks = Scratch::Segments { cached_quads: shape.cached_quads() };
    [query_need(step_rows, shape), (blocks, step_rows.div_ceil(SLAB) * shape.slab_bytes())]
}

pub(crate) fn kernels(attend: &SelfAttend) -> Vec<Kernel> {
    let shape = HeadShape::of_encoder(attend);
    vec![Kernel::Prepare(shape), Kernel::SelfAttend(shape)]
}

pub(crate) fn attend(
    gpu: &mut Workspace,
    model: &Model,
    attend: &SelfAttend,
    rows: Range<usize>,
    segments: &mut Segments,
) {
    let &SelfAttend { input, heads, head_size, norms, rotations, .. } = attend;
    let shape = HeadShape::of_encoder(attend);
    let output = &model.buffers[attend.output];
    let step_rows = model.buffers[input].rows;
    assert!(output.columns == heads * head_size && rows.end <= output.rows);
    let [queries, slabs] = scratch_needs(attend, step_rows).map(|need| gpu.scratch(need));
    let [norm, key_norm, value_norm] = norms.map_or([None; 3], |norms| norms.map(Some));
    // The softmax can then use `exp2`.
    let factor = std::f32::consts::LOG2_E * attend.score_scale;
    let own_queries = Queries { shape, input: Columns { buffer: input, first: 0 }, norm, rotations, factor };
    let stored = KeysAndValues {
        buffer: input,
        first_key: output.columns,
        first_value: 2 * output.columns,
        key_norm,
        value_norm,
        rotations: rotations.unwrap_or(input),
    };
    let biases = attend.distance_biases.map_or(&gpu.stream.nothing, |id| &model.vectors[id]).clone();
    let bias_count = attend.distance_biases.map_or(0, |id| model.vector_lens[id] / heads);
    let reach = attend.reach.unwrap_or(usize::MAX).min(MAX_WORKGROUPS);
    let operations_per_pair = 4 * output.columns;

    for round in segments.rounds(&mut gpu.stream, &rows, reach, step_rows.div_ceil(SLAB)) {
        let blocks = Blocks::of_slabs(&slabs, shape, round.places, round.rows.start);
        own_queries.prepare(gpu, model, Some(stored), &blocks, round.rows.len());
        // A large crop takes several launches, so that the stream can keep its submissions short.
        let most_pairs = round.pairs.iter().copied().fold(1, usize::max);
        let launch_tasks = (OPERATIONS_PER_PART / (most_pairs * operations_per_pair)).clamp(1, MAX_WORKGROUPS);
        for (first, pairs) in (0..).step_by(launch_tasks).zip(round.pairs.chunks(launch_tasks)) {
            gpu.stream.dispatch(
                Kernel::SelfAttend(shape),
                &[&gpu.stream.tables(), &queries, &slabs, &biases, &output.buffer],
                &blocks.arguments(&[reach, round.tasks + 3 * first, pairs.len(), bias_count]),
                [pairs.len(), heads, 1],
                Cost {
                    operations: pairs.iter().sum::<usize>() * operations_per_pair,
                    ..Cost::moving(10 * round.rows.len() * output.columns)
                },
            );
        }
    }
}
