//! flowrig's four-bit weights: rotated as in [`crate::int8`], with a scale for each group of 64 and a table of levels.
//!
//! The rotation makes a group's weights nearly normally distributed, so one table suits all groups.

use crate::groups::{BLOCK, Codes, Layout, Part, Row, Scheme};
use crate::int8;

/// The positive half of the 16 Lloyd-Max levels for a normal distribution. They are scaled to span only seven bits, so
/// that AVX2's product of bytes cannot saturate.
const MAGNITUDES: [i8; 8] = [3, 9, 15, 22, 29, 37, 48, 63];
/// The standard deviation of the distribution that [`MAGNITUDES`] are optimal for.
const SPREAD: f32 = 23.0;
/// The scales that are tried, as multiples of the one that matches a group's standard deviation. Small ones clip more.
const TRIALS: [f32; 8] = [0.82, 0.87, 0.92, 0.97, 1.02, 1.08, 1.15, 1.25];
/// Sums use this many independent accumulators, so that they vectorize.
const CHAINS: usize = 8;

pub const LEVELS: [i8; 16] = {
    let (mut levels, mut index) = ([0; 16], 0);
    while index < 8 {
        (levels[7 - index], levels[8 + index]) = (-MAGNITUDES[index], MAGNITUDES[index]);
        index += 1;
    }
    levels
};

pub const LAYOUT: Layout = Layout { codes: Codes::Four(LEVELS), group: BLOCK, has_minima: false };

pub fn scheme(rows: usize, inputs: usize) -> Scheme {
    Scheme { is_rotated: true, order: None, parts: vec![Part::uniform(rows, inputs, LAYOUT)] }
}

#[inline(always)]
pub fn nearest_level(value: f32) -> f32 {
    let mut level = f32::from(MAGNITUDES[0]);
    for pair in MAGNITUDES.windows(2) {
        let (low, high) = (f32::from(pair[0]), f32::from(pair[1]));
        level += if value.abs() > (low + high) / 2.0 { high - low } else { 0.0 };
    }
    level.copysign(value)
}

/// Returns the scale that leaves the least squared error in a rotated group. It is not finite if a value is not.
pub fn best_scale(block: &[f32; BLOCK]) -> f32 {
    let spread = (block.iter().map(|value| value * value).sum::<f32>() / BLOCK as f32).sqrt();
    if !spread.is_normal() {
        return spread;
    }
    let fit = |trial: f32| {
        let factor = SPREAD / (trial * spread);
        let (mut products, mut squares) = ([0.0; CHAINS], [0.0; CHAINS]);
        for values in block.as_chunks::<CHAINS>().0 {
            for chain in 0..CHAINS {
                let level = nearest_level(values[chain] * factor);
                products[chain] += level * values[chain];
                squares[chain] += level * level;
            }
        }
        let (product, square) = (products.iter().sum::<f32>(), squares.iter().sum::<f32>());
        (product / square.sqrt(), product / square)
    };
    TRIALS.map(fit).into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).map_or(0.0, |(_, scale)| scale)
}

/// Quantizes a weight row by rounding each weight to its nearest level, which needs no calibration data.
pub fn encode(values: &[f32], row: &mut Row) {
    row.reset(values.len());
    for (start, values) in (0..).step_by(BLOCK).zip(values.chunks(BLOCK)) {
        let mut block = [0.0; BLOCK];
        block[..values.len()].copy_from_slice(values);
        int8::rotate(&mut block);
        let scale = best_scale(&block);
        row.set_group(start, BLOCK, scale, 0.0);
        for (level, value) in row.levels[start..].iter_mut().zip(block) {
            *level = nearest_level(value / scale) as i8;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restored(values: &[f32]) -> Vec<f32> {
        let mut row = Row::default();
        encode(values, &mut row);
        assert!(row.levels.iter().all(|level| LEVELS.contains(level)));
        let mut restored = row.values();
        int8::rotate(&mut restored);
        restored
    }

    #[test]
    fn the_error_is_below_that_of_the_table_with_one_scale() {
        let values = Vec::from_iter((0..6400).map(|index: i32| ((index * index) as f32).sin().powi(5)));
        let error: f32 = values.iter().zip(restored(&values)).map(|(a, b)| (a - b).powi(2)).sum();
        // For a normal distribution, that is 0.95% of the variance.
        assert!(error < 0.008 * values.iter().map(|value| value * value).sum::<f32>(), "{error}");
    }

    #[test]
    fn zeros_stay_zero_and_nan_stays_nan() {
        assert_eq!(restored(&[0.0; 3]), [0.0; BLOCK]);
        assert!(restored(&[1.0, f32::NAN])[0].is_nan());
    }
}
