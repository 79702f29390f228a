//! The indexer of sparse attention, which caches a key for each group of positions and chooses each row's best groups.
//!
//! Scoring is split by segments and by stretches of groups, so that all threads work on even one long sequence. A
//! score is one sum in a fixed order, and the choice is exact, so neither depends on that split.

use std::ops::Range;

use flowrig_profile::Phase;

use super::choice::{self, Contest};
use super::plan::Segment;
use super::rope::{apply_rope, norm_and_rope};
use super::rows::{self, Entries, Gatherer, with_gathered_operand};
use super::{AttentionPlan, Budget, HeadKind, KvCache, SLAB_TOKENS, TILE_TOKENS};
use crate::format::{FloatOperand, Operand};
use crate::isa::with_simd;
use crate::memory::{Scratch, SharedSlice, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};
use crate::tile::{self, MAX_TILE_VECTORS, Operands};
use crate::{Kernels, Matrix, Norm};

/// A register tile takes this many heads. Heads of zeros fill the last.
const TILE_HEADS: usize = 4;
/// A task scores at most this many tiles of groups.
const MAX_TASK_TILES: usize = 4;
/// Segments are taken in waves with at most this many scores, unless one segment alone has more.
const WAVE_SCORES: usize = 1 << 21;

/// The inputs of an indexer. Each pair of a matrix and a number names the column at which that input starts.
#[derive(Clone, Copy)]
pub struct Indexer<'a> {
    /// An index into the cache's layers. That layer gives the number of query heads, and has no values.
    pub layer: usize,
    pub queries: (&'a Matrix, usize),
    pub query_norm: Option<&'a Norm>,
    /// The weight of each head. Without these, each is one.
    pub weights: Option<(&'a Matrix, usize)>,
    pub key: (&'a Matrix, usize),
    pub key_norm: &'a Norm,
    /// With this, the key's norm is a LayerNorm.
    pub key_bias: Option<&'a [f32]>,
    /// The rotations of the queries and of the keys.
    pub rotations: [&'a Matrix; 2],
    pub budget: Budget,
}

impl Kernels {
    /// Stores the keys of the plan's rows. Then it writes to each row of `output` the groups with the highest sums of
    /// `weight * max(dot(query, key), 0)` over the heads, in rising order, and -1 to any columns that are left.
    pub fn index(&mut self, plan: &AttentionPlan, cache: &mut KvCache, indexer: &Indexer, output: &mut Matrix) {
        fn run<S: Simd>(
            simd: S,
            Kernels { pool, attention_memory, .. }: &mut Kernels,
            plan: &AttentionPlan,
            cache: &mut KvCache,
            indexer: &Indexer,
            output: &mut Matrix,
        ) {
            // A group's last key is pooled with the others, which any segment may bring.
            for ends_group in [false, true].into_iter().skip(usize::from(indexer.budget.group_len == 1)) {
                Phase::CacheWrite.time(|| store_keys(simd, pool, plan, cache, indexer, ends_group));
            }
            with_gathered_operand!(
                cache.layout.format,
                choose::<S, _>(simd, pool, attention_memory, plan, cache, indexer, output)
            );
        }
        let shape = cache.layout.shape(indexer.layer);
        assert!((shape.kv_heads, shape.value_head_size, shape.kind) == (1, 0, HeadKind::Sparse));
        plan.assert_single_writers();
        assert!(plan.block_size == cache.layout.block_size && output.columns() == indexer.budget.groups);
        with_simd!(cache.isa, |simd| run(simd, self, plan, cache, indexer, output));
    }
}

/// Stores the keys of the positions that end a group, or of those that do not.
fn store_keys<S: Simd>(
    simd: S,
    pool: &mut Pool,
    plan: &AttentionPlan,
    cache: &mut KvCache,
    indexer: &Indexer,
    ends_group: bool,
) {
    let layout = &cache.layout;
    let memory = SharedSlice::new(cache.memory.as_mut_slice::<u8>());
    let shape = layout.shape(indexer.layer);
    let size = shape.head_size;
    let len = shape.padded_head_size();
    let key_bytes = shape.key_bytes(layout.format);
    let group_len = indexer.budget.group_len;
    pool.run(plan.segments.len(), &|task| {
        let segment = &plan.segments[task];
        let entry = |position| layout.entry(indexer.layer, 0, plan.table(segment), position);
        with_scratch(3 * len, |scratch| {
            let (key, scratch) = scratch.split_at_mut(len);
            let (mean, spare) = scratch.split_at_mut(len);
            for (row, position) in segment.rows().filter(|(_, at)| (at + 1).is_multiple_of(group_len) == ends_group) {
                let own = &indexer.key.0.row(row)[indexer.key.1..][..size];
                if ends_group {
                    mean.fill(0.0);
                    for earlier in (position + 1 - group_len..position).map(entry) {
                        // SAFETY: This job writes only the entries that end a group, and this one does not.
                        rows::decode(simd, layout.format, unsafe { memory.read(earlier.start, key_bytes) }, key);
                        mean.iter_mut().zip(&key[..size]).for_each(|(sum, term)| *sum += term);
                    }
                    mean.iter_mut().zip(own).for_each(|(sum, term)| *sum = (*sum + term) / group_len as f32);
                    vectorized!(simd, finish_key(simd, indexer, row, mean, spare, &mut key[..size]));
                } else {
                    key[..size].copy_from_slice(own);
                }
                key[size..].fill(0.0);
                let place = entry(position);
                // SAFETY: The plan gives each position of the cache to one segment.
                let bytes = unsafe { memory.part(place.start, key_bytes) };
                rows::encode(simd, layout.format, key, spare, bytes);
            }
        });
    });
}

/// Normalises and rotates a group's `mean`, which is padded with zeros, into `key`.
#[inline(always)]
fn finish_key<S: Simd>(simd: S, indexer: &Indexer, row: usize, mean: &mut [f32], spare: &mut [f32], key: &mut [f32]) {
    let size = key.len();
    if indexer.key_bias.is_some() {
        let centre = mean.iter().sum::<f32>() / size as f32;
        mean[..size].iter_mut().for_each(|channel| *channel -= centre);
    }
    for (normalised, value) in spare.iter_mut().zip(indexer.key_norm.apply(simd, mean)) {
        *normalised = value;
    }
    spare.iter_mut().zip(indexer.key_bias.unwrap_or_default()).for_each(|(channel, bias)| *channel += bias);
    apply_rope(simd, &spare[..size], indexer.rotations[1].row(row), key);
}

/// A segment whose rows have more groups than they may choose, with its share of a wave's memory.
struct Scored<'a> {
    segment: &'a Segment,
    /// The number of groups that its last row chooses from.
    candidates: usize,
    /// Where its first row's prepared queries lie, with the row's scores after them, and the length of both.
    first_word: usize,
    row_words: usize,
}

fn choose<S: Simd, W: FloatOperand>(
    simd: S,
    pool: &mut Pool,
    memory: &mut Scratch,
    plan: &AttentionPlan,
    cache: &KvCache,
    indexer: &Indexer,
    output: &mut Matrix,
) {
    let budget = indexer.budget;
    let shape = cache.layout.shape(indexer.layer);
    let query_words = shape.heads.next_multiple_of(TILE_HEADS) * shape.padded_head_size() / W::Input::GROUP;
    let mut waves: Vec<(Vec<Scored>, usize)> = Vec::new();
    for segment in &plan.segments {
        let candidates = budget.candidates(segment.positions.end - 1);
        if candidates <= budget.groups {
            segment.rows().for_each(|(row, at)| list(0..budget.candidates(at), output.row_mut(row)));
            continue;
        }
        let row_words = query_words + candidates.next_multiple_of(TILE_TOKENS);
        let words = segment.positions.len() * row_words;
        if waves.last().is_none_or(|(_, used)| used + words > WAVE_SCORES) {
            waves.push((Vec::new(), 0));
        }
        let (wave, used) = waves.last_mut().expect("there is a wave");
        wave.push(Scored { segment, candidates, first_word: *used, row_words });
        *used += words;
    }

    let output = output.share();
    for (wave, words) in waves {
        let memory = SharedSlice::new(memory.floats(words));
        let rows = Vec::from_iter(wave.iter().flat_map(Scored::rows));
        pool.run(rows.len(), &|task| {
            let (row, _, first_word) = rows[task];
            // SAFETY: Each row has its own words.
            let words = unsafe { memory.part(first_word, query_words) };
            prepare_queries::<S, W>(simd, indexer, shape.heads, shape.head_size, row, words);
        });
        let tiles: usize = wave.iter().map(|own| own.candidates.div_ceil(TILE_TOKENS)).sum();
        let task_groups = (tiles / pool.threads() / 4).clamp(1, MAX_TASK_TILES) * TILE_TOKENS;
        let stretches = wave.iter().flat_map(|own| (0..own.candidates).step_by(task_groups).map(move |at| (own, at)));
        let stretches = Vec::from_iter(stretches);
        pool.run(stretches.len(), &|task| {
            let (scored, first) = stretches[task];
            let end = scored.candidates.min(first + task_groups);
            let position = |group: usize| (group + 1) * budget.group_len - 1;
            let entries = Entries { kv_head: 0, table: plan.table(scored.segment), len: end, position: &position };
            with_scratch(Gatherer::<S, W>::scratch_len(shape), |scratch| {
                let mut gatherer = Gatherer::<S, W>::new(simd, cache, indexer.layer, scratch);
                for start in (first..end).step_by(TILE_TOKENS) {
                    gatherer.gather(&entries, start..end.min(start + TILE_TOKENS));
                    for (row, _, first_word) in scored.rows() {
                        let weights = indexer.weights.map(|(matrix, first)| &matrix.row(row)[first..][..shape.heads]);
                        // SAFETY: This job only reads the queries, and each tile of a row's scores has one task.
                        let (queries, scores) = unsafe {
                            (
                                memory.read(first_word, query_words),
                                memory.part(first_word + query_words + start, TILE_TOKENS),
                            )
                        };
                        let len = shape.padded_head_size();
                        vectorized!(simd, score::<S, W>(simd, queries, weights, len, gatherer.keys(), scores));
                    }
                }
            });
        });
        let contest = |&(row, position, first_word): &(usize, usize, usize)| {
            // SAFETY: From here on the scores are only read, and each row of the output has one contest.
            let (scores, chosen) = unsafe {
                (memory.read(first_word + query_words, budget.candidates(position)), output.part(row, 0, budget.groups))
            };
            Contest::new(scores, chosen)
        };
        choice::run(pool, rows.iter().map(contest).collect());
    }
}

impl Scored<'_> {
    /// Returns each row with its position and its first word.
    fn rows(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let words = (self.first_word..).step_by(self.row_words);
        self.segment.rows().zip(words).map(|((row, position), first_word)| (row, position, first_word))
    }
}

fn prepare_queries<S: Simd, W: FloatOperand>(
    simd: S,
    indexer: &Indexer,
    heads: usize,
    size: usize,
    row: usize,
    words: &mut [f32],
) {
    let len = size.next_multiple_of(flowrig_quant::cache::HEAD_MULTIPLE);
    let queries = indexer.queries.0.row(row)[indexer.queries.1..][..heads * size].chunks_exact(size);
    words[heads * len / W::Input::GROUP..].fill(0.0);
    with_scratch(2 * len, |scratch| {
        let (rotated, spare) = scratch.split_at_mut(len);
        vectorized!(simd, {
            for (query, words) in queries.zip(words.chunks_exact_mut(len / W::Input::GROUP)) {
                norm_and_rope(simd, query, indexer.query_norm, indexer.rotations[0].row(row), rotated, spare);
                for (index, values) in rotated.chunks_exact(S::LANES).enumerate() {
                    W::Input::store_input(simd, simd.load(values), words, index * S::LANES);
                }
            }
        });
    });
}

/// Scores one tile of keys of `len` channels against one row's queries.
#[inline(always)]
fn score<S: Simd, W: FloatOperand>(
    simd: S,
    queries: &[f32],
    weights: Option<&[f32]>,
    len: usize,
    keys: [&[W::Element]; super::TILE_SLABS],
    scores: &mut [f32],
) {
    let words = len / W::Input::GROUP;
    for first_token in (0..TILE_TOKENS).step_by(S::TILE_COLUMNS) {
        let mut stationary = [keys[0]; MAX_TILE_VECTORS];
        for vector in 0..S::TILE_VECTORS {
            let token = first_token + vector * S::LANES;
            stationary[vector] = &keys[token / SLAB_TOKENS][token % SLAB_TOKENS * W::GROUP..];
        }
        let mut totals = [simd.zero(); MAX_TILE_VECTORS];
        for (index, queries) in queries.chunks_exact(TILE_HEADS * words).enumerate() {
            let inputs = tile::strided(queries, words);
            let stationary_stride = SLAB_TOKENS * W::GROUP;
            let operands = Operands::<W, TILE_HEADS> { inputs, stationary, stationary_stride, steps: len / W::GROUP };
            let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; TILE_HEADS];
            tile::multiply(simd, &mut sums, S::TILE_VECTORS, operands, || {});
            for head in 0..TILE_HEADS {
                let weight = weights.and_then(|weights| weights.get(index * TILE_HEADS + head)).unwrap_or(&1.0);
                for vector in 0..S::TILE_VECTORS {
                    let positive = simd.max(simd.zero(), sums[head][vector]);
                    totals[vector] = simd.mul_add(positive, simd.splat(*weight), totals[vector]);
                }
            }
        }
        for vector in 0..S::TILE_VECTORS {
            simd.store(totals[vector], &mut scores[first_token + vector * S::LANES..]);
        }
    }
}

fn list(groups: Range<usize>, chosen: &mut [f32]) {
    let (listed, rest) = chosen.split_at_mut(groups.len());
    listed.iter_mut().zip(groups).for_each(|(place, group)| *place = group as f32);
    rest.fill(-1.0);
}
