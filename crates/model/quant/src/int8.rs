//! Eight-bit weights and activations (W8A8) with one scale per row, after a Hadamard rotation.
//!
//! A few channels of a transformer's activations are far larger than the rest, and one scale per row would spend its
//! range on them. The rotation spreads each over 64 channels. Weights and activations get the same rotation, which is
//! orthogonal, so their product is unchanged. It is one integer sum with one scaling at its end.

use std::ops::{Add, MulAssign, Sub};

/// The number of channels that are rotated together. Rows are padded with zeros to a multiple of it.
pub const ROTATION_BLOCK: usize = 64;

/// Codes lie in `-MAX_CODE..=MAX_CODE`. Leaving out -128 lets a kernel negate any code.
pub const MAX_CODE: f32 = 127.0;

/// Rows up to this length cannot overflow the 32-bit sum of a dot product.
pub const MAX_ROW_LEN: usize = 1 << 17;

/// This factor, `1 / sqrt(ROTATION_BLOCK)`, makes the Hadamard transform orthonormal, and so its own inverse.
pub const ROTATION_GAIN: f32 = 0.125;

/// Applies the Hadamard transform to each rotation block of `row` in place. Doing it twice restores the row.
pub fn rotate<T>(row: &mut [T])
where
    T: Copy + From<f32> + Add<Output = T> + Sub<Output = T> + MulAssign,
{
    assert!(row.len().is_multiple_of(ROTATION_BLOCK));
    for block in row.as_chunks_mut::<ROTATION_BLOCK>().0 {
        combine_quarters::<T, 1>(block);
        combine_quarters::<T, 4>(block);
        combine_quarters::<T, 16>(block);
        block.iter_mut().for_each(|value| *value *= ROTATION_GAIN.into());
    }
}

/// Runs two stages of the transform, on each four runs of `LEN` values. A constant length lets them vectorize.
#[inline(always)]
fn combine_quarters<T: Copy + Add<Output = T> + Sub<Output = T>, const LEN: usize>(block: &mut [T; ROTATION_BLOCK]) {
    for [a, b, c, d] in block.as_chunks_mut::<LEN>().0.as_chunks_mut().0 {
        for (((a, b), c), d) in a.iter_mut().zip(b).zip(c).zip(d) {
            let low = [*a + *b, *a - *b];
            let high = [*c + *d, *c - *d];
            [*a, *b, *c, *d] = [low[0] + high[0], low[1] + high[1], low[0] - high[0], low[1] - high[1]];
        }
    }
}

/// Returns the largest magnitude, or NaN if there is one. The bits of magnitudes have the same order as their values.
#[inline]
pub(crate) fn peak(values: &[f32]) -> f32 {
    let bits = values.iter().map(|value| value.abs().to_bits().cast_signed());
    f32::from_bits(bits.fold(0, i32::max).cast_unsigned())
}

/// Rounds to the nearest integer, with ties to even, and returns its low byte. Adding a large number leaves that in
/// the low bits. Unlike `round_ties_even`, this vectorizes on every CPU.
#[inline(always)]
pub(crate) fn round_to_byte(value: f32) -> i8 {
    const SHIFTER: f32 = 1.5 * (1 << 23) as f32;
    (value + SHIFTER).to_bits() as i8
}

/// One rotated and quantized row: each rotated value is about `code * scale`.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub codes: Vec<i8>,
    pub scale: f32,
}

/// Returns the scale of a row whose largest magnitude is `peak`, and the factor that turns its values into codes. If
/// the peak is not finite, neither is the scale, so that quantization does not hide a fault upstream.
#[inline]
pub fn scale_and_factor(peak: f32) -> (f32, f32) {
    let factor = MAX_CODE / peak;
    (peak / MAX_CODE, if factor.is_finite() { factor } else { 0.0 })
}

impl Row {
    pub fn encode(values: &[f32]) -> Self {
        let mut rotated = values.to_vec();
        rotated.resize(values.len().next_multiple_of(ROTATION_BLOCK), 0.0);
        rotate(&mut rotated);
        let (scale, factor) = scale_and_factor(peak(&rotated));
        Self { codes: rotated.iter().map(|value| round_to_byte(value * factor)).collect(), scale }
    }

    /// Returns the approximate original values, with the rotation undone and the padding still there.
    pub fn decode(&self) -> Vec<f32> {
        let mut values: Vec<f32> = self.codes.iter().map(|&code| f32::from(code) * self.scale).collect();
        rotate(&mut values);
        values
    }

    pub fn dot(&self, other: &Self) -> f32 {
        let sum: i32 = self.codes.iter().zip(&other.codes).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum();
        sum as f32 * (self.scale * other.scale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wave(len: usize, step: f32) -> Vec<f32> {
        (0..len).map(|i| (i as f32 * step).sin()).collect()
    }

    #[test]
    fn a_row_with_an_outlier_keeps_its_small_values() {
        let mut values = wave(100, 0.7);
        values[3] = 100.0;
        let decoded = Row::encode(&values).decode();
        let squared: f32 = values.iter().zip(&decoded).map(|(a, b)| (a - b).powi(2)).sum();
        // Without the rotation the step is 100/127, and the error 0.23.
        assert!((squared / 100.0).sqrt() < 0.05);
    }

    #[test]
    fn the_rotation_preserves_products() {
        let (a, b) = (wave(130, 0.3), wave(130, 0.31));
        let exact: f32 = a.iter().zip(&b).map(|(a, b)| a * b).sum();
        assert!((Row::encode(&a).dot(&Row::encode(&b)) - exact).abs() < 0.01 * exact.abs());
    }

    #[test]
    fn zeros_stay_zero_and_nan_stays_nan() {
        let ones = Row::encode(&[1.0; 8]);
        assert_eq!(Row::encode(&[0.0; 8]).dot(&ones), 0.0);
        assert!(Row::encode(&[1.0, f32::NAN]).dot(&ones).is_nan());
    }
}
