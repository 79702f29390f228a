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

/// The queries of one matrix of logits.
pub(crate) struct Asked {
    /// For each: how many alternatives come back with its logprobs, if it has any.
    tops: Vec<Option<usize>>,
    /// The tokens, and then the scores.
    words: Readback,
}

pub struct Ended {
    asked: Vec<Asked>,
    submission: Submission,
}

impl Gpu {
    pub(crate) fn ask(&mut self, logits: &Matrix, queries: &[&Query], drawable: usize) {
        let first_slot: usize = self.asked.iter().map(|asked| asked.tops.len()).sum();
        assert!(
            queries.len() <= logits.rows && first_slot + queries.len() <= MAX_WORKGROUPS && drawable <= logits.columns
        );
        let tops = Vec::from_iter(queries.iter().map(|query| query.logprobs.map(|top| top.min(logits.columns))));
        let (mut edits, mut plain_draws, mut edited_draws, mut scores) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut score_words, mut unasked) = (0, Vec::new());
        for (row, (query, top)) in queries.iter().zip(&tops).enumerate() {
            let (slot, mut given) = (first_slot + row, NO_TOKEN);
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
            if let Some(top) = *top {
                scores.push([row, slot, given as usize, top, score_words]);
                score_words += SCORE_HEAD_WORDS + 2 * top;
            } else if given != NO_TOKEN {
                unasked.push([row, slot, given as usize]);
            }
        }
        // A known token is still checked for a fault. Those scores land behind the ones that come back.
        scores.extend(unasked.into_iter().map(|[row, slot, given]| [row, slot, given, 0, score_words]));

        let (quads, raw) = (logits.stride() / 4, &logits.buffer);
        let [tokens, edited, scored] =
            [Use::TOKENS, Use::edited(queries.len(), logits.columns), Use::scores(score_words + SCORE_HEAD_WORDS)]
                .map(|need| self.scratch(need));
        self.run_tasks(Kernel::Edit, &edits, &[raw, &edited], [4 * quads, 0], logits);
        self.run_tasks(Kernel::Draw, &plain_draws, &[raw, &tokens], [quads, drawable], logits);
        self.run_tasks(Kernel::Draw, &edited_draws, &[&edited, &tokens], [quads, drawable], logits);
        self.run_tasks(Kernel::Score, &scores, &[raw, &tokens, &scored], [quads, logits.columns], logits);
        let words =
            self.stream.request(&[(&tokens, first_slot..first_slot + queries.len()), (&scored, 0..score_words)]);
        self.asked.push(Asked { tops, words });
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
        for Asked { tops, words } in asked {
            let words = self.stream.take(words)?;
            let (ids, mut scores) = words.split_at(tops.len());
            answers.extend(ids.iter().zip(tops).map(|(&id, top)| {
                let own = top.and_then(|top| scores.split_off(..SCORE_HEAD_WORDS + 2 * top));
                if id == NO_TOKEN { Err(NotFinite) } else { Ok(Token { id, logprobs: own.map(logprobs) }) }
            }));
        }
        Ok(answers)
    }
}

/// From what the shader `score` has found.
fn logprobs(words: &[u32]) -> Logprobs {
    let [own, max, sum] = [0, 1, 2].map(|index| f32::from_bits(words[index]));
    let top = words[SCORE_HEAD_WORDS..].as_chunks().0.iter().map(|&[id, bits]| (id, f32::from_bits(bits))).collect();
    RawLogprobs { max, sum, top }.of_token(own, words[3])
}
