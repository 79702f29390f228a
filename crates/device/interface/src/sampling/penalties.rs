//! The repetition, presence and frequency penalties.

use flowrig_step::{History, Sampling};

/// Each token that counts as repeated, with what its occurrences take from its logit. As in vLLM, repetition counts the
/// prompt and the output, and the other two only the output.
pub(super) fn of_each_token(sampling: &Sampling, history: &History) -> Vec<(u32, f32)> {
    let (prompt, output) = history.tokens.split_at(history.prompt_len);
    let mut output = output.to_vec();
    output.sort_unstable();
    let penalty = |run: &[u32]| (run[0], sampling.frequency_penalty * run.len() as f32 + sampling.presence_penalty);
    let mut penalties = Vec::from_iter(output.chunk_by(u32::eq).map(penalty));
    if sampling.repetition_penalty != 1.0 {
        // A table is used because sorting a long prompt for every draw would slow down the whole step.
        let mut is_listed = vec![false; history.tokens.iter().max().map_or(0, |&id| id as usize + 1)];
        output.iter().for_each(|&id| is_listed[id as usize] = true);
        let unlisted = prompt.iter().filter(|&&id| !std::mem::replace(&mut is_listed[id as usize], true));
        penalties.extend(unlisted.map(|&id| (id, 0.0)));
    }
    penalties
}

pub(super) fn apply(logits: &mut [f32], sampling: &Sampling, history: &History) {
    for (id, penalty) in of_each_token(sampling, history) {
        let (original, factor) = (logits[id as usize], sampling.repetition_penalty);
        let logit = if original > 0.0 { original / factor } else { original * factor };
        // An extreme factor must not make the row infinite.
        logits[id as usize] = (logit - penalty).clamp(f32::MIN, f32::MAX);
    }
}
