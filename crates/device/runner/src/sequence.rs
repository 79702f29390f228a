//! Runs one sequence without a scheduler, for callers that want all its logits, such as `flowrig perplexity`.

use std::io;

use flowrig_device::{Answer, single_span};
use flowrig_step::{Preceding, Query, Span};

use crate::runner::Runner;

/// A model whose cache holds a single sequence.
pub struct SingleSequence {
    runner: Runner,
    len: usize,
    preceding: Preceding,
}

impl SingleSequence {
    pub fn new(runner: Runner) -> Self {
        Self { runner, len: 0, preceding: Preceding::default() }
    }

    pub fn max_len(&self) -> usize {
        let capacity = &self.runner.capacity;
        capacity.blocks / capacity.windows.len() * capacity.block_size
    }

    /// Forgets the sequence so far, and begins a new one with `tokens`.
    pub fn start(&mut self, tokens: &[u32]) -> io::Result<()> {
        self.len = 0;
        self.preceding = Preceding::default();
        for tokens in tokens.chunks(self.runner.capacity.max_step_tokens) {
            self.forward(tokens)?;
            let submission = self.runner.head(&[], &mut |_, _, _| Ok(()))?;
            self.runner.executable.wait(submission)?;
        }
        Ok(())
    }

    /// Appends `tokens`, and returns the logits that follow each of them, one row after the other.
    pub fn predict(&mut self, tokens: &[u32]) -> io::Result<Vec<f32>> {
        let mut logits = Vec::with_capacity(tokens.len() * self.runner.capacity.vocab_size);
        for tokens in tokens.chunks(self.runner.executable.limits().head_rows) {
            self.forward(tokens)?;
            self.runner.head(&Vec::from_iter(0..tokens.len()), &mut |executable, buffer, rows| {
                executable.read_rows(buffer, 0..rows.len()).map(|values| logits.extend(values))
            })?;
        }
        Ok(logits)
    }

    /// Appends `tokens` in one step, and has the device answer `queries` about them.
    pub fn sample(&mut self, tokens: &[u32], queries: &[Query]) -> io::Result<Vec<Answer>> {
        let rows = Vec::from_iter(queries.iter().map(|query| query.position - 1 - self.len));
        let tokenizer_len = self.runner.tokenizer_len;
        self.forward(tokens)?;
        let submission = self.runner.head(&rows, &mut |executable, logits, asked| {
            executable.sample(logits, &Vec::from_iter(&queries[asked]), tokenizer_len);
            Ok(())
        })?;
        self.runner.executable.wait(submission)
    }

    fn forward(&mut self, tokens: &[u32]) -> io::Result<()> {
        assert!(self.len + tokens.len() <= self.max_len());
        let span = single_span(&self.runner.program, self.runner.capacity.block_size, self.len, tokens);
        let span = Span { preceding: self.preceding, ..span };
        self.len += tokens.len();
        self.preceding = self.preceding.then(tokens);
        self.runner.forward(&[span])
    }
}
