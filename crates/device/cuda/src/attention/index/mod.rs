//! The indexer of sparse attention.
//!
//! `index_store` caches the keys and rotates the queries. Then, for as many rows at a time as the scratch memory
//! holds, `index_score` scores all groups on tensor cores, and `index_choose` keeps the best.

mod arguments;
mod rounds;

use std::collections::HashMap;
use std::io;

use bytemuck::Zeroable;
use flowrig_device::Settings;
use flowrig_program::{Columns, Index, Operation, PagedCacheId, Program, Selection};
use flowrig_quant::CacheFormat;
use flowrig_quant::cache::HEAD_MULTIPLE;

use self::arguments::{Arguments, ChoiceArguments};
pub(super) use self::rounds::Round;
use self::rounds::{TILE_GROUPS, row_floats};
use super::layout::{CTA_HEADS, HEAD_LANES, Layout};
use super::plan::AttentionPlan;
use crate::cache::{Caches, stored_format};
use crate::driver::{Address, Buffer};
use crate::kernel::{Kernel, Variant, source};
use crate::model::Model;
use crate::stream::{Cost, Stream};

/// The scores take at most this much memory. That is 335 rows of 200,000 groups, or one of the most that there can be.
const MAX_SCRATCH_BYTES: usize = 256 << 20;
/// A warp holds all the queries of a row in its registers, which sets these limits.
const MAX_HEADS: usize = 64;
const MAX_HEAD_SIZE: usize = 256;
const MAX_ROW_CHANNELS: usize = 64 * 128;
/// The kernel that chooses has 2,048 bins and a few more words in shared memory, and two CTAs on a multiprocessor.
const CHOICE_SHARED_BYTES: usize = 2048 * size_of::<u32>() + 128;
const RESIDENT_CHOICES: usize = 2;

#[derive(Clone, Copy)]
struct Kernels {
    store: Kernel<Arguments>,
    score: Kernel<Arguments>,
    choose: Kernel<ChoiceArguments>,
}

/// The kernels and the scratch memory of all of a program's indexers.
pub(crate) struct Indexers {
    /// Each indexer has a cache of its own.
    kernels: HashMap<PagedCacheId, Kernels>,
    queries: Buffer,
    scratch: Buffer,
}

fn indices(program: &Program) -> impl Iterator<Item = &Index> {
    program.device_operations().filter_map(|own| if let Operation::Index(index) = own { Some(index) } else { None })
}

fn query_bytes(program: &Program, step_tokens: usize) -> usize {
    let width = |index: &Index| program.paged_caches[index.cache].key_head_size.next_multiple_of(HEAD_MULTIPLE);
    step_tokens * indices(program).map(|index| index.heads * width(index)).max().unwrap_or(0) * size_of::<u16>()
}

fn declare(stream: &mut Stream, program: &Program, index: &Index, format: CacheFormat) -> io::Result<Kernels> {
    let layout = Layout::of(program, index.cache, format);
    let &Index { heads, queries, key, .. } = index;
    let width = layout.key_width();
    let fits = heads <= MAX_HEADS && width <= MAX_HEAD_SIZE && heads.next_multiple_of(8) * width <= MAX_ROW_CHANNELS;
    let Some((ahead, score_bytes)) = layout.gathering(&stream.gpu, TILE_GROUPS, 0).filter(|_| fits) else {
        let size = layout.key_size;
        let message = format!("an indexer with {heads} heads of {size} channels does not fit the registers of a warp");
        return Err(io::Error::new(io::ErrorKind::Unsupported, message));
    };
    let variant = |source, threads, shared_bytes, own: &[_]| {
        let common = [("HEADS", heads), ("GROUP_LEN", index.selection.group_len)];
        Variant { source, constants: [&layout.constants()[..], &common, own].concat(), threads, shared_bytes }
    };
    let rotary_pairs = program.buffers[index.rotations[0]].columns / 2;
    let head_constants = [
        ("ROTARY_PAIRS", rotary_pairs),
        ("VECTOR", layout.vector_len(&[rotary_pairs, queries.first, key.first])),
        ("HAS_QUERY_NORM", index.query_norm.is_some().into()),
    ];
    let store_bytes = CTA_HEADS * width * size_of::<f32>();
    let choose =
        Variant { source: source!("index_choose"), constants: vec![], threads: 512, shared_bytes: CHOICE_SHARED_BYTES };
    let kernels = &mut stream.kernels;
    Ok(Kernels {
        store: kernels.declare(variant(source!("index_store"), CTA_HEADS * HEAD_LANES, store_bytes, &head_constants)),
        score: kernels.declare(variant(source!("index_score"), 256, score_bytes, &[("AHEAD", ahead)])),
        choose: kernels.declare(choose),
    })
}

impl Indexers {
    /// Returns the most memory that a program's indexers take.
    pub fn working_bytes(program: &Program, step_tokens: usize) -> usize {
        query_bytes(program, step_tokens) + indices(program).next().map_or(0, |_| MAX_SCRATCH_BYTES)
    }

    pub fn new(stream: &mut Stream, program: &Program, settings: &Settings) -> io::Result<Self> {
        let format = stored_format(settings.cache.format);
        let kernels = indices(program).map(|index| Ok((index.cache, declare(stream, program, index, format)?)));
        let kernels = kernels.collect::<io::Result<_>>()?;
        // A round needs no more rows than keep all multiprocessors busy, and no context is longer than the cache.
        let positions = settings.cache.max_blocks.saturating_mul(settings.cache.block_size);
        let floats = |index: &Index| row_floats((positions / index.selection.group_len).min(Selection::MAX_GROUPS));
        let rows = settings.max_step_tokens.min(stream.gpu.properties.multiprocessors);
        let scratch_bytes = rows * indices(program).map(floats).max().unwrap_or(0) * size_of::<f32>();
        Ok(Self {
            kernels,
            queries: Buffer::zeroed(&stream.context, query_bytes(program, settings.max_step_tokens))?,
            scratch: Buffer::zeroed(&stream.context, scratch_bytes.min(MAX_SCRATCH_BYTES))?,
        })
    }

    /// Returns the arguments for the rows from `first_row` on, without their tables.
    fn arguments(&self, model: &Model, caches: &Caches, index: &Index, first_row: usize) -> Arguments {
        let locate = |Columns { buffer, first }| {
            let matrix = &model.buffers[buffer];
            (matrix.at(first_row, first), matrix.stride() as u32)
        };
        let (input_queries, query_stride) = locate(index.queries);
        let (keys, key_stride) = locate(index.key);
        let (weights, weight_stride) = index.weights.map(locate).unwrap_or_default();
        let norms = [index.query_norm, Some(index.key_norm)].map(|norm| norm.map(|id| &model.norms[id]));
        Arguments {
            input_queries,
            keys,
            weights,
            rotations: index.rotations.map(|id| model.buffers[id].row(first_row)),
            gains: norms.map(|norm| norm.map_or(0, |norm| norm.gains.address)),
            key_bias: index.key_bias.map_or(0, |id| model.vectors[id].address),
            cache: caches.paged(index.cache),
            queries: self.queries.address,
            scores: self.scratch.address,
            query_stride,
            key_stride,
            weight_stride,
            rotation_stride: model.buffers[index.rotations[0]].stride() as u32,
            epsilons: norms.map(|norm| norm.map_or(0.0, |norm| norm.epsilon)),
            ..Arguments::zeroed()
        }
    }

    /// Returns the table of a batch's rows and its rounds, which all indexers with the same budget share.
    fn rounds(&self, stream: &mut Stream, plan: &mut AttentionPlan, selection: Selection) -> (Address, Vec<Round>) {
        let budget = Selection { buffer: 0, ..selection };
        if let Some((_, table, rounds)) = plan.indexings.iter().find(|(own, ..)| *own == budget) {
            return (*table, rounds.clone());
        }
        assert!(plan.contexts.iter().all(|context| context.first_block == 0), "an indexer's table has no window");
        let rows = plan.contexts.iter().flat_map(|own| own.positions.clone().map(|at| [own.blocks, at as u64]));
        let table = stream.table(&Vec::from_iter(rows));
        let rounds = rounds::plan(stream, &plan.contexts, &selection, self.scratch.bytes / size_of::<f32>());
        plan.indexings.push((budget, table, rounds.clone()));
        (table, rounds)
    }

    /// Records the kernels of an operation, given the batch's plan for each block table.
    pub fn run(&self, stream: &mut Stream, model: &Model, caches: &Caches, index: &Index, plans: &mut [AttentionPlan]) {
        let cache = &model.program.paged_caches[index.cache];
        let plan = &mut plans[cache.table];
        let kernels = self.kernels[&index.cache];
        let (row_table, rounds) = self.rounds(stream, plan, index.selection);
        let rows = plan.rows.len();
        let arguments = self.arguments(model, caches, index, plan.rows.start);
        let arguments = Arguments { row_table, rows: rows as u32, ..arguments };

        // The CTAs take the keys that do not end a group, then the queries, and then the keys that end one.
        let key_ctas = rows.div_ceil(CTA_HEADS);
        let first_group_key = key_ctas + (rows * index.heads).div_ceil(CTA_HEADS);
        let end = first_group_key + key_ctas;
        let cuts: &[_] = if index.selection.group_len == 1 { &[key_ctas, end] } else { &[0, first_group_key, end] };
        for cut in cuts.windows(2) {
            let ctas = cut[1] - cut[0];
            let arguments = Arguments { first_head: (cut[0] * CTA_HEADS) as u32, ..arguments };
            stream.launch(kernels.store, ctas, &arguments, Cost::moving(6 * ctas * CTA_HEADS * cache.key_head_size));
        }

        let multiprocessors = stream.gpu.properties.multiprocessors;
        let selection = &model.buffers[index.selection.buffer];
        let choice = |list| ChoiceArguments {
            list,
            scratch: self.scratch.address,
            selection: selection.row(plan.rows.start),
            selection_stride: selection.stride() as u32,
            groups: index.selection.groups as u32,
        };
        for Round { lists: [list, parts, wholes], reads, scores } in rounds {
            let cost = Cost {
                operations: 2 * scores * index.heads * cache.key_head_size,
                ..Cost::moving(reads * caches.format.head_bytes(cache.key_head_size))
            };
            stream.launch(kernels.score, multiprocessors, &Arguments { list, ..arguments }, cost);
            stream.launch(kernels.choose, multiprocessors, &choice(parts), Cost::default());
            let ctas = rows.min(RESIDENT_CHOICES * multiprocessors);
            stream.launch(kernels.choose, ctas, &choice(wholes), Cost::moving(scores * size_of::<f32>()));
        }
    }
}
