//! Multiplies encoded input rows by packed weights, one register tile at a time, with the kernel for their format.

use bytemuck::cast_slice;

use super::encode::{Input, Inputs};
use super::finish::{self, Output};
use super::units::UnitKernel;
use super::{Linear, Packing, Store, groups, mxfp4};
use crate::format::{F32, FloatOperand, Operand, with_float_operand};
use crate::isa::with_whole_simd;
use crate::matrix::padded;
use crate::memory::{CACHE_LINE, prefetch};
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};
use crate::tile::{MAX_TILE_VECTORS, Operands, Sums, with_tile_rows};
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

    /// Returns a function that prefetches a share of `ahead`, to call in each of a panel's `steps` of `step_bytes`.
    #[inline(always)]
    pub fn fetcher(&self, steps: usize, step_bytes: usize) -> impl FnMut() {
        let (mut address, advance) = (self.ahead.as_ptr(), self.ahead.len().div_ceil(steps));
        #[inline(always)]
        move || {
            prefetch(address);
            for line in 1..step_bytes.div_ceil(CACHE_LINE) {
                if line * CACHE_LINE < advance {
                    prefetch(address.wrapping_add(line * CACHE_LINE));
                }
            }
            address = address.wrapping_add(advance);
        }
    }
}

/// A micro-kernel, bound to its input and output.
pub(super) type Multiply<'a> = dyn Fn(&Tile) + Sync + 'a;

/// An encoded input and an output, ready to be multiplied with any layer of one format and shape.
pub(super) struct Product<'a> {
    pub max_rows: usize,
    pub input_bytes: usize,
    /// The most rows that `multiply` takes at once. A matrix unit takes all, and cuts them into tiles itself.
    call_rows: usize,
    multiply: &'a Multiply<'a>,
}

impl Product<'_> {
    /// Multiplies any number of rows. They are split evenly into register tiles, and so is the prefetching.
    ///
    /// # Safety
    /// No concurrent call may have the same panel and one of the same output rows.
    pub unsafe fn multiply(&self, &Tile { linear, panel, mut rows, mut ahead }: &Tile) {
        for tiles in (1..=rows.len().div_ceil(self.call_rows)).rev() {
            let (tile_rows, tile_ahead);
            ((tile_rows, rows), (tile_ahead, ahead)) =
                (rows.split_at(rows.len() / tiles), ahead.split_at(ahead.len() / tiles));
            (self.multiply)(&Tile { linear, panel, rows: tile_rows, ahead: tile_ahead });
        }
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
    ) -> (Inputs<'a>, RunTile<S>, usize) {
        (rows.encode_float::<S, F>(simd, pool, input), run_tile::<S, F>, size_of::<f32>() / F::Input::GROUP)
    }
    fn encode_any_float<'a, S: Simd>(
        simd: S,
        rows: &'a mut super::EncodedRows,
        pool: &mut Pool,
        input: &Input<'a>,
        packing: &Packing,
    ) -> (Inputs<'a>, RunTile<S>, usize) {
        match *packing {
            Packing::Float(format) => with_float_operand!(format, encode_float::<S, _>(simd, rows, pool, input)),
            _ => (rows.encode_float::<S, F32>(simd, pool, input), run_tile::<S, mxfp4::Mxfp4>, size_of::<f32>()),
        }
    }

    let packing = &linear.packing;
    let run = |pool: &mut Pool, inputs: &Inputs, max_rows, bytes_per_input: usize, multiply: &Multiply| {
        let input_bytes = input.rows.len() * padded(input.matrix.columns()) * bytes_per_input;
        match UnitKernel::of(linear) {
            Some(kernel) => kernel.with(inputs, output, &mut |max_rows, multiply| {
                schedule(pool, &Product { max_rows, input_bytes, call_rows: usize::MAX, multiply })
            }),
            None => schedule(pool, &Product { max_rows, input_bytes, call_rows: max_rows, multiply }),
        }
    };
    match packing {
        Packing::Int8 => {
            let inputs = inputs.encode_int8(simd, pool, input);
            run(pool, &inputs, S::INT8_TILE_ROWS, S::Int8::INPUT_WORDS, &|tile| {
                run_tile::<S, S::Int8>(simd, &inputs, tile, output)
            });
        }
        Packing::Groups(own) => {
            let inputs = inputs.encode_groups(simd.for_groups(), pool, input, own);
            run(pool, &inputs, groups::MAX_ROWS, 1, &|tile| groups::run(simd.for_groups(), &inputs, tile, output));
        }
        Packing::Float(_) | Packing::Mxfp4 => {
            let (inputs, run_tile, bytes) = encode_any_float(simd.for_floats(), inputs, pool, input, packing);
            run(pool, &inputs, S::FLOAT_TILE_ROWS, bytes, &|tile| run_tile(simd.for_floats(), &inputs, tile, output));
        }
    }
}

type RunTile<S> = fn(S, &Inputs, &Tile, &Output);

/// A format of packed weights that can compute the sums of a tile.
pub(super) trait Panels {
    const INTEGER: bool = false;

    fn multiply<S: Simd, const ROWS: usize>(simd: S, inputs: &Inputs, tile: &Tile) -> Sums<S, ROWS>;
}

pub(super) fn run_tile<S: Simd, P: Panels>(simd: S, inputs: &Inputs, tile: &Tile, output: &Output) {
    finish::fetch::<S>(tile, output);
    with_tile_rows!(tile.rows.len(), if P::INTEGER { S::INT8_TILE_ROWS } else { S::FLOAT_TILE_ROWS }, |ROWS| {
        let sums = vectorized!(simd, P::multiply::<S, ROWS>(simd, inputs, tile));
        finish::run(simd, &sums, inputs, tile, output)
    });
}

impl<F: Operand> Panels for F {
    const INTEGER: bool = F::INTEGER;

    #[inline(always)]
    fn multiply<S: Simd, const ROWS: usize>(simd: S, inputs: &Inputs, tile: &Tile) -> Sums<S, ROWS> {
        let (steps, step_len) = (padded(tile.linear.inputs) / F::GROUP, S::TILE_COLUMNS * F::GROUP);
        let panel: &[F::Element] = cast_slice(tile.linear.panel(tile.panel));
        let operands = Operands::<F, ROWS>::of_panel::<S>(inputs.rows(tile.rows), panel, steps);
        let mut sums = [[simd.zero(); MAX_TILE_VECTORS]; ROWS];
        let fetch = tile.fetcher(steps, step_len * size_of::<F::Element>());
        F::multiply_panel(simd, &mut sums, operands, fetch);
        sums
    }
}
