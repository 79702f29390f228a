//! The repetition, presence and frequency penalties.

use flowrig_scheduler::{History, Sampling};

/// As in vLLM, repetition counts the prompt and the output, and the other two only the output.
pub(super) fn apply(logits: &mut [f32], sampling: &Sampling, history: &History) {
    let first = if sampling.repetition_penalty == 1.0 { history.prompt_len } else { 0 };
    let tokens = history.tokens.iter().enumerate().skip(first);
    let mut seen: Vec<(u32, bool)> = tokens.map(|(position, &id)| (id, position >= history.prompt_len)).collect();
    seen.sort_unstable();
    for occurrences in seen.chunk_by(|a, b| a.0 == b.0) {
        let id = occurrences[0].0;
        let (original, count) = (logits[id as usize], occurrences.iter().filter(|(_, is_output)| *is_output).count());
        let factor = sampling.repetition_penalty;
        let mut logit = if original > 0.0 { original / factor } else { original * factor };
        if count > 0 {
            logit -= sampling.frequency_penalty * count as f32 + sampling.presence_penalty;
        }
        // An extreme factor must not make the row infinite.
        logits[id as usize] = logit.clamp(f32::MIN, f32::MAX);
    }
}
