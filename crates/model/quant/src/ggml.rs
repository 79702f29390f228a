//! Decodes the quantized tensor types of GGUF files (llama.cpp's `Q4_0`, `Q6_K` and so on) into [`crate::groups`].
//!
//! The levels, scales and minima are taken over as they are, so nothing is quantized twice. "Block" here is ggml's term
//! for the fixed-size record in which a type stores some consecutive weights.

use half::f16;

use crate::groups::{Codes, Layout, Row};
use crate::mxfp4;

/// The number of weights in a block of the K-quants, whose groups' scales are themselves quantized.
const SUPER_BLOCK: usize = 256;
const NONLINEAR_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// One of ggml's tensor types. Each block holds `len` weights in `bytes` bytes.
#[derive(Debug)]
pub struct BlockType {
    pub name: &'static str,
    /// The `ggml_type` number that identifies this type in a file.
    pub id: u32,
    pub len: usize,
    pub bytes: usize,
    pub layout: Layout,
    /// Extracts the integer level of each weight from a block.
    levels: fn(&[u8], &mut [i8]),
    /// Returns the scale and minimum of the block's group with the given index.
    group: fn(&[u8], usize) -> (f32, f32),
}

impl BlockType {
    pub fn row_bytes(&self, inputs: usize) -> usize {
        inputs / self.len * self.bytes
    }

    pub fn to_row(&self, blocks: &[u8], row: &mut Row) {
        row.reset(blocks.len() / self.bytes * self.len);
        for (start, block) in (0..).step_by(self.len).zip(blocks.chunks_exact(self.bytes)) {
            (self.levels)(block, &mut row.levels[start..][..self.len]);
            for index in 0..self.len / self.layout.group {
                let (scale, minimum) = (self.group)(block, index);
                row.set_group(start + index * self.layout.group, self.layout.group, scale, minimum);
            }
        }
    }
}

fn half(block: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32_const()
}

/// Extracts field `index` of `BITS` bits. `RUN` bytes hold `RUN` fields in their lowest bits, then `RUN` more above.
fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], index: usize) -> i8 {
    let (pass, per_byte) = (index / RUN, 8 / BITS);
    (bytes[pass / per_byte * RUN + index % RUN] >> (pass % per_byte * BITS) & ((1 << BITS) - 1)) as i8
}

fn fill(levels: &mut [i8], level: impl Fn(usize) -> i8) {
    levels.iter_mut().enumerate().for_each(|(index, slot)| *slot = level(index));
}

fn look_up(table: &[i8; 16], codes: &[u8], levels: &mut [i8]) {
    fill(levels, |i| table[field::<4, 16>(codes, i) as usize]);
}

fn one_scale(block: &[u8], _: usize) -> (f32, f32) {
    (half(block, 0), 0.0)
}

fn one_scale_and_minimum(block: &[u8], _: usize) -> (f32, f32) {
    (half(block, 0), half(block, 2))
}

/// Unpacks a group's scale and minimum in `Q4_K` and `Q5_K`, where twelve bytes hold eight pairs of six-bit numbers.
/// The last four pairs keep their top two bits in the first eight bytes.
fn six_bit_scale_and_minimum(block: &[u8], index: usize) -> (f32, f32) {
    let packed = &block[4..16];
    let (scale, minimum) = match index {
        0..4 => (packed[index] & 63, packed[index + 4] & 63),
        _ => (packed[index + 4] & 15 | packed[index - 4] >> 6 << 4, packed[index + 4] >> 4 | packed[index] >> 6 << 4),
    };
    (half(block, 0) * f32::from(scale), -half(block, 2) * f32::from(minimum))
}

const fn layout(codes: Codes, group: usize, has_minima: bool) -> Layout {
    Layout { codes, group, has_minima }
}

pub static TYPES: [BlockType; 13] = [
    BlockType {
        name: "q4_0",
        id: 2,
        len: 32,
        bytes: 18,
        layout: layout(Codes::linear(-8), 32, false),
        levels: |block, levels| fill(levels, |i| field::<4, 16>(&block[2..], i) - 8),
        group: one_scale,
    },
    BlockType {
        name: "q4_1",
        id: 3,
        len: 32,
        bytes: 20,
        layout: layout(Codes::linear(0), 32, true),
        levels: |block, levels| fill(levels, |i| field::<4, 16>(&block[4..], i)),
        group: one_scale_and_minimum,
    },
    BlockType {
        name: "q5_0",
        id: 6,
        len: 32,
        bytes: 22,
        layout: layout(Codes::Six, 32, false),
        levels: |block, levels| {
            fill(levels, |i| (field::<4, 16>(&block[6..], i) | field::<1, 1>(&block[2..], i) << 4) - 16)
        },
        group: one_scale,
    },
    BlockType {
        name: "q5_1",
        id: 7,
        len: 32,
        bytes: 24,
        layout: layout(Codes::Six, 32, true),
        levels: |block, levels| fill(levels, |i| field::<4, 16>(&block[8..], i) | field::<1, 1>(&block[4..], i) << 4),
        group: one_scale_and_minimum,
    },
    BlockType {
        name: "q8_0",
        id: 8,
        len: 32,
        bytes: 34,
        layout: layout(Codes::Eight, 32, false),
        levels: |block, levels| fill(levels, |i| block[2 + i].cast_signed()),
        group: one_scale,
    },
    BlockType {
        name: "q2_k",
        id: 10,
        len: SUPER_BLOCK,
        bytes: 84,
        layout: layout(Codes::Two, 16, true),
        levels: |block, levels| fill(levels, |i| field::<2, 32>(&block[16..], i)),
        group: |block, i| (half(block, 80) * f32::from(block[i] & 15), -half(block, 82) * f32::from(block[i] >> 4)),
    },
    BlockType {
        name: "q3_k",
        id: 11,
        len: SUPER_BLOCK,
        bytes: 110,
        layout: layout(Codes::linear(-8), 16, false),
        levels: |block, levels| fill(levels, |i| (field::<2, 32>(&block[32..], i) | field::<1, 32>(block, i) << 2) - 4),
        group: |block, i| {
            let scale = field::<4, 8>(&block[96..], i) | field::<2, 4>(&block[104..], i) << 4;
            (half(block, 108) * f32::from(scale - 32), 0.0)
        },
    },
    BlockType {
        name: "q4_k",
        id: 12,
        len: SUPER_BLOCK,
        bytes: 144,
        layout: layout(Codes::linear(0), 32, true),
        levels: |block, levels| fill(levels, |i| field::<4, 32>(&block[16..], i)),
        group: six_bit_scale_and_minimum,
    },
    BlockType {
        name: "q5_k",
        id: 13,
        len: SUPER_BLOCK,
        bytes: 176,
        layout: layout(Codes::Six, 32, true),
        levels: |block, levels| {
            fill(levels, |i| field::<4, 32>(&block[48..], i) | field::<1, 32>(&block[16..], i) << 4)
        },
        group: six_bit_scale_and_minimum,
    },
    BlockType {
        name: "q6_k",
        id: 14,
        len: SUPER_BLOCK,
        bytes: 210,
        layout: layout(Codes::Six, 16, false),
        levels: |block, levels| {
            fill(levels, |i| (field::<4, 64>(block, i) | field::<2, 32>(&block[128..], i) << 4) - 32)
        },
        group: |block, i| (half(block, 208) * f32::from(block[192 + i].cast_signed()), 0.0),
    },
    BlockType {
        name: "iq4_nl",
        id: 20,
        len: 32,
        bytes: 18,
        layout: layout(Codes::Four(NONLINEAR_LEVELS), 32, false),
        levels: |block, levels| look_up(&NONLINEAR_LEVELS, &block[2..], levels),
        group: one_scale,
    },
    BlockType {
        name: "iq4_xs",
        id: 23,
        len: SUPER_BLOCK,
        bytes: 136,
        layout: layout(Codes::Four(NONLINEAR_LEVELS), 32, false),
        levels: |block, levels| look_up(&NONLINEAR_LEVELS, &block[8..], levels),
        group: |block, i| {
            let scale = field::<4, 1>(&block[4..], i) | field::<2, 1>(&block[2..], i) << 4;
            (half(block, 0) * f32::from(scale - 32), 0.0)
        },
    },
    BlockType {
        name: "mxfp4",
        id: 39,
        len: mxfp4::BLOCK_LEN,
        bytes: mxfp4::BLOCK_BYTES,
        layout: mxfp4::LAYOUT,
        levels: |block, levels| look_up(&mxfp4::LEVELS, &block[1..], levels),
        group: |block, _| (f32::from_bits(u32::from(block[0]) << 23) / 2.0, 0.0),
    },
];
