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
        // decides its size, since the output may end in the huge ids that stand for awaited tokens.
        let end = prompt.iter().max().map_or(0, |&id| id + 1);
        let mut listed = vec![0u64; end.div_ceil(64) as usize];
        let mut list = |id: u32| {
            let word = &mut listed[id as usize / 64];
            std::mem::replace(word, *word | 1 << (id % 64)) != *word
        };
        output.iter().take_while(|&&id| id < end).for_each(|&id| _ = list(id));
        let unlisted = prompt.iter().filter(|&&id| list(id));
        counts.extend(unlisted.map(|&id| (id, 0)));
    }
    counts
}

/// Returns what the presence and frequency penalties take from a token that occurs `count` times in the output.
pub(super) fn for_count(sampling: &Sampling, count: usize) -> f32 {
    if count == 0 { 0.0 } else { sampling.frequency_penalty * count as f32 + sampling.presence_penalty }
}
