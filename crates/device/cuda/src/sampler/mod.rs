//! Samples and scores tokens on the GPU, so that only the tokens and the logprobs that were asked for come back.
//!
//! Each token also stays in the *answers* buffer, where a step that runs ahead finds it for its embeddings and its
//! penalties. Only tables say which of its [`AnswerSlots`] are in use, so all their turns are the same graph.

mod kernels;
mod tasks;

use std::io;
use std::sync::Arc;

use flowrig_device::sampling::{ScoreLengths, read_answers, score_groups};
use flowrig_device::{Answer, AnswerSlots};
use flowrig_program::Program;
use flowrig_step::Query;

use self::kernels::{MAX_VOCAB_SIZE, SamplingKernels};
use self::tasks::{Addresses, Bounds, Tasks};
use crate::driver::{Address, Buffer, Event};
use crate::matrix::Matrix;
use crate::stream::{Readback, Stream};

const WORD_BYTES: usize = size_of::<u32>();
/// The size of the buffer of scores. A step that needs more copies them to the host between its kernels.
const SCORE_WORDS: usize = 1 << 20;

pub(crate) struct Sampler {
    kernels: SamplingKernels,
    answers: Buffer,
    slots: AnswerSlots,
    scores: Buffer,
    /// So many words of the scores have not been requested yet.
    score_words: usize,
    /// There is an entry for each query of the step so far.
    lengths: Vec<Option<ScoreLengths>>,
    requested_scores: Vec<Readback>,
}

/// A step that has been submitted, with its queries.
pub(crate) struct PendingAnswers {
    end: Arc<Event>,
    lengths: Vec<Option<ScoreLengths>>,
    tokens: Readback,
    scores: Vec<Readback>,
}

impl Sampler {
    /// Makes a sampler for steps with at most `max_answers` queries.
    pub fn new(stream: &mut Stream, program: &Program, max_answers: usize) -> io::Result<Self> {
        if program.vocab_size > MAX_VOCAB_SIZE {
            let size = program.vocab_size;
            let message =
                format!("the vocabulary has {size} tokens, but the CUDA device takes at most {MAX_VOCAB_SIZE}");
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        let slots = AnswerSlots::new(max_answers);
        Ok(Self {
            kernels: SamplingKernels::new(stream)?,
            answers: Buffer::zeroed(&stream.context, slots.total() * WORD_BYTES)?,
            slots,
            scores: Buffer::zeroed(&stream.context, SCORE_WORDS * WORD_BYTES)?,
            score_words: 0,
            lengths: Vec::new(),
            requested_scores: Vec::new(),
        })
    }

    /// Returns the address of the first of all answer slots.
    pub fn answers(&self) -> Address {
        self.answers.address
    }

    pub fn next_answer_id(&self) -> u32 {
        self.slots.id(self.lengths.len())
    }

    pub fn has_queries(&self) -> bool {
        !self.lengths.is_empty()
    }

    fn answer(&self, index: usize) -> Address {
        self.answers.address + (self.slots.slot(index) * WORD_BYTES) as Address
    }

    /// If the logits have columns for only some tokens, `token_ids` is the vector of their ids.
    pub fn sample(
        &mut self,
        stream: &mut Stream,
        logits: &Matrix,
        queries: &[&Query],
        tokenizer_len: usize,
        token_ids: Option<Address>,
    ) {
        let vocab_size = logits.columns;
        assert!(tokenizer_len <= vocab_size && vocab_size <= MAX_VOCAB_SIZE);
        assert!(self.lengths.len() + queries.len() <= self.slots.max_answers);
        let max_rows = SamplingKernels::max_rows(vocab_size);
        for group in score_groups(queries, vocab_size, SCORE_WORDS) {
            for (first_row, queries) in (group.start..).step_by(max_rows).zip(queries[group].chunks(max_rows)) {
                self.sample_group(stream, logits, first_row, queries, tokenizer_len, token_ids);
            }
        }
    }

    fn sample_group(
        &mut self,
        stream: &mut Stream,
        logits: &Matrix,
        first_row: usize,
        queries: &[&Query],
        tokenizer_len: usize,
        token_ids: Option<Address>,
    ) {
        let vocab_size = logits.columns;
        let words_of = |query| ScoreLengths::of(query, vocab_size).map_or(0, ScoreLengths::words);
        let words: usize = queries.iter().map(|query| words_of(query)).sum();
        if self.score_words + words > SCORE_WORDS {
            self.request_scores(stream);
        }
        // A query that is too large for the buffer by itself borrows room among the step's lists.
        let borrowed = (words > SCORE_WORDS).then(|| stream.list(&vec![0u32; words]));
        let mut scores = borrowed.unwrap_or(self.scores.address + (self.score_words * WORD_BYTES) as Address);

        let bounds = Bounds { vocab_size, tokenizer_len, slots: self.slots };
        let mut tasks = Tasks::new(queries.len(), bounds);
        for (index, query) in queries.iter().enumerate() {
            let answer = self.answer(self.lengths.len());
            tasks.add(stream, index, query, &Addresses { logits: logits.row(first_row + index), answer, scores });
            self.lengths.push(ScoreLengths::of(query, vocab_size));
            scores += (words_of(query) * WORD_BYTES) as Address;
        }
        self.kernels.launch(stream, &tasks, self.answers.address, token_ids);
        match borrowed {
            Some(start) => self.requested_scores.push(stream.request(start, words * WORD_BYTES)),
            None => self.score_words += words,
        }
    }

    fn request_scores(&mut self, stream: &mut Stream) {
        let bytes = std::mem::take(&mut self.score_words) * WORD_BYTES;
        self.requested_scores.push(stream.request(self.scores.address, bytes));
    }

    /// Asks for the step's results, and ends the stream's step.
    pub fn end_step(&mut self, stream: &mut Stream) -> io::Result<PendingAnswers> {
        let lengths = std::mem::take(&mut self.lengths);
        let tokens = stream.request(self.answer(0), lengths.len() * WORD_BYTES);
        self.request_scores(stream);
        if !lengths.is_empty() {
            self.slots.end_turn();
        }
        let scores = std::mem::take(&mut self.requested_scores);
        Ok(PendingAnswers { end: stream.end_step()?, lengths, tokens, scores })
    }
}

impl PendingAnswers {
    pub fn wait(self) -> io::Result<Vec<Answer>> {
        self.end.wait()?;
        let scores = Vec::from_iter(self.scores.iter().flat_map(Readback::values::<u32>));
        Ok(read_answers(&self.tokens.values(), &self.lengths, &scores).collect())
    }
}
