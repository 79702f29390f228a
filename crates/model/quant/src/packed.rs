//! Unpacks the weights and zero points of GPTQ, AWQ, FP8 and compressed-tensors checkpoints.

/// How a matrix of small integers is packed. Except in `SignedBytes`, code 0 stands for the lowest level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    SignedBytes,
    /// Each row is a stream of bits in 32-bit words, lowest first.
    AlongRows,
    /// Each column is a stream of bits in 32-bit words, lowest first.
    AlongColumns,
    /// Like `AlongColumns` with four bits, but each word holds its eight rows in the order 0, 2, 4, 6, 1, 3, 5, 7.
    Awq,
}

/// Describes how a checkpoint's tensor holds a matrix of integers.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub rows: usize,
    pub columns: usize,
    pub bits: usize,
    pub packing: Packing,
    /// Whether the tensor is the transpose of the matrix of packed words.
    pub is_transposed: bool,
    /// Whether each value is stored less one, as the zero points of GPTQ's first version are.
    pub is_lowered: bool,
}

impl Format {
    fn word_shape(self) -> [usize; 2] {
        let words = |count: usize| (count * self.bits).div_ceil(32);
        match self.packing {
            Packing::SignedBytes => [self.rows, self.columns],
            Packing::AlongRows => [self.rows, words(self.columns)],
            Packing::AlongColumns | Packing::Awq => [words(self.rows), self.columns],
        }
    }

    pub fn tensor_shape(self) -> [usize; 2] {
        let [rows, columns] = self.word_shape();
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }

    pub fn decode(self, bytes: Vec<u8>) -> Integers {
        if self.packing == Packing::SignedBytes {
            return Integers { format: self, bytes, words: Vec::new() };
        }
        let mut words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        if self.is_lowered && self.lowers_whole_words() {
            let ones = u32::MAX / ((1 << self.bits) - 1);
            words.iter_mut().for_each(|word| *word = word.wrapping_add(ones));
        }
        let words = if self.is_transposed { transposed(&words, self.word_shape()[0]) } else { words };
        Integers { format: self, bytes: Vec::new(), words }
    }

    /// Whether `is_lowered` was applied by subtracting from whole packed words, so that a code of zero borrowed from
    /// its neighbour.
    fn lowers_whole_words(self) -> bool {
        32_usize.is_multiple_of(self.bits)
    }
}

/// Transposes a row-major matrix that has `columns` columns.
pub fn transposed<T: Copy + Default>(values: &[T], columns: usize) -> Vec<T> {
    const BAND: usize = 16;
    let rows = values.len() / columns;
    let mut result = vec![T::default(); values.len()];
    for (first, band) in (0..).step_by(BAND).zip(values.chunks(BAND * columns)) {
        for (column, own) in result.chunks_exact_mut(rows).enumerate() {
            own[first..].iter_mut().zip(band.chunks_exact(columns)).for_each(|(value, row)| *value = row[column]);
        }
    }
    result
}

/// A packed matrix whose rows can be unpacked one at a time. It uses either `bytes` or `words`.
pub struct Integers {
    format: Format,
    bytes: Vec<u8>,
    words: Vec<u32>,
}

impl Integers {
    /// Unpacks one row as signed levels, with zero in the middle of the codes' range.
    pub fn row(&self, row: usize) -> Vec<i8> {
        let Format { columns, bits, packing, is_lowered, .. } = self.format;
        let raise = u64::from(is_lowered && !self.format.lowers_whole_words());
        // A code may reach into the next word.
        let level = |low: u32, high: u32, bit: usize| {
            let code = (((u64::from(high) << 32 | u64::from(low)) >> (bit % 32)) + raise) & ((1 << bits) - 1);
            (code as i32 - (1 << (bits - 1))) as i8
        };
        let [word_rows, row_words] = self.format.word_shape();
        let words = |row: usize| &self.words[row.min(word_rows - 1) * row_words..][..row_words];
        let across = |bit: usize| {
            words(bit / 32).iter().zip(words(bit / 32 + 1)).map(|(&low, &high)| level(low, high, bit)).collect()
        };
        match packing {
            Packing::SignedBytes => {
                self.bytes[row * columns..][..columns].iter().map(|byte| byte.cast_signed()).collect()
            }
            Packing::AlongRows => {
                let words = words(row);
                let at = |bit: usize| level(words[bit / 32], words[(bit / 32 + 1).min(row_words - 1)], bit);
                (0..columns).map(|column| at(column * bits)).collect()
            }
            Packing::AlongColumns => across(row * bits),
            Packing::Awq => across((row / 8 * 8 + row % 2 * 4 + row % 8 / 2) * bits),
        }
    }
}

/// Converts an FP8 E4M3 number to `f32`. The format has no infinities, and one NaN of each sign.
pub fn fp8_value(byte: u8) -> f32 {
    /// E4M3's bits are read as an f16, subnormals included. This factor makes up for f16's larger exponent bias.
    const RESCALE: f32 = 256.0;
    let bits = u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7F) << 7;
    if byte & 0x7F == 0x7F { f32::NAN } else { half::f16::from_bits(bits).to_f32_const() * RESCALE }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_has_its_published_extremes() {
        assert_eq!([0x01, 0x08, 0x38, 0xFE].map(fp8_value), [2f32.powi(-9), 2f32.powi(-6), 1.0, -448.0]);
        assert!(fp8_value(0xFF).is_nan());
    }

    #[test]
    fn a_lowered_zero_point_of_zero_gives_back_what_it_borrowed() {
        let format = Format {
            rows: 8,
            columns: 1,
            bits: 4,
            packing: Packing::AlongColumns,
            is_transposed: true,
            is_lowered: true,
        };
        let zeros = format.decode((0x8888_8f90_u32 - 0x1111_1111).to_le_bytes().into());
        assert_eq!([0, 1, 2, 3].map(|row| zeros.row(row)[0]), [-8, 1, 7, 0]);
    }
}
