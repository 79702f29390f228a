//! Prepares the sampling of a token. The host works out all that does not depend on the logits, and the device that
//! has them does the rest.

use flowrig_step::Draw;

use super::penalties;
use super::random::{is_greedy, uniform};
use crate::FIRST_ANSWER;

/// A change to one token's logit. The bias is added first. Then a positive logit is divided by `repetition` and a
/// negative one is multiplied by it, and the penalty is subtracted.
///
/// The last few edits may be *placeholders*, whose ids stand for tokens that the device is still sampling (see
/// [`FIRST_ANSWER`]). A token that several edits turn out to name gets only the first of them, with the last edit's
/// `repetition`, and each placeholder for it adds one to its `count`.
pub struct Edit {
    pub id: u32,
    pub bias: f32,
    pub repetition: f32,
    /// The number of times that the token is known to be in the output. It is an index into [`Recipe::penalties`].
    pub count: u32,
}

/// How to sample one token. After the edits, the mask and the filters, the sample is the first id at which the running
/// sum of the remaining softmax weights passes the fraction `uniform` of their total.
pub struct Recipe {
    /// There is at most one edit for each id, and their ids rise.
    pub edits: Vec<Edit>,
    /// The number of placeholders among the edits.
    pub placeholders: usize,
    /// The penalty for each count that an edit can reach. The host computes them, so that no device rounds otherwise.
    pub penalties: Vec<f32>,
    /// The mask has a bit for each id, lowest first, which is set if the id may be sampled. It includes the bans.
    pub mask: Option<Vec<u32>>,
    /// Zero means that the likeliest token is taken.
    pub inverse_temperature: f32,
    /// Min-p keeps the logits that lie at most this far below the largest.
    pub max_gap: f32,
    /// Zero keeps all tokens.
    pub top_k: usize,
    pub top_p: f32,
    pub uniform: f32,
}

impl Recipe {
    pub fn new(draw: &Draw, position: usize, tokenizer_len: usize) -> Self {
        let sampling = &*draw.sampling;
        let inverse_temperature = sampling.temperature.recip().max(f32::MIN_POSITIVE);
        let edits = edits(draw);
        let placeholders = edits.iter().rev().take_while(|edit| edit.id >= FIRST_ANSWER).count();
        let counts = edits.iter().map(|edit| edit.count as usize + placeholders + 1).max().unwrap_or(0);
        Self {
            edits,
            placeholders,
            penalties: (0..counts).map(|count| penalties::for_count(sampling, count)).collect(),
            mask: mask(draw, tokenizer_len),
            inverse_temperature: if is_greedy(sampling) { 0.0 } else { inverse_temperature },
            max_gap: (-sampling.min_p.min(1.0).ln() / inverse_temperature).min(f32::MAX),
            top_k: if sampling.top_k < tokenizer_len { sampling.top_k } else { 0 },
            top_p: sampling.top_p,
            uniform: uniform(sampling, position) as f32,
        }
    }
}

fn edits(Draw { sampling, history, .. }: &Draw) -> Vec<Edit> {
    let edit = |id, bias, repetition, count: usize| Edit {
        id,
        bias,
        repetition,
        count: if id < FIRST_ANSWER { count as u32 } else { 0 },
    };
    let counts = penalties::count_tokens(sampling, history).into_iter();
    let mut edits = Vec::from_iter(counts.map(|(id, count)| edit(id, 0.0, sampling.repetition_penalty, count)));
    edits.extend(sampling.logit_bias.iter().map(|&(id, bias)| edit(id, bias, 1.0, 0)));
    // The sort is stable, so a token's biases are merged into the edit that has its penalties.
    edits.sort_by_key(|edit| edit.id);
    edits.dedup_by(|later, first| {
        first.bias += if later.id == first.id { later.bias } else { 0.0 };
        later.id == first.id
    });
    edits
}

fn mask(Draw { sampling, banned, mask, .. }: &Draw, tokenizer_len: usize) -> Option<Vec<u32>> {
    if mask.is_none() && sampling.allowed.is_none() && banned.is_empty() {
        return None;
    }
    let mut allowed = vec![u32::MAX; tokenizer_len.div_ceil(32)];
    *allowed.last_mut()? >>= tokenizer_len.next_multiple_of(32) - tokenizer_len;
    for mask in sampling.allowed.iter().chain(mask) {
        allowed.iter_mut().zip(mask.0.iter().chain(std::iter::repeat(&0))).for_each(|(word, own)| *word &= own);
    }
    let mut unbanned = allowed.clone();
    for &id in banned.iter().filter(|&&id| (id as usize) < tokenizer_len) {
        unbanned[id as usize / 32] &= !(1 << (id % 32));
    }
    Some(if unbanned.iter().any(|&word| word != 0) { unbanned } else { allowed })
}
