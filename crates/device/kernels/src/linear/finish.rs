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
use crate::tile::MAX_TILE_VECTORS;

pub(super) struct Output<'a> {
    pub matrix: SharedMatrix<'a>,
    pub store: Store,
}

/// Prefetches what [`run`] will read and write, so that it is in the cache when the tile's product is done.
#[inline(always)]
pub(super) fn fetch<S: Simd>(&Tile { linear, panel, rows, .. }: &Tile, output: &Output) {
    let (first, width) = (panel * S::TILE_COLUMNS, S::TILE_COLUMNS / linear.activation.rows_per_output());
    if matches!(linear.packing, Packing::Int8 | Packing::Groups(_)) {
        prefetch_all(&linear.scales[first..][..S::TILE_COLUMNS]);
    }
    if matches!(linear.packing, Packing::Int8) {
        prefetch_all(&linear.corrections[first..][..S::TILE_COLUMNS]);
    }
    if let Some(bias) = &linear.bias {
        prefetch_all(&bias[first..][..S::TILE_COLUMNS]);
    }
    for row in rows {
        output.matrix.prefetch(row.output as usize, panel * width, width);
    }
}

/// Finishes the `sums` of one tile. It is not inlined, so that tiles of all heights share one copy.
#[inline(never)]
pub(super) fn run<S: Simd>(
    simd: S,
    sums: &[[S::Vector; MAX_TILE_VECTORS]],
    inputs: &Inputs,
    &Tile { linear, panel, rows, .. }: &Tile,
    output: &Output,
) {
    let columns = panel * S::TILE_COLUMNS..(panel + 1) * S::TILE_COLUMNS;
    let integers = matches!(linear.packing, Packing::Int8)
        .then(|| (&linear.scales[columns.clone()], cast_slice(&linear.corrections[columns.clone()])));
    let bias = linear.bias.as_ref().map(|bias| &bias[columns]);
    vectorized!(simd, {
        for (&(mut sums), &row) in sums.iter().zip(rows) {
            if let Some((scales, corrections)) = integers {
                let RowScale { scale, surplus } = inputs.scale(row);
                let (row_scale, row_correction) = (simd.splat(scale), simd.splat(cast(surplus.wrapping_neg())));
                for vector in 0..S::TILE_VECTORS {
                    let correction = simd.add_int(row_correction, simd.load(&corrections[vector * S::LANES..]));
                    let scale = simd.mul(row_scale, simd.load(&scales[vector * S::LANES..]));
                    sums[vector] = simd.mul(simd.int_to_float(simd.add_int(sums[vector], correction)), scale);
                }
            }
            if let Some(bias) = bias {
                for vector in 0..S::TILE_VECTORS {
                    sums[vector] = simd.add(sums[vector], simd.load(&bias[vector * S::LANES..]));
                }
            }
            let place = (row.output as usize, panel);
            match linear.activation {
                Activation::None => output.write(simd, place, &sums[..S::TILE_VECTORS], row.weight),
                Activation::Capped(cap) => {
                    for vector in 0..S::TILE_VECTORS {
                        sums[vector] = math::soft_cap(simd, sums[vector], cap);
                    }
                    output.write(simd, place, &sums[..S::TILE_VECTORS], row.weight);
                }
                Activation::Ungated(kind) => {
                    for vector in 0..S::TILE_VECTORS {
                        sums[vector] = gate(simd, kind, sums[vector], simd.splat(1.0));
                    }
                    output.write(simd, place, &sums[..S::TILE_VECTORS], row.weight);
                }
                Activation::SquaredRelu => {
                    for vector in 0..S::TILE_VECTORS {
                        let positive = simd.max(simd.zero(), sums[vector]);
                        sums[vector] = simd.mul(positive, positive);
                    }
                    output.write(simd, place, &sums[..S::TILE_VECTORS], row.weight);
                }
                Activation::Gated(kind) => {
                    let half = S::TILE_VECTORS / 2;
                    for vector in 0..half {
                        sums[vector] = gate(simd, kind, sums[vector], sums[half + vector]);
                    }
                    output.write(simd, place, &sums[..half], row.weight);
                }
            }
        }
    });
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
