//! Samples and scores tokens on the GPU, so that only the tokens and the logprobs that were asked for come back.
//!
//! It takes up to three kernels, with a workgroup for each row. `edit` applies masks, biases and penalties to a copy of
//! the logits, `draw` samples a token, and `score` finds what the logprobs need. A *task* is the list of words that
//! tells one workgroup what to do.
//!
//! Each token also stays in a slot of the *answers* buffer, where a step that runs ahead finds it for its embeddings
//! and its penalties. Steps take turns between the two halves of that buffer, so that none overwrites what it still has
//! to read.

use std::io;

use flowrig_device::sampling::{Edit, RawLogprobs, Recipe};
use flowrig_device::{Answer, FIRST_ANSWER};
use flowrig_step::{Logprobs, NotFinite, Query, Token, Want};

use crate::geometry::{MAX_ANSWERS, padded};
use crate::kernel::{Kernel, word};
use crate::matrix::Matrix;
use crate::stream::{Cost, Readback, Stream, Submitted};
use crate::workspace::{Need, Scratch, Workspace};

/// As an answer, this means that the logits were not finite. In a task of `score`, it stands for the sampled token.
const NO_TOKEN: u32 = u32::MAX;
/// A row's scores start with the token's logit, the largest logit, the sum of weights, and the number of likelier
/// tokens.
const SCORE_HEAD_WORDS: usize = 4;
/// Rows are scored in groups of at most this many words, since whole vocabularies of logprobs would not fit a buffer.
const MAX_SCORE_WORDS: usize = 1 << 20;
/// The size of the answers buffer. It must never grow, since that would replace it before the next step reads it.
pub(crate) const ANSWERS: Need = (Scratch::Answers, 4 * 2 * MAX_ANSWERS);

/// Returns the scratch that sampling needs. The scores have room for the default `--max-logprobs`, and grow if longer
/// lists are asked for.
pub(crate) fn scratch_needs(rows: usize, vocab_size: usize) -> [Need; 2] {
    [(Scratch::EditedLogits, 4 * rows * padded(vocab_size)), (Scratch::Scores, 4 * 64 * rows)]
}

/// How many pairs of an id and a logit come back for one query: of the likeliest tokens, and of those that it names.
#[derive(Clone, Copy)]
struct Lengths {
    top: usize,
    named: usize,
}

impl Lengths {
    /// Returns `None` if the query asks for no logprobs.
    fn of(query: &Query, vocab_size: usize) -> Option<Self> {
        query.logprobs.map(|top| Self { top: top.min(vocab_size), named: query.logprob_ids().len() })
    }

    fn words(self) -> usize {
        SCORE_HEAD_WORDS + 2 * (self.top + self.named)
    }
}

/// Some queries whose results come back together: first all their tokens, and then their scores.
struct Group {
    lengths: Vec<Option<Lengths>>,
    results: Readback,
}

/// A step that has been submitted, with its queries.
pub(crate) struct PendingAnswers {
    groups: Vec<Group>,
    step: Submitted,
}

#[derive(Default)]
pub(crate) struct Sampler {
    /// These are the queries of the step so far.
    groups: Vec<Group>,
    /// This is the start of the half of the answers that this step fills.
    first_slot: usize,
}

impl Sampler {
    /// Returns the slot of the first answer of the last step that had any.
    pub fn first_earlier_slot(&self) -> usize {
        MAX_ANSWERS - self.first_slot
    }

    pub fn sample(&mut self, gpu: &mut Workspace, logits: &Matrix, queries: &[&Query], tokenizer_len: usize) {
        let mut first_row = 0;
        let mut words = 0;
        for (row, query) in queries.iter().enumerate() {
            let own = Lengths::of(query, logits.columns).map_or(0, Lengths::words);
            if words > 0 && words + own > MAX_SCORE_WORDS {
                self.sample_group(gpu, logits, first_row, &queries[first_row..row], tokenizer_len);
                first_row = row;
                words = 0;
            }
            words += own;
        }
        self.sample_group(gpu, logits, first_row, &queries[first_row..], tokenizer_len);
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
    ) {
        let answered: usize = self.groups.iter().map(|group| group.lengths.len()).sum();
        let first_slot = self.first_slot + answered;
        let end_row = first_row + queries.len();
        assert!(end_row <= logits.rows && answered + queries.len() <= MAX_ANSWERS && tokenizer_len <= logits.columns);
        let lengths = Vec::from_iter(queries.iter().map(|query| Lengths::of(query, logits.columns)));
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
        let scores = (Scratch::Scores, 4 * (score_words + SCORE_HEAD_WORDS));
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
        let earlier = self.first_earlier_slot();
        run(Kernel::Edit, edit_tasks.len(), edit_tasks.as_flattened(), &[raw, &answers, &edited], earlier);
        run(Kernel::Draw, plain_tasks.len(), plain_tasks.as_flattened(), &[raw, &answers], tokenizer_len);
        run(Kernel::Draw, edited_tasks.len(), edited_tasks.as_flattened(), &[&edited, &answers], tokenizer_len);
        run(Kernel::Score, score_tasks.len(), score_tasks.as_flattened(), &[raw, &answers, &scores], logits.columns);
        let slots = first_slot..first_slot + queries.len();
        self.groups
            .push(Group { lengths, results: gpu.stream.request(&[(&answers, slots), (&scores, 0..score_words)]) });
    }

    pub fn end_step(&mut self, step: Submitted) -> PendingAnswers {
        if !self.groups.is_empty() {
            self.first_slot = self.first_earlier_slot();
        }
        PendingAnswers { groups: std::mem::take(&mut self.groups), step }
    }
}

/// Returns the task of the `edit` kernel for a row, or `None` if the row has no mask, bias or penalty.
fn edit_task(stream: &mut Stream, row: usize, recipe: &Recipe, vocab_size: usize) -> Option<[usize; 5]> {
    let Recipe { edits, mask, .. } = recipe;
    if edits.is_empty() && mask.is_none() {
        return None;
    }
    let is_awaited = |edit: &Edit| (edit.id.wrapping_sub(FIRST_ANSWER) as usize) < MAX_ANSWERS;
    assert!(edits.iter().all(|edit| (edit.id as usize) < vocab_size || is_awaited(edit)));
    let words = |&Edit { id, bias, repetition, penalty, penalty_if_awaited }: &Edit| {
        [id as usize, word(bias), word(repetition), word(penalty), word(penalty_if_awaited)]
    };
    let mask = mask.as_deref().unwrap_or_default();
    let mask_start = stream.add_table(mask.iter().map(|&word| word as usize));
    Some([row, mask_start, mask.len(), stream.add_table(edits.iter().flat_map(words)), edits.len()])
}

impl PendingAnswers {
    pub fn wait(self, stream: &mut Stream) -> io::Result<Vec<Answer>> {
        stream.wait(&self.step)?;
        let mut answers = Vec::new();
        for Group { lengths, results } in self.groups {
            let words = stream.take(results)?;
            let (ids, mut scores) = words.split_at(lengths.len());
            answers.extend(ids.iter().zip(lengths).map(|(&id, lengths)| {
                let own = lengths.and_then(|lengths| Some(logprobs(scores.split_off(..lengths.words())?, lengths.top)));
                if id == NO_TOKEN { Err(NotFinite) } else { Ok(Token { id, logprobs: own }) }
            }));
        }
        Ok(answers)
    }
}

/// Computes the logprobs of one query from the words that `score` has written for it.
fn logprobs(words: &[u32], top: usize) -> Logprobs {
    let [own, max, sum] = [0, 1, 2].map(|index| f32::from_bits(words[index]));
    let pairs = |words: &[u32]| words.as_chunks().0.iter().map(|&[id, bits]| (id, f32::from_bits(bits))).collect();
    let (top, named) = words[SCORE_HEAD_WORDS..].split_at(2 * top);
    RawLogprobs { max, sum, top: pairs(top), named: pairs(named) }.of_token(own, words[3])
}
