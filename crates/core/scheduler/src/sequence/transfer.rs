//! Split serving for one sequence, which imports its cache contents from another worker or exports them to one. They
//! travel in *stripes*: a stripe is the block with the same index in each block table (see [`crate::transfer`]).

use std::ops::Range;

use super::{Caches, Sequence};
use crate::status::Transition;
use crate::transfer::{Inbox, TransferMeter, transferred_blocks};
use crate::{CacheEntry, Capacity, Export, Import, Transfer};

/// The progress of an export, which outlasts a preemption.
pub(super) struct Outbound {
    /// The indices of the blocks that no step has been asked to read yet.
    pub blocks: Range<usize>,
    delivered: TransferMeter,
}

impl Outbound {
    pub fn new(transfer: Transfer, len: usize, capacity: &Capacity) -> Option<Self> {
        let Transfer::Export { start } = transfer else { return None };
        let blocks = transferred_blocks(capacity.block_size, start, len);
        Some(Self { blocks, delivered: TransferMeter::new(capacity, start, len) })
    }
}

impl Sequence {
    /// Returns the blocks to import if the first `cached` tokens are in the cache, or `None` if it computes them
    /// itself.
    fn blocks_to_import(&self, cached: usize) -> Option<Range<usize>> {
        let Transfer::Import { min_tokens } = self.request.transfer else { return None };
        let blocks = transferred_blocks(self.block_size(), cached, self.tokens.len());
        let is_worth_it = !blocks.is_empty() && self.tokens.len() - cached >= min_tokens;
        let only_generates = self.request.prompt_logprobs.is_none() && self.request.pooling.is_none();
        (is_worth_it && !self.has_started && only_generates).then_some(blocks)
    }

    /// Returns whether the sequence would import if nothing were cached.
    pub fn may_import(&self) -> bool {
        self.blocks_to_import(0).is_some()
    }

    /// Returns whether the sequence would import if it started now.
    pub fn would_import(&mut self, caches: &Caches) -> bool {
        let cached = self.cached_prefix(caches).blocks.len;
        self.blocks_to_import(cached).is_some()
    }

    /// Begins an import for a sequence that has just started, if one is worthwhile. Returns whether the sequence now
    /// waits for the cache contents from `computed` on.
    pub fn begin_import(&mut self, capacity: &Capacity) -> bool {
        let Some(blocks) = self.blocks_to_import(self.computed) else { return false };
        self.status.change(Transition::BeginImport(Inbox::new(capacity, blocks.len()).into()));
        true
    }

    pub fn is_importing(&self) -> bool {
        self.status.inbox().is_some()
    }

    pub fn is_exporting(&self) -> bool {
        self.outbound.is_some()
    }

    /// Returns whether the sequence can do nothing until more of its import arrives.
    pub fn awaits_import(&self) -> bool {
        self.status.inbox().is_some_and(|inbox| inbox.parts.is_empty() && !inbox.is_closed)
            && self.missing_blocks() == 0
    }

    /// Returns whether the rest of the sequence's import will never come.
    pub fn has_failed_import(&self) -> bool {
        self.status.inbox().is_some_and(|inbox| inbox.parts.is_empty() && inbox.is_closed)
    }

    /// Returns whether blocks have been imported, but not the state that belongs to their end.
    pub fn lacks_state(&self) -> bool {
        self.states.as_ref().is_some_and(|states| states.end() != self.computed)
    }

    /// Plans the writing of at most `max_stripes` stripes, and of the state after the last. Returns how many there are.
    pub fn import(&mut self, max_stripes: usize, caches: &mut Caches, imports: &mut Vec<Import>) -> usize {
        let missing = transferred_blocks(self.block_size(), self.computed, self.tokens.len());
        let Some(inbox) = self.status.inbox_mut() else { return 0 };
        let count = max_stripes.min(inbox.parts.len()).min(missing.len());
        for (index, mut stripe) in missing.clone().zip(inbox.parts.drain(..count)) {
            let block_bytes = stripe.len() / self.tables.stripe(index).count();
            let import = |block| Import { entry: CacheEntry::Block(block), bytes: stripe.split_to(block_bytes) };
            imports.extend(self.tables.stripe(index).map(import));
        }
        let state = if count == missing.len() { inbox.parts.pop_front() } else { None };
        self.mark_computed((missing.start + count) * self.block_size(), &mut caches.blocks);
        if let Some((bytes, states)) = state.zip(self.states.as_mut()) {
            // The state is a snapshot too, so that the other choices of this prompt need not import it again.
            let snapshot = self.prefix_caching.then(|| (self.computed, self.hashes.of(&self.tokens, missing.end)));
            states.release(&mut caches.states);
            states.start_from(None, &mut caches.states);
            let slot = states.advance(self.computed, snapshot.as_slice(), &mut caches.states).writes[0].slot;
            imports.push(Import { entry: CacheEntry::State(slot), bytes });
        }
        if count == missing.len() && !self.lacks_state() {
            self.status.change(Transition::EndImport);
        }
        count
    }

    /// Returns whether the sequence has tokens to compute now. An exporter first hands over the blocks that it has,
    /// since a sliding window would let go of them.
    pub fn may_compute(&self) -> bool {
        match &self.outbound {
            Some(Outbound { blocks, .. }) => !blocks.is_empty() && self.computed / self.block_size() <= blocks.start,
            None => self.uncomputed() > 0 && !self.is_importing(),
        }
    }

    /// Plans the reading of at most `max_stripes` of the stripes that exist after this step, and of the state after the
    /// last.
    pub fn export(&mut self, max_stripes: usize) -> Option<Export> {
        let left = &mut self.outbound.as_mut()?.blocks;
        let blocks = left.start..left.end.min(self.computed / self.hashes.block_size).min(left.start + max_stripes);
        if blocks.is_empty() {
            return None;
        }
        left.start = blocks.end;
        let state = if blocks.end == left.end { self.latest_state() } else { None };
        let blocks = blocks.flat_map(|index| self.tables.stripe(index)).map(CacheEntry::Block);
        Some(Export { request: self.ticket.id, entries: blocks.chain(state.map(CacheEntry::State)).collect() })
    }

    pub fn count_delivered(&mut self, bytes: usize) {
        self.outbound.iter_mut().for_each(|outbound| _ = outbound.delivered.count(bytes));
    }

    /// Returns whether the export is complete, or `None` if the sequence does not export.
    pub fn has_delivered_all(&self) -> Option<bool> {
        self.outbound.as_ref().map(|outbound| outbound.delivered.bytes_left() == 0)
    }
}
