//! Runs one sequence without a scheduler, for those who want all its logits.

use std::io;

use flowrig_scheduler::{BlockId, BlockTable, RequestId, Span};

use crate::{Decoder, Device};

/// A model whose cache holds a single sequence.
pub trait Alone {
    fn max_len(&self) -> usize;

    /// Makes `tokens` the sequence from position `start` on.
    fn extend(&mut self, start: usize, tokens: &[u32]) -> io::Result<()>;

    /// As `extend`, and returns the logits that follow each token, one row after the other.
    fn predict(&mut self, start: usize, tokens: &[u32]) -> io::Result<Vec<f32>>;
}

impl<D: Device> Alone for Decoder<D> {
    fn max_len(&self) -> usize {
        self.capacity.blocks / self.capacity.windows.len() * self.capacity.block_size
    }

    fn extend(&mut self, start: usize, tokens: &[u32]) -> io::Result<()> {
        let step = self.capacity.max_step_tokens;
        for (start, tokens) in (start..).step_by(step).zip(tokens.chunks(step)) {
            self.forward(&[self.span(start, tokens)])?;
            let ended = self.conclude(&[], &mut |_, _, _| Ok(()))?;
            self.device.wait(ended)?;
        }
        Ok(())
    }

    fn predict(&mut self, start: usize, tokens: &[u32]) -> io::Result<Vec<f32>> {
        let mut logits = Vec::with_capacity(tokens.len() * self.capacity.vocab_size);
        for (start, tokens) in (start..).step_by(self.logit_rows).zip(tokens.chunks(self.logit_rows)) {
            self.forward(&[self.span(start, tokens)])?;
            self.conclude(&Vec::from_iter(0..tokens.len()), &mut |device, rows, asked| {
                device.read(rows, 0..asked.len()).map(|values| logits.extend(values))
            })?;
        }
        Ok(logits)
    }
}

impl<D: Device> Decoder<D> {
    /// The tables take the cache's blocks in turn.
    fn span(&self, start: usize, tokens: &[u32]) -> Span {
        assert!(start + tokens.len() <= self.max_len());
        let (tables, blocks) = (self.capacity.windows.len(), (start + tokens.len()).div_ceil(self.capacity.block_size));
        let table = |table| BlockTable {
            first: 0,
            blocks: (0..blocks).map(|block| (block * tables + table) as BlockId).collect(),
        };
        let tables = (0..tables).map(table).collect();
        Span { request: RequestId(0), start, tokens: tokens.to_vec(), tables, queries: Vec::new() }
    }
}
