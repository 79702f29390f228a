//! Groups a step's rows into *bundles*, whose queries are multiplied with a tile of the cache as one matrix.
//!
//! A bundle has neighbouring segments whose block tables begin alike: those of one prompt, or of sequences with a
//! common prefix, as in cascade attention or Hydragen. It reads each shared tile once, and then each segment goes on
//! with its own tiles. A row still meets the same tiles as it would alone, so bundles change no bits.

use std::ops::Range;

use super::plan::{AttentionPlan, Segment};
use super::{Budget, HeadKind, HeadShape, SLAB_TOKENS, TILE_TOKENS};
use crate::tile::even_part;

/// With more queries than this, a bundle's queries and sums for latent heads would not stay in the L2 cache.
const MAX_QUERIES: usize = 128;
/// Reading a tile from memory, or gathering it, takes about as long as multiplying it with this many queries.
const READ_QUERIES: usize = 12;
/// Starting on a run of tiles takes about as long as this many of its positions.
const START_TOKENS: usize = 32;

/// All that a layer's tasks depend on, beside the plan.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Pattern {
    pub shape: HeadShape,
    pub window: Option<usize>,
    pub budget: Option<Budget>,
}

/// A row of the step, with the positions that it attends to.
#[derive(Clone)]
pub(super) struct Row {
    pub index: usize,
    pub seen: Range<usize>,
}

/// Some of a bundle's `rows`, and `positions` that they all read through the block table of one of their segments.
#[derive(Clone)]
pub(super) struct TileRun {
    pub rows: Range<usize>,
    pub segment: usize,
    pub positions: Range<usize>,
}

impl TileRun {
    /// Returns the run's positions in some of its sequence's tiles.
    pub fn within(&self, tiles: &Range<usize>) -> Range<usize> {
        self.positions.start.max(tiles.start * TILE_TOKENS)..self.positions.end.min(tiles.end * TILE_TOKENS)
    }
}

/// A *query* is one of the bundle's heads in one of its rows. The queries of a row are neighbours.
#[derive(Clone)]
pub(super) struct Bundle {
    pub rows: Vec<Row>,
    /// Which of each KV head's query heads it has. Heads are independent, so they can be split without changing bits.
    pub heads: Range<usize>,
    /// The runs of each row are in order of position.
    pub runs: Vec<TileRun>,
    /// In a bundle of one sparse row, this is the row's position. All the bundle's other positions then count through
    /// those that its selection lists.
    pub sparse_position: Option<usize>,
}

impl Bundle {
    pub fn queries(&self) -> usize {
        self.rows.len() * self.heads.len()
    }

    /// Estimates the time that some tiles take, in that of one query at one position.
    pub fn cost(&self, tiles: &Range<usize>) -> usize {
        let cost = |run: &TileRun| match run.within(tiles).len() {
            0 => 0,
            len => (len + START_TOKENS) * (READ_QUERIES + run.rows.len() * self.heads.len()),
        };
        self.runs.iter().map(cost).sum()
    }

    /// Adds the runs from position `start` on for `segments`, whose rows follow those that the bundle has so far.
    /// Their prefixes form a tree, and this walks it depth first.
    fn add_runs(&mut self, plan: &AttentionPlan, window: Option<usize>, segments: Range<usize>, start: usize) {
        let all = &plan.segments[segments.clone()];
        let first_row = self.rows.len();
        let own_run = self.runs.len();
        let shared = all[1..].iter().map(|segment| segment.shared).min();
        if let Some(end) = shared {
            let mut first = segments.start;
            for branch in all.chunk_by(|_, next| next.shared > end) {
                self.add_runs(plan, window, first..first + branch.len(), end);
                first += branch.len();
            }
        } else {
            self.rows.extend(all[0].rows().zip(all[0].ahead).map(|((index, position), ahead)| {
                let first = window.map_or(0, |window| (position + 1).saturating_sub(window));
                Row { index, seen: first..position + 1 + ahead as usize }
            }));
        }
        let seen = self.rows[first_row..].iter().map(|row| row.seen.clone());
        let seen = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).expect("a segment has a row");
        let positions = seen.start.max(start)..shared.unwrap_or(seen.end);
        if !positions.is_empty() {
            self.runs.insert(own_run, TileRun { rows: first_row..self.rows.len(), segment: segments.start, positions });
        }
    }
}

/// Returns the bundles of each KV head.
pub(super) fn of_plan(plan: &AttentionPlan, Pattern { shape, window, budget }: Pattern) -> Vec<Bundle> {
    let empty = Bundle { rows: Vec::new(), heads: 0..shape.group(), runs: Vec::new(), sparse_position: None };
    let queries = |segment: &Segment| segment.positions.len() * shape.group();
    // While a selection lists all positions, it gives the same tiles as a bundle, which reads them only once.
    let sparse_budget =
        |segment: &Segment| budget.filter(|budget| segment.positions.end > budget.first_sparse_position());
    // No task has less than one tile of a bundle, so that has to stay well below a thread's share of the work.
    let least_cost = |segment: &Segment| {
        READ_QUERIES + segment.positions.end.min(window.unwrap_or(usize::MAX)) * queries(segment) / TILE_TOKENS
    };
    let max_tile_cost = plan.segments.iter().map(least_cost).sum::<usize>() * shape.kv_heads / plan.threads / 2;

    let mut bundles = Vec::new();
    let mut first = 0;
    while let Some(segment) = plan.segments.get(first) {
        let mut end = first + 1;
        if let Some(budget) = sparse_budget(segment) {
            bundles.extend(segment.rows().map(|(index, position)| {
                let positions = 0..budget.listed_len(position);
                let rows = vec![Row { index, seen: positions.clone() }];
                let runs = vec![TileRun { rows: 0..1, segment: first, positions }];
                Bundle { rows, runs, sparse_position: Some(position), ..empty.clone() }
            }));
        } else {
            let mut total = queries(segment);
            for next in &plan.segments[end..] {
                total += queries(next);
                let tile_cost = total + (end + 1 - first) * READ_QUERIES;
                let gains = next.shared > 0 && tile_cost <= max_tile_cost;
                // A few draft tokens across the edge of a slab stay together, so that their task can store them.
                let is_short = total <= SLAB_TOKENS * shape.group() && next.has_sequence_of(segment);
                if total > MAX_QUERIES || sparse_budget(next).is_some() || !(gains || is_short) {
                    break;
                }
                end += 1;
            }
            let mut bundle = empty.clone();
            bundle.add_runs(plan, window, first..end, 0);
            bundles.push(bundle);
        }
        first = end;
    }
    split_heads(bundles, shape, plan.threads)
}

/// Splits the heads of bundles that have too many queries. Sparse and latent layers have many query heads on one or two
/// KV heads, so theirs are also split when there are too few tiles for the threads.
fn split_heads(bundles: Vec<Bundle>, shape: HeadShape, threads: usize) -> Vec<Bundle> {
    let largest = bundles.iter().map(Bundle::queries).max().unwrap_or(1).min(MAX_QUERIES);
    let tiles = |queries: usize| {
        let runs = bundles.iter().flat_map(|bundle| bundle.runs.iter().map(move |run| (bundle, run)));
        let tiles =
            runs.map(|(bundle, run)| bundle.queries().div_ceil(queries) * run.positions.len().div_ceil(TILE_TOKENS));
        tiles.sum::<usize>()
    };
    let time = |&queries: &usize| (tiles(queries) * shape.kv_heads).div_ceil(threads) * (READ_QUERIES + queries);
    let halvings = if shape.kind == HeadKind::Dense { 0 } else { largest.ilog2() };
    let max_queries = (0..=halvings).map(|times| largest.div_ceil(1 << times)).min_by_key(time).unwrap_or(largest);
    let parts = |bundle: Bundle| {
        let parts = bundle.queries().div_ceil(max_queries).min(shape.group());
        let copies = std::iter::repeat_n(bundle, parts).enumerate();
        copies.map(move |(part, copy)| Bundle { heads: even_part(shape.group(), parts, part), ..copy })
    };
    bundles.into_iter().flat_map(parts).collect()
}
