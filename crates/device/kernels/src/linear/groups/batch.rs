//! Multiplies many rows by a panel of group-quantized weights. Each [`Chunk`] is decoded once, and meets every tile.
//!
//! Scaling a group's sums takes the same execution units as its products. MXFP4's scales are powers of two, which need
//! no multiplication: such a sum starts from the bits of `-ORIGIN * scale`, and so counts in units of its scale. That
//! is exact, as the multiplication is, so a chunk with any other scale just takes the slower way to the same bits.

use super::chunk::{self, BIASES, Chunk, Group, MINIMA, MXFP4_STEPS, SCALES, SCALING_ROWS};
use super::decode::{ORIGIN, Place, add_scaled};
use super::encode::{MXFP4_CORRECTION, STATS_WORDS};
use super::panel::{Ahead, with_chunks};
use super::{Groups, MAX_NARROW_LEVEL, MAX_PAIRED_LEVEL};
use crate::linear::encode::Inputs;
use crate::linear::finish::{self, Output};
use crate::linear::product::Tile;
use crate::memory::{CACHE_LINE, prefetch_near};
use crate::simd::{Simd, vectorized};
use crate::tile::{MAX_TILE_VECTORS, Sums, with_tile_rows};

/// Returns the height of a tile. Where the product is one instruction, the scaling counts, and it is cheaper if the
/// float sums stay in registers beside the integer ones. A narrow tile would then wait for that instruction's latency.
const fn tile_rows<S: Simd>() -> usize {
    if S::HAS_INT8_DOT && S::TILE_VECTORS == MAX_TILE_VECTORS { S::INT8_TILE_ROWS / 2 } else { S::INT8_TILE_ROWS }
}

pub(super) fn run<S: Simd>(simd: S, groups: &Groups, inputs: &Inputs, tile: &Tile, output: &Output) {
    // Evenly split, the first tiles are one row higher than the rest.
    let tiles = tile.rows.len().div_ceil(tile_rows::<S>());
    let height = tile.rows.len() / tiles;
    let high_rows = tile.rows.len() % tiles * (height + 1);
    with_chunks(simd, groups, inputs, tile, output, &mut |chunk, rows, sums, ahead, is_last| {
        let mut ahead = ahead.shared_by(tiles);
        for (own, height) in [(0..high_rows, height + 1), (high_rows..rows.len(), height)] {
            if own.is_empty() {
                continue;
            }
            let last = is_last.then(|| (Tile { rows: &tile.rows[own.clone()], ..*tile }, output));
            let band = Band { simd, chunk, rows: &rows[own.start..], last };
            let sums = &mut sums[own];
            with_tile_rows!(height, tile_rows::<S>(), |ROWS| {
                if chunk.is_mxfp4 {
                    ahead = vectorized!(simd, band.add::<ROWS, true>(sums, ahead))
                } else {
                    ahead = vectorized!(simd, band.add::<ROWS, false>(sums, ahead))
                }
            });
        }
    });
}

/// Some tiles of one height, and the chunk that they meet.
struct Band<'a, S> {
    simd: S,
    chunk: &'a Chunk<'a>,
    /// These are whole encoded rows: those of the band, and then any that follow.
    rows: &'a [&'a [f32]],
    /// With the panel's last chunk, this has the outputs to prefetch.
    last: Option<(Tile<'a>, &'a Output<'a>)>,
}

impl<S: Simd> Band<'_, S> {
    #[inline(always)]
    fn add<const ROWS: usize, const MXFP4: bool>(
        &self,
        totals: &mut [[S::Vector; MAX_TILE_VECTORS]],
        mut ahead: Ahead,
    ) -> Ahead {
        let groups = self.chunk.groups();
        let first = groups[0].place;
        for (index, totals) in totals.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
            let (&rows, later) = self.rows[index * ROWS..].split_first_chunk::<ROWS>().expect("each sum has a row");
            // A row's share of a chunk is too short for the hardware to prefetch.
            for row in later.iter().take(ROWS) {
                for word in (0..chunk::max_steps::<S>()).step_by(CACHE_LINE / 4) {
                    prefetch_near(row.as_ptr().wrapping_add(first.first_step + word));
                }
                for word in (0..=chunk::max_steps::<S>() / MXFP4_STEPS * STATS_WORDS).step_by(CACHE_LINE / 4) {
                    prefetch_near(row.as_ptr().wrapping_add(first.input_scale + word));
                }
            }
            if let Some((tile, output)) = &self.last {
                finish::fetch::<S>(&Tile { rows: &tile.rows[index * ROWS..][..ROWS], ..*tile }, output);
            }
            let mut sums = *totals;
            let mut words = &*self.chunk.words;
            for (index, &listed) in groups.iter().enumerate() {
                // With its layout known, a group needs fewer instructions beside its products.
                let input_scale = first.input_scale + index * STATS_WORDS;
                let first_step = first.first_step + index * MXFP4_STEPS;
                let place = Place { first_step, steps: MXFP4_STEPS, input_scale, input_sum: input_scale + 1 };
                let group = if MXFP4 {
                    Group { place, top_level: MAX_PAIRED_LEVEL, has_minima: false, ..listed }
                } else {
                    listed
                };
                ahead.advance(group.place.steps);
                let words = words.split_off(..group.words::<S>()).expect("the group was decoded");
                add_group::<S, ROWS, MXFP4>(self.simd, group, words, rows, &mut sums);
            }
            *totals = sums;
        }
        ahead
    }
}

/// Adds the products of `rows` and a group, whose decoded form is `words`.
#[inline(always)]
fn add_group<S: Simd, const ROWS: usize, const MXFP4: bool>(
    simd: S,
    Group { place, negated_offset, top_level, has_minima }: Group,
    words: &[f32],
    rows: [&[f32]; ROWS],
    sums: &mut Sums<S, ROWS>,
) {
    let width = S::TILE_COLUMNS;
    // SAFETY: Every place is one that the cursor gave, and `with_chunks` cut the rows to the length that holds those.
    let input = |row: usize, index: usize| unsafe { *rows[row].get_unchecked(index) };
    let (levels, scaling) = words.split_at(place.steps * width);
    let scaling = &scaling[..SCALING_ROWS * width];
    let mut integers = [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
    for row in 0..ROWS {
        let input_sum = simd.splat(input(row, place.input_sum));
        let start = simd.mul_add(input_sum, simd.splat(negated_offset), simd.splat(ORIGIN));
        for vector in 0..S::TILE_VECTORS {
            let bias = simd.load(&scaling[BIASES * width + vector * S::LANES..]);
            integers[row][vector] = match MXFP4 {
                true => simd.add_int(bias, simd.splat(input(row, place.input_scale + MXFP4_CORRECTION))),
                false => start,
            };
        }
    }
    if const { S::HAS_NARROW_DOT && !S::HAS_INT8_DOT } && top_level <= MAX_PAIRED_LEVEL {
        dot_in_pairs(simd, &mut integers, levels, place.first_step, input);
    } else if const { S::HAS_NARROW_DOT } && top_level <= MAX_NARROW_LEVEL {
        dot::<S, ROWS, true>(simd, &mut integers, levels, place.first_step, input);
    } else {
        dot::<S, ROWS, false>(simd, &mut integers, levels, place.first_step, input);
    }

    let mut products = integers;
    for vector in 0..S::TILE_VECTORS {
        let scale = simd.load(&scaling[SCALES * width + vector * S::LANES..]);
        let bias = simd.load(&scaling[BIASES * width + vector * S::LANES..]);
        for row in 0..ROWS {
            products[row][vector] = match (MXFP4, S::FUSES) {
                (true, _) => simd.sub(bias, integers[row][vector]),
                (false, true) => simd.mul_add(integers[row][vector], scale, bias),
                (false, false) => simd.scale_difference(integers[row][vector], ORIGIN, scale),
            };
        }
    }
    let minima = has_minima.then_some(
        #[inline(always)]
        |vector: usize| simd.load(&scaling[MINIMA * width + vector * S::LANES..]),
    );
    add_scaled(simd, products, minima, place, input, sums);
}

/// Adds the integer products of a group's decoded `levels` and the words that `input` gives for each row and step.
#[inline(always)]
fn dot<S: Simd, const ROWS: usize, const NARROW: bool>(
    simd: S,
    integers: &mut Sums<S, ROWS>,
    levels: &[f32],
    first_step: usize,
    input: impl Fn(usize, usize) -> f32,
) {
    for (step, levels) in (first_step..).zip(levels.chunks_exact(S::TILE_COLUMNS)) {
        let mut loaded = [simd.zero(); MAX_TILE_VECTORS];
        for vector in 0..S::TILE_VECTORS {
            loaded[vector] = simd.load(&levels[vector * S::LANES..]);
        }
        for row in 0..ROWS {
            let input = simd.splat(input(row, step));
            for vector in 0..S::TILE_VECTORS {
                integers[row][vector] = simd.dot_u8::<NARROW>(integers[row][vector], loaded[vector], input);
            }
        }
    }
}

/// Like [`dot`], but takes two steps at a time, which needs levels of at most `MAX_PAIRED_LEVEL`.
#[inline(always)]
fn dot_in_pairs<S: Simd, const ROWS: usize>(
    simd: S,
    integers: &mut Sums<S, ROWS>,
    levels: &[f32],
    first_step: usize,
    input: impl Fn(usize, usize) -> f32,
) {
    for (pair, levels) in levels.chunks_exact(2 * S::TILE_COLUMNS).enumerate() {
        let step = first_step + 2 * pair;
        let mut loaded = [[simd.zero(); 2]; MAX_TILE_VECTORS];
        for vector in 0..S::TILE_VECTORS {
            let column = vector * S::LANES;
            loaded[vector] = [simd.load(&levels[column..]), simd.load(&levels[S::TILE_COLUMNS + column..])];
        }
        for row in 0..ROWS {
            let inputs = [input(row, step), input(row, step + 1)];
            for vector in 0..S::TILE_VECTORS {
                integers[row][vector] = simd.dot_i8_twice(integers[row][vector], loaded[vector], &inputs);
            }
        }
    }
}
