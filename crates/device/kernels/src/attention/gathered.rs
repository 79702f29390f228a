//! Sparse and latent attention: the same online softmax, over tiles that are gathered from the cache (`rows`).
//!
//! Such layers have many query heads on one or two KV heads, so a task takes only a part of a KV head's query heads.
//! Heads are independent, so the number of parts can follow the batch and the threads without changing any bits.

use std::slice::from_ref;

use super::operand::CacheOperand;
use super::plan::{Segment, TileRun};
use super::rows::{Entries, Gatherer};
use super::softmax::OnlineSoftmax;
use super::tiles::{KvTile, Prefetcher};
use super::{Attention, HeadShape, KvCache, SLAB_TOKENS, TILE_TOKENS};
use crate::Matrix;
use crate::format::FloatOperand;
use crate::memory::with_scratch;
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};

/// With more queries than this, a task's queries and sums for latent heads would not stay in the L2 cache.
const MAX_QUERIES: usize = 128;
/// With fewer than this, gathering a tile would take longer than multiplying it.
const MIN_QUERIES: usize = 4;

/// The rows that a task computes.
#[derive(Clone, Copy)]
enum Rows<'a> {
    /// These see all positions up to their own.
    Bundle(&'a [TileRun]),
    /// One position of a segment, which sees what its selection lists.
    Sparse(&'a Segment, usize),
}

struct Task<'a> {
    rows: Rows<'a>,
    /// Each KV head's query heads are cut into this many parts.
    parts: usize,
    /// The task's part, counted through all KV heads.
    part: usize,
}

fn tasks<'a>(Attention { plan, scoring, .. }: &Attention<'a>, shape: HeadShape, threads: usize) -> Vec<Task<'a>> {
    // While a selection lists all positions, it gives the same tiles as a bundle, which reads them only once.
    let first_sparse = scoring.selection.map_or(usize::MAX, |selection| selection.budget.first_sparse_position());
    let mut all = Vec::new();
    for runs in &plan.bundles {
        let segments = &plan.segments[runs[0].segments.clone()];
        if segments.iter().all(|segment| segment.positions.end <= first_sparse) {
            all.push((Rows::Bundle(runs), segments.iter().map(|segment| segment.positions.len()).sum()));
        } else {
            for segment in segments {
                all.extend(segment.positions.clone().map(|position| (Rows::Sparse(segment, position), 1)));
            }
        }
    }
    let group = shape.group();
    let mut tasks = Vec::new();
    for &(rows, count) in &all {
        let mut parts = 1;
        for more in (2..=group).filter(|&more| group.is_multiple_of(more)) {
            let leaves_threads_idle = all.len() * shape.kv_heads * parts < threads;
            if count * group / parts > MAX_QUERIES || leaves_threads_idle && count * group / more >= MIN_QUERIES {
                parts = more;
            }
        }
        tasks.extend((0..shape.kv_heads * parts).map(|part| Task { rows, parts, part }));
    }
    tasks
}

pub(super) fn run<S: Simd, W: FloatOperand + CacheOperand>(
    simd: S,
    pool: &mut Pool,
    attention: &Attention,
    cache: &KvCache,
    output: &mut Matrix,
) {
    let Attention { plan, scoring, .. } = attention;
    let shape = cache.layout.shape(scoring.layer);
    let tasks = tasks(attention, shape, pool.threads());
    let output = output.share();
    pool.run(tasks.len(), &|task| {
        let Task { rows, parts, part } = tasks[task];
        let mut listed = Vec::new();
        let alone;
        let segments = match rows {
            Rows::Bundle(runs) => &plan.segments[runs[0].segments.clone()],
            Rows::Sparse(segment, position) => {
                let row = segment.first_row + position - segment.positions.start;
                let selection = scoring.selection.expect("only a selection makes rows sparse");
                listed.extend(selection.budget.positions(selection.groups.row(row), position));
                // The softmax sees the listed positions as a whole sequence, with the row at its end.
                alone = segment.with_row(row, listed.len() - 1);
                from_ref(&alone)
            }
        };
        // To the softmax, each part is a KV head, whose keys are as wide as the queries.
        let of_parts = HeadShape { kv_heads: shape.kv_heads * parts, head_size: shape.query_size(), ..shape };
        let gatherer_len = Gatherer::<S, W>::scratch_len(shape);
        with_scratch(gatherer_len + OnlineSoftmax::<S, W>::scratch_len(of_parts, segments), |scratch| {
            let (for_gatherer, scratch) = scratch.split_at_mut(gatherer_len);
            let mut gatherer = Gatherer::<S, W>::new(simd, cache, scoring.layer, for_gatherer);
            let mut softmax = OnlineSoftmax::<S, W>::new(simd, of_parts, scoring, part, segments, scratch);
            vectorized!(simd, softmax.load_queries(attention));
            let mut add = |segments: &[Segment], first: usize, end: usize, position: &dyn Fn(usize) -> usize| {
                let entries = Entries { kv_head: part / parts, table: plan.table(&segments[0]), len: end, position };
                for start in (first..end).step_by(TILE_TOKENS) {
                    let len = (end - start).min(TILE_TOKENS);
                    gatherer.gather(&entries, start..start + len);
                    let visible = 0..len.div_ceil(SLAB_TOKENS);
                    let tile =
                        KvTile { segments, start, len, visible, keys: gatherer.keys(), values: gatherer.values() };
                    softmax.add_tile(&tile, [Prefetcher::IDLE; 2]);
                }
            };
            match rows {
                Rows::Sparse(..) => add(segments, 0, listed.len(), &|index| listed[index]),
                Rows::Bundle(runs) => {
                    for TileRun { segments, positions } in runs {
                        add(&plan.segments[segments.clone()], positions.start, positions.end, &|position| position);
                    }
                }
            }
            vectorized!(simd, softmax.write(&output));
        });
    });
}
