//! What follows a tile's product: scales, the bias, the activation and the store.

use std::f32::consts::FRAC_2_PI;

use flowrig_quant::{Activation, Gate, WeightFormat};

use super::Store;
use super::encode::Inputs;
use super::product::Tile;
use crate::matrix::SharedMatrix;
use crate::simd::{Simd, math, vectorized};
use crate::tile::MAX_TILE_VECTORS;

pub(super) struct Output<'a> {
    pub matrix: SharedMatrix<'a>,
    pub store: Store,
}

#[inline(never)]
pub(super) fn run<S: Simd>(
    simd: S,
    sums: &[[S::Vector; MAX_TILE_VECTORS]],
    inputs: &Inputs,
    &Tile { linear, panel, rows, .. }: &Tile,
    output: &Output,
) {
    let columns = panel * S::TILE_COLUMNS..(panel + 1) * S::TILE_COLUMNS;
    let scales = (linear.format == WeightFormat::Int8).then(|| &linear.scales[columns.clone()]);
    let bias = linear.bias.as_ref().map(|bias| &bias[columns]);
    vectorized!(simd, {
        for (&(mut sums), &row) in sums.iter().zip(rows) {
            if let Some(scales) = scales {
                let row_scale = simd.splat(inputs.scale(row).scale);
                for vector in 0..S::TILE_VECTORS {
                    let scale = simd.mul(row_scale, simd.load(&scales[vector * S::LANES..]));
                    sums[vector] = simd.mul(simd.int_to_float(sums[vector]), scale);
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
fn gate<S: Simd>(simd: S, kind: Gate, gate: S::Vector, value: S::Vector) -> S::Vector {
    let (gate, slope, value) = match kind {
        Gate::Silu => (gate, simd.splat(1.0), value),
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
        // SAFETY: the caller of `Product::multiply` vouches that no other tile has this row and panel.
        let output = unsafe { self.matrix.part(row, panel * width, width) };
        for (&vector, output) in vectors.iter().zip(output.chunks_exact_mut(S::LANES)) {
            match self.store {
                Store::Overwrite => simd.store(vector, output),
                Store::Add => simd.store(simd.mul_add(vector, simd.splat(weight), simd.load(output)), output),
            }
        }
    }
}
