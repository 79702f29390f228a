//! Packs a linear layer's weights, and puts them on the GPU.
//!
//! Each output's weights are one row of f16 or int8 with a scale. In a gated layer each gate lies next to its value.

use std::io;

use flowrig_kernels::LinearSource;
use flowrig_quant::{Activation, Gate, WeightFormat, int8};
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::Gpu;
use crate::matrix::{MAX_WORKGROUPS, padded};
use crate::shaders::Kernel;

/// Bounds the host memory that loading needs.
const MAX_PART_BYTES: usize = 1 << 30;
const ROWS_PER_TASK: usize = 64;

pub struct Linear {
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    pub(crate) is_gated: bool,
    pub(crate) int8: bool,
    pub(crate) parts: Vec<Part>,
}

/// As many packed rows as one binding holds. Their number is even.
pub(crate) struct Part {
    pub first: usize,
    pub len: usize,
    pub weights: wgpu::Buffer,
    pub scales_and_biases: wgpu::Buffer,
}

impl Gpu {
    /// Every float format is served as f16.
    pub fn pack(&mut self, source: &LinearSource, format: WeightFormat) -> io::Result<Linear> {
        let (int8, is_gated) = (format == WeightFormat::Int8, source.activation == Activation::Gated(Gate::Silu));
        assert!(is_gated || source.activation == Activation::None);
        let row_bytes = padded(source.inputs) * if int8 { 1 } else { 2 };
        let rows = if is_gated { 2 * source.outputs } else { source.outputs.next_multiple_of(2) };
        let part_rows =
            (self.stream.max_buffer_bytes.min(MAX_PART_BYTES) / row_bytes).clamp(2, 8 * MAX_WORKGROUPS) / 2 * 2;
        let mut parts = Vec::new();
        for first in (0..rows).step_by(part_rows) {
            let len = part_rows.min(rows - first);
            let (mut weights, mut scales) = (vec![0u32; len * row_bytes / 4], vec![[0.0; 2]; len]);
            let tasks = weights.par_chunks_mut(ROWS_PER_TASK * row_bytes / 4).zip(scales.par_chunks_mut(ROWS_PER_TASK));
            (tasks.enumerate()).try_for_each(|(task, (weights, scales))| {
                pack_rows(source, int8, first + task * ROWS_PER_TASK, weights, scales)
            })?;
            let weights = self.stream.upload(bytemuck::cast_slice(&weights))?;
            parts.push(Part {
                first,
                len,
                weights,
                scales_and_biases: self.stream.upload(bytemuck::cast_slice(&scales))?,
            });
        }
        self.max_inputs = self.max_inputs.max(source.inputs);
        let others =
            [Kernel::Embed { int8 }, Kernel::Encode { int8, norm: false }, Kernel::Encode { int8, norm: true }];
        self.tiles
            .iter()
            .map(|&tile| Kernel::Product { int8, tile })
            .chain(others)
            .for_each(|kernel| self.stream.prepare(kernel));
        Ok(Linear { inputs: source.inputs, outputs: source.outputs, is_gated, int8, parts })
    }
}

fn pack_rows(
    source: &LinearSource,
    int8: bool,
    first: usize,
    words: &mut [u32],
    scales: &mut [[f32; 2]],
) -> io::Result<()> {
    let (halves, row_words) = (source.activation.rows_per_output(), words.len() / scales.len());
    let outputs = first / halves..((first + scales.len()) / halves).min(source.outputs);
    let mut values = vec![0.0; outputs.len() * source.inputs];
    for half in 0..halves {
        let first_row = half * source.outputs + outputs.start;
        (source.read_rows)(first_row..first_row + outputs.len(), &mut values)?;
        for (index, row) in values.chunks_exact_mut(source.inputs).enumerate() {
            let words = &mut words[(index * halves + half) * row_words..][..row_words];
            let scale = if int8 { pack_int8(row, words) } else { pack_f16(row, words) };
            scales[index * halves + half] = [scale, source.bias.map_or(0.0, |bias| bias[first_row + index])];
        }
    }
    Ok(())
}

/// See `quad_from_codes` in the shaders.
fn pack_int8(row: &[f32], words: &mut [u32]) -> f32 {
    let int8::Row { codes, scale } = int8::Row::encode(row);
    for (word, &[a, b, c, d]) in words.iter_mut().zip(codes.as_chunks().0) {
        *word = u32::from_le_bytes([a, c, b, d].map(i8::cast_unsigned)) ^ 0x8080_8080;
    }
    scale
}

/// A power of two moves the row to the top of f16's range, so bf16 weights down to 2^-31 of the largest stay exact.
fn pack_f16(row: &mut [f32], words: &mut [u32]) -> f32 {
    let exponent = row.iter().map(|value| value.abs().to_bits() >> 23).max().unwrap_or(0).clamp(20, 254);
    let scale = f32::from_bits((exponent - 14) << 23);
    let factor = scale.recip();
    row.iter_mut().for_each(|value| *value *= factor);
    bytemuck::cast_slice_mut::<_, f16>(words)[..row.len()].convert_from_f32_slice(row);
    scale
}
