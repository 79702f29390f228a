//! Samples and scores tokens on the GPU, so that only the tokens and the logprobs that were asked for come back.
//!
//! It takes up to three kernels, with a workgroup for each row. `edit` applies masks, biases and penalties to a copy of
//! the logits, `draw` samples a token, and `score` finds what the logprobs need. A *task* is the list of words that
//! tells one workgroup what to do.
//!
//! Each token also stays in a slot of the *answers* buffer, where a step that runs ahead finds it for its embeddings
//! and its penalties. If the logits have columns for only some tokens, `name_tokens` puts their ids there at the end.

use std::io;

use flowrig_device::sampling::{Edit, NO_TOKEN, Recipe, ScoreLengths, read_answers, score_groups};
use flowrig_device::{Answer, AnswerSlots};
use flowrig_step::{Query, Want};

use crate::geometry::{ANSWER_SLOTS, padded};
use crate::kernel::{Kernel, word};
use crate::matrix::Matrix;
use crate::stream::{Cost, Readback, Stream, Submitted};
use crate::workspace::{Need, Scratch, Workspace};

/// Rows are scored in groups of at most this many words, since whole vocabularies of logprobs would not fit a buffer.
const MAX_SCORE_WORDS: usize = 1 << 20;
/// The size of the answers buffer. It must never grow, since that would replace it before the next step reads it.
pub(crate) const ANSWERS: Need = (Scratch::Answers, 4 * ANSWER_SLOTS.total());

/// Returns the scratch that sampling needs. The scores have room for the default `--max-logprobs`, and grow if longer
/// lists are asked for.
pub(crate) fn scratch_needs(rows: usize, vocab_size: usize) -> [Need; 2] {
    [(Scratch::EditedLogits, 4 * rows * padded(vocab_size)), (Scratch::Scores, 4 * 64 * rows)]
}

/// Some queries whose results come back together: first all their tokens, and then their scores.
struct Group {
    lengths: Vec<Option<ScoreLengths>>,
    results: Readback,
}

/// A step that has been submitted, with its queries.
pub(crate) struct PendingAnswers {
    groups: Vec<Group>,
    step: Submitted,
}

pub(crate) struct Sampler {
    /// These are the queries of the step so far.
    groups: Vec<Group>,
    slots: AnswerSlots,
}

impl Sampler {
    pub fn new() -> Self {
        Self { groups: Vec::new(), slots: ANSWER_SLOTS }
    }

    fn answered(&self) -> usize {
        self.groups.iter().map(|group| group.lengths.len()).sum()
    }

    pub fn next_answer_id(&self) -> u32 {
        self.slots.id(self.answered())
    }

    /// If the logits have columns for only some tokens, `token_ids` is the vector of their ids.
    pub fn sample(
        &mut self,
        gpu: &mut Workspace,
        logits: &Matrix,
        queries: &[&Query],
        tokenizer_len: usize,
        token_ids: Option<&wgpu::Buffer>,
    ) {
        for rows in score_groups(queries, logits.columns, MAX_SCORE_WORDS) {
            self.sample_group(gpu, logits, rows.start, &queries[rows], tokenizer_len, token_ids);
        }
    }

    /// Records the kernels for `queries`, whose logits start at `first_row`, and the copy of their results to the host.
    /// Each task is a list of words in the order in which its kernel's `main` reads them.
    fn sample_group(
        &mut self,
        gpu: &mut Workspace,
        logits: &Matrix,
        first_row: usize,
        queries: &[&Query],
        tokenizer_len: usize,
        token_ids: Option<&wgpu::Buffer>,
    ) {
        let answered = self.answered();
        let first_slot = self.slots.slot(answered);
        let end_row = first_row + queries.len();
        assert!(end_row <= logits.rows && tokenizer_len <= logits.columns);
        assert!(answered + queries.len() <= self.slots.max_answers);
        let lengths = Vec::from_iter(queries.iter().map(|query| ScoreLengths::of(query, logits.columns)));
        let score_words: usize = lengths.iter().flatten().map(|lengths| lengths.words()).sum();

        let mut edit_tasks = Vec::new();
        let mut plain_tasks = Vec::new();
        let mut edited_tasks = Vec::new();
        let mut score_tasks = Vec::new();
        let mut score_start = 0;
        for (index, (query, lengths)) in queries.iter().zip(&lengths).enumerate() {
            let row = first_row + index;
            let slot = first_slot + index;
            let token = match &query.want {
                Want::Score(id) => *id,
                Want::Sample(draw) => {
                    let recipe = Recipe::new(draw, query.position, tokenizer_len);
                    let edit = edit_task(&mut gpu.stream, row, &recipe, logits.columns);
                    let Recipe { inverse_temperature, max_gap, top_k, top_p, uniform, .. } = recipe;
                    let task = [row, slot, word(inverse_temperature), word(max_gap), top_k, word(top_p), word(uniform)];
                    if edit.is_some() { &mut edited_tasks } else { &mut plain_tasks }.push(task);
                    edit_tasks.extend(edit);
                    // To `score`, this stands for the token that `draw` has sampled.
                    NO_TOKEN
                }
            };
            if let Some(lengths) = lengths {
                let named_ids = gpu.stream.add_table(query.logprob_ids().iter().map(|&id| id as usize));
                score_tasks.push([row, slot, token as usize, lengths.top, score_start, named_ids, lengths.named]);
                score_start += lengths.words();
            } else if token != NO_TOKEN {
                // The logits of a known token must still be checked. Its scores land behind those that come back.
                score_tasks.push([row, slot, token as usize, 0, score_words, 0, 0]);
            }
        }

        let [edited, _] = scratch_needs(end_row, logits.columns);
        let scores = (Scratch::Scores, 4 * (score_words + ScoreLengths::HEAD_WORDS));
        let [answers, edited, scores] = [ANSWERS, edited, scores].map(|need| gpu.scratch(need));
        let mut run = |kernel, count: usize, tasks: &[usize], buffers: &[&wgpu::Buffer], last_argument| {
            if count > 0 {
                let arguments = [gpu.stream.add_table(tasks.iter().copied()), logits.stride() / 4, last_argument];
                let tables = gpu.stream.tables();
                let cost = Cost::moving(4 * count * logits.columns);
                gpu.stream.dispatch(kernel, &[&[&tables], buffers].concat(), &arguments, [count, 1, 1], cost);
            }
        };
        let raw = &logits.buffer;
        run(Kernel::Edit, edit_tasks.len(), edit_tasks.as_flattened(), &[raw, &answers, &edited], 0);
        run(Kernel::Draw, plain_tasks.len(), plain_tasks.as_flattened(), &[raw, &answers], tokenizer_len);
        run(Kernel::Draw, edited_tasks.len(), edited_tasks.as_flattened(), &[&edited, &answers], tokenizer_len);
        run(Kernel::Score, score_tasks.len(), score_tasks.as_flattened(), &[raw, &answers, &scores], logits.columns);
        if let Some(token_ids) = token_ids {
            let grid = [queries.len(), 1, 1];
            gpu.stream.dispatch(Kernel::NameTokens, &[token_ids, &answers], &[first_slot], grid, Cost::moving(0));
        }
        let slots = first_slot..first_slot + queries.len();
        self.groups
            .push(Group { lengths, results: gpu.stream.request(&[(&answers, slots), (&scores, 0..score_words)]) });
    }

    pub fn end_step(&mut self, step: Submitted) -> PendingAnswers {
        if !self.groups.is_empty() {
            self.slots.end_turn();
        }
        PendingAnswers { groups: std::mem::take(&mut self.groups), step }
    }
}

/// Returns the task of the `edit` kernel for a row, or `None` if the row has no mask, bias or penalty.
fn edit_task(stream: &mut Stream, row: usize, recipe: &Recipe, vocab_size: usize) -> Option<[usize; 7]> {
    let Recipe { edits, placeholders, penalties, mask, .. } = recipe;
    if edits.is_empty() && mask.is_none() {
        return None;
    }
    assert!(edits.iter().all(|edit| (edit.id as usize) < vocab_size || ANSWER_SLOTS.has(edit.id)));
    let words =
        |&Edit { id, bias, repetition, count }: &Edit| [id as usize, word(bias), word(repetition), count as usize];
    let mask = mask.as_deref().unwrap_or_default();
    let mask_start = stream.add_table(mask.iter().map(|&word| word as usize));
    let edits_start = stream.add_table(edits.iter().flat_map(words));
    let penalties_start = stream.add_table(penalties.iter().copied().map(word));
    Some([row, mask_start, mask.len(), edits_start, edits.len(), *placeholders, penalties_start])
}

impl PendingAnswers {
    pub fn wait(self, stream: &mut Stream) -> io::Result<Vec<Answer>> {
        stream.wait(&self.step)?;
        let mut answers = Vec::new();
        for Group { lengths, results } in self.groups {
            let words = stream.take(results)?;
            let (tokens, scores) = words.split_at(lengths.len());
            answers.extend(read_answers(tokens, &lengths, scores));
        }
        Ok(answers)
    }
}
