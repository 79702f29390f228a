//! From one row of logits to a token. The vocabulary is never sorted.
//!
//! The order is vLLM's: bias, penalties, masks, temperature, min-p, top-k, top-p. A draw depends only on the logits,
//! the settings and the position.

mod filter;
mod masks;
mod penalties;
mod recipe;
#[cfg(test)]
mod tests;

use flowrig_step::{Draw, Logprobs, NotFinite, Query, Sampling, Token, Want};
pub use recipe::{Edit, Recipe};

/// The passes over a whole vocabulary, which a device runs on its vector units.
pub trait VectorMath {
    /// The largest of `logits`, or NaN if any is NaN.
    fn max(&self, logits: &[f32]) -> f32;

    /// Sets each weight to `exp((logit - max) * scale)`, and returns their sum.
    fn exponentiate(&self, logits: &[f32], max: f32, scale: f32, weights: &mut [f32]) -> f32;
}

/// Colder than this, a draw is the likeliest token in all but rounding, and dividing by it could overflow.
const MIN_TEMPERATURE: f32 = 1e-5;
/// Scans look at this many values at once, which the compiler turns into vector instructions.
const SCAN_CHUNK: usize = 64;

/// Answers `query` from `logits`, which it may change. Only ids below `drawable` are drawn.
pub fn answer(math: &impl VectorMath, logits: &mut [f32], query: &Query, drawable: usize) -> Result<Token, NotFinite> {
    let max = math.max(logits);
    if !max.is_finite() {
        return Err(NotFinite);
    }
    let raw = query.logprobs.map(|top| RawLogprobs::new(math, logits, max, top, query.logprob_ids()));
    let id = match &query.want {
        Want::Score(id) => *id,
        // The logprobs need the model's own logit.
        Want::Sample(wish) if raw.is_some() && changes_logits(wish) => {
            draw(math, &mut logits.to_vec(), drawable, wish, query.position)?
        }
        Want::Sample(wish) => draw(math, logits, drawable, wish, query.position)?,
    };
    Ok(Token { id, logprobs: raw.map(|raw| raw.finish(logits, id)) })
}

fn changes_logits(Draw { sampling, banned, mask, .. }: &Draw) -> bool {
    let is_masked = mask.is_some() || sampling.allowed.is_some() || !banned.is_empty();
    is_masked || sampling.has_penalties() || !sampling.logit_bias.is_empty()
}

fn is_greedy(sampling: &Sampling) -> bool {
    sampling.temperature < MIN_TEMPERATURE || sampling.top_k == 1
}

/// The log-softmax of all output rows, before any penalty or temperature.
pub struct RawLogprobs {
    pub max: f32,
    /// Of `exp(logit - max)`.
    pub sum: f32,
    /// The likeliest ids with their logits, in no order.
    pub top: Vec<(u32, f32)>,
    /// The ids that the query has named, with their logits.
    pub named: Vec<(u32, f32)>,
}

impl RawLogprobs {
    fn new(math: &impl VectorMath, logits: &[f32], max: f32, top: usize, named: &[u32]) -> Self {
        let sum = math.exponentiate(logits, max, 1.0, &mut vec![0.0; logits.len()]);
        let named = named.iter().map(|&id| (id, logits[id as usize])).collect();
        Self { max, sum, top: filter::largest(logits, top, f32::NEG_INFINITY), named }
    }

    fn finish(self, logits: &[f32], id: u32) -> Logprobs {
        let own = logits[id as usize];
        self.of_token(own, logits.iter().map(|&logit| u32::from(logit > own)).sum())
    }

    /// Of a token with the logit `own`, which so many others exceed.
    pub fn of_token(mut self, own: f32, likelier: u32) -> Logprobs {
        self.top.sort_unstable_by(filter::likeliest_first);
        let log_sum = self.sum.ln();
        let logprob = |logit: f32| (logit - self.max) - log_sum;
        let top = self.top.iter().chain(&self.named).map(|&(id, logit)| (id, logprob(logit))).collect();
        Logprobs { own: logprob(own), rank: likelier.saturating_add(1), top }
    }
}

fn draw(
    math: &impl VectorMath,
    row: &mut [f32],
    drawable: usize,
    Draw { sampling, history, banned, mask, .. }: &Draw,
    position: usize,
) -> Result<u32, NotFinite> {
    sampling.logit_bias.iter().for_each(|&(id, bias)| row[id as usize] += bias);
    penalties::apply(row, sampling, history);
    let logits = &mut row[..drawable];
    sampling.allowed.iter().chain(mask).for_each(|mask| masks::apply(logits, mask));
    let max = masks::ban(math, logits, banned);
    if !max.is_finite() {
        return Err(NotFinite);
    }
    if is_greedy(sampling) {
        return filter::at_least(logits, max).next().map(|(id, _)| id).ok_or(NotFinite);
    }
    let mut weights = vec![0.0; logits.len()];
    let total = math.exponentiate(logits, max, sampling.temperature.recip(), &mut weights);
    let uniform = uniform(sampling, position);
    Ok(match filter::candidates(&weights, total, sampling) {
        Some(candidates) => candidates[pick(candidates.iter().map(|&(_, weight)| weight), uniform).0].0,
        None => {
            let sums: Vec<f32> = weights.chunks(SCAN_CHUNK).map(sum_chunk).collect();
            let (chunk, uniform) = pick(sums.iter().copied(), uniform);
            let within = weights[chunk * SCAN_CHUNK..].iter().take(SCAN_CHUNK).copied();
            (chunk * SCAN_CHUNK + pick(within, uniform).0) as u32
        }
    })
}

fn sum_chunk(weights: &[f32]) -> f32 {
    let ((groups, rest), mut lanes) = (weights.as_chunks::<8>(), [0.0; 8]);
    for group in groups {
        lanes.iter_mut().zip(group).for_each(|(lane, weight)| *lane += weight);
    }
    lanes.iter().chain(rest).sum()
}

/// The index whose share of the total weight holds `uniform`, and how far into that share it lies.
fn pick(weights: impl Iterator<Item = f32> + Clone, uniform: f64) -> (usize, f64) {
    let weights = weights.map(f64::from);
    let (mut left, mut chosen) = (uniform * weights.clone().sum::<f64>(), (0, 0.0));
    for (index, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        chosen = (index, left / weight);
        if left < weight {
            break;
        }
        left -= weight;
    }
    chosen
}

/// A number in `[0, 1)` that is a function of the seed, the choice and the position, through SplitMix64's finaliser.
fn uniform(sampling: &Sampling, position: usize) -> f64 {
    let absorb = |state: u64, word: u64| {
        let mut mixed = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    };
    let bits = [sampling.seed, sampling.choice.into(), position as u64].into_iter().fold(0, absorb);
    (bits >> 11) as f64 / (1u64 << 53) as f64
}
