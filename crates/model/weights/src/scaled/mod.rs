//! A matrix of a GPTQ, AWQ, FP8, compressed-tensors or ModelOpt checkpoint: a weight is `scale * (code - zero point)`.
//!
//! In NVFP4, a code is a four-bit float, and a scale is its group's FP8 number times a *global scale* of the matrix.
//! The two are multiplied as they are read, so the matrices of one layer need not agree on the global scale.

mod find;
mod stacks;

use std::io;

use flowrig_checkpoint::{Bytes, Tensor};
use flowrig_quant::groups::{Codes, Layout, Row, UNIT, input_group};
use flowrig_quant::mxfp4;
use flowrig_quant::packed::{Format, Integers, Packing, fp8_value, transposed};

use crate::fp8::{FP8_BLOCK, Fp8Row, Fp8Scaling};

#[derive(Clone, Copy)]
struct IntegerTensor<'a> {
    bytes: Bytes<'a>,
    format: Format,
}

impl IntegerTensor<'_> {
    fn read(&self) -> io::Result<Integers> {
        let Format { packing, is_transposed, rows, .. } = self.format;
        let bytes = self.bytes.to_vec()?;
        // Packed words are transposed as they are decoded, but bytes are taken as they are.
        let swaps = is_transposed && packing == Packing::SignedBytes;
        Ok(self.format.decode(if swaps { transposed(&bytes, rows) } else { bytes }))
    }
}

/// The kind of number that a code stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Number {
    Integer,
    Fp8,
    Fp4,
}

enum Scales<'a> {
    Floats(Tensor<'a>),
    Fp8(Bytes<'a>),
    /// Each is a power of two, of which only the exponent is stored (UE8M0).
    Exponents(Bytes<'a>),
}

pub(crate) struct Scaled<'a> {
    /// The name of the format as it is, and its name if the codes have to be rounded to eight bits.
    names: [&'static str; 2],
    /// The bits of floats are read as integers too.
    codes: IntegerTensor<'a>,
    number: Number,
    /// The zero points, unless all are zero.
    zeros: Option<IntegerTensor<'a>>,
    scales: Scales<'a>,
    /// Every scale is multiplied by this.
    scale_factor: f32,
    /// The numbers of weight rows and of inputs that share a scale.
    block: [usize; 2],
    /// With GPTQ's activation order, this lists the group of each input.
    groups: Option<Vec<u32>>,
    /// How many inputs share a scale in memory. It is `None` if the codes fit no layout, and are rounded to eight bits.
    run: Option<usize>,
}

impl Scaled<'_> {
    pub fn rows(&self) -> usize {
        self.codes.format.rows
    }

    fn inputs(&self) -> usize {
        self.codes.format.columns
    }

    pub fn name(&self) -> &'static str {
        self.names[usize::from(self.run.is_none())]
    }

    fn group_of(&self, input: usize) -> usize {
        self.groups.as_ref().map_or_else(|| input / self.block[1], |groups| groups[input] as usize)
    }

    /// Returns the inputs sorted by their group, which is the order in which they are held in memory.
    fn sorted_inputs(&self) -> Vec<u32> {
        let mut order = Vec::from_iter(0..self.inputs() as u32);
        order.sort_by_key(|&input| self.group_of(input as usize));
        order
    }

    fn longest_run(&self) -> Option<usize> {
        let groups = Vec::from_iter(self.sorted_inputs().into_iter().map(|input| self.group_of(input as usize)));
        let fits = |&run: &usize| self.number != Number::Fp8 && groups.chunks(run).all(|run| run.first() == run.last());
        [input_group(false), UNIT].into_iter().find(fits)
    }

    /// Returns the input of each column in memory, unless the inputs are in their own order.
    pub fn order(&self) -> Option<Vec<u32>> {
        self.run.and(self.groups.as_ref()).map(|_| self.sorted_inputs()).filter(|order| !order.is_sorted())
    }

    /// Makes the matrix take its inputs in their own order. If they were permuted, its weights are rounded to 8 bits.
    pub fn give_up_order(&mut self) {
        self.run = self.run.filter(|_| self.order().is_none());
    }

    /// Returns how the codes are held in memory, or `None` if they are decoded and rounded again as floats are.
    pub fn layout(&self) -> Option<Layout> {
        let codes = match self.codes.format.bits {
            _ if self.number == Number::Fp4 => mxfp4::LAYOUT.codes,
            2 => Codes::Two,
            3..=4 => Codes::linear(-8),
            5..=6 => Codes::Six,
            _ => Codes::Eight,
        };
        Some(Layout { codes, group: self.run?, has_minima: self.zeros.is_some() || codes == Codes::Two })
    }

    /// Returns `None` unless the codes are FP8, and their scales change only between blocks of [`FP8_BLOCK`] inputs.
    pub fn fp8_scaling(&self) -> Option<Fp8Scaling> {
        match self.block[1] {
            _ if self.number != Number::Fp8 || self.groups.is_some() => None,
            len if len >= self.inputs() => Some(Fp8Scaling::Rows),
            len => len.is_multiple_of(FP8_BLOCK).then_some(Fp8Scaling::Blocks { offset: 0 }),
        }
    }

    pub fn read(&self) -> io::Result<Contents<'_>> {
        let mut scales = match &self.scales {
            Scales::Floats(tensor) if self.codes.format.is_transposed => transposed(&tensor.to_vec()?, tensor.columns),
            Scales::Floats(tensor) => tensor.to_vec()?,
            Scales::Fp8(bytes) => bytes.to_vec()?.into_iter().map(fp8_value).collect(),
            Scales::Exponents(bytes) => {
                bytes.to_vec()?.into_iter().map(|biased| 2f32.powi(i32::from(biased) - 127)).collect()
            }
        };
        scales.iter_mut().for_each(|scale| *scale *= self.scale_factor);
        let zeros = self.zeros.as_ref().map(IntegerTensor::read).transpose()?;
        Ok(Contents { matrix: self, codes: self.codes.read()?, zeros, scales, order: self.sorted_inputs() })
    }
}

/// A matrix whose tensors have been read into memory.
pub(crate) struct Contents<'a> {
    matrix: &'a Scaled<'a>,
    codes: Integers,
    zeros: Option<Integers>,
    scales: Vec<f32>,
    order: Vec<u32>,
}

impl Contents<'_> {
    /// Returns the scale and the zero point of each group of a weight row.
    fn grids(&self, row: usize) -> Vec<(f32, f32)> {
        let (block, count) = (row / self.matrix.block[0], self.matrix.inputs().div_ceil(self.matrix.block[1]));
        let zeros = self.zeros.as_ref().map_or_else(|| vec![0; count], |zeros| zeros.row(block));
        self.scales[block * count..].iter().copied().zip(zeros.into_iter().map(f32::from)).collect()
    }

    /// Returns the integers that a weight row's codes stand for, or the bytes of FP8.
    fn levels(&self, row: usize) -> Vec<i8> {
        let mut levels = self.codes.row(row);
        if self.matrix.number == Number::Fp4 {
            // Read as an integer, code 0 stands for -8.
            levels.iter_mut().for_each(|level| *level = mxfp4::LEVELS[usize::from(level.abs_diff(-8))]);
        }
        levels
    }

    pub fn read_floats(&self, row: usize, values: &mut [f32]) {
        let grids = self.grids(row);
        let is_fp8 = self.matrix.number == Number::Fp8;
        for (input, (value, code)) in values.iter_mut().zip(self.levels(row)).enumerate() {
            let (scale, zero) = grids[self.matrix.group_of(input)];
            *value = scale * (if is_fp8 { fp8_value(code.cast_unsigned()) } else { code.into() } - zero);
        }
    }

    /// `scaling` is that of the layer, which may be finer than the matrix's own.
    pub fn read_fp8(&self, row: usize, scaling: Fp8Scaling) -> Fp8Row {
        let grids = self.grids(row);
        let blocks = 0..=scaling.scale_of(self.matrix.inputs() - 1);
        Fp8Row {
            codes: self.codes.row(row).into_iter().map(i8::cast_unsigned).collect(),
            scales: blocks.map(|block| grids[self.matrix.group_of(block * FP8_BLOCK)].0).collect(),
        }
    }

    pub fn read_groups(&self, index: usize, row: &mut Row) {
        let Some(Layout { codes, group: run, .. }) = self.matrix.layout() else {
            let mut values = vec![0.0; self.matrix.inputs()];
            self.read_floats(index, &mut values);
            return *row = Row::of_floats(&values);
        };
        let (levels, grids, shift) = (self.levels(index), self.grids(index), if codes == Codes::Two { 2 } else { 0 });
        row.reset(levels.len());
        row.levels.iter_mut().zip(&self.order).for_each(|(level, &input)| *level = levels[input as usize] + shift);
        for (start, &input) in self.order.iter().enumerate().step_by(run) {
            let (scale, zero) = grids[self.matrix.group_of(input as usize)];
            row.set_group(start, run, scale, -scale * (zero + f32::from(shift)));
        }
    }
}
