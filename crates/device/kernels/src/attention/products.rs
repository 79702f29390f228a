//! The two products of attention, for the few queries whose sums fit in the registers.

use std::ops::Range;

use super::operand::CacheOperand;
use super::prefetch::Prefetcher;
use super::{SLAB_TOKENS, STREAMS, TILE_SLABS, TILE_TOKENS};
use crate::format::Operand;
use crate::simd::Simd;
use crate::tile::{self, MAX_TILE_VECTORS, Operands, Sums};

/// The keys and the values of a tile, slab by slab. A slab that no query sees may hold anything.
pub(super) struct Slabs<'a, Element> {
    pub keys: [&'a [Element]; TILE_SLABS],
    pub values: [&'a [Element]; TILE_SLABS],
}

/// Some queries, as the product with the keys takes them.
pub(super) struct KeyProduct<'a, Element> {
    pub queries: &'a [f32],
    /// The number of words in a query.
    pub stride: usize,
    pub query_sums: &'a [f32],
    pub keys: &'a [&'a [Element]; TILE_SLABS],
}

impl<Element> KeyProduct<'_, Element> {
    /// Writes the scores for one register tile's width of positions, from `first_token` on. Each query has a tile's
    /// length of `scores`.
    #[inline(always)]
    pub fn run<S: Simd, F: CacheOperand<Element = Element>, const QUERIES: usize>(
        &self,
        simd: S,
        first_token: usize,
        scores: &mut [f32],
        prefetcher: &mut Prefetcher,
    ) {
        // If the compiler knew how the rows' addresses are related, it would compute them anew in each step.
        let inputs = std::hint::black_box(tile::strided(self.queries, self.stride));
        let mut stationary = [self.keys[0]; MAX_TILE_VECTORS];
        for vector in 0..S::TILE_VECTORS {
            let token = first_token + vector * S::LANES;
            stationary[vector] = &self.keys[token / SLAB_TOKENS][token % SLAB_TOKENS * F::GROUP..];
        }
        let operands = Operands::<F, QUERIES> {
            inputs,
            stationary,
            stationary_stride: SLAB_TOKENS * F::GROUP,
            steps: self.stride / F::INPUT_WORDS,
        };
        let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; QUERIES];
        let scores = &mut scores[first_token..][..(QUERIES - 1) * TILE_TOKENS + S::TILE_COLUMNS];
        let mut local = *prefetcher;
        local.start_register_tile();
        tile::multiply(simd, &mut sums, S::TILE_VECTORS, operands, || local.step());
        *prefetcher = local;
        if F::HAS_GRIDS {
            for vector in 0..S::TILE_VECTORS {
                let token = first_token + vector * S::LANES;
                let [scales, minima] = F::grids(simd, self.keys[token / SLAB_TOKENS], token % SLAB_TOKENS);
                for query in 0..QUERIES {
                    let offsets = simd.mul(minima, simd.splat(self.query_sums[query]));
                    sums[query][vector] = simd.mul_add(sums[query][vector], scales, offsets);
                }
            }
        }
        for query in 0..QUERIES {
            for vector in 0..S::TILE_VECTORS {
                simd.store(sums[query][vector], &mut scores[query * TILE_TOKENS + vector * S::LANES..]);
            }
        }
    }
}

/// A tile's values, as the product with the softmax weights takes them.
pub(super) struct ValueProduct<'a, Element> {
    values: &'a [&'a [Element]; TILE_SLABS],
    /// The number of channels in a padded value.
    len: usize,
    /// How many steps of each slab have positions that a query sees.
    steps: [usize; TILE_SLABS],
    /// The sets of [`STREAMS`] slabs that have any such steps.
    sets: Range<usize>,
}

/// The weights of some queries, each of which has a tile's length of `words`.
pub(super) struct Weights<'a> {
    pub words: &'a [f32],
    /// In an integer format, this is each query's weighted sum of the values' minima, which adds to every channel.
    pub minima: &'a [f32],
}

impl<'a, Element> ValueProduct<'a, Element> {
    #[inline(always)]
    pub fn new<F: CacheOperand>(
        values: &'a [&'a [Element]; TILE_SLABS],
        len: usize,
        visible: Range<usize>,
        tokens: usize,
    ) -> Self {
        let mut steps = [0; TILE_SLABS];
        for slab in visible.clone() {
            steps[slab] = (tokens - slab * SLAB_TOKENS).min(SLAB_TOKENS).div_ceil(F::STEP);
            assert!(values[slab].len() >= SLAB_TOKENS / F::STEP * len * F::GROUP);
        }
        Self { values, len, steps, sets: visible.start / STREAMS..visible.end.div_ceil(STREAMS) }
    }

    /// Writes the numerators of `vectors` SIMD vectors of channels, from `channel` on, to each query's slot.
    ///
    /// Each sum takes one step from each of [`STREAMS`] slabs in turn.
    #[inline(always)]
    pub fn run<S: Simd, F: CacheOperand<Element = Element>, const QUERIES: usize>(
        &self,
        simd: S,
        weights: &Weights,
        (channel, vectors): (usize, usize),
        (slots, slot_len): (&mut [f32], usize),
        prefetcher: &mut Prefetcher,
    ) {
        let words = &weights.words[..QUERIES * TILE_TOKENS];
        assert!(channel + vectors * S::LANES <= self.len);
        let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; QUERIES];
        if F::HAS_GRIDS {
            for query in 0..QUERIES {
                sums[query] = [simd.splat(weights.minima[query]); MAX_TILE_VECTORS];
            }
        }
        let mut local = *prefetcher;
        local.start_register_tile();
        for set in self.sets.clone() {
            let steps: [usize; 4] = self.steps.as_chunks::<STREAMS>().0[set];
            let slabs = self.values.as_chunks::<STREAMS>().0[set];
            for step in 0..steps.into_iter().fold(0, usize::max) {
                let first_word = (set * STREAMS * SLAB_TOKENS / F::STEP + step) * F::INPUT_WORDS;
                let first_element = (step * self.len + channel) * F::GROUP;
                // The compiler would not unroll a loop over the slabs, and spend a fifth of its instructions on it.
                macro_rules! each_slab {
                    ($($slab:literal)*) => {$(if step < steps[$slab] {
                        local.step();
                        let words = (words, first_word + $slab * SLAB_TOKENS / F::Input::GROUP);
                        let values = (slabs[$slab], first_element);
                        // SAFETY: The step's positions lie within the tile, and each query has a word for each. `new`
                        // checked that the slab has all its steps, and the channels were checked above.
                        unsafe { add_step::<S, F, QUERIES>(simd, &mut sums, vectors, words, values) };
                    })*};
                }
                each_slab!(0 1 2 3);
            }
        }
        *prefetcher = local;
        for query in 0..QUERIES {
            let numerators = &mut slots[query * slot_len + channel..][..vectors * S::LANES];
            for vector in 0..vectors {
                simd.store(sums[query][vector], &mut numerators[vector * S::LANES..]);
            }
        }
    }
}

/// Adds one step of the product of some queries' weights and `vectors` of a slab's values. Each slice comes with the
/// index at which the step starts.
///
/// # Safety
/// The words of the step must lie within `words` for each query, and its vectors within `values`.
#[inline(always)]
unsafe fn add_step<S: Simd, F: Operand, const QUERIES: usize>(
    simd: S,
    sums: &mut Sums<S, QUERIES>,
    vectors: usize,
    (words, first_word): (&[f32], usize),
    (values, first_element): (&[F::Element], usize),
) {
    let mut inputs = [words; QUERIES];
    for query in 0..QUERIES {
        let start = first_word + query * TILE_TOKENS;
        // SAFETY: The caller guarantees this range.
        inputs[query] = unsafe { words.get_unchecked(start..start + F::INPUT_WORDS) };
    }
    let mut stationary = [values; MAX_TILE_VECTORS];
    for vector in 0..vectors {
        let start = first_element + vector * S::LANES * F::GROUP;
        // SAFETY: The caller guarantees this range.
        stationary[vector] = unsafe { values.get_unchecked(start..start + S::LANES * F::GROUP) };
    }
    tile::multiply(
        simd,
        sums,
        vectors,
        Operands::<F, QUERIES> { inputs, stationary, stationary_stride: 0, steps: 1 },
        || {},
    );
}
