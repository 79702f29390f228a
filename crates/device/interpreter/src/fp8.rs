//! Rounds the inputs of a product to FP8, as a device that multiplies FP8 codes does.

use flowrig_weights::Fp8Scaling;

const LARGEST: f32 = 448.0;

/// Returns the nearest E4M3 number, or of two the one with an even code. `value` must be within the format's range.
fn nearest(value: f32) -> f32 {
    // There are eight numbers from each power of two to the next, and below 2^-6 they keep their distance.
    let power = f32::from_bits(value.to_bits() & f32::INFINITY.to_bits());
    let step = power.max(1.0 / 64.0) / 8.0;
    (value / step).round_ties_even() * step
}

/// Each run of inputs that shares a scale is stretched so that its peak is the largest FP8 number, and then rounded.
pub fn round_inputs(inputs: &[f32], scaling: Fp8Scaling) -> Vec<f32> {
    let mut peaks = vec![0.0_f32; scaling.scale_of(inputs.len() - 1) + 1];
    for (index, value) in inputs.iter().enumerate() {
        let peak = &mut peaks[scaling.scale_of(index)];
        *peak = peak.max(value.abs());
    }
    let round = |(index, value): (usize, &f32)| {
        let peak = peaks[scaling.scale_of(index)];
        let factor = Some(LARGEST / peak).filter(|factor| factor.is_finite()).unwrap_or(0.0);
        nearest(value * factor) * (peak / LARGEST)
    };
    inputs.iter().enumerate().map(round).collect()
}

#[cfg(test)]
mod tests {
    use flowrig_quant::packed::fp8_value;

    use super::*;

    #[test]
    fn a_value_goes_to_the_nearest_code_and_a_tie_to_the_even_one() {
        for code in (0..0x7E).chain(0x80..0xFE) {
            let [low, high] = [code, code + 1].map(fp8_value);
            let rounded = [0.0, 0.49, 0.5, 0.51].map(|share| nearest(low + share * (high - low)));
            assert_eq!(rounded, [low, low, if code % 2 == 0 { low } else { high }, high]);
        }
    }
}
