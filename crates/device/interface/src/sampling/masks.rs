//! Keeps tokens from being sampled, by setting their logits to minus infinity.

use flowrig_step::Mask;

/// Keeps only the tokens that `mask` allows. It allows none beyond its end.
pub(super) fn apply(logits: &mut [f32], mask: &Mask) {
    for (logits, &word) in logits.chunks_mut(32).zip(mask.0.iter().chain(std::iter::repeat(&0))) {
        match word {
            u32::MAX => {}
            0 => logits.fill(f32::NEG_INFINITY),
            _ => {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if word & 1 << bit == 0 { f32::NEG_INFINITY } else { *logit };
                }
            }
        }
    }
}

/// Bans some tokens, unless that would leave none, and returns the largest logit that is left.
pub(super) fn ban(logits: &mut [f32], banned: &[u32], find_max: impl Fn(&[f32]) -> f32) -> f32 {
    let take = |&id: &u32| Some((id, std::mem::replace(logits.get_mut(id as usize)?, f32::NEG_INFINITY)));
    let taken: Vec<_> = banned.iter().filter_map(take).collect();
    let max = find_max(logits);
    if max != f32::NEG_INFINITY {
        return max;
    }
    taken.into_iter().rev().for_each(|(id, logit)| logits[id as usize] = logit);
    find_max(logits)
}
