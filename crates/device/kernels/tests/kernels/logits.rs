//! Checks the maximum and the exponentials over a vocabulary that sampling uses.

use crate::{isas, random_rows};

#[test]
fn the_maximum_is_found_anywhere_and_nan_is_reported() {
    for isa in isas() {
        for len in [1, 3, 16, 17, 100] {
            for place in 0..len {
                let mut logits = vec![f32::NEG_INFINITY; len];
                logits[place] = -3.0;
                assert_eq!(isa.max(&logits), -3.0);
                logits[(place + 1) % len] = f32::NAN;
                assert!(isa.max(&logits).is_nan(), "{}", isa.name());
            }
        }
    }
}

#[test]
fn weights_match_the_exponential() {
    for isa in isas() {
        for len in [2, 15, 16, 1001] {
            let mut logits: Vec<f32> = random_rows(1, 1, len)[0].iter().map(|value| value * 10.0).collect();
            logits[0] = f32::NEG_INFINITY;
            let (max, mut weights) = (isa.max(&logits), vec![f32::NAN; len]);
            let sum = isa.exponentiate(&logits, max, 0.5, &mut weights);
            let expected: Vec<f64> = logits.iter().map(|&logit| (f64::from(logit - max) * 0.5).exp()).collect();
            for (&weight, expected) in weights.iter().zip(&expected) {
                assert!((f64::from(weight) - expected).abs() <= 2e-6 * expected, "{}: {weight}", isa.name());
            }
            assert!((f64::from(sum) / expected.iter().sum::<f64>() - 1.0).abs() < 1e-5);
        }
    }
}
