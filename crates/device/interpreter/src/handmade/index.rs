//! Checks the indexer of sparse attention.

use flowrig_program::{BufferId, Columns, Index, Operation, PagedCache, Selection};
use flowrig_quant::CacheFormat;
use rand::prelude::*;

use super::paged::{self, Sequence, Tokens};
use super::{Load, Model, push, values};
use crate::selection::{Scores, chosen_groups, judge};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// These are the heads, their size, and how much of each is rotated.
    pub shape: [usize; 3],
    /// These are the length of a group and the number of groups that a row chooses.
    pub selection: [usize; 2],
    /// With this, the heads have weights and the key a LayerNorm, as in DeepSeek V3.2. Otherwise the queries have a
    /// norm, as in Qwen4.
    pub has_weights: bool,
    /// With this, there are only a few different keys, and the queries of some rows are zero.
    pub has_ties: bool,
    pub block_size: usize,
    /// This is at least 40.
    pub len: usize,
}

impl Case {
    pub const fn new(shape: [usize; 3], selection: [usize; 2], has_weights: bool, len: usize) -> Self {
        Self { shape, selection, has_weights, has_ties: false, block_size: 16, len }
    }
}

/// The third has more candidates and a larger budget than a GPU's workgroup has threads.
pub const CASES: [Case; 5] = [
    Case::new([3, 20, 8], [1, 7], true, 150),
    Case { block_size: 48, ..Case::new([4, 32, 32], [4, 9], false, 300) },
    Case { has_ties: true, ..Case::new([3, 20, 8], [1, 270], true, 600) },
    Case { has_ties: true, block_size: 32, ..Case::new([17, 10, 2], [3, 1], true, 70) },
    Case::new([4, 256, 64], [2, 5], false, 80),
];
/// These have the heads of DeepSeek V3.2 and the budget of real models, and are slow without a real GPU.
pub const LARGE: [Case; 3] = [
    Case::new([64, 128, 64], [1, 64], true, 150),
    Case::new([4, 128, 64], [4, 16], false, 300),
    Case::new([3, 20, 8], [1, 2048], true, 2200),
];

/// With ties, keys repeat after this many groups, and every row at a multiple of `IDLE_ROWS` has no queries.
const DISTINCT_KEYS: usize = 7;
const IDLE_ROWS: usize = 5;

fn declare(model: &mut Model, random: &mut StdRng, case: Case) -> Index {
    let Case { shape: [heads, size, rotary_size], selection: [group_len, groups], has_weights, .. } = case;
    let queries = model.buffer(3 + heads * size);
    let keys = model.buffer(5 + size + heads);
    let cache = PagedCache { table: 0, kv_heads: 1, key_head_size: size, value_head_size: 0 };
    let index = Index {
        queries: Columns { buffer: queries, first: 3 },
        heads,
        query_norm: (!has_weights).then(|| model.norm(values(random, size))),
        weights: has_weights.then_some(Columns { buffer: keys, first: 5 + size }),
        key: Columns { buffer: keys, first: 5 },
        key_norm: model.norm(values(random, size)),
        key_bias: has_weights.then(|| model.vector(values(random, size))),
        rotations: [(); 2].map(|()| model.buffer(rotary_size)),
        cache: push(&mut model.program.paged_caches, cache),
        selection: Selection { buffer: model.buffer(groups), group_len, groups },
    };
    model.program.forward.push(Operation::Index(index));
    index
}

fn sequence<'a>(model: &'a Model, random: &mut StdRng, case: Case, index: &Index) -> Sequence<'a> {
    let columns = |buffer: BufferId| model.program.buffers[buffer].columns;
    let buffers = [index.queries.buffer, index.key.buffer, index.rotations[0], index.rotations[1]];
    let [mut queries, mut keys, query_rotations, mut key_rotations] =
        buffers.map(|buffer| (buffer, values(random, case.len * columns(buffer))));
    // A mean far from zero shows whether a LayerNorm subtracts it.
    keys.1.iter_mut().for_each(|value| *value += 0.4);
    if case.has_ties {
        let period = DISTINCT_KEYS * index.selection.group_len;
        // The weights, which follow the key, still differ from row to row.
        for ((buffer, all), len) in [(&mut keys, index.key.first + case.shape[1]), (&mut key_rotations, case.shape[2])]
        {
            for row in period..case.len {
                let earlier = (row - period) * columns(*buffer);
                all.copy_within(earlier..earlier + len, row * columns(*buffer));
            }
        }
        queries.1.chunks_mut(columns(queries.0)).step_by(IDLE_ROWS).for_each(|row| row.fill(0.0));
    }
    let positional = vec![query_rotations, key_rotations];
    Sequence { model, activations: vec![queries, keys], positional, output: index.selection.buffer, crops: &[] }
}

fn judge_rows(rows: &[f32], scores: &Scores, case: Case, format: CacheFormat, tolerance: f32) {
    for (row, chosen) in rows.chunks(case.selection[1]).enumerate() {
        let judged = judge(chosen, &scores.try_recv().unwrap(), tolerance);
        judged.unwrap_or_else(|failure| panic!("in row {row} of {case:?} in {format}, {failure}"));
    }
}

/// Checks that an indexer chooses as the interpreter does, and the same however its positions are computed. A score may
/// be off by `tolerance` times the typical size of one.
pub fn check(load: Load, case: Case, format: CacheFormat, tolerance: f32) {
    let random = &mut StdRng::seed_from_u64(3);
    let mut model = paged::model(case.len, case.block_size, format);
    let index = declare(&mut model, random, case);
    let sequence = sequence(&model, random, case, &index);
    let budget = index.selection.first_sparse_position();
    let mut cuts = vec![1, 2, 15, 17, 64, 257, budget - 1, budget, budget + 1, case.len - 1];
    cuts.sort_unstable();
    cuts.dedup();
    let [whole, faulty] = sequence.check_bits(load(&model).as_mut(), &cuts, &format!("{case:?} in {format}"));
    // Attention reads the cache wherever a selection points, even in a request that a fault will end.
    for (position, row) in faulty.chunks(index.selection.groups).enumerate() {
        chosen_groups(row, index.selection.candidates(position)).unwrap();
    }
    let (mut oracle, scores) = model.watched();
    sequence.step(oracle.as_mut(), &[sequence.span(&sequence.blocks_in_order(), 0..case.len)], Tokens::Right);
    judge_rows(&whole, &scores, case, format, tolerance);
}

/// Checks the last `rows` of a context of this many `positions`, which names the blocks of the case's sequence over and
/// over. The length of a group must divide that of a block.
pub fn check_long_context(load: Load, case: Case, [positions, rows]: [usize; 2], format: CacheFormat, tolerance: f32) {
    let random = &mut StdRng::seed_from_u64(3);
    let Case { len, block_size, .. } = case;
    let mut model = paged::model(len, block_size, format);
    model.settings.cache.max_blocks += positions.div_ceil(block_size);
    let index = declare(&mut model, random, case);
    let sequence = sequence(&model, random, case, &index);
    let first_written = (positions - rows) / block_size;
    // Each key first appears at a place of its own, so that the chosen ones are spread over the whole context.
    let known = |place: usize| random.random_range(0..=place * (len / block_size) / first_written) as u32;
    let mut blocks = Vec::from_iter((0..first_written).map(known));
    blocks.extend((len.div_ceil(block_size) as u32..).take(positions.div_ceil(block_size) - first_written));
    let (oracle, scores) = model.watched();
    let [actual, _] = [load(&model), oracle].map(|mut side| {
        sequence.step(side.as_mut(), &[sequence.span(&sequence.blocks_in_order(), 0..len)], Tokens::Right);
        sequence.step(side.as_mut(), &[sequence.span(&blocks, first_written * block_size..positions)], Tokens::Right)
    });
    scores.iter().take(len).for_each(drop);
    judge_rows(&actual, &scores, case, format, tolerance);
}
