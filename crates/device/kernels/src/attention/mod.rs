//! Causal attention over a paged KV cache, with the heads' norms and RoPE fused in.
//!
//! The cache is stored in *slabs* of 16 positions (`cache`), and read in *tiles* of 128 that start at fixed positions
//! of the sequence. A step's rows (`plan`) are grouped by the tiles that they share (`bundles`), and the tiles are
//! dealt out to tasks (`schedule`). A `task` computes a `softmax` over each tile, and adds up those `partial` results.
//! Dense layers multiply the slabs where they lie (`dense`). Sparse and latent ones gather their tiles first
//! (`gathered`), and `index` chooses the positions of sparse ones. Encoders have no cache, and an attention of their
//! own (`bidirectional`).
//!
//! Prefill and decode are the same computation. All keys and values, including this step's (`store`), are read back
//! from the cache, and the tiles' results are added in an order that depends only on their positions. So a row's result
//! is the same bits however its sequence was cut into steps, blocks or tasks.

mod bidirectional;
mod bundles;
mod cache;
mod choice;
mod codes;
mod dense;
mod gathered;
mod index;
mod levels;
mod operand;
mod partial;
mod plan;
mod planes;
mod prefetch;
mod products;
mod queries;
mod rope;
mod rows;
mod schedule;
mod softmax;
mod store;
mod task;
mod tiles;
mod weights;

pub use bidirectional::Bidirectional;
use bundles::Pattern;
pub use cache::{HeadKind, HeadShape, KvCache, KvLayout, MAX_HEAD_SIZE, SLAB_TOKENS};
pub use index::Indexer;
pub use plan::{AttentionPlan, SequenceRows};
use rows::with_gathered_operand;
pub use store::KeysAndValues;
use task::Job;

use crate::isa::with_simd;
use crate::memory::SharedSlice;
use crate::pool::Pool;
use crate::simd::Simd;
use crate::{Kernels, Matrix, Norm};

/// Slabs are read this many at a time, side by side. A core gets much more from memory with four streams than with one.
const STREAMS: usize = 4;
const TILE_SLABS: usize = 2 * STREAMS;
/// The number of positions in a tile. Another length would round differently, and give other bits.
const TILE_TOKENS: usize = TILE_SLABS * SLAB_TOKENS;

/// Selects a layer of the cache, and says how that layer turns queries and keys into scores.
#[derive(Clone, Copy)]
pub struct Scoring<'a> {
    /// An index into the layers that the cache's [`KvLayout`] was made from.
    pub layer: usize,
    /// The norm of each query head, which comes before the rotation.
    pub query_norm: Option<&'a Norm>,
    pub scale: f32,
    /// With a cap, scaled scores become `cap * tanh(score / cap)`.
    pub cap: Option<f32>,
    /// The sliding window: how many positions a query sees, its own included.
    pub window: Option<usize>,
    pub selection: Option<Selection<'a>>,
    /// The attention sink of each query head: one more score in its softmax, which has no value.
    pub sinks: Option<&'a [f32]>,
}

/// How many positions a row of sparse attention sees. Positions form groups of `group_len`, and a row sees `groups` of
/// the complete ones, and the positions after the last of those.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Budget {
    pub group_len: usize,
    pub groups: usize,
}

impl Budget {
    /// Returns the number of groups that are complete at a position.
    fn candidates(self, position: usize) -> usize {
        (position + 1) / self.group_len
    }

    /// Returns the first position that does not see all those before it.
    fn first_sparse_position(self) -> usize {
        (self.groups + 1) * self.group_len - 1
    }

    /// Returns how many positions a row at `position` sees.
    fn listed_len(self, position: usize) -> usize {
        position + 1 - self.candidates(position).saturating_sub(self.groups) * self.group_len
    }

    /// Returns one of the positions that a row at `position` sees, given the groups that were chosen for it.
    fn listed(self, chosen: &[f32], position: usize, index: usize) -> usize {
        match chosen[..self.candidates(position).min(self.groups)].get(index / self.group_len) {
            Some(&group) => group as usize * self.group_len + index % self.group_len,
            None => position + 1 + index - self.listed_len(position),
        }
    }
}

/// The positions that each row attends to, as [`Kernels::index`] has listed them in `groups`.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub budget: Budget,
    pub groups: &'a Matrix,
}

/// What a step gives a layer's attention.
#[derive(Clone, Copy)]
pub struct AttentionInputs<'a> {
    /// Each row starts with all query heads.
    pub queries: &'a Matrix,
    /// A row holds the `n` cosines and then the `n` sines of its position, and turns channel `i` of a head together
    /// with channel `i + n`.
    pub rotations: &'a Matrix,
    /// The rows' keys and values, unless the cache has them already.
    pub new: Option<KeysAndValues<'a>>,
}

/// The arguments of [`Kernels::attend`].
struct Attention<'a> {
    plan: &'a AttentionPlan,
    scoring: Scoring<'a>,
    inputs: AttentionInputs<'a>,
}

/// Calls the generic function `$function::<$simd, F>`, with `F` the operand for the cache's format.
macro_rules! with_cache_operand {
    ($format:expr, $function:ident::<$simd:ident, _>($($argument:expr),*)) => {
        match $format {
            flowrig_quant::CacheFormat::Float(format) => {
                $crate::format::with_float_operand!(format, $function::<$simd, _>($($argument),*))
            }
            flowrig_quant::CacheFormat::Int8 => $function::<$simd, $crate::attention::codes::Codes<8>>($($argument),*),
            flowrig_quant::CacheFormat::Int4 => $function::<$simd, $crate::attention::codes::Codes<4>>($($argument),*),
        }
    };
}
use with_cache_operand;

impl Kernels {
    /// Stores any new keys and values of the plan's rows, and computes their attention.
    ///
    /// That is one job if the task that reads a new key can store it too, as in decode. Otherwise storing comes first.
    pub fn attend(
        &mut self,
        plan: &AttentionPlan,
        cache: &mut KvCache,
        scoring: Scoring,
        inputs: AttentionInputs,
        output: &mut Matrix,
    ) {
        fn run<S: Simd>(simd: S, pool: &mut Pool, job: &Job, cache: &mut KvCache, new: Option<&KeysAndValues>) {
            use {dense::run as run_dense, gathered::run as run_gathered};
            let format = cache.layout.format;
            match job.shape.kind {
                HeadKind::Dense => with_cache_operand!(format, run_dense::<S, _>(simd, pool, job, cache, new)),
                _ => with_gathered_operand!(format, run_gathered::<S, _>(simd, pool, job, cache)),
            }
        }
        let shape @ HeadShape { heads, head_size, value_head_size, kind, .. } = cache.layout.shape(scoring.layer);
        assert!(inputs.queries.columns() >= heads * shape.query_size() && output.columns() == heads * value_head_size);
        assert!(inputs.rotations.columns() <= head_size && plan.block_size == cache.layout.block_size);
        assert!(scoring.window.is_none_or(|window| window > 0 && kind == HeadKind::Dense));
        assert!(scoring.selection.is_none() || kind != HeadKind::Dense);
        assert!(scoring.query_norm.is_none_or(|norm| norm.len == shape.query_size()));
        assert!(inputs.new.is_none_or(|new| new.layer == scoring.layer));
        let budget = scoring.selection.map(|selection| selection.budget);
        plan.with_schedule(Pattern { shape, window: scoring.window, budget }, |schedule| {
            let mut new = inputs.new.as_ref().inspect(|new| new.check(plan, &cache.layout));
            if let Some(new) = new.take_if(|_| !schedule.can_store) {
                self.store_kv(plan, cache, new);
            }
            let slots_len = shape.kv_heads * schedule.slots * partial::slot_len(shape.padded_value_size());
            let job = Job {
                attention: &Attention { plan, scoring, inputs },
                schedule,
                shape,
                slots: SharedSlice::new(self.attention_memory.floats(slots_len)),
                output: output.share(),
            };
            with_simd!(cache.isa, |simd| run(simd, &mut self.pool, &job, cache, new));
        });
    }
}
