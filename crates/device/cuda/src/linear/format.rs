//! The formats in which products take weights, and the sizes that follow. `kernels/weights.cuh` describes the layout.

use flowrig_device::Device;
use flowrig_device::parameters::{self, LinearReader};
use flowrig_quant::groups::BLOCK;
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_weights::{FP8_BLOCK, Fp8Scaling};
use half::f16;

use crate::gpu::Gpu;
use crate::operand::{Element, SLICE_BYTES};

pub(super) const STRIP_ROWS: usize = 16;
/// Kernels take slices in runs of two, so a weight row has whole runs, and a run has codes of one width.
pub(super) const RUN_SLICES: usize = 2;
/// The four-bit codes of one piece take this many bytes, and its eight-bit codes twice as many.
pub(super) const CODE_PLANE_BYTES: usize = STRIP_ROWS * BLOCK / 2;
/// Sums over groups are split into this many partial sums. It is part of what decides their bits.
pub(super) const SPLITS: usize = 4;
const _: () = assert!(FP8_BLOCK == SLICE_BYTES, "a slice of FP8 has one scale");

/// How a four-bit code becomes its level. Each way takes more instructions than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Lookup {
    NoNarrowCodes,
    Consecutive,
    /// The levels span fewer than 128 integers.
    SevenBits,
    EightBits,
}

/// All that kernels are compiled for about a layer's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Format {
    pub element: Element,
    /// The number of weights that share a scale, or zero if they are multiplied as they are.
    pub group: usize,
    pub has_minima: bool,
    pub lookup: Lookup,
    pub has_wide_codes: bool,
    /// Whether each slice of a weight row, and of a row of the operand, has a scale of its own. This is for FP8.
    pub has_block_scales: bool,
}

impl Format {
    /// Returns the number of scales and minima that a weight row has in one piece.
    pub fn factors(self) -> usize {
        BLOCK.checked_div(self.group).unwrap_or(0) * (1 + usize::from(self.has_minima))
    }

    /// Returns the size of one row's slice, with any scale that it has.
    pub fn slice_bytes(self) -> usize {
        SLICE_BYTES + usize::from(self.has_block_scales) * size_of::<f32>()
    }

    pub fn piece_bytes(self, is_wide: bool) -> usize {
        match self.group {
            0 => STRIP_ROWS * self.slice_bytes(),
            _ => CODE_PLANE_BYTES * (1 + usize::from(is_wide)) + STRIP_ROWS * self.factors() * size_of::<f16>(),
        }
    }

    pub fn splits(self) -> usize {
        if self.group == 0 { 1 } else { SPLITS }
    }

    pub fn constants(self) -> Vec<(&'static str, usize)> {
        vec![
            ("ELEMENT_TYPE", self.element as usize),
            ("GROUP", self.group),
            ("HAS_MINIMA", self.has_minima.into()),
            ("LOOKUP", self.lookup as usize),
            ("HAS_WIDE_CODES", self.has_wide_codes.into()),
            ("HAS_BLOCK_SCALES", self.has_block_scales.into()),
        ]
    }
}

/// How one linear layer is packed. The experts of a mixture are all packed alike.
#[derive(Clone, Debug)]
pub(crate) struct Packing {
    pub(super) format: Format,
    pub(super) is_rotated: bool,
    /// The level of each four-bit code.
    pub(super) levels: [i8; 16],
    pub(super) strips: usize,
    /// For each slice, this says which slice of the reader's weight rows it holds. Wide ones are moved to the end.
    pub(super) slices: Vec<usize>,
    pub(super) narrow_slices: usize,
    /// So many zeros come before the inputs, so that slices begin where blocks of FP8 do.
    pub(super) offset: usize,
}

impl Packing {
    pub fn of(gpu: &Gpu, reader: &LinearReader) -> Self {
        let strips = (reader.outputs * reader.activation.rows_per_output()).div_ceil(STRIP_ROWS);
        if let Some(fp8) = reader.fp8.as_ref().filter(|_| gpu.multiplies_fp8()) {
            return Self::of_fp8(fp8.scaling, reader.inputs, strips);
        }
        let (parameters::Format { bits, levels, group, has_minima, is_rotated, .. }, wide_blocks) = reader.layout();
        let element = match reader.format {
            WeightFormat::Float(FloatFormat::Bf16) => Element::Bf16,
            WeightFormat::Int8 => Element::Int8,
            _ => Element::F16,
        };
        let is_wide =
            |slice: &usize| group > 0 && (bits == 8 || wide_blocks.iter().any(|own| own.get(*slice) == Some(&true)));
        let mut slices = Vec::from_iter(0..reader.inputs.div_ceil(element.slice_len()).next_multiple_of(RUN_SLICES));
        slices.sort_by_key(is_wide);
        let narrow_slices = slices.partition_point(|slice| !is_wide(slice)) / RUN_SLICES * RUN_SLICES;

        let [least, greatest] =
            [levels.iter().min(), levels.iter().max()].map(|level| level.map_or(0, |&own| own.into()));
        let lookup = match levels.iter().map(|&level| i32::from(level)) {
            _ if group == 0 || narrow_slices == 0 => Lookup::NoNarrowCodes,
            levels if levels.clone().eq(least..least + 16) => Lookup::Consecutive,
            _ if greatest - least < 128 => Lookup::SevenBits,
            _ => Lookup::EightBits,
        };
        let has_wide_codes = narrow_slices < slices.len();
        let format = Format { element, group, has_minima, lookup, has_wide_codes, has_block_scales: false };
        Self { format, is_rotated, levels, strips, slices, narrow_slices, offset: 0 }
    }

    fn of_fp8(scaling: Fp8Scaling, inputs: usize, strips: usize) -> Self {
        let format = Format {
            element: Element::Fp8,
            group: 0,
            has_minima: false,
            lookup: Lookup::NoNarrowCodes,
            has_wide_codes: false,
            has_block_scales: scaling != Fp8Scaling::Rows,
        };
        let offset = scaling.offset();
        let count = (offset + inputs).div_ceil(SLICE_BYTES).next_multiple_of(RUN_SLICES);
        let slices = (0..count).collect();
        Self { format, is_rotated: false, levels: [0; 16], strips, slices, narrow_slices: count, offset }
    }

    /// Returns the number of inputs with their padding.
    pub(super) fn padded_inputs(&self) -> usize {
        self.slices.len() * self.format.element.slice_len()
    }

    pub(super) fn strip_bytes(&self) -> usize {
        let wide_slices = self.slices.len() - self.narrow_slices;
        self.narrow_slices * self.format.piece_bytes(false) + wide_slices * self.format.piece_bytes(true)
    }

    /// Returns the size of one expert's weights.
    pub fn bytes(&self) -> usize {
        self.strips * self.strip_bytes()
    }

    /// Returns the table that kernels look codes up in, and the f16 that they then subtract.
    pub(super) fn codebook(&self) -> ([u8; 16], f16) {
        let least = self.levels.iter().copied().min().unwrap_or(0);
        (self.levels.map(|level| level.abs_diff(least)), f16::from_f32(1024.0 - f32::from(least)))
    }
}
