//! Reads the results of a device that samples in its own memory: a token for each query, and *scores* for each query
//! that asks for logprobs.
//!
//! A query's scores are words. They start with the token's logit, the largest logit, the sum of all softmax weights
//! and the number of likelier tokens. Then come pairs of an id and a logit: first the likeliest tokens, in no order,
//! and then those that the query names.

use std::ops::Range;

use flowrig_step::{Logprobs, NotFinite, Query, Token};

use super::RawLogprobs;
use crate::Answer;

/// In place of a token, this means that the logits were not finite.
pub const NO_TOKEN: u32 = u32::MAX;

/// How many pairs a query's scores have: of the likeliest tokens, and of those that it names.
#[derive(Clone, Copy)]
pub struct ScoreLengths {
    pub top: usize,
    pub named: usize,
}

impl ScoreLengths {
    /// So many words come before the pairs.
    pub const HEAD_WORDS: usize = 4;

    /// Returns `None` if the query asks for no logprobs.
    pub fn of(query: &Query, vocab_size: usize) -> Option<Self> {
        query.logprobs.map(|top| Self { top: top.min(vocab_size), named: query.logprob_ids().len() })
    }

    pub fn words(self) -> usize {
        Self::HEAD_WORDS + 2 * (self.top + self.named)
    }

    fn logprobs(self, words: &[u32]) -> Logprobs {
        let [own, max, sum] = [0, 1, 2].map(|index| f32::from_bits(words[index]));
        let pairs = |words: &[u32]| words.as_chunks().0.iter().map(|&[id, bits]| (id, f32::from_bits(bits))).collect();
        let (top, named) = words[Self::HEAD_WORDS..].split_at(2 * self.top);
        RawLogprobs { max, sum, top: pairs(top), named: pairs(named) }.of_token(own, words[3])
    }
}

/// Cuts queries into groups whose scores take at most `max_words`, unless a single query needs more. Whole
/// vocabularies of logprobs for all rows of a step would not fit a device.
pub fn score_groups(queries: &[&Query], vocab_size: usize, max_words: usize) -> Vec<Range<usize>> {
    let mut groups = Vec::new();
    let mut start = 0;
    let mut words = 0;
    for (index, query) in queries.iter().enumerate() {
        let own = ScoreLengths::of(query, vocab_size).map_or(0, ScoreLengths::words);
        if words > 0 && words + own > max_words {
            groups.push(start..index);
            start = index;
            words = 0;
        }
        words += own;
    }
    groups.push(start..queries.len());
    groups
}

/// Returns the answers to some queries, whose `scores` lie one after the other.
pub fn read_answers(
    tokens: &[u32],
    lengths: &[Option<ScoreLengths>],
    mut scores: &[u32],
) -> impl Iterator<Item = Answer> {
    tokens.iter().zip(lengths).map(move |(&id, lengths)| {
        let logprobs = lengths.and_then(|lengths| Some(lengths.logprobs(scores.split_off(..lengths.words())?)));
        if id == NO_TOKEN { Err(NotFinite) } else { Ok(Token { id, logprobs }) }
    })
}

/// Replaces the column that each of `answers` has sampled by its entry of `token_ids`, on the host.
pub fn name_tokens(answers: &mut [Answer], token_ids: &[f32]) {
    answers.iter_mut().flatten().for_each(|token| token.id = token_ids[token.id as usize] as u32);
}
