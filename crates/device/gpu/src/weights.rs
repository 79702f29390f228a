//! Puts a linear layer's weights on the GPU, or those of the same layer of several experts.
//!
//! In a gated layer each gate's line lies next to that of its value. A line is a column of the product.

use std::io;
use std::ops::Range;

use flowrig_model::{LinearWeights, Rows, Weights};
use flowrig_quant::groups::{BLOCK, Row, Scheme};
use flowrig_quant::{Activation, WeightFormat, int4};
use half::f16;
use rayon::prelude::*;

use crate::Gpu;
use crate::format::{Format, VECTOR_BYTES};
use crate::matrix::{MAX_WORKGROUPS, padded};
use crate::pack::{self, GroupPacker};

/// Bounds the host memory that loading needs.
const CHUNK_BYTES: usize = 64 << 20;
const LINES_PER_TASK: usize = 16;

/// One expert's rows, and their biases.
pub type Contents<'a> = (Rows<'a>, Option<Vec<f32>>);

pub struct Source<'a> {
    pub inputs: usize,
    pub outputs: usize,
    pub activation: Activation,
    /// Every float format is served as f16.
    pub format: WeightFormat,
    /// One for a dense layer.
    pub experts: usize,
    /// For each expert, if the rows come in groups.
    pub schemes: Vec<Scheme>,
    pub open: Box<dyn Fn(usize) -> io::Result<Contents<'a>> + 'a>,
}

impl<'a> Source<'a> {
    pub(crate) fn of(all: Vec<&'a LinearWeights>, format: WeightFormat) -> Self {
        let format = if format == WeightFormat::Mxfp4 { WeightFormat::Groups("mxfp4") } else { format };
        let (&LinearWeights { inputs, outputs, activation, .. }, experts) = (all[0], all.len());
        let schemes =
            all.iter().filter(|_| matches!(format, WeightFormat::Groups(_))).map(|weights| weights.scheme()).collect();
        let open = Box::new(move |expert: usize| Ok((all[expert].rows(format)?, all[expert].bias()?)));
        Self { inputs, outputs, activation, format, experts, schemes, open }
    }

    /// With each expert's blocks that take eight bits.
    fn layout(&self) -> (Format, Vec<Vec<bool>>) {
        let uniform = |format| (format, vec![vec![false; self.inputs.div_ceil(BLOCK)]; self.experts]);
        match self.format {
            WeightFormat::Float(_) => uniform(Format::F16),
            WeightFormat::Int8 => uniform(Format::INT8),
            WeightFormat::Int4 => Format::covering(&vec![int4::scheme(1, self.inputs); self.experts]),
            WeightFormat::Mxfp4 | WeightFormat::Groups(_) => Format::covering(&self.schemes),
        }
    }
}

/// As [`Weights::bytes`], but a GPU widens some codes.
pub fn weight_bytes(weights: &Weights, wanted: Option<WeightFormat>) -> usize {
    let bytes = |linear: &LinearWeights| {
        let (format, wide_blocks) = Source::of(vec![linear], linear.format(wanted)).layout();
        let vectors = block_starts(format, &wide_blocks[0]).pop().unwrap_or_default();
        linear.row_count() * (vectors * VECTOR_BYTES + 2 * format.group_halves(padded(linear.inputs)))
    };
    weights.linears().map(bytes).sum()
}

pub struct Linear {
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    pub(crate) activation: Activation,
    pub(crate) format: Format,
    pub(crate) experts: usize,
    pub(crate) line_vectors: usize,
    /// The input that each place of a line is for, unless they are in their own order.
    pub(crate) order: Option<wgpu::Buffer>,
    /// If the format is mixed, for each expert and block: twice its first vector in a line, and one more if it is wide.
    block_places: wgpu::Buffer,
    pub(crate) parts: Vec<Part>,
}

/// As many lines of every expert as one binding holds. Their number is even.
pub(crate) struct Part {
    pub lines: Range<usize>,
    codes: wgpu::Buffer,
    scales_and_biases: wgpu::Buffer,
    group_scales: wgpu::Buffer,
}

impl Linear {
    /// In the order in which kernels bind them.
    pub(crate) fn buffers<'a>(&'a self, part: &'a Part) -> [&'a wgpu::Buffer; 4] {
        [&part.codes, &part.scales_and_biases, &part.group_scales, &self.block_places]
    }

    pub(crate) fn line_bytes(&self) -> usize {
        self.line_vectors * VECTOR_BYTES + 2 * self.line_halves()
    }

    fn line_halves(&self) -> usize {
        self.format.group_halves(padded(self.inputs))
    }
}

/// Where each block starts, and after those the length of the line.
fn block_starts(format: Format, wide_blocks: &[bool]) -> Vec<usize> {
    let mut starts = vec![0];
    for (block, &is_wide) in wide_blocks.iter().enumerate() {
        starts.push(starts[block] + BLOCK * if is_wide { 8 } else { format.bits } / 8 / VECTOR_BYTES);
    }
    starts
}

impl Gpu {
    pub fn pack(&mut self, source: &Source) -> io::Result<Linear> {
        let &Source { inputs, outputs, activation, experts, .. } = source;
        let (format, wide_blocks) = source.layout();
        let starts = Vec::from_iter(wide_blocks.iter().map(|wide| block_starts(format, wide)));
        let places = starts.iter().zip(&wide_blocks).flat_map(|(starts, wide)| starts.iter().zip(wide));
        let places = places.filter(|_| format.is_mixed).map(|(start, &is_wide)| 2 * *start as u32 + u32::from(is_wide));
        let order = source.schemes.first().and_then(|scheme| scheme.order.as_ref());
        let order =
            order.map(|order| Vec::from_iter(order.iter().copied().chain(inputs as u32..padded(inputs) as u32)));
        let mut linear = Linear {
            inputs,
            outputs,
            activation,
            format,
            experts,
            line_vectors: starts.iter().filter_map(|starts| starts.last().copied()).max().unwrap_or(0),
            order: order.map(|order| self.stream.buffer_of(&order)).transpose()?,
            block_places: self.stream.buffer_of(&Vec::from_iter(places))?,
            parts: Vec::new(),
        };
        linear.parts = self.empty_parts(&linear)?;

        let chunk_lines = (CHUNK_BYTES / linear.line_bytes()).max(1).next_multiple_of(LINES_PER_TASK);
        for (expert, wide_blocks) in wide_blocks.iter().enumerate() {
            let ((rows, bias), groups) = ((source.open)(expert)?, GroupPacker::new(format, wide_blocks));
            let packer = Packer { linear: &linear, rows, bias, groups };
            for part in &linear.parts {
                for first in part.lines.clone().step_by(chunk_lines) {
                    let Lines { words, scales_and_biases, halves } =
                        packer.pack(first..part.lines.end.min(first + chunk_lines))?;
                    let line = expert * part.lines.len() + first - part.lines.start;
                    self.stream.write(&part.codes, line * linear.line_vectors * VECTOR_BYTES, &words);
                    self.stream.write(&part.scales_and_biases, 8 * line, &scales_and_biases);
                    self.stream.write(&part.group_scales, 2 * line * linear.line_halves(), &halves);
                }
            }
        }
        self.stream.check().map(|()| linear)
    }

    fn empty_parts(&mut self, linear: &Linear) -> io::Result<Vec<Part>> {
        let lines = (linear.outputs * linear.activation.rows_per_output()).next_multiple_of(2);
        let vector_bytes = linear.experts * linear.line_vectors * VECTOR_BYTES;
        let part_lines = (self.stream.max_buffer_bytes / vector_bytes).clamp(2, 8 * MAX_WORKGROUPS) / 2 * 2;
        let part = |first: usize| {
            let lines = first..lines.min(first + part_lines);
            Ok(Part {
                codes: self.stream.buffer(lines.len() * vector_bytes)?,
                scales_and_biases: self.stream.buffer(linear.experts * lines.len() * 8)?,
                group_scales: self.stream.buffer(linear.experts * lines.len() * 2 * linear.line_halves())?,
                lines,
            })
        };
        (0..lines).step_by(part_lines).map(part).collect()
    }
}

struct Packer<'a> {
    linear: &'a Linear,
    rows: Rows<'a>,
    bias: Option<Vec<f32>>,
    groups: GroupPacker<'a>,
}

struct Lines {
    words: Vec<u32>,
    scales_and_biases: Vec<[f32; 2]>,
    halves: Vec<f16>,
}

impl Packer<'_> {
    fn pack(&self, lines: Range<usize>) -> io::Result<Lines> {
        let (line_words, line_halves) = (self.linear.line_vectors * VECTOR_BYTES / 4, self.linear.line_halves());
        let (mut words, mut halves) =
            (vec![0; lines.len() * line_words], vec![f16::ZERO; lines.len() * line_halves.max(1)]);
        let mut scales_and_biases = vec![[0.0; 2]; lines.len()];
        let tasks = (words.par_chunks_mut(LINES_PER_TASK * line_words))
            .zip(halves.par_chunks_mut(LINES_PER_TASK * line_halves.max(1)))
            .zip(scales_and_biases.par_chunks_mut(LINES_PER_TASK));
        tasks.enumerate().try_for_each(|(task, ((words, halves), scales_and_biases))| {
            let (per_output, first) = (self.linear.activation.rows_per_output(), lines.start + task * LINES_PER_TASK);
            let outputs = first / per_output..((first + scales_and_biases.len()) / per_output).min(self.linear.outputs);
            for half in 0..per_output {
                let first_row = half * self.linear.outputs + outputs.start;
                self.read(first_row..first_row + outputs.len(), |index, pack| {
                    let line = index * per_output + half;
                    let scale = pack(
                        &mut words[line * line_words..][..line_words],
                        &mut halves[line * line_halves..][..line_halves],
                    );
                    scales_and_biases[line] = [scale, self.bias.as_ref().map_or(0.0, |bias| bias[first_row + index])];
                })?;
            }
            io::Result::Ok(())
        })?;
        halves.truncate(lines.len() * line_halves);
        Ok(Lines { words, scales_and_biases, halves })
    }

    /// Gives `take` the index of each of `rows`, and a function that packs it.
    fn read(
        &self,
        rows: Range<usize>,
        mut take: impl FnMut(usize, &mut dyn FnMut(&mut [u32], &mut [f16]) -> f32),
    ) -> io::Result<()> {
        let (Linear { inputs, format, .. }, mut grouped) = (self.linear, vec![Row::default(); rows.len()]);
        match &self.rows {
            Rows::Groups(_, read) => read(rows, &mut grouped)?,
            Rows::Mxfp4(_) => unreachable!("MXFP4 is asked for in groups"),
            Rows::Floats(read) => {
                let mut values = vec![0.0; rows.len() * inputs];
                read(rows, &mut values)?;
                for (index, values) in values.chunks_exact_mut(*inputs).enumerate() {
                    match format.bits {
                        16 => take(index, &mut |words, _| pack::halves(values, words)),
                        8 => take(index, &mut |words, _| pack::bytes(values, words)),
                        _ => int4::encode(values, &mut grouped[index]),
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
