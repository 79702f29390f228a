//! Decides whether a token is sampled at random, and with which random number.

use flowrig_step::Sampling;

/// Below this temperature, the likeliest token has all the weight but for rounding, and dividing by it could overflow.
const MIN_TEMPERATURE: f32 = 1e-5;

pub(super) fn is_greedy(sampling: &Sampling) -> bool {
    sampling.temperature < MIN_TEMPERATURE || sampling.top_k == 1
}

/// Returns a number in `[0, 1)`, by hashing the seed, the choice and the position with SplitMix64's finaliser. There is
/// no generator with a state, so batching, preemption and rejected draft tokens cannot change what is sampled.
pub(super) fn uniform(sampling: &Sampling, position: usize) -> f64 {
    let absorb = |state: u64, word: u64| {
        let mut mixed = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    };
    let bits = [sampling.seed, sampling.choice.into(), position as u64].into_iter().fold(0, absorb);
    (bits >> 11) as f64 / (1u64 << 53) as f64
}
