//! Causal attention over a paged KV cache, with the heads' norms and RoPE fused in.
//!
//! A step's rows are first cut into tasks (`plan`). Each layer then writes the new keys and values to the cache
//! (`store`), and computes an online softmax over the cache, as FlashAttention does (`softmax`). Sparse and latent
//! layers gather their tiles first (`gathered`), and `index` chooses the positions of sparse ones. Encoders have no
//! cache, and an attention of their own (`bidirectional`).
//!
//! Prefill and decode are the same computation. All keys and values, including this step's, are read back from the
//! cache, from left to right, in tiles that start at fixed positions of the sequence. So a row's result is the same
//! bits however its sequence was cut into steps or blocks.

mod bidirectional;
mod cache;
mod codes;
mod gathered;
mod index;
mod operand;
mod plan;
mod rows;
mod softmax;
mod store;
mod tiles;

pub use bidirectional::Bidirectional;
pub use cache::{HeadKind, HeadShape, KvCache, KvLayout, MAX_HEAD_SIZE, SLAB_TOKENS};
pub use index::Indexer;
pub use plan::{AttentionPlan, SequenceRows};
use rows::with_gathered_operand;
pub use store::KeysAndValues;

use crate::isa::with_simd;
use crate::pool::Pool;
use crate::simd::Simd;
use crate::{Kernels, Matrix, Norm};

const TILE_SLABS: usize = 4;
/// A *tile* is this many positions, by which the softmax advances at a time. Another length would round differently,
/// and give other bits.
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

impl Scoring<'_> {
    /// Returns the first position that the query at `position` attends to.
    #[inline(always)]
    fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// How many positions a row of sparse attention sees. Positions form groups of `group_len`, and a row sees `groups` of
/// the complete ones, and the positions after the last of those.
#[derive(Clone, Copy)]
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

    /// Returns the positions that a row at `position` sees, given the groups that were chosen for it.
    fn positions(self, chosen: &[f32], position: usize) -> impl Iterator<Item = usize> {
        let complete = self.candidates(position);
        let starts = chosen[..complete.min(self.groups)].iter().map(move |&group| group as usize * self.group_len);
        starts.flat_map(move |start| start..start + self.group_len).chain(complete * self.group_len..position + 1)
    }
}

/// The positions that each row attends to, as [`Kernels::index`] has listed them in `groups`.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub budget: Budget,
    pub groups: &'a Matrix,
}

/// The arguments of [`Kernels::attend`].
struct Attention<'a> {
    plan: &'a AttentionPlan,
    scoring: Scoring<'a>,
    queries: &'a Matrix,
    rotations: &'a Matrix,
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
    /// Computes attention for the plan's rows, whose keys and values [`Self::store_kv`] must have stored.
    ///
    /// A row of `queries` starts with all query heads. A row of `rotations` holds the `n` cosines and then the `n`
    /// sines of its position, and turns channel `i` of a head together with channel `i + n`.
    pub fn attend(
        &mut self,
        plan: &AttentionPlan,
        cache: &KvCache,
        scoring: Scoring,
        queries: &Matrix,
        rotations: &Matrix,
        output: &mut Matrix,
    ) {
        fn run<S: Simd>(simd: S, pool: &mut Pool, attention: &Attention, cache: &KvCache, output: &mut Matrix) {
            use {gathered::run as run_gathered, softmax::run as run_dense};
            let format = cache.layout.format;
            match cache.layout.shape(attention.scoring.layer).kind {
                HeadKind::Dense => with_cache_operand!(format, run_dense::<S, _>(simd, pool, attention, cache, output)),
                _ => with_gathered_operand!(format, run_gathered::<S, _>(simd, pool, attention, cache, output)),
            }
        }
        let shape @ HeadShape { heads, head_size, value_head_size, kind, .. } = cache.layout.shape(scoring.layer);
        assert!(queries.columns() >= heads * shape.query_size() && output.columns() == heads * value_head_size);
        assert!(rotations.columns() <= head_size && plan.block_size == cache.layout.block_size);
        assert!(scoring.window.is_none_or(|window| window > 0 && kind == HeadKind::Dense));
        assert!(scoring.selection.is_none() || kind != HeadKind::Dense);
        assert!(scoring.query_norm.is_none_or(|norm| norm.len == shape.query_size()));
        let attention = Attention { plan, scoring, queries, rotations };
        with_simd!(cache.isa, |simd| run(simd, &mut self.pool, &attention, cache, output));
    }
}

/// Applies the norm, if there is one, and RoPE to `head`, and leaves the result at the start of `rotated`.
///
/// Both `rotated` and `spare` must be as long as a padded head, and the padding of `rotated` must be zero.
#[inline(always)]
fn norm_and_rope<S: Simd>(
    simd: S,
    head: &[f32],
    norm: Option<&Norm>,
    rotation: &[f32],
    rotated: &mut [f32],
    spare: &mut [f32],
) {
    let Some(norm) = norm else { return apply_rope(head, rotation, rotated) };
    rotated[..head.len()].copy_from_slice(head);
    for (normalised, value) in spare.iter_mut().zip(norm.apply(simd, rotated)) {
        *normalised = value;
    }
    apply_rope(&spare[..head.len()], rotation, rotated);
}

#[inline(always)]
fn apply_rope(head: &[f32], rotation: &[f32], rotated: &mut [f32]) {
    let half = rotation.len() / 2;
    // The slices are cut to one length, so that the loop needs no bounds checks.
    let cosines = &rotation[..half];
    let sines = &rotation[half..][..half];
    let low = &head[..half];
    let high = &head[half..][..half];
    let rest = &head[2 * half..];
    let (rotated_low, rotated) = rotated.split_at_mut(half);
    let (rotated_high, rotated_rest) = rotated.split_at_mut(half);
    for index in 0..half {
        rotated_low[index] = low[index] * cosines[index] - high[index] * sines[index];
        rotated_high[index] = high[index] * cosines[index] + low[index] * sines[index];
    }
    if !rest.is_empty() {
        rotated_rest[..rest.len()].copy_from_slice(rest);
    }
}
