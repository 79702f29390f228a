//! LayerNorm, as a kernel of its own or as the start of the `encode` after it.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_program::Normalise;

use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::matrix::Matrix;
use crate::model::Model;
use crate::stream::{Cost, Stream};

/// A thread of either kernel takes this many columns in each of its turns.
const THREAD_COLUMNS: usize = 8;
const MAX_THREADS: usize = 1024;
/// A row with at most so many columns takes one turn.
pub(crate) const TURN_COLUMNS: usize = THREAD_COLUMNS * MAX_THREADS;
/// The two sums each have a place for each warp.
pub(crate) const SHARED_BYTES: usize = 2 * 32 * size_of::<f32>();

/// Returns the size of a CTA that takes a row of so many columns.
pub(crate) fn row_threads(columns: usize) -> usize {
    let vectors = columns.div_ceil(THREAD_COLUMNS);
    vectors.div_ceil(vectors.div_ceil(MAX_THREADS)).next_multiple_of(32)
}

/// A LayerNorm as kernels take it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct LayerNorm {
    gains: Address,
    /// This is null if the norm has none.
    biases: Address,
    /// This is the batch's first row.
    output: Address,
    output_stride: u32,
    epsilon: f32,
}

impl LayerNorm {
    pub fn of(model: &Model, normalise: &Normalise, first_row: usize) -> Self {
        let norm = &model.norms[normalise.norm];
        let (output, output_stride) = model.locate(normalise.output, normalise.len, first_row);
        let biases = normalise.bias.map_or(0, |bias| model.vectors[bias].address);
        Self { gains: norm.gains.address, biases, output, output_stride, epsilon: norm.epsilon }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Arguments {
    norm: LayerNorm,
    input: Address,
    input_stride: u64,
}

/// Has a kernel for each number of columns, and for whether those are aligned vectors.
#[derive(Default)]
pub(crate) struct LayerNorms(HashMap<(usize, bool), Kernel<Arguments>>);

impl LayerNorms {
    pub fn declare(&mut self, stream: &mut Stream, normalise: &Normalise) -> Kernel<Arguments> {
        let &Normalise { input, len, output, .. } = normalise;
        let is_aligned = [input.first, output.first, len].iter().all(|columns| columns.is_multiple_of(4));
        *self.0.entry((len, is_aligned)).or_insert_with(|| {
            stream.kernels.declare(Variant {
                source: source!("layer_norm"),
                constants: vec![("ROW_LEN", len), ("IS_ALIGNED", is_aligned.into())],
                threads: row_threads(len),
                shared_bytes: SHARED_BYTES,
            })
        })
    }

    pub fn run(&mut self, stream: &mut Stream, model: &Model, normalise: &Normalise, rows: Range<usize>) {
        let (input, stride) = model.locate(normalise.input, normalise.len, rows.start);
        let norm = LayerNorm::of(model, normalise, rows.start);
        let kernel = self.declare(stream, normalise);
        let cost = Cost::moving(2 * Matrix::bytes(rows.len(), normalise.len));
        stream.launch(kernel, rows.len(), &Arguments { norm, input, input_stride: stride.into() }, cost);
    }
}
