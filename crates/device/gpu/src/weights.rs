//! Puts a linear layer's weights on the GPU, or those of the same layer of several experts.
//!
//! Each weight row gives one column of the product. In a gated layer, the weight row of each gate is put next to that
//! of its value, so that one thread gets both sums. [`Format`]'s module defines *wide* rotation blocks and *mixed*
//! formats. A *vector* is 16 bytes of codes, and *halves* are the f16 scales and minima of a weight row's groups.

use std::io;
use std::ops::Range;

use flowrig_device::parameters::{Format, LinearReader, scaled_halves};
use flowrig_quant::groups::{BLOCK, Row};
use flowrig_quant::{Activation, WeightFormat};
use flowrig_weights::{LinearWeights, Rows, Weights};
use half::f16;
use rayon::prelude::*;

use crate::geometry::{MAX_WORKGROUPS, VECTOR_BYTES, padded};
use crate::pack::{self, GroupPacker};
use crate::stream::Stream;

/// Weights are packed and sent in chunks of this size, which bounds the host memory that loading needs.
const CHUNK_BYTES: usize = 64 << 20;
const ROWS_PER_TASK: usize = 16;

/// Returns the size of the weights on a GPU. It may exceed [`Weights::bytes`], since a GPU widens some codes.
pub fn weight_bytes(weights: &Weights, wanted: Option<WeightFormat>) -> usize {
    let bytes = |linear: &LinearWeights| {
        let (format, wide_blocks) = LinearReader::of(vec![linear], linear.format(wanted)).layout();
        let vectors = block_starts(format, &wide_blocks[0]).pop().unwrap_or_default();
        linear.row_count() * (vectors * VECTOR_BYTES + 2 * format.group_halves(padded(linear.inputs)))
    };
    weights.linears().map(bytes).sum()
}

/// Returns the vector at which each rotation block starts, followed by the length of the weight row.
fn block_starts(format: Format, wide_blocks: &[bool]) -> Vec<usize> {
    let mut starts = vec![0];
    for (block, &is_wide) in wide_blocks.iter().enumerate() {
        starts.push(starts[block] + BLOCK * if is_wide { 8 } else { format.bits } / 8 / VECTOR_BYTES);
    }
    starts
}

/// A linear layer on the GPU.
pub(crate) struct Linear {
    pub inputs: usize,
    pub outputs: usize,
    pub activation: Activation,
    pub format: Format,
    pub experts: usize,
    /// The length of a weight row's codes, in vectors of `VECTOR_BYTES`.
    pub row_vectors: usize,
    /// If the weight rows hold their inputs in another order, this gives the input that each stored weight multiplies.
    pub order: Option<wgpu::Buffer>,
    /// In a mixed format, each rotation block of each expert has a word here: twice the index of its first vector
    /// within a weight row, plus one if it is wide.
    block_places: wgpu::Buffer,
    pub parts: Vec<Part>,
}

/// The same range of weight rows of every expert. A layer is cut into these because a GPU limits the size of a buffer;
/// they are unrelated to a rank's part. Each has an even number of weight rows, since kernels take pairs.
pub(crate) struct Part {
    pub weight_rows: Range<usize>,
    codes: wgpu::Buffer,
    scales_and_biases: wgpu::Buffer,
    group_scales: wgpu::Buffer,
}

impl Linear {
    /// Returns the buffers of a part, in the order in which kernels bind them.
    pub fn buffers<'a>(&'a self, part: &'a Part) -> [&'a wgpu::Buffer; 4] {
        [&part.codes, &part.scales_and_biases, &part.group_scales, &self.block_places]
    }

    pub fn row_bytes(&self) -> usize {
        self.row_vectors * VECTOR_BYTES + 2 * self.row_halves()
    }

    fn row_halves(&self) -> usize {
        self.format.group_halves(padded(self.inputs))
    }

    pub fn load(stream: &mut Stream, reader: &LinearReader) -> io::Result<Self> {
        let &LinearReader { inputs, outputs, activation, experts, .. } = reader;
        let (format, wide_blocks) = reader.layout();
        let starts = Vec::from_iter(wide_blocks.iter().map(|wide| block_starts(format, wide)));
        let places = starts.iter().zip(&wide_blocks).flat_map(|(starts, wide)| starts.iter().zip(wide));
        let places = places.filter(|_| format.is_mixed).map(|(start, &is_wide)| 2 * *start as u32 + u32::from(is_wide));
        let order = reader.schemes.first().and_then(|scheme| scheme.order.as_ref());
        let order =
            order.map(|order| Vec::from_iter(order.iter().copied().chain(inputs as u32..padded(inputs) as u32)));
        let mut linear = Self {
            inputs,
            outputs,
            activation,
            format,
            experts,
            row_vectors: starts.iter().filter_map(|starts| starts.last().copied()).max().unwrap_or(0),
            order: order.map(|order| stream.buffer_of(&order)).transpose()?,
            block_places: stream.buffer_of(&Vec::from_iter(places))?,
            parts: Vec::new(),
        };
        linear.parts = linear.empty_parts(stream)?;

        let chunk_rows = (CHUNK_BYTES / linear.row_bytes()).max(1).next_multiple_of(ROWS_PER_TASK);
        for (expert, wide_blocks) in wide_blocks.iter().enumerate() {
            let (rows, bias) = (reader.open)(expert)?;
            let packer = Packer { linear: &linear, rows, bias, groups: GroupPacker::new(format, wide_blocks) };
            for part in &linear.parts {
                for first in part.weight_rows.clone().step_by(chunk_rows) {
                    let PackedRows { words, scales_and_biases, halves } =
                        packer.pack(first..part.weight_rows.end.min(first + chunk_rows))?;
                    let place = expert * part.weight_rows.len() + first - part.weight_rows.start;
                    stream.write(&part.codes, place * linear.row_vectors * VECTOR_BYTES, &words);
                    stream.write(&part.scales_and_biases, 8 * place, &scales_and_biases);
                    stream.write(&part.group_scales, 2 * place * linear.row_halves(), &halves);
                }
            }
        }
        stream.connection.check().map(|()| linear)
    }

    fn empty_parts(&self, Stream { connection, .. }: &Stream) -> io::Result<Vec<Part>> {
        let row_count = (self.outputs * self.activation.rows_per_output()).next_multiple_of(2);
        let vector_bytes = self.experts * self.row_vectors * VECTOR_BYTES;
        // A product takes a workgroup for at least every eight weight rows.
        let part_rows = (connection.max_buffer_bytes / vector_bytes).clamp(2, 8 * MAX_WORKGROUPS) / 2 * 2;
        let part = |first: usize| {
            let weight_rows = first..row_count.min(first + part_rows);
            Ok(Part {
                codes: connection.buffer(weight_rows.len() * vector_bytes)?,
                scales_and_biases: connection.buffer(self.experts * weight_rows.len() * 8)?,
                group_scales: connection.buffer(self.experts * weight_rows.len() * 2 * self.row_halves())?,
                weight_rows,
            })
        };
        (0..row_count).step_by(part_rows).map(part).collect()
    }
}

/// Packs the weight rows of one expert, on all the host's cores.
struct Packer<'a> {
    linear: &'a Linear,
    rows: Rows<'a>,
    bias: Option<Vec<f32>>,
    groups: GroupPacker<'a>,
}

/// What a range of weight rows adds to the three buffers of a [`Part`].
struct PackedRows {
    words: Vec<u32>,
    scales_and_biases: Vec<[f32; 2]>,
    halves: Vec<f16>,
}

impl Packer<'_> {
    fn pack(&self, weight_rows: Range<usize>) -> io::Result<PackedRows> {
        let row_words = self.linear.row_vectors * VECTOR_BYTES / 4;
        let row_halves = self.linear.row_halves();
        let per_output = self.linear.activation.rows_per_output();
        let mut words = vec![0; weight_rows.len() * row_words];
        let mut halves = vec![f16::ZERO; weight_rows.len() * row_halves.max(1)];
        let mut scales_and_biases = vec![[0.0; 2]; weight_rows.len()];
        let tasks = (words.par_chunks_mut(ROWS_PER_TASK * row_words))
            .zip(halves.par_chunks_mut(ROWS_PER_TASK * row_halves.max(1)))
            .zip(scales_and_biases.par_chunks_mut(ROWS_PER_TASK));
        tasks.enumerate().try_for_each(|(task, ((words, halves), scales_and_biases))| {
            let first = weight_rows.start + task * ROWS_PER_TASK;
            let outputs = first / per_output..((first + scales_and_biases.len()) / per_output).min(self.linear.outputs);
            // The reader gives all gates before all values, and here they alternate.
            for module in 0..per_output {
                let first_row = module * self.linear.outputs + outputs.start;
                self.read(first_row..first_row + outputs.len(), |index, pack| {
                    let place = index * per_output + module;
                    let scale = pack(
                        &mut words[place * row_words..][..row_words],
                        &mut halves[place * row_halves..][..row_halves],
                    );
                    scales_and_biases[place] = [scale, self.bias.as_ref().map_or(0.0, |bias| bias[first_row + index])];
                })?;
            }
            io::Result::Ok(())
        })?;
        halves.truncate(weight_rows.len() * row_halves);
        Ok(PackedRows { words, scales_and_biases, halves })
    }

    /// Reads some weight rows. For each, `take` gets its index among them, and a function that packs it and returns its
    /// scale.
    fn read(
        &self,
        rows: Range<usize>,
        mut take: impl FnMut(usize, &mut dyn FnMut(&mut [u32], &mut [f16]) -> f32),
    ) -> io::Result<()> {
        let Linear { inputs, format, .. } = self.linear;
        let mut grouped = vec![Row::default(); rows.len()];
        match &self.rows {
            Rows::Groups(_, read) => read(rows, &mut grouped)?,
            Rows::Mxfp4(_) => unreachable!("MXFP4 is asked for in groups"),
            Rows::Floats(read) => {
                let mut values = vec![0.0; rows.len() * inputs];
                read(rows, &mut values)?;
                for (index, values) in values.chunks_exact_mut(*inputs).enumerate() {
                    match format.bits {
                        16 => take(index, &mut |words, _| scaled_halves(values, bytemuck::cast_slice_mut(words))),
                        _ => take(index, &mut |words, _| pack::bytes(values, words)),
                    }
                }
            }
        }
        for (index, row) in grouped.iter().enumerate().filter(|_| format.group > 0) {
            take(index, &mut |words, halves| self.groups.pack(row, words, halves));
        }
        Ok(())
    }
}
