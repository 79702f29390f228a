//! The acceptance rates of a learned drafter, by the depth of a draft token and by the drafter's probability of it.

use flowrig_scheduler::{AWAITED, Draft};

/// Deeper draft tokens share the rates of the last of these depths.
const DEPTHS: usize = 4;
const LEVELS: usize = 10;
/// A rate is a moving average over about this many draft tokens, and its first guess counts as this many.
const AVERAGED_TOKENS: f64 = 256.0;
const GUESSED_TOKENS: f64 = 8.0;
/// The rate that is typical of a learned drafter.
pub(super) const USUAL_RATE: f64 = 0.65;

#[derive(Clone, Copy)]
struct Average {
    mean: f64,
    count: f64,
}

impl Average {
    fn guessed(mean: f64) -> Self {
        Self { mean, count: GUESSED_TOKENS }
    }

    fn add(&mut self, is_true: bool) {
        self.count = (self.count + 1.0).min(AVERAGED_TOKENS);
        self.mean += (f64::from(u8::from(is_true)) - self.mean) / self.count;
    }
}

/// The chances that a draft token of one depth is accepted, given that those before it are.
#[derive(Clone, Copy)]
pub(super) struct DepthRates {
    overall: Average,
    /// Each level of probability has its share of the draft tokens, and their rate.
    levels: [(Average, Average); LEVELS],
}

fn level(probability: f32) -> usize {
    ((probability * LEVELS as f32) as usize).min(LEVELS - 1)
}

impl DepthRates {
    pub fn of(&self, draft: Draft) -> f64 {
        draft.probability.map_or(self.overall, |probability| self.levels[level(probability)].1).mean
    }

    /// Returns the expected saving of a draft token that has not been made yet. If it is accepted, it saves `worth`,
    /// and its row takes `cost`. A host that waits for it gives it a row only if its probability is high enough.
    pub fn saving(&self, worth: f64, cost: f64, waits: bool) -> f64 {
        if !waits {
            return self.overall.mean * worth - cost;
        }
        self.levels.iter().map(|(share, rate)| share.mean * (rate.mean * worth - cost).max(0.0)).sum()
    }
}

/// Greedy requests and those that sample at random have rates of their own.
pub(super) struct Rates([[DepthRates; DEPTHS]; 2]);

impl Default for Rates {
    fn default() -> Self {
        let guess = |level: usize| [1.0, level as f64 + 0.5].map(|part| Average::guessed(part / LEVELS as f64)).into();
        Self([[DepthRates { overall: Average::guessed(USUAL_RATE), levels: std::array::from_fn(guess) }; DEPTHS]; 2])
    }
}

impl Rates {
    pub fn at(&self, is_greedy: bool, depth: usize) -> &DepthRates {
        &self.0[usize::from(is_greedy)][depth.min(DEPTHS - 1)]
    }

    /// Updates the rates from `drafts` and the tokens that were sampled in their places. An awaited draft token has
    /// had a row, so it was right if another sample follows that of its own position.
    pub fn learn(&mut self, is_greedy: bool, drafts: &[Draft], sampled: &[u32]) {
        for (depth, (draft, &token)) in drafts.iter().zip(sampled).enumerate() {
            let is_right = if draft.id == AWAITED { depth + 1 < sampled.len() } else { draft.id == token };
            let rates = &mut self.0[usize::from(is_greedy)][depth.min(DEPTHS - 1)];
            rates.overall.add(is_right);
            if let Some(own) = draft.probability.map(level) {
                rates.levels.iter_mut().enumerate().for_each(|(level, (share, _))| share.add(level == own));
                rates.levels[own].1.add(is_right);
            }
            if !is_right {
                break;
            }
        }
    }
}
