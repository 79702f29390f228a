//! Multiplies encoded input rows by packed weights, with the kernel for their format.

use std::ops::Range;

use super::encode::{Input, Inputs};
use super::finish::Output;
use super::panel::{self, SharedSums};
use super::units::UnitProduct;
use super::{Linear, Packing, Store, groups, mxfp4};
use crate::format::{F32, FloatOperand, Operand, with_float_operand};
use crate::isa::with_whole_simd;
use crate::matrix::{SharedMatrix, padded};
use crate::memory::{CACHE_LINE, prefetch, prefetch_near};
use crate::pool::Pool;
use crate::simd::Simd;
use crate::{Kernels, Matrix};

/// One row of a tile: the input row that it reads, and the output row that it writes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TileRow {
    pub input: u32,
    pub output: u32,
    /// With `Store::Add`, the result is multiplied by this first. It is an expert's routing weight.
    pub weight: f32,
}

impl TileRow {
    #[inline(always)]
    pub fn new(input: usize, output: usize, weight: f32) -> Self {
        Self { input: input as u32, output: output as u32, weight }
    }
}

/// Some rows to multiply by one *panel* of `linear`: the packed weights of as many outputs as a register tile is wide.
pub(super) struct Tile<'a> {
    pub linear: &'a Linear,
    pub panel: usize,
    pub rows: &'a [TileRow],
    /// The weights that are needed next. Prefetching them during this tile hides memory time behind arithmetic.
    pub ahead: &'a [u8],
}

impl Tile<'_> {
    /// Cuts the tile after every `len` rows. Each part gets a share of `ahead` in proportion to its rows.
    pub fn chunks(&self, len: usize) -> impl Iterator<Item = Self> {
        let share = |row: usize| self.ahead.len() * row / self.rows.len();
        self.rows.chunks(len).enumerate().map(move |(index, rows)| {
            let ahead = &self.ahead[share(index * len)..share(index * len + rows.len())];
            Self { rows, ahead, ..*self }
        })
    }

    /// Cuts the tile into as few parts as have at most `max_rows`, evenly. So is `ahead` cut.
    #[inline(always)]
    pub fn split(&self, max_rows: usize) -> impl Iterator<Item = Self> {
        let Self { mut rows, mut ahead, .. } = *self;
        (1..=rows.len().div_ceil(max_rows)).rev().map(move |parts| {
            let own_rows = rows.split_off(..rows.len() / parts).expect("a share is no longer than the whole");
            let own_ahead = ahead.split_off(..ahead.len() / parts).expect("a share is no longer than the whole");
            Self { rows: own_rows, ahead: own_ahead, ..*self }
        })
    }

    /// Returns a function that prefetches a share of `ahead`, to call in each of a panel's `steps` of `step_bytes`. It
    /// prefetches no more than the steps read.
    #[inline(always)]
    pub fn fetcher(&self, steps: usize, step_bytes: usize) -> impl FnMut() {
        let mut address = self.ahead.as_ptr();
        let advance = self.ahead.len().div_ceil(steps).min(step_bytes);
        // Memory streams faster into the L1 cache. A narrow panel may stay there between tiles, and must not be pushed
        // out.
        let is_wide = step_bytes >= 4 * CACHE_LINE;
        let fetch = move |line: *const u8| if is_wide { prefetch_near(line) } else { prefetch(line) };
        #[inline(always)]
        move || {
            fetch(address);
            for line in 1..step_bytes.div_ceil(CACHE_LINE) {
                if line * CACHE_LINE < advance {
                    fetch(address.wrapping_add(line * CACHE_LINE));
                }
            }
            address = address.wrapping_add(advance);
        }
    }
}

/// A micro-kernel, bound to its input and output. It takes any number of rows.
pub(super) type Multiply<'a> = dyn Fn(&Tile) + Sync + 'a;
/// Multiplies a range of the inner dimension. The call that completes the sums of its panel stores the results.
type MultiplyPart<'a> = dyn Fn(&Tile, Range<usize>, &SharedSums) + Sync + 'a;

/// An encoded input and an output, ready to be multiplied with any layer of one format and shape.
pub(super) struct Product<'a> {
    /// The height of the micro-kernel's tile.
    pub max_rows: usize,
    pub input_bytes: usize,
    pub output: &'a SharedMatrix<'a>,
    multiply: &'a Multiply<'a>,
    /// Only a kernel whose sums are exact in any order has this. It takes at most [`panel::MAX_ROWS`].
    multiply_part: Option<&'a MultiplyPart<'a>>,
}

impl Product<'_> {
    /// Multiplies any number of rows.
    ///
    /// # Safety
    /// No concurrent call may have the same panel and one of the same output rows.
    pub unsafe fn multiply(&self, tile: &Tile) {
        if !tile.rows.is_empty() {
            (self.multiply)(tile);
        }
    }

    /// Says whether [`Self::multiply_part`] takes this many rows.
    pub fn has_parts(&self, rows: usize) -> bool {
        self.multiply_part.is_some() && rows <= panel::MAX_ROWS
    }

    /// Multiplies some whole rotation blocks of the input's `columns`. Other calls with the same rows, panel and
    /// `shared` have to cover the rest.
    ///
    /// # Safety
    /// No other concurrent call may have the same panel and one of the same output rows.
    pub unsafe fn multiply_part(&self, tile: &Tile, columns: Range<usize>, shared: &SharedSums) {
        self.multiply_part.expect("the caller has asked `has_parts`")(tile, columns, shared);
    }
}

/// A callback that decides which tiles to multiply, and on which threads.
type Schedule<'a> = dyn Fn(&mut Pool, &Product) + 'a;

impl Kernels {
    /// Encodes `input` for layers with the format and shape of `linear`, and lets `schedule` multiply it.
    pub(super) fn with_product(
        &mut self,
        input: &Input,
        linear: &Linear,
        output: &mut Matrix,
        store: Store,
        schedule: &Schedule,
    ) {
        assert_eq!((input.matrix.columns(), output.columns()), (linear.inputs, linear.outputs));
        assert!(input.rows.end <= input.matrix.rows() && input.norm.is_none_or(|norm| norm.len == linear.inputs));
        if !input.rows.is_empty() {
            let output = Output { matrix: output.share(), store };
            with_whole_simd!(linear.isa, |simd| encode_and_run(simd, self, input, linear, &output, schedule));
        }
    }
}

fn encode_and_run<S: Simd>(
    simd: S,
    Kernels { pool, inputs, .. }: &mut Kernels,
    input: &Input,
    linear: &Linear,
    output: &Output,
    schedule: &Schedule,
) {
    fn encode_float<'a, S: Simd, F: FloatOperand>(
        simd: S,
        rows: &'a mut super::EncodedRows,
        pool: &mut Pool,
        input: &Input<'a>,
    ) -> (Inputs<'a>, RunPanel<S>, usize) {
        (rows.encode_float::<S, F>(simd, pool, input), panel::run::<S, F>, size_of::<f32>() / F::Input::GROUP)
    }
    fn encode_any_float<'a, S: Simd>(
        simd: S,
        rows: &'a mut super::EncodedRows,
        pool: &mut Pool,
        input: &Input<'a>,
        packing: &Packing,
    ) -> (Inputs<'a>, RunPanel<S>, usize) {
        match *packing {
            Packing::Float(format) => with_float_operand!(format, encode_float::<S, _>(simd, rows, pool, input)),
            _ => (rows.encode_float::<S, F32>(simd, pool, input), mxfp4::run::<S>, size_of::<f32>()),
        }
    }

    let packing = &linear.packing;
    let run = |pool: &mut Pool, inputs: &Inputs, vectors: Product| {
        let Some(unit) = UnitProduct::new(linear, input.rows.len(), inputs, output) else {
            return schedule(pool, &vectors);
        };
        let max_rows = vectors.max_rows.max(unit.tile_rows);
        let multiply = &|tile: &Tile| unit.multiply(tile, vectors.multiply);
        schedule(pool, &Product { max_rows, multiply, multiply_part: None, ..vectors });
    };
    let values = input.rows.len() * padded(input.matrix.columns());
    match packing {
        Packing::Int8 => {
            let inputs = &inputs.encode_int8(simd, pool, input);
            let product = Product {
                max_rows: S::INT8_TILE_ROWS,
                input_bytes: values * S::Int8::INPUT_WORDS,
                output: &output.matrix,
                multiply: &|tile| panel::run::<S, S::Int8>(simd, inputs, tile, output),
                multiply_part: Some(&|tile, columns, sums| panel::run_part(simd, inputs, tile, columns, sums, output)),
            };
            run(pool, inputs, product);
        }
        Packing::Groups(own) => {
            let inputs = &inputs.encode_groups(simd.for_groups(), pool, input, own);
            let multiply = &|tile: &Tile| groups::run(simd.for_groups(), inputs, tile, output);
            run(
                pool,
                inputs,
                Product {
                    max_rows: groups::TASK_ROWS,
                    input_bytes: values,
                    output: &output.matrix,
                    multiply,
                    multiply_part: None,
                },
            );
        }
        Packing::Float(_) | Packing::Mxfp4 => {
            let (inputs, run_panel, bytes) = encode_any_float(simd.for_floats(), inputs, pool, input, packing);
            let product = Product {
                max_rows: S::FLOAT_TILE_ROWS,
                input_bytes: values * bytes,
                output: &output.matrix,
                multiply: &|tile| run_panel(simd.for_floats(), &inputs, tile, output),
                multiply_part: None,
            };
            run(pool, &inputs, product);
        }
    }
}

type RunPanel<S> = fn(S, &Inputs, &Tile, &Output);
