//! The bytes that carry a prompt's cache contents from a prefill worker to a decode worker.
//!
//! A transfer is a *stripe* for each block of the prompt that the receiver lacks: that block of every table, one after
//! the other. If the model has states, the state at the end of the last block follows. The receiver computes the tokens
//! after that block, of which there is at least one, since it needs their logits. Whoever carries the bytes may cut
//! them into pieces anywhere.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Bytes, BytesMut};

use crate::Capacity;

/// Returns the indices of the blocks that are transferred for `len` tokens, if the receiver has those before `start`.
pub(crate) fn transferred_blocks(block_size: usize, start: usize, len: usize) -> Range<usize> {
    start / block_size..len.saturating_sub(1) / block_size
}

/// Counts the bytes of one transfer, so that whoever carries them needs to know nothing of their layout.
#[derive(Debug)]
pub struct TransferMeter {
    block_size: usize,
    stripe_bytes: usize,
    stripes: usize,
    total_bytes: usize,
    passed_bytes: usize,
}

impl TransferMeter {
    /// Starts on the transfer for a prompt of `len` tokens, of which the receiver has those before `start`.
    pub fn new(capacity: &Capacity, start: usize, len: usize) -> Self {
        let stripes = transferred_blocks(capacity.block_size, start, len).len();
        let total_bytes = stripes * capacity.stripe_bytes() + if stripes > 0 { capacity.state_bytes } else { 0 };
        let stripe_bytes = capacity.stripe_bytes().max(1);
        Self { block_size: capacity.block_size, stripe_bytes, stripes, total_bytes, passed_bytes: 0 }
    }

    pub fn bytes_left(&self) -> usize {
        self.total_bytes.saturating_sub(self.passed_bytes)
    }

    /// Rounds `bytes` to a whole number of stripes, so that the receiver can use pieces of that size without copying.
    pub fn piece_bytes(&self, bytes: usize) -> usize {
        (bytes / self.stripe_bytes).max(1) * self.stripe_bytes
    }

    /// Counts a piece, and returns the number of tokens whose keys and values it completes.
    pub fn count(&mut self, bytes: usize) -> usize {
        let tokens = |bytes: usize| (bytes / self.stripe_bytes).min(self.stripes) * self.block_size;
        let completed = tokens(self.passed_bytes + bytes) - tokens(self.passed_bytes);
        self.passed_bytes += bytes;
        completed
    }
}

/// Gathers the pieces of a transfer into its parts, which are the stripes and then perhaps the state.
#[derive(Debug, Default)]
pub(crate) struct Inbox {
    /// The sizes of the parts that are not yet complete.
    expected: VecDeque<usize>,
    partial: BytesMut,
    /// The complete parts that no step has written yet.
    pub parts: VecDeque<Bytes>,
    /// Whether the sender has said that nothing more will come.
    pub is_closed: bool,
}

impl Inbox {
    pub fn new(capacity: &Capacity, stripes: usize) -> Self {
        let state = (capacity.states > 0).then_some(capacity.state_bytes);
        Self {
            expected: std::iter::repeat_n(capacity.stripe_bytes(), stripes).chain(state).collect(),
            ..Self::default()
        }
    }

    /// Takes in the next piece. Bytes beyond the end of the transfer are ignored.
    pub fn receive(&mut self, mut piece: Bytes) {
        while let Some(&len) = self.expected.front() {
            let mut part = piece.split_to(piece.len().min(len - self.partial.len()));
            if part.len() < len {
                self.partial.extend_from_slice(&part);
                if self.partial.len() < len {
                    return;
                }
                part = std::mem::take(&mut self.partial).freeze();
            }
            self.parts.push_back(part);
            self.expected.pop_front();
        }
    }
}
