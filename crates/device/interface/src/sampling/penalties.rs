//! The repetition, presence and frequency penalties. As in vLLM, the first counts the prompt and the output, and the
//! other two count only the output.

use flowrig_step::{History, Sampling};

/// Returns each token that is penalised, with the number of times that it occurs in the output.
pub(super) fn count_tokens(sampling: &Sampling, history: &History) -> Vec<(u32, usize)> {
    let (prompt, output) = history.tokens.split_at(history.prompt_len);
    let mut output = output.to_vec();
    output.sort_unstable();
    let mut counts = Vec::from_iter(output.chunk_by(u32::eq).map(|run| (run[0], run.len())));
    if sampling.repetition_penalty != 1.0 {
        // Sorting a long prompt for every token would slow down the whole step, so this uses a table. Only the prompt
        // decides its size, since the output may end in the huge id that stands for an awaited token.
        let end = prompt.iter().max().map_or(0, |&id| id + 1);
        let mut is_listed = vec![false; end as usize];
        output.iter().take_while(|&&id| id < end).for_each(|&id| is_listed[id as usize] = true);
        let unlisted = prompt.iter().filter(|&&id| !std::mem::replace(&mut is_listed[id as usize], true));
        counts.extend(unlisted.map(|&id| (id, 0)));
    }
    counts
}

/// Returns what the presence and frequency penalties take from a token that occurs `count` times in the output.
pub(super) fn for_count(sampling: &Sampling, count: usize) -> f32 {
    if count == 0 { 0.0 } else { sampling.frequency_penalty * count as f32 + sampling.presence_penalty }
}

pub(super) fn apply(logits: &mut [f32], sampling: &Sampling, history: &History) {
    let factor = sampling.repetition_penalty;
    for (id, count) in count_tokens(sampling, history) {
        let logit = &mut logits[id as usize];
        let scaled = if *logit > 0.0 { *logit / factor } else { *logit * factor };
        // An extreme factor must not make the row infinite.
        *logit = (scaled - for_count(sampling, count)).clamp(f32::MIN, f32::MAX);
    }
}
