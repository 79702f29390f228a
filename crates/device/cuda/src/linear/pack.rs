//! Packs a strip of weight rows into the layout that `kernels/weights.cuh` describes.
//!
//! In a gated layer, the weight row of each gate is put before that of its value, so that one lane gets both sums.

use std::io;

use flowrig_device::parameters::{ExpertRows, LinearReader};
use flowrig_quant::groups::{BLOCK, Codes, Row, UNIT};
use flowrig_quant::{int8, power_for};
use flowrig_weights::{Fp8Row, Fp8Rows, Rows};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::format::{CODE_PLANE_BYTES, Lookup, Packing, STRIP_ROWS};
use crate::operand::{Element, SLICE_BYTES};

/// The scales and then the biases of two weight rows.
pub(super) type RowFactors = [[f32; 2]; 2];

/// Where one expert's weight rows come from.
pub(super) enum Source<'a> {
    Rows(Rows<'a>),
    Fp8(Fp8Rows<'a>),
}

impl<'a> Source<'a> {
    pub fn open(reader: &LinearReader<'a>, packing: &Packing, expert: usize) -> io::Result<ExpertRows<'a, Self>> {
        match reader.fp8.as_ref().filter(|_| packing.format.element == Element::Fp8) {
            Some(fp8) => (fp8.open)(expert).map(|(rows, bias)| (Self::Fp8(rows), bias)),
            None => (reader.open)(expert).map(|(rows, bias)| (Self::Rows(rows), bias)),
        }
    }
}

/// Packs the strips of one expert. It keeps its buffers from one strip to the next.
pub(super) struct Packer<'a, 'w> {
    reader: &'a LinearReader<'w>,
    expert: &'a ExpertRows<'a, Source<'a>>,
    packing: &'a Packing,
    code_of_level: [u8; 256],
    floats: Vec<f32>,
    groups: Vec<Row>,
    fp8_rows: Vec<Fp8Row>,
    words: Vec<u32>,
}

impl<'a, 'w> Packer<'a, 'w> {
    pub fn new(reader: &'a LinearReader<'w>, expert: &'a ExpertRows<'a, Source<'a>>, packing: &'a Packing) -> Self {
        Self {
            reader,
            expert,
            packing,
            code_of_level: Codes::Four(packing.levels).code_of_each_level(),
            floats: Vec::new(),
            groups: vec![Row::default(); STRIP_ROWS],
            fp8_rows: vec![Fp8Row::default(); STRIP_ROWS],
            words: vec![0; 32 * packing.slices.len()],
        }
    }

    /// Packs a strip into `words`, which hold zeros.
    pub fn pack(&mut self, strip: usize, words: &mut [u32], factors: &mut [RowFactors]) -> io::Result<()> {
        let &LinearReader { inputs, outputs, activation, .. } = self.reader;
        let (rows, bias) = self.expert;
        let modules = activation.rows_per_output();
        let first_output = strip * STRIP_ROWS / modules;
        let count = (STRIP_ROWS / modules).min(outputs - first_output);
        for module in 0..modules {
            let first = module * outputs + first_output;
            match rows {
                Source::Fp8(read) => read(first..first + count, &mut self.fp8_rows[..count])?,
                Source::Rows(Rows::Groups(_, read)) => read(first..first + count, &mut self.groups[..count])?,
                Source::Rows(Rows::Floats(read)) => {
                    self.floats.resize(count * inputs, 0.0);
                    read(first..first + count, &mut self.floats)?;
                }
                Source::Rows(Rows::Mxfp4(_)) => unreachable!("MXFP4 is asked for in groups"),
            }
            for index in 0..count {
                let place = index * modules + module;
                let [scales, biases] = &mut factors[place / 2];
                scales[place % 2] = match (self.packing.format.element, self.packing.format.group) {
                    (Element::Fp8, _) => self.pack_fp8(index, place, words),
                    (_, 0) => self.pack_plain(index, place, words),
                    _ => self.pack_groups(&self.groups[index], place, words),
                };
                biases[place % 2] = bias.as_ref().map_or(0.0, |bias| bias[first + index]);
            }
        }
        Ok(())
    }

    /// Packs the row `index` of the floats as the strip's weight row `place`, and returns its scale.
    fn pack_plain(&mut self, index: usize, place: usize, strip: &mut [u32]) -> f32 {
        let values = &mut self.floats[index * self.reader.inputs..][..self.reader.inputs];
        let scale = match self.packing.format.element {
            Element::Bf16 => {
                bytemuck::cast_slice_mut::<_, bf16>(&mut self.words)[..values.len()].convert_from_f32_slice(values);
                1.0
            }
            Element::F16 => {
                flowrig_device::parameters::scaled_halves(values, bytemuck::cast_slice_mut(&mut self.words))
            }
            Element::Int8 => {
                let int8::Row { codes, scale } = int8::Row::encode(values);
                bytemuck::cast_slice_mut(&mut self.words)[..codes.len()].copy_from_slice(&codes);
                scale
            }
            Element::Fp8 => unreachable!("FP8 is never made from floats"),
        };
        self.spread_words(place, strip);
        scale
    }

    /// Does for FP8 codes what `pack_plain` does for floats.
    fn pack_fp8(&mut self, index: usize, place: usize, strip: &mut [u32]) -> f32 {
        let Fp8Row { codes, scales } = &self.fp8_rows[index];
        bytemuck::cast_slice_mut(&mut self.words)[self.packing.offset..][..codes.len()].copy_from_slice(codes);
        self.spread_words(place, strip);
        if !self.packing.format.has_block_scales {
            return scales[0];
        }
        for (piece, scale) in strip.chunks_mut(self.packing.format.piece_bytes(false) / 4).zip(scales) {
            piece[STRIP_ROWS * SLICE_BYTES / 4 + place] = scale.to_bits();
        }
        1.0
    }

    /// Copies the weight row in `words` to its `place` in each piece of a strip.
    fn spread_words(&self, place: usize, strip: &mut [u32]) {
        let pieces = strip.chunks_mut(self.packing.format.piece_bytes(false) / 4);
        let steps = pieces.flat_map(|piece| piece.as_chunks_mut::<128>().0);
        // A step has eight words of each weight row. Lane `i` of the row's four takes words `i` and `i + 4`.
        for (step, words) in steps.zip(self.words.as_chunks::<8>().0) {
            let lanes = &mut step.as_chunks_mut::<16>().0[place / 2];
            for (index, &word) in words.iter().enumerate() {
                lanes[index % 4 * 4 + index / 4 * 2 + place % 2] = word;
            }
        }
    }

    fn pack_groups(&self, row: &Row, place: usize, strip: &mut [u32]) -> f32 {
        let Packing { format, slices, narrow_slices, .. } = self.packing;
        // The scales stay below 2^8, since a kernel multiplies them in f16 by levels of up to 2^7.
        let scale = power_for(row.scales.iter().chain(&row.minima), 8);
        let mut rest = strip;
        for (index, &slice) in slices.iter().enumerate() {
            let is_wide = index >= *narrow_slices;
            let piece = rest.split_off_mut(..format.piece_bytes(is_wide) / 4).expect("the strip holds its pieces");
            let Some(levels) = row.levels.as_chunks::<BLOCK>().0.get(slice) else { continue };
            let (codes, factors) = piece.split_at_mut((1 + usize::from(is_wide)) * CODE_PLANE_BYTES / 4);
            self.pack_codes(levels, is_wide, place, codes);

            let units = (slice * BLOCK / UNIT..).step_by(format.group / UNIT);
            let groups = factors[place / 2 * format.factors()..][..format.factors()]
                .chunks_mut(1 + usize::from(format.has_minima));
            for (words, unit) in groups.zip(units) {
                for (word, factor) in words.iter_mut().zip([row.scales[unit], row.minima[unit]]) {
                    *word |= u32::from(f16::from_f32(factor / scale).to_bits()) << (16 * (place % 2));
                }
            }
        }
        scale
    }

    /// A lane's fragment has four registers. Each holds two neighbouring weights: of the even and of the odd weight
    /// row, and then of both again, eight inputs later.
    fn pack_codes(&self, levels: &[i8; BLOCK], is_wide: bool, place: usize, codes: &mut [u32]) {
        for (index, pair) in levels.as_chunks::<2>().0.iter().enumerate() {
            let step = index / 8;
            let lane = place / 2 * 4 + index % 4;
            let register = index % 8 / 4 * 2 + place % 2;
            if is_wide {
                let bytes = u16::from_le_bytes(pair.map(|level| level.abs_diff(i8::MIN)));
                codes[step / 2 * 128 + 4 * lane + step % 2 * 2 + register / 2] |=
                    u32::from(bytes) << (16 * (register % 2));
                continue;
            }
            let [first, second] = pair.map(|level| u32::from(self.code_of_level[usize::from(level.cast_unsigned())]));
            codes[4 * lane + step] |= match self.packing.format.lookup {
                Lookup::Consecutive => (first | second << 16) << (4 * register),
                _ => (first | second << 4) << (8 * register),
            };
        }
    }
}
