//! A sequence whose KV comes from another worker, or is meant for one.
//!
//! KV moves in rows: a row is the same full block of every table. The tokens after the last row, of which there is at
//! least one, are computed where the reply is drawn.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Sequence;
use crate::blocks::BlockPool;
use crate::{CacheEntry, Export, Import, Transfer};

pub(super) enum Moving {
    Nothing,
    /// It has not started, so what the cache lacks is not yet known.
    MayImport {
        min_tokens: usize,
    },
    Importing {
        arrived: VecDeque<Bytes>,
        is_over: bool,
    },
    /// Rows from the start of the sequence.
    Exporting {
        planned: usize,
        delivered: usize,
    },
}

impl Moving {
    pub fn new(transfer: Transfer, block_size: usize) -> Self {
        match transfer {
            Transfer::None => Self::Nothing,
            Transfer::Import { min_tokens } => Self::MayImport { min_tokens },
            Transfer::Export { start } => {
                Self::Exporting { planned: start / block_size, delivered: start / block_size }
            }
        }
    }
}

impl Sequence {
    fn movable_rows(&self) -> usize {
        (self.tokens.len() - 1) / self.hashes.block_size
    }

    fn computed_rows(&self) -> usize {
        (self.computed / self.hashes.block_size).min(self.movable_rows())
    }

    pub fn may_import(&self) -> bool {
        matches!(self.moving, Moving::MayImport { .. })
    }

    fn imports_from(&self, start: usize) -> bool {
        let Moving::MayImport { min_tokens } = self.moving else { return false };
        let lacks_rows = start / self.hashes.block_size < self.movable_rows();
        lacks_rows && self.tokens.len() - start >= min_tokens && self.prompt_logprobs.is_none()
    }

    /// If it were started now.
    pub fn would_import(&mut self, pool: &BlockPool) -> bool {
        let start = self.cached_prefix(pool).len;
        self.imports_from(start)
    }

    /// Follows its start. Returns whether it now waits for the rows from `computed` on.
    pub fn begin_import(&mut self) -> bool {
        if self.imports_from(self.computed) {
            self.moving = Moving::Importing { arrived: VecDeque::new(), is_over: false };
        } else if self.may_import() {
            self.moving = Moving::Nothing;
        }
        self.is_importing()
    }

    pub fn is_importing(&self) -> bool {
        matches!(self.moving, Moving::Importing { .. })
    }

    /// Whether it can do nothing until more rows arrive.
    pub fn awaits_rows(&self) -> bool {
        let is_starved = matches!(&self.moving, Moving::Importing { arrived, is_over: false } if arrived.is_empty());
        is_starved && self.missing_blocks() == 0
    }

    /// `None` says that no more rows will come.
    pub fn receive(&mut self, rows: Option<impl Iterator<Item = Bytes>>) {
        if let Moving::Importing { arrived, is_over } = &mut self.moving {
            *is_over |= rows.is_none();
            arrived.extend(rows.into_iter().flatten());
        }
    }

    /// Whether the rows that it still lacks will never come. It then computes them itself.
    pub fn gives_up_import(&mut self) -> bool {
        let gives_up = matches!(&self.moving, Moving::Importing { arrived, is_over: true } if arrived.is_empty());
        if gives_up {
            self.moving = Moving::Nothing;
        }
        gives_up
    }

    /// Takes the missing blocks, and plans the writing of at most `most` rows. Returns how many those are.
    pub fn import(&mut self, most: usize, pool: &mut BlockPool, imports: &mut Vec<Import>) -> usize {
        self.tables.take_missing(self.computed, self.tokens.len(), pool);
        let (first, end) = (self.computed_rows(), self.movable_rows());
        let Moving::Importing { arrived, .. } = &mut self.moving else { return 0 };
        let count = most.min(arrived.len()).min(end - first);
        for (row, mut bytes) in (first..).zip(arrived.drain(..count)) {
            let len = bytes.len() / self.tables.row(row).count();
            imports.extend(
                self.tables
                    .row(row)
                    .map(|block| Import { entry: CacheEntry::Block(block), bytes: bytes.split_to(len) }),
            );
        }
        self.count_as_computed((first + count) * self.hashes.block_size, pool);
        if first + count == end {
            self.moving = Moving::Nothing;
        }
        count
    }

    /// An exporter first hands over what it has, since a window would let go of that.
    pub fn may_compute(&self) -> bool {
        match self.moving {
            Moving::Importing { .. } => false,
            Moving::Exporting { planned, .. } => (self.computed_rows()..self.movable_rows()).contains(&planned),
            Moving::Nothing | Moving::MayImport { .. } => self.uncomputed() > 0,
        }
    }

    /// Behind a window, a cached prefix has gaps, so the rows that are still to be exported must be computed.
    pub(super) fn reusable_rows(&self) -> usize {
        match self.moving {
            Moving::Exporting { planned, .. } if self.tables.has_window() => planned,
            _ => usize::MAX,
        }
    }

    /// Plans the reading of at most `most` of the rows that will be there after this step.
    pub fn export(&mut self, most: usize) -> Option<Export> {
        let Moving::Exporting { planned, delivered } = self.moving else { return None };
        let rows = planned..self.computed_rows().min(planned + most);
        (!rows.is_empty()).then(|| {
            self.moving = Moving::Exporting { planned: rows.end, delivered };
            Export {
                request: self.ticket.id,
                entries: rows.flat_map(|row| self.tables.row(row)).map(CacheEntry::Block).collect(),
            }
        })
    }

    pub fn deliver(&mut self, rows: usize) {
        if let Moving::Exporting { delivered, .. } = &mut self.moving {
            *delivered += rows;
        }
    }

    /// `None` unless it exports.
    pub fn has_delivered_all(&self) -> Option<bool> {
        let Moving::Exporting { delivered, .. } = self.moving else { return None };
        Some(delivered >= self.movable_rows())
    }
}
