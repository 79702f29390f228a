//! Causal attention over a paged cache, with the heads' norms and RoPE fused in.
//!
//! Prefill and decode are one computation. All keys and values, this step's too, are read back from the cache, in tiles
//! at fixed absolute positions that are folded left to right. So a row's result is the same bits however its sequence
//! was cut into steps or blocks.

mod cache;
mod codes;
mod fold;
mod operand;
mod plan;
mod store;
mod tiles;

pub use cache::{HeadShape, KvCache, KvLayout, MAX_HEAD_SIZE, SLAB_TOKENS};
use codes::Codes;
use flowrig_profile::Phase;
use flowrig_quant::CacheFormat;
use operand::CacheOperand;
pub use plan::{AttentionPlan, SequenceRows};

use crate::format::with_float_operand;
use crate::isa::with_simd;
use crate::pool::Pool;
use crate::simd::Simd;
use crate::{Kernels, Matrix, Norm};

const TILE_SLABS: usize = 4;
/// Part of the arithmetic: another tile length gives other bits.
const TILE_TOKENS: usize = TILE_SLABS * SLAB_TOKENS;

/// One layer of the cache, and how its queries meet its keys.
#[derive(Clone, Copy)]
pub struct Scoring<'a> {
    pub layer: usize,
    /// Of each query head and of each key head, before they are rotated.
    pub head_norms: Option<[&'a Norm; 2]>,
    pub scale: f32,
    /// Scaled scores become `cap * tanh(score / cap)`.
    pub cap: Option<f32>,
    /// How many positions a query sees, its own included.
    pub window: Option<usize>,
    /// For each query head, one more score, which has no value.
    pub sinks: Option<&'a [f32]>,
}

impl Scoring<'_> {
    #[inline(always)]
    fn first_seen(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// The arguments of [`Kernels::attend`].
struct Attention<'a> {
    plan: &'a AttentionPlan,
    scoring: Scoring<'a>,
    qkv: &'a Matrix,
    rotations: [&'a Matrix; 2],
}

impl Kernels {
    /// Stores the keys and values of the plan's rows in the cache, then attends from their queries.
    ///
    /// A row of `qkv` holds all query heads, then the keys, then the values. A row of `rotations` holds the cosines and
    /// then the sines of its position; channel `i` of a head pairs with channel `i + rotations.columns() / 2`.
    pub fn attend(
        &mut self,
        plan: &AttentionPlan,
        cache: &mut KvCache,
        scoring: Scoring,
        qkv: &Matrix,
        rotations: [&Matrix; 2],
        output: &mut Matrix,
    ) {
        let HeadShape { heads, kv_heads, head_size } = cache.layout.shape(scoring.layer);
        assert_eq!((qkv.columns(), output.columns()), ((heads + 2 * kv_heads) * head_size, heads * head_size));
        assert!(rotations.iter().all(|rotations| rotations.columns() <= head_size));
        assert!(plan.block_size == cache.layout.block_size());
        assert!(
            scoring.head_norms.into_iter().flatten().all(|norm| norm.len == head_size) && scoring.window != Some(0)
        );
        let attention = Attention { plan, scoring, qkv, rotations };
        with_simd!(cache.isa, |simd| attend(simd, &mut self.pool, &attention, cache, output));
    }
}

fn attend<S: Simd>(simd: S, pool: &mut Pool, attention: &Attention, cache: &mut KvCache, output: &mut Matrix) {
    fn run<S: Simd, F: CacheOperand>(
        simd: S,
        pool: &mut Pool,
        attention: &Attention,
        cache: &mut KvCache,
        output: &mut Matrix,
    ) {
        // Two jobs, because a sequence may read a shared block that another writes in the same step.
        Phase::CacheWrite.time(|| store::run::<S, F>(simd, pool, attention, cache));
        fold::run::<S, F>(simd, pool, attention, cache, output);
    }
    match cache.layout.format() {
        CacheFormat::Float(format) => with_float_operand!(format, run::<S, _>(simd, pool, attention, cache, output)),
        CacheFormat::Int8 => run::<S, Codes<8>>(simd, pool, attention, cache, output),
        CacheFormat::Int4 => run::<S, Codes<4>>(simd, pool, attention, cache, output),
    }
}

/// Copies `head` to the start of `rotated`, normalised if there is a norm, and turned by the angles of `rotation`.
///
/// `rotated` and `spare` are as long as a padded head, and the padding of `rotated` is zero.
#[inline(always)]
fn prepare_head<S: Simd>(
    simd: S,
    head: &[f32],
    norm: Option<&Norm>,
    rotation: &[f32],
    (rotated, spare): (&mut [f32], &mut [f32]),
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
    let (cosines, sines) = (&rotation[..half], &rotation[half..][..half]);
    let (low, high, rest) = (&head[..half], &head[half..][..half], &head[2 * half..]);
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
