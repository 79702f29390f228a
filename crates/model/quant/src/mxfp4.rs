//! The Open Compute Project's MXFP4, as in gpt-oss: four-bit floats, of which each 32 share a power-of-two scale.

use crate::groups::{Codes, Layout, Row};

pub const BLOCK_LEN: usize = 32;
pub const CODE_BYTES: usize = BLOCK_LEN / 2;
/// A stored block is the scale's exponent, biased as in `f32`, and then the codes, low half of each byte first.
pub const BLOCK_BYTES: usize = 1 + CODE_BYTES;

/// The value of each four-bit code, before scaling.
pub const VALUES: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// Converts stored blocks to floats. The smallest scale, 2^-127, counts as zero.
pub fn decode(blocks: &[u8]) -> Vec<f32> {
    let values = |&[exponent, ref codes @ ..]: &[u8; BLOCK_BYTES]| {
        let scale = f32::from_bits(u32::from(exponent) << 23);
        codes.map(|byte| [byte & 15, byte >> 4].map(|code| VALUES[usize::from(code)] * scale))
    };
    blocks.as_chunks().0.iter().flat_map(values).flatten().collect()
}

/// These are [`VALUES`] doubled, which makes them integers. The scale is halved to match.
pub const LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
pub const LAYOUT: Layout = Layout { codes: Codes::Four(LEVELS), group: BLOCK_LEN, has_minima: false };

/// Converts stored blocks to a weight row in [`LAYOUT`], which has the same values as [`decode`] gives.
pub fn to_row(blocks: &[u8], row: &mut Row) {
    let blocks = blocks.as_chunks::<BLOCK_BYTES>().0;
    row.reset(blocks.len() * BLOCK_LEN);
    for (start, [exponent, codes @ ..]) in (0..).step_by(BLOCK_LEN).zip(blocks) {
        row.set_group(start, BLOCK_LEN, f32::from_bits(u32::from(*exponent) << 23) / 2.0, 0.0);
        let levels = codes.map(|byte| [byte & 15, byte >> 4].map(|code| LEVELS[usize::from(code)]));
        row.levels[start..][..BLOCK_LEN].copy_from_slice(levels.as_flattened());
    }
}
