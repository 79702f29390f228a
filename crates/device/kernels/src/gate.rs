//! Combines values with their gates, in slices of any length.

use std::ops::Range;

use flowrig_quant::Gate;

use crate::isa::with_simd;
use crate::simd::{Simd, math, vectorized};
use crate::{Kernels, Matrix, linear};

impl Kernels {
    /// Multiplies column `c` of `values` by the sigmoid of column `first_gate + c / columns_per_gate` of `gates`.
    pub fn gate(
        &mut self,
        gates: &Matrix,
        first_gate: usize,
        columns_per_gate: usize,
        rows: Range<usize>,
        values: &mut Matrix,
    ) {
        let isa = self.isa;
        let columns = values.columns();
        let values = values.share();
        self.pool.run_rows(rows, &|rows| {
            for row in rows {
                let gates = &gates.row(row)[first_gate..][..columns.div_ceil(columns_per_gate)];
                // SAFETY: `run_rows` gives each row to one task.
                let values = unsafe { values.part(row, 0, columns) };
                if columns_per_gate == 1 {
                    with_simd!(isa, |simd| vectorized!(simd, times_sigmoid(simd, values, gates)));
                } else {
                    for (group, &gate) in values.chunks_mut(columns_per_gate).zip(gates) {
                        let factor = sigmoid(gate);
                        group.iter_mut().for_each(|value| *value *= factor);
                    }
                }
            }
        });
    }

    /// Replaces column `c` of `values` by its GELU, times column `first_gate + c` of `gates`.
    pub fn gate_gelu(&mut self, gates: &Matrix, first_gate: usize, rows: Range<usize>, values: &mut Matrix) {
        let isa = self.isa;
        let columns = values.columns();
        let values = values.share();
        self.pool.run_rows(rows, &|rows| {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                let values = unsafe { values.part(row, 0, columns) };
                let gates = &gates.row(row)[first_gate..][..columns];
                with_simd!(isa, |simd| vectorized!(simd, gelu_times(simd, values, gates)));
            }
        });
    }
}

#[inline(always)]
fn gelu_times<S: Simd>(simd: S, values: &mut [f32], gates: &[f32]) {
    for (values, gates) in values.chunks_mut(S::LANES).zip(gates.chunks(S::LANES)) {
        simd.store_part(linear::gate(simd, Gate::GeluTanh, simd.load_part(values), simd.load_part(gates)), values);
    }
}

pub(crate) fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + (-value).exp())
}

/// Multiplies each of `values` by the sigmoid of its gate.
#[inline(always)]
pub(crate) fn times_sigmoid<S: Simd>(simd: S, values: &mut [f32], gates: &[f32]) {
    for (values, gates) in values.chunks_mut(S::LANES).zip(gates.chunks(S::LANES)) {
        simd.store_part(math::times_sigmoid(simd, simd.load_part(values), simd.load_part(gates)), values);
    }
}
