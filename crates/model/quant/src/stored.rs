//! The encoding of a linear layer in the files that `flowrig quantize` writes, which `docs/format.md` describes. Users
//! keep such files, so nothing here may change without a new version of the format.

use crate::groups::{BLOCK, Codes, Layout};

/// This and the next four constants are the suffixes of the names of a layer's tensors.
pub const CODES: &str = "codes";
pub const SCALES: &str = "scales";
pub const ROW_SCALES: &str = "row_scales";
pub const BITS: &str = "bits";
pub const ORDER: &str = "order";
/// The name of the one tensor that holds the table of levels for all four-bit codes.
pub const LEVELS: &str = "levels";

pub fn codes(bits: u8, levels: [i8; 16]) -> Option<Codes> {
    [Codes::Four(levels), Codes::Six, Codes::Eight].into_iter().find(|codes| codes.bits() == usize::from(bits))
}

/// Packs and unpacks stored weight rows. A row is one stream of codes, lowest bit first, and code 0 is the lowest
/// level.
#[derive(Clone)]
pub struct Codec {
    pub layouts: Vec<Layout>,
    table: [i8; 16],
}

impl Codec {
    /// Takes the width of each group's codes and the four-bit table. Returns `None` for a width other than 4, 6 or 8.
    pub fn new(bits: &[u8], table: [i8; 16]) -> Option<Self> {
        let layout = |&bits| Some(Layout { codes: codes(bits, table)?, group: BLOCK, has_minima: false });
        Some(Self { layouts: bits.iter().map(layout).collect::<Option<_>>()?, table })
    }

    fn widths(&self) -> impl Iterator<Item = usize> {
        self.layouts.iter().map(|layout| layout.codes.bits())
    }

    pub fn row_bytes(&self) -> usize {
        self.widths().sum::<usize>() * BLOCK / 8
    }

    pub fn encode(&self, levels: &[i8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.row_bytes());
        for (bits, block) in self.widths().zip(levels.chunks_exact(BLOCK)) {
            let code = |level: i8| match bits {
                4 => self.table.iter().position(|&own| own == level).expect("the table has each level") as u64,
                _ => (i64::from(level) + (1 << (bits - 1))) as u64,
            };
            for eight in block.chunks_exact(8) {
                bytes.extend(&eight.iter().rfold(0, |word, &level| word << bits | code(level)).to_le_bytes()[..bits]);
            }
        }
        bytes
    }

    pub fn decode(&self, mut bytes: &[u8], levels: &mut [i8]) {
        for (bits, block) in self.widths().zip(levels.chunks_exact_mut(BLOCK)) {
            let own = bytes.split_off(..bits * BLOCK / 8).expect("a row is `row_bytes` long");
            for (eight, own) in block.chunks_exact_mut(8).zip(own.chunks_exact(bits)) {
                let word = own.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
                for (index, level) in eight.iter_mut().enumerate() {
                    let code = word >> (index * bits) & ((1 << bits) - 1);
                    *level = if bits == 4 {
                        self.table[code as usize & 15]
                    } else {
                        (code as i64 - (1 << (bits - 1))) as i8
                    };
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::int4;

    #[test]
    fn a_row_has_the_documented_bytes_and_comes_back() {
        let codec = Codec::new(&[4, 6, 8], int4::LEVELS).unwrap();
        let levels = [[-63, 3].repeat(32), [-32, 31, 0, -31].repeat(16), [-128, 127].repeat(32)].concat();
        let (bytes, mut decoded) = (codec.encode(&levels), vec![0; levels.len()]);
        assert_eq!(bytes, [vec![0x80; 32], [0xC0, 0x0F, 0x06].repeat(16), [0, 255].repeat(32)].concat());
        codec.decode(&bytes, &mut decoded);
        assert_eq!(decoded, levels);
    }
}
