//! Answers a query from logits that are in the host's memory.

use flowrig_step::{Draw, Logprobs, NotFinite, Query, Token, Want};

use super::filter::{self, SCAN_CHUNK};
use super::random::{is_greedy, uniform};
use super::{masks, penalties};

/// The passes over a whole vocabulary, which the caller runs with the CPU's vector instructions.
pub trait VectorMath {
    /// Returns the largest of `logits`, or NaN if any is NaN.
    fn max(&self, logits: &[f32]) -> f32;

    /// Sets each weight to `exp((logit - max) * scale)`, and returns their sum.
    fn exponentiate(&self, logits: &[f32], max: f32, scale: f32, weights: &mut [f32]) -> f32;
}

/// Answers `query` from `logits`, which it may change. Only ids below `tokenizer_len` are sampled.
pub fn answer(
    math: &impl VectorMath,
    logits: &mut [f32],
    query: &Query,
    tokenizer_len: usize,
) -> Result<Token, NotFinite> {
    let max = math.max(logits);
    if !max.is_finite() {
        return Err(NotFinite);
    }
    let raw = query.logprobs.map(|top| RawLogprobs::new(math, logits, max, top, query.logprob_ids()));
    let id = match &query.want {
        Want::Score(id) => *id,
        // The logprobs are those of the model's own logits, so these must stay as they are.
        Want::Sample(draw) if raw.is_some() && changes_logits(draw) => {
            sample(math, &mut logits.to_vec(), tokenizer_len, draw, query.position)?
        }
        Want::Sample(draw) => sample(math, logits, tokenizer_len, draw, query.position)?,
    };
    Ok(Token { id, logprobs: raw.map(|raw| raw.finish(logits, id)) })
}

fn changes_logits(Draw { sampling, banned, mask, .. }: &Draw) -> bool {
    let is_masked = mask.is_some() || sampling.allowed.is_some() || !banned.is_empty();
    is_masked || sampling.has_penalties() || !sampling.logit_bias.is_empty()
}

/// What is needed for the log-softmax of the whole vocabulary, before any penalty or temperature.
pub struct RawLogprobs {
    pub max: f32,
    /// The sum of `exp(logit - max)` over all logits.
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

    /// Returns the logprobs for a token that has the logit `own`, and ranks behind `likelier` other tokens.
    pub fn of_token(mut self, own: f32, likelier: u32) -> Logprobs {
        self.top.sort_unstable_by(filter::likeliest_first);
        let log_sum = self.sum.ln();
        let logprob = |logit: f32| (logit - self.max) - log_sum;
        let top = self.top.iter().chain(&self.named).map(|&(id, logit)| (id, logprob(logit))).collect();
        Logprobs { own: logprob(own), rank: likelier.saturating_add(1), top }
    }
}

fn sample(
    math: &impl VectorMath,
    row: &mut [f32],
    tokenizer_len: usize,
    Draw { sampling, history, banned, mask, .. }: &Draw,
    position: usize,
) -> Result<u32, NotFinite> {
    sampling.logit_bias.iter().for_each(|&(id, bias)| row[id as usize] += bias);
    penalties::apply(row, sampling, history);
    let logits = &mut row[..tokenizer_len];
    sampling.allowed.iter().chain(mask).for_each(|mask| masks::apply(logits, mask));
    let max = masks::ban(logits, banned, |logits| math.max(logits));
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
            // Without a filter, a chunk is picked first and then a token within it, so that the long sum is vectorised.
            let sums: Vec<f32> = weights.chunks(SCAN_CHUNK).map(sum_chunk).collect();
            let (chunk, uniform) = pick(sums.iter().copied(), uniform);
            let within = weights[chunk * SCAN_CHUNK..].iter().take(SCAN_CHUNK).copied();
            (chunk * SCAN_CHUNK + pick(within, uniform).0) as u32
        }
    })
}

fn sum_chunk(weights: &[f32]) -> f32 {
    let (groups, rest) = weights.as_chunks::<8>();
    let mut lanes = [0.0; 8];
    for group in groups {
        lanes.iter_mut().zip(group).for_each(|(lane, weight)| *lane += weight);
    }
    lanes.iter().chain(rest).sum()
}

/// Returns the index whose share of the total weight holds `uniform`, and what fraction of that share lies before it.
fn pick(weights: impl Iterator<Item = f32> + Clone, uniform: f64) -> (usize, f64) {
    let weights = weights.map(f64::from);
    let mut left = uniform * weights.clone().sum::<f64>();
    let mut chosen = (0, 0.0);
    for (index, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        chosen = (index, left / weight);
        if left < weight {
            break;
        }
        left -= weight;
    }
    chosen
}
