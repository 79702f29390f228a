//! The epilogue of a linear layer: scales a tile's sums, adds the bias, applies the activation and stores the result. A
//! *tile* is the few rows and outputs whose sums were kept in registers, and its `panel` says which outputs those are.

use std::f32::consts::FRAC_2_PI;

use bytemuck::{cast, cast_slice};
use flowrig_quant::{Activation, Gate};

use super::encode::Inputs;
use super::product::Tile;
use super::quantize::RowScale;
use super::{Packing, Store};
use crate::matrix::SharedMatrix;
use crate::memory::prefetch_all;
use crate::simd::{Simd, math, vectorized};
use crate::tile::{MAX_TILE_VECTORS, RowSums};

#[derive(Clone, Copy)]
pub(super) struct Output<'a> {
    pub matrix: SharedMatrix<'a>,
    pub store: Store,
}

/// Prefetches what [`run`] will read and write, so that it is in the cache when the tile's product is done.
#[inline(always)]
pub(super) fn fetch<S: Simd>(tile: &Tile, output: &Output) {
    fetch_columns::<S>(tile);
    fetch_rows::<S>(tile, output);
}

/// Prefetches the scales and biases, which all rows share.
#[inline(always)]
pub(super) fn fetch_columns<S: Simd>(&Tile { linear, panel, .. }: &Tile) {
    let first = panel * S::TILE_COLUMNS;
    if matches!(linear.packing, Packing::Int8 | Packing::Groups(_)) {
        prefetch_all(&linear.scales[first..][..S::TILE_COLUMNS]);
    }
    if matches!(linear.packing, Packing::Int8) {
        prefetch_all(&linear.corrections[first..][..S::TILE_COLUMNS]);
    }
    if let Some(bias) = &linear.bias {
        prefetch_all(&bias[first..][..S::TILE_COLUMNS]);
    }
}

/// Prefetches the outputs.
#[inline(always)]
pub(super) fn fetch_rows<S: Simd>(&Tile { linear, panel, rows, .. }: &Tile, output: &Output) {
    let width = S::TILE_COLUMNS / linear.activation.rows_per_output();
    for row in rows {
        output.matrix.prefetch(row.output as usize, panel * width, width);
    }
}

/// Finishes the `sums` of a tile's rows. It is not inlined, so that all kernels share one copy.
#[inline(never)]
pub(super) fn run<S: Simd>(simd: S, sums: &[RowSums<S>], inputs: &Inputs, tile: &Tile, output: &Output) {
    // The common activations get loops of their own, which have no branches and keep their constants in registers.
    const SILU: Activation = Activation::Gated(Gate::Silu);
    match tile.linear.activation {
        Activation::None => vectorized!(simd, run_rows(simd, Activation::None, sums, inputs, tile, output)),
        SILU => vectorized!(simd, run_rows(simd, SILU, sums, inputs, tile, output)),
        other => vectorized!(simd, run_rows(simd, other, sums, inputs, tile, output)),
    }
}

#[inline(always)]
fn run_rows<S: Simd>(
    simd: S,
    activation: Activation,
    sums: &[RowSums<S>],
    inputs: &Inputs,
    &Tile { linear, panel, rows, .. }: &Tile,
    output: &Output,
) {
    let is_integer = matches!(linear.packing, Packing::Int8);
    let has_bias = linear.bias.is_some();
    let first = panel * S::TILE_COLUMNS;
    let scales = load_columns(simd, is_integer.then_some(&linear.scales[..]), first);
    let corrections = load_columns(simd, is_integer.then_some(cast_slice(&linear.corrections)), first);
    let bias = load_columns(simd, linear.bias.as_deref(), first);
    // The stores could otherwise change these, as far as the compiler knows, and it would load them for each row.
    let inputs = *inputs;
    let output = *output;
    for (&(mut sums), &row) in sums.iter().zip(rows) {
        if is_integer {
            let RowScale { scale, surplus } = inputs.scale(row);
            let row_correction = simd.splat(cast(surplus.wrapping_neg()));
            for vector in 0..S::TILE_VECTORS {
                let sum = simd.add_int(sums[vector], simd.add_int(row_correction, corrections[vector]));
                sums[vector] = simd.mul(simd.int_to_float(sum), simd.mul(simd.splat(scale), scales[vector]));
            }
        }
        if has_bias {
            for vector in 0..S::TILE_VECTORS {
                sums[vector] = simd.add(sums[vector], bias[vector]);
            }
        }
        let place = (row.output as usize, panel);
        if let Activation::Gated(kind) = activation {
            let half = S::TILE_VECTORS / 2;
            for vector in 0..half {
                sums[vector] = gate(simd, kind, sums[vector], sums[half + vector]);
            }
            output.write(simd, place, &sums[..half], row.weight);
        } else {
            for vector in 0..S::TILE_VECTORS {
                sums[vector] = activate(simd, activation, sums[vector]);
            }
            output.write(simd, place, &sums[..S::TILE_VECTORS], row.weight);
        }
    }
}

/// Returns the values of a panel's columns, or zeros if there are none.
#[inline(always)]
fn load_columns<S: Simd>(simd: S, values: Option<&[f32]>, first: usize) -> RowSums<S> {
    let mut vectors = [simd.zero(); MAX_TILE_VECTORS];
    if let Some(values) = values {
        for vector in 0..S::TILE_VECTORS {
            vectors[vector] = simd.load(&values[first + vector * S::LANES..]);
        }
    }
    vectors
}

/// Applies an activation that has no gates.
#[inline(always)]
fn activate<S: Simd>(simd: S, activation: Activation, sum: S::Vector) -> S::Vector {
    match activation {
        Activation::None | Activation::Gated(_) => sum,
        Activation::Capped(cap) => math::soft_cap(simd, sum, cap),
        Activation::Ungated(kind) => gate(simd, kind, sum, simd.splat(1.0)),
        Activation::SquaredRelu => {
            let positive = simd.max(simd.zero(), sum);
            simd.mul(positive, positive)
        }
    }
}

#[inline(always)]
pub(crate) fn gate<S: Simd>(simd: S, kind: Gate, gate: S::Vector, value: S::Vector) -> S::Vector {
    let (gate, slope, value) = match kind {
        Gate::Silu => (gate, simd.splat(1.0), value),
        Gate::Gelu => return simd.mul(math::gelu(simd, gate), value),
        // (1 + tanh(x)) / 2 is sigmoid(2x).
        Gate::GeluTanh => {
            let linear = 2.0 * FRAC_2_PI.sqrt();
            (gate, simd.mul_add(simd.mul(gate, gate), simd.splat(0.044715 * linear), simd.splat(linear)), value)
        }
        Gate::Clamped { slope, limit } => {
            let value = simd.max(simd.splat(-limit), simd.min(simd.splat(limit), value));
            (simd.min(simd.splat(limit), gate), simd.splat(slope), simd.add(value, simd.splat(1.0)))
        }
    };
    simd.mul(math::times_sigmoid(simd, gate, simd.mul(gate, slope)), value)
}

impl Output<'_> {
    #[inline(always)]
    fn write<S: Simd>(&self, simd: S, (row, panel): (usize, usize), vectors: &[S::Vector], weight: f32) {
        let width = vectors.len() * S::LANES;
        // SAFETY: The caller of `Product::multiply` guarantees that no other tile has this row and panel.
        let output = unsafe { self.matrix.part(row, panel * width, width) };
        for (&vector, output) in vectors.iter().zip(output.chunks_exact_mut(S::LANES)) {
            match self.store {
                Store::Overwrite => simd.store(vector, output),
                Store::Add => simd.store(simd.mul_add(vector, simd.splat(weight), simd.load(output)), output),
            }
        }
    }
}
