//! A draw, worked out as far as it can be without the logits, for a device that keeps those to itself.

use flowrig_step::Draw;

use super::{is_greedy, penalties, uniform};

/// The bias is added to a logit. Then a positive one is divided by `repetition` and a negative one multiplied, and the
/// penalty is taken off.
pub struct Edit {
    pub id: u32,
    pub bias: f32,
    pub repetition: f32,
    pub penalty: f32,
}

/// The token is the first id at which the running sum of the weights that are left passes `uniform` of their total.
pub struct Recipe {
    /// At most one for each id.
    pub edits: Vec<Edit>,
    /// One bit for each id that may be drawn, lowest first. It has the bans too.
    pub mask: Option<Vec<u32>>,
    /// Zero takes the likeliest token.
    pub inverse_temperature: f32,
    /// How far a logit may lie below the largest, by min-p.
    pub max_gap: f32,
    /// Zero keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub uniform: f32,
}

impl Recipe {
    pub fn new(draw: &Draw, position: usize, drawable: usize) -> Self {
        let sampling = &*draw.sampling;
        let inverse_temperature = sampling.temperature.recip().max(f32::MIN_POSITIVE);
        Self {
            edits: edits(draw),
            mask: mask(draw, drawable),
            inverse_temperature: if is_greedy(sampling) { 0.0 } else { inverse_temperature },
            max_gap: (-sampling.min_p.min(1.0).ln() / inverse_temperature).min(f32::MAX),
            top_k: if sampling.top_k < drawable { sampling.top_k } else { 0 },
            top_p: sampling.top_p,
            uniform: uniform(sampling, position) as f32,
        }
    }
}

fn edits(Draw { sampling, history, .. }: &Draw) -> Vec<Edit> {
    let penalised = |(id, penalty)| Edit { id, bias: 0.0, repetition: sampling.repetition_penalty, penalty };
    let mut edits = Vec::from_iter(penalties::of_each_token(sampling, history).into_iter().map(penalised));
    edits.extend(sampling.logit_bias.iter().map(|&(id, bias)| Edit { id, bias, repetition: 1.0, penalty: 0.0 }));
    edits.sort_by_key(|edit| edit.id);
    edits.dedup_by(|later, first| {
        first.bias += if later.id == first.id { later.bias } else { 0.0 };
        later.id == first.id
    });
    edits
}

fn mask(Draw { sampling, banned, mask, .. }: &Draw, drawable: usize) -> Option<Vec<u32>> {
    if mask.is_none() && sampling.allowed.is_none() && banned.is_empty() {
        return None;
    }
    let mut allowed = vec![u32::MAX; drawable.div_ceil(32)];
    *allowed.last_mut()? >>= drawable.next_multiple_of(32) - drawable;
    for mask in sampling.allowed.iter().chain(mask) {
        allowed.iter_mut().zip(mask.0.iter().chain(std::iter::repeat(&0))).for_each(|(word, own)| *word &= own);
    }
    let mut unbanned = allowed.clone();
    for &id in banned.iter().filter(|&&id| (id as usize) < drawable) {
        unbanned[id as usize / 32] &= !(1 << (id % 32));
    }
    Some(if unbanned.iter().any(|&word| word != 0) { unbanned } else { allowed })
}
