//! Linear layers: packed once, then multiplied in register tiles with the norm before and the activation after fused in.
//!
//! Weights lie in panels of one tile's width. Within a panel, each step of the inner dimension is one contiguous run of
//! vectors, so a tile reads it front to back.

mod encode;
mod pack;
mod product;
mod quantize;

use std::ops::Range;

pub(crate) use encode::EncodedRows;
use flowrig_quant::WeightFormat;
pub use pack::LinearSource;

use crate::format::{FloatOperand, with_float_operand};
use crate::isa::with_simd;
use crate::matrix::padded;
use crate::memory::Region;
use crate::simd::Simd;
use crate::{Isa, Kernels, Matrix};

/// A weight matrix, packed for one instruction set.
pub struct Linear {
    isa: Isa,
    format: WeightFormat,
    inputs: usize,
    outputs: usize,
    /// Whether the first half of each panel holds gates, and the second half the values that they scale.
    gated: bool,
    panels: Region,
    /// One for each packed column. Only int8 uses them.
    scales: Vec<f32>,
    /// The same for minus each column's surplus, which its sums start from.
    starts: Vec<i32>,
    /// One for each packed column.
    bias: Option<Vec<f32>>,
}

impl Linear {
    fn packed_columns(&self) -> usize {
        padded(self.outputs) * if self.gated { 2 } else { 1 }
    }
}

/// A root-mean-square norm.
pub struct Norm {
    gains: Vec<f32>,
    len: usize,
    epsilon: f32,
}

impl Norm {
    pub fn new(mut gains: Vec<f32>, epsilon: f32) -> Self {
        let len = gains.len();
        gains.resize(padded(len), 0.0);
        Self { gains, len, epsilon }
    }
}

/// What a product does to its output matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Overwrite,
    Add,
}

/// The arguments of [`Kernels::project`].
struct Projection<'a> {
    input: &'a Matrix,
    rows: Range<usize>,
    norm: Option<&'a Norm>,
    linear: &'a Linear,
    store: Store,
}

impl Kernels {
    /// For each of `rows`: normalises the input if there is a norm, applies `linear`, and stores the same row of `output`.
    pub fn project(
        &mut self,
        input: &Matrix,
        rows: Range<usize>,
        norm: Option<&Norm>,
        linear: &Linear,
        output: &mut Matrix,
        store: Store,
    ) {
        assert_eq!((input.columns(), output.columns()), (linear.inputs, linear.outputs));
        assert!(rows.end <= input.rows().min(output.rows()) && norm.is_none_or(|norm| norm.len == linear.inputs));
        if !rows.is_empty() {
            let projection = Projection { input, rows, norm, linear, store };
            with_simd!(linear.isa, |simd| project(simd, self, &projection, output));
        }
    }
}

fn project<S: Simd>(simd: S, kernels: &mut Kernels, projection: &Projection, output: &mut Matrix) {
    fn float<S: Simd, F: FloatOperand>(simd: S, kernels: &mut Kernels, projection: &Projection, output: &mut Matrix) {
        let inputs = kernels.inputs.encode_float::<S, F>(simd, &mut kernels.pool, projection);
        product::run::<S, F>(simd, &mut kernels.pool, projection, inputs, output);
    }
    match projection.linear.format {
        WeightFormat::Float(format) => with_float_operand!(format, float::<S, _>(simd, kernels, projection, output)),
        WeightFormat::Int8 => {
            let inputs = kernels.inputs.encode_int8(simd, &mut kernels.pool, projection);
            product::run::<S, S::Int8>(simd, &mut kernels.pool, projection, inputs, output);
        }
    }
}
