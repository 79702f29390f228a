//! Keeps the checksums of what loading has read from a file, so that the model's digest need not read it all again.
//!
//! The CRC of a tensor follows from those of its pieces, so it is the same however the tensor was read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Shorter reads are not worth an entry.
const MIN_BYTES: usize = 16 << 10;
/// What is missing is read in pieces of this size, which stay in the CPU's cache until they are checksummed.
const MAX_MISSING_BYTES: u64 = 256 << 10;

/// A stretch of a file.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub start: u64,
    pub len: u64,
    /// This is `None` if the piece has yet to be read.
    pub crc: Option<u32>,
}

/// The pieces that have been read, by their starts. They may overlap.
#[derive(Default)]
pub(crate) struct Checksums(Mutex<BTreeMap<u64, Piece>>);

impl Checksums {
    fn known(&self) -> MutexGuard<'_, BTreeMap<u64, Piece>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note(&self, start: u64, bytes: &[u8]) {
        if bytes.len() >= MIN_BYTES {
            let piece = Piece { start, len: bytes.len() as u64, crc: Some(crc32fast::hash(bytes)) };
            self.known().insert(start, piece);
        }
    }

    /// Cuts a range of the file into pieces that follow each other, and takes known ones where they fit.
    pub fn pieces(&self, Range { mut start, end }: Range<u64>) -> Vec<Piece> {
        let known = self.known();
        let mut pieces = Vec::new();
        while start < end {
            let next = known.range(start..end).map(|(_, &piece)| piece).find(|piece| piece.start + piece.len <= end);
            let missing = next.map_or(end, |next| next.start) - start;
            let unread = Piece { start, len: missing.min(MAX_MISSING_BYTES), crc: None };
            let piece = next.filter(|_| missing == 0).unwrap_or(unread);
            start += piece.len;
            pieces.push(piece);
        }
        pieces
    }
}
