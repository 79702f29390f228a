//! flowrig's four-bit weights: rotated as in [`crate::int8`], with a scale for each group of 64 and a table of levels.
//!
//! The rotation makes a group's weights nearly normally distributed, so one table suits all groups. The groups that
//! matter most are *wide*: they have six or eight bits, and evenly spaced levels.

use std::array::from_fn;

use crate::groups::{BLOCK, Codes, Layout, Row};
use crate::int8;

/// The positive half of the 16 Lloyd-Max levels for a normal distribution. They are scaled to span only seven bits, so
/// that AVX2's product of bytes cannot saturate.
const MAGNITUDES: [i8; 8] = [3, 9, 15, 22, 29, 37, 48, 63];
/// The standard deviation of the distribution that [`MAGNITUDES`] are optimal for.
const SPREAD: f32 = 23.0;
/// The scales that are tried, as multiples of the one that matches a group's standard deviation. Small ones clip more.
const TRIALS: [f32; 16] = [1.4, 1.3, 1.23, 1.18, 1.14, 1.1, 1.065, 1.03, 1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81, 0.76];
/// The search rounds magnitudes to a byte, with this many *ticks* to a standard deviation. It then needs no arithmetic
/// but sums of entries of a table, which keeps it quick in a crate without SIMD code.
const TICKS: f32 = 56.0;
/// The table's squared errors are in this fraction of a squared tick. Those of a whole group then usually fit 16 bits.
const ERROR_UNIT: f32 = 0.125;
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

/// What each of the [`TRIALS`] makes of each magnitude in ticks.
struct Outcomes {
    levels: [[f32; 256]; TRIALS.len()],
    errors: [[u16; TRIALS.len()]; 256],
}

static OUTCOMES: Outcomes = {
    let mut outcomes = Outcomes { levels: [[0.0; _]; _], errors: [[u16::MAX; _]; _] };
    let mut index = 0;
    while index < 256 * TRIALS.len() * MAGNITUDES.len() {
        let ticks = index % 256;
        let trial = index / 256 % TRIALS.len();
        let level = MAGNITUDES[index / 256 / TRIALS.len()] as f32;
        let error = ticks as f32 - level * TRIALS[trial] * TICKS / SPREAD;
        let error = (error * error / ERROR_UNIT) as u16;
        if error <= outcomes.errors[ticks][trial] {
            outcomes.errors[ticks][trial] = error;
            outcomes.levels[trial][ticks] = level;
        }
        index += 1;
    }
    outcomes
};

/// Inlined, this would get vectors of only two lanes.
#[inline(never)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; CHAINS];
    for (a, b) in a.as_chunks::<CHAINS>().0.iter().zip(b.as_chunks::<CHAINS>().0) {
        sums = from_fn(|chain| sums[chain] + a[chain] * b[chain]);
    }
    sums.iter().sum()
}

/// Rounds a rotated group to [`LEVELS`], with the scale that leaves the least squared error, and returns that scale.
fn round_to_table(block: &[f32; BLOCK], levels: &mut [i8; BLOCK]) -> f32 {
    let spread = (dot(block, block) / BLOCK as f32).sqrt();
    if !spread.is_normal() {
        levels.fill(MAGNITUDES[0]);
        return spread;
    }
    let factor = TICKS / spread;
    let ticks: [u8; BLOCK] = from_fn(|index| {
        let ticks = block[index].abs() * factor;
        int8::round_to_byte(if ticks < 255.0 { ticks } else { 255.0 }).cast_unsigned()
    });
    let mut errors = [0_u16; TRIALS.len()];
    for ticks in ticks {
        errors = from_fn(|trial| errors[trial].saturating_add(OUTCOMES.errors[usize::from(ticks)][trial]));
    }
    let ranks: [usize; TRIALS.len()] = from_fn(|trial| usize::from(errors[trial]) * TRIALS.len() + trial);
    let best = &OUTCOMES.levels[ranks.into_iter().fold(usize::MAX, usize::min) % TRIALS.len()];
    let signed: [f32; BLOCK] = from_fn(|index| best[usize::from(ticks[index])].copysign(block[index]));
    *levels = signed.map(int8::round_to_byte);
    dot(&signed, block) / dot(&signed, &signed)
}

/// Rounds a rotated group to evenly spaced levels of so many `bits`, and returns their scale.
fn round_evenly(block: &[f32; BLOCK], bits: usize, levels: &mut [i8; BLOCK]) -> f32 {
    let largest = ((1 << (bits - 1)) - 1) as f32;
    let peak = int8::peak(block);
    let factor = Some(largest / peak).filter(|factor| factor.is_finite()).unwrap_or(0.0);
    *levels = from_fn(|index| int8::round_to_byte(block[index] * factor));
    peak / largest
}

/// Quantizes a weight row without calibration data. Each of its groups has one of `layouts`, which is [`LAYOUT`] or a
/// wide one. A group's scale is not finite if one of its values is not.
pub fn encode(values: &[f32], layouts: &[Layout], row: &mut Row) {
    row.reset(values.len());
    for (index, (values, layout)) in values.chunks(BLOCK).zip(layouts).enumerate() {
        let padded = || from_fn(|index| values.get(index).copied().unwrap_or(0.0));
        let mut block: [f32; BLOCK] = values.try_into().unwrap_or_else(|_| padded());
        int8::rotate(&mut block);
        let levels = &mut row.levels.as_chunks_mut().0[index];
        let scale = match layout.codes {
            Codes::Four(_) => round_to_table(&block, levels),
            wide => round_evenly(&block, wide.bits(), levels),
        };
        row.set_group(index * BLOCK, BLOCK, scale, 0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restored(values: &[f32], codes: Codes) -> Vec<f32> {
        let mut row = Row::default();
        encode(values, &vec![Layout { codes, ..LAYOUT }; values.len().div_ceil(BLOCK)], &mut row);
        assert!(row.levels.iter().all(|level| codes.levels().contains(level)));
        let mut restored = row.values();
        int8::rotate(&mut restored);
        restored
    }

    #[test]
    fn each_width_has_its_error() {
        let values = Vec::from_iter((0..6400).map(|index: i32| ((index * index) as f32).sin().powi(5)));
        // With one scale for all groups, the table would leave 0.95% of a normal distribution's variance.
        for (codes, share) in [(LAYOUT.codes, 0.008), (Codes::Six, 7e-4), (Codes::Eight, 5e-5)] {
            let error: f32 = values.iter().zip(restored(&values, codes)).map(|(a, b)| (a - b).powi(2)).sum();
            assert!(error < share * values.iter().map(|value| value * value).sum::<f32>(), "{codes:?}: {error}");
        }
    }

    #[test]
    fn zeros_stay_zero_and_nan_stays_nan() {
        for codes in [LAYOUT.codes, Codes::Six] {
            assert_eq!(restored(&[0.0; 3], codes), [0.0; BLOCK]);
            assert!(restored(&[1.0, f32::NAN], codes)[0].is_nan());
        }
    }
}
