//! The number formats of the KV cache. Integer formats have a scale and a minimum for each head of each token.
//!
//! Keys have a few channels that are far larger than the rest, so a head is rotated first, as in [`crate::int8`].
//! Queries get the same rotation, which leaves scores unchanged. The values' rotation is undone on attention's output.

use half::f16;

use crate::FloatFormat;

/// Heads are padded with zeros to a multiple of this.
pub const HEAD_MULTIPLE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheFormat {
    Float(FloatFormat),
    Int8,
    Int4,
}

impl CacheFormat {
    /// Returns the size of one token's key or value in one head, padding included.
    #[inline]
    pub fn head_bytes(self, head_size: usize) -> usize {
        let len = head_size.next_multiple_of(HEAD_MULTIPLE);
        match self {
            Self::Float(format) => len * format.bytes(),
            Self::Int8 => len + size_of::<Grid>(),
            Self::Int4 => len / 2 + size_of::<Grid>(),
        }
    }
}

impl From<FloatFormat> for CacheFormat {
    fn from(format: FloatFormat) -> Self {
        Self::Float(format)
    }
}

impl std::fmt::Display for CacheFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Float(format) => format.fmt(f),
            Self::Int8 => f.write_str("int8"),
            Self::Int4 => f.write_str("int4"),
        }
    }
}

/// Returns how many channels of a padded head are rotated together: the largest power of two that divides `len`.
#[inline]
pub fn rotation_block(len: usize) -> usize {
    1 << len.trailing_zeros()
}

/// Applies the orthonormal Hadamard transform to each rotation block of a padded head. It is its own inverse.
pub fn rotate(head: &mut [f32]) {
    let block = rotation_block(head.len());
    for stage in 0..block.ilog2() {
        for pair in head.chunks_exact_mut(2 << stage) {
            let (low, high) = pair.split_at_mut(1 << stage);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    head.iter_mut().for_each(|value| *value *= (block as f32).sqrt().recip());
}

/// Divides the range of a rotated head into equal steps. A value's code is the number of its nearest step.
#[derive(Clone, Copy)]
pub struct Steps {
    pub least: f32,
    size: f32,
    pub per_unit: f32,
}

/// The means over a head that [`Steps::fit`] needs. A value's place is its code before rounding.
pub struct Means {
    pub place: f32,
    pub code: f32,
    pub place_squared: f32,
    pub place_times_code: f32,
}

/// The scale and minimum that are stored with a head. A code stands for `minimum + code * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub scale: f16,
    pub minimum: f16,
}

impl Steps {
    #[inline]
    pub fn new(least: f32, greatest: f32, bits: usize) -> Self {
        let size = (greatest - least) / ((1 << bits) - 1) as f32;
        Self { least, size, per_unit: if size.is_normal() { size.recip() } else { 0.0 } }
    }

    /// Returns the grid that makes the rounding error orthogonal to the head. A query points roughly along the keys
    /// that it attends to, so an error in a key's own direction would change its score the most.
    ///
    /// If the head is not finite, neither is the grid, so that quantization does not hide a fault upstream.
    #[inline]
    pub fn fit(self, Means { place, code, place_squared, place_times_code }: Means) -> Grid {
        let (variance, covariance) = (place_squared - place * place, place_times_code - place * code);
        let scale = if covariance > 0.0 { self.size * variance / covariance } else { 0.0 };
        Grid { scale: f16::from_f32(scale), minimum: f16::from_f32(self.least + place * self.size - code * scale) }
    }
}

/// One rotated and quantized key or value.
#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    pub codes: Vec<u8>,
    pub grid: Grid,
}

impl Head {
    pub fn encode(values: &[f32], bits: usize) -> Self {
        let mut rotated = values.to_vec();
        rotated.resize(values.len().next_multiple_of(HEAD_MULTIPLE), 0.0);
        rotate(&mut rotated);
        let extreme = |pick| rotated.iter().copied().fold(rotated[0], pick);
        let [least, greatest] = [f32::min, f32::max].map(extreme);
        let steps = Steps::new(least, greatest, bits);
        let places = Vec::from_iter(rotated.iter().map(|value| (value - least) * steps.per_unit));
        let mean = |of: fn(f32, f32) -> f32| {
            places.iter().map(|&place| of(place, place.round_ties_even())).sum::<f32>() / places.len() as f32
        };
        let grid = steps.fit(Means {
            place: mean(|place, _| place),
            code: mean(|_, code| code),
            place_squared: mean(|place, _| place * place),
            place_times_code: mean(|place, code| place * code),
        });
        Self { codes: places.iter().map(|place| place.round_ties_even() as u8).collect(), grid }
    }

    /// Returns the approximate original values, with the rotation undone and the padding still there.
    pub fn decode(&self) -> Vec<f32> {
        let (scale, minimum) = (self.grid.scale.to_f32(), self.grid.minimum.to_f32());
        let mut values = Vec::from_iter(self.codes.iter().map(|&code| minimum + f32::from(code) * scale));
        rotate(&mut values);
        values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wave(len: usize) -> Vec<f32> {
        (0..len).map(|i| (i as f32).powi(2).sin()).collect()
    }

    fn errors(values: &[f32], bits: usize) -> Vec<f32> {
        values.iter().zip(Head::encode(values, bits).decode()).map(|(value, decoded)| decoded - value).collect()
    }

    fn dot(a: &[f32], b: &[f32]) -> f32 {
        a.iter().zip(b).map(|(a, b)| a * b).sum()
    }

    #[test]
    fn a_head_with_outliers_keeps_its_small_values() {
        let mut values = wave(64);
        (values[3], values[40]) = (20.0, -20.0);
        // Without the rotation the errors are 0.7 and 0.045.
        for (bits, limit) in [(4, 0.3), (8, 0.02)] {
            let errors = errors(&values, bits);
            assert!((dot(&errors, &errors) / 64.0).sqrt() < limit, "{bits} bits");
        }
    }

    #[test]
    fn the_error_is_at_right_angles_to_the_head() {
        for values in [6, 40, 64, 96].map(wave) {
            assert!(dot(&errors(&values, 4), &values).abs() < 1e-3 * dot(&values, &values), "{}", values.len());
        }
    }

    #[test]
    fn a_level_head_is_exact_and_a_fault_stays_one() {
        assert_eq!(errors(&[0.0; 8], 4), [0.0; 8]);
        assert_eq!(errors(&[3.0, 0.0, 0.0], 4), [0.0; 3]);
        for fault in [f32::NAN, f32::INFINITY, 1e30] {
            assert!(!Head::encode(&[1.0, fault], 8).decode()[0].is_finite());
        }
    }
}
