//! From logits to tokens, on the GPU: edit, draw, score. Only the tokens and the logprobs that were asked for come back.

use std::io;

use flowrig_model::sampling::{Edit, RawLogprobs, Recipe};
use flowrig_scheduler::{Logprobs, NotFinite, Query, Token, Want};

use crate::kernel::{Kernel, word};
use crate::matrix::MAX_WORKGROUPS;
use crate::scratch::Use;
use crate::stream::{Cost, Readback, Submission};
use crate::{Gpu, Matrix};

/// In place of a token: on the way back that the row has a fault, and on the way there that it is drawn.
const NO_TOKEN: u32 = u32::MAX;
const SCORE_HEAD_WORDS: usize = 4;
/// Rows are scored in groups of at most this many words, since whole vocabularies of logprobs would not fit a buffer.
const MAX_SCORE_WORDS: usize = 1 << 20;

/// How many pairs of an id and a logit come back for one query.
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

/// The queries of some rows of logits.
pub(crate) struct Asked {
    lengths: Vec<Option<Lengths>>,
    /// The tokens, and then the scores.
    words: Readback,
}

pub struct Ended {
    asked: Vec<Asked>,
    submission: Submission,
}

impl Gpu {
    pub(crate) fn ask(&mut self, logits: &Matrix, queries: &[&Query], drawable: usize) {
        let mut first_row = 0;
        let mut words = 0;
        for (row, query) in queries.iter().enumerate() {
            let own = Lengths::of(query, logits.columns).map_or(0, Lengths::words);
            if words > 0 && words + own > MAX_SCORE_WORDS {
                self.ask_rows(logits, first_row, &queries[first_row..row], drawable);
                (first_row, words) = (row, 0);
            }
            words += own;
        }
        self.ask_rows(logits, first_row, &queries[first_row..], drawable);
    }

    fn ask_rows(&mut self, logits: &Matrix, first_row: usize, queries: &[&Query], drawable: usize) {
        let first_slot: usize = self.asked.iter().map(|asked| asked.lengths.len()).sum();
        let end_row = first_row + queries.len();
        assert!(end_row <= logits.rows && first_slot + queries.len() <= MAX_WORKGROUPS && drawable <= logits.columns);
        let lengths = Vec::from_iter(queries.iter().map(|query| Lengths::of(query, logits.columns)));
        let (mut edits, mut plain_draws, mut edited_draws, mut scores) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut score_words, mut unasked) = (0, Vec::new());
        for (index, (query, lengths)) in queries.iter().zip(&lengths).enumerate() {
            let (row, slot, mut given) = (first_row + index, first_slot + index, NO_TOKEN);
            match &query.want {
                Want::Score(id) => given = *id,
                Want::Sample(draw) => {
                    let recipe = Recipe::new(draw, query.position, drawable);
                    let edit = self.edit_task(row, &recipe, logits.columns);
                    let Recipe { inverse_temperature, max_gap, top_k, top_p, uniform, .. } = recipe;
                    let draws = if edit.is_some() { &mut edited_draws } else { &mut plain_draws };
                    draws.push([
                        row,
                        slot,
                        word(inverse_temperature),
                        word(max_gap),
                        top_k,
                        word(top_p),
                        word(uniform),
                    ]);
                    edits.extend(edit);
                }
            }
            if let Some(lengths) = lengths {
                let named_ids = self.stream.table(query.logprob_ids().iter().map(|&id| id as usize));
                scores.push([row, slot, given as usize, lengths.top, score_words, named_ids, lengths.named]);
                score_words += lengths.words();
            } else if given != NO_TOKEN {
                unasked.push([row, slot, given as usize]);
            }
        }
        // A known token is still checked for a fault. Those scores land behind the ones that come back.
        scores.extend(unasked.into_iter().map(|[row, slot, given]| [row, slot, given, 0, score_words, 0, 0]));

        let (quads, raw) = (logits.stride() / 4, &logits.buffer);
        let [tokens, edited, scored] =
            [Use::TOKENS, Use::edited(end_row, logits.columns), Use::scores(score_words + SCORE_HEAD_WORDS)]
                .map(|need| self.scratch(need));
        self.run_tasks(Kernel::Edit, &edits, &[raw, &edited], [4 * quads, 0], logits);
        self.run_tasks(Kernel::Draw, &plain_draws, &[raw, &tokens], [quads, drawable], logits);
        self.run_tasks(Kernel::Draw, &edited_draws, &[&edited, &tokens], [quads, drawable], logits);
        self.run_tasks(Kernel::Score, &scores, &[raw, &tokens, &scored], [quads, logits.columns], logits);
        let words =
            self.stream.request(&[(&tokens, first_slot..first_slot + queries.len()), (&scored, 0..score_words)]);
        self.asked.push(Asked { lengths, words });
    }

    /// `None` if the draw takes the logits as they are.
    fn edit_task(&mut self, row: usize, Recipe { edits, mask, .. }: &Recipe, vocab_size: usize) -> Option<[usize; 5]> {
        if edits.is_empty() && mask.is_none() {
            return None;
        }
        assert!(edits.iter().all(|edit| (edit.id as usize) < vocab_size));
        let mask = mask.as_deref().unwrap_or_default();
        let words =
            |&Edit { id, bias, repetition, penalty }: &Edit| [id as usize, word(bias), word(repetition), word(penalty)];
        let mask_start = self.stream.table(mask.iter().map(|&word| word as usize));
        Some([row, mask_start, mask.len(), self.stream.table(edits.iter().flat_map(words)), edits.len()])
    }

    fn run_tasks<const N: usize>(
        &mut self,
        kernel: Kernel,
        tasks: &[[usize; N]],
        buffers: &[&wgpu::Buffer],
        sizes: [usize; 2],
        logits: &Matrix,
    ) {
        if !tasks.is_empty() {
            let (arguments, cost) = (
                [self.stream.table(tasks.concat()), sizes[0], sizes[1]],
                Cost::moving(4 * tasks.len() * logits.columns),
            );
            self.stream.dispatch(
                kernel,
                &[&[&self.stream.tables()], buffers].concat(),
                &arguments,
                [tasks.len(), 1, 1],
                cost,
            );
        }
    }

    pub(crate) fn end(&mut self) -> io::Result<Ended> {
        self.update_tallies()?;
        Ok(Ended { asked: std::mem::take(&mut self.asked), submission: self.stream.end_step()? })
    }

    pub(crate) fn answers(&mut self, Ended { asked, submission }: Ended) -> io::Result<Vec<Result<Token, NotFinite>>> {
        self.stream.wait(&submission)?;
        let mut answers = Vec::new();
        for Asked { lengths, words } in asked {
            let words = self.stream.take(words)?;
            let (ids, mut scores) = words.split_at(lengths.len());
            answers.extend(ids.iter().zip(lengths).map(|(&id, lengths)| {
                let own = lengths.and_then(|lengths| Some(logprobs(scores.split_off(..lengths.words())?, lengths.top)));
                if id == NO_TOKEN { Err(NotFinite) } else { Ok(Token { id, logprobs: own }) }
            }));
        }
        Ok(answers)
    }
}

/// From what the shader `score` has found.
fn logprobs(words: &[u32], top: usize) -> Logprobs {
    let [own, max, sum] = [0, 1, 2].map(|index| f32::from_bits(words[index]));
    let pairs = |words: &[u32]| words.as_chunks().0.iter().map(|&[id, bits]| (id, f32::from_bits(bits))).collect();
    let (top, named) = words[SCORE_HEAD_WORDS..].split_at(2 * top);
    RawLogprobs { max, sum, top: pairs(top), named: pairs(named) }.of_token(own, words[3])
}
