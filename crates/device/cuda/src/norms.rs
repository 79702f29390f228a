//! The RMS norms that run by themselves, and the sums of squares from which ranks make a norm across them.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_program::{Normalise, Store, SumSquares};

use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::matrix::Matrix;
use crate::model::Model;
use crate::stream::{Cost, Stream};

const MIN_THREADS: usize = 128;
const MAX_THREADS: usize = 512;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Arguments {
    input: Address,
    gains: Address,
    mean_squares: Address,
    last_factor: Address,
    output: Address,
    input_stride: u32,
    output_stride: u32,
    mean_square_stride: u32,
    groups: u32,
    group_len: u32,
    gain_count: u32,
    epsilon: f32,
    scale: f32,
    adds: u32,
    unused: u32,
}

/// What the kernel is compiled for. `kernels/normalise.cu` explains the fields.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct NormShape {
    /// The number of vectors of four channels in a group.
    vectors: usize,
    is_aligned: bool,
    only_sums: bool,
}

impl NormShape {
    pub fn of(&Normalise { input, output, group_len, .. }: &Normalise) -> Self {
        let is_aligned = [input.first, output.first, group_len].iter().all(|columns| columns.is_multiple_of(4));
        Self { vectors: group_len.div_ceil(4), is_aligned, only_sums: false }
    }

    pub fn of_squares(&SumSquares { input, len, .. }: &SumSquares) -> Self {
        let is_aligned = input.first.is_multiple_of(4) && len.is_multiple_of(4);
        Self { vectors: len.div_ceil(4), is_aligned, only_sums: true }
    }
}

#[derive(Default)]
pub(crate) struct Normalisations(HashMap<NormShape, Kernel<Arguments>>);

impl Normalisations {
    pub fn declare(&mut self, stream: &mut Stream, shape: NormShape) -> Kernel<Arguments> {
        *self.0.entry(shape).or_insert_with(|| {
            let threads = shape.vectors.next_power_of_two().clamp(MIN_THREADS, MAX_THREADS);
            let constants = vec![
                ("PER_THREAD", shape.vectors.div_ceil(threads)),
                ("IS_ALIGNED", shape.is_aligned.into()),
                ("ONLY_SUMS", shape.only_sums.into()),
            ];
            let shared_bytes = threads / 32 * size_of::<f32>();
            stream.kernels.declare(Variant { source: source!("normalise"), constants, threads, shared_bytes })
        })
    }

    pub fn run(&mut self, stream: &mut Stream, model: &Model, normalise: &Normalise, rows: Range<usize>) {
        let &Normalise { len, group_len, .. } = normalise;
        let norm = &model.norms[normalise.norm];
        let gain_count = model.program.norms[normalise.norm].len;
        assert!(len.is_multiple_of(group_len) && gain_count.is_multiple_of(group_len));
        let (input, input_stride) = model.locate(normalise.input, len, rows.start);
        let (output, output_stride) = model.locate(normalise.output, len, rows.start);
        let (mean_squares, mean_square_stride) =
            normalise.mean_square.map_or((0, 0), |column| model.locate(column, 1, rows.start));
        let arguments = Arguments {
            input,
            gains: norm.gains.address,
            mean_squares,
            last_factor: normalise.factor.map_or(0, |factor| model.vectors[factor].address),
            output,
            input_stride,
            output_stride,
            mean_square_stride,
            groups: (len / group_len) as u32,
            group_len: group_len as u32,
            gain_count: gain_count as u32,
            epsilon: norm.epsilon,
            adds: (normalise.store == Store::Add).into(),
            ..Arguments::zeroed()
        };
        let kernel = self.declare(stream, NormShape::of(normalise));
        let cost = Cost::moving(3 * Matrix::bytes(rows.len(), len));
        stream.launch(kernel, rows.len() * len / group_len, &arguments, cost);
    }

    pub fn sum_squares(&mut self, stream: &mut Stream, model: &Model, squares: &SumSquares, rows: Range<usize>) {
        let (input, input_stride) = model.locate(squares.input, squares.len, rows.start);
        let (output, output_stride) = model.locate(squares.output, 1, rows.start);
        let arguments = Arguments {
            input,
            output,
            input_stride,
            output_stride,
            groups: 1,
            group_len: squares.len as u32,
            scale: squares.scale,
            ..Arguments::zeroed()
        };
        let kernel = self.declare(stream, NormShape::of_squares(squares));
        stream.launch(kernel, rows.len(), &arguments, Cost::moving(Matrix::bytes(rows.len(), squares.len)));
    }
}
