//! The repetition, presence and frequency penalties.

use flowrig_scheduler::{History, Sampling};

/// Each token that counts as repeated, with what its occurrences take from its logit. As in vLLM, repetition counts the
/// prompt and the output, and the other two only the output.
pub(super) fn of_each_token(sampling: &Sampling, history: &History) -> Vec<(u32, f32)> {
    let first = if sampling.repetition_penalty == 1.0 { history.prompt_len } else { 0 };
    let tokens = history.tokens.iter().enumerate().skip(first);
    let mut seen: Vec<(u32, bool)> = tokens.map(|(position, &id)| (id, position >= history.prompt_len)).collect();
    seen.sort_unstable();
    let penalty = |occurrences: &[(u32, bool)]| match occurrences.iter().filter(|(_, is_output)| *is_output).count() {
        0 => (occurrences[0].0, 0.0),
        count => (occurrences[0].0, sampling.frequency_penalty * count as f32 + sampling.presence_penalty),
    };
    seen.chunk_by(|a, b| a.0 == b.0).map(penalty).collect()
}

pub(super) fn apply(logits: &mut [f32], sampling: &Sampling, history: &History) {
    for (id, penalty) in of_each_token(sampling, history) {
        let (original, factor) = (logits[id as usize], sampling.repetition_penalty);
        let logit = if original > 0.0 { original / factor } else { original * factor };
        // An extreme factor must not make the row infinite.
        logits[id as usize] = (logit - penalty).clamp(f32::MIN, f32::MAX);
    }
}
