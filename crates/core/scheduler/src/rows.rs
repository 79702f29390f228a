//! The rows that the image encoder has made, which stay on the host for later spans and requests, and the crop that it
//! is working on.
//!
//! No sequence holds an entry. Whoever makes room says which entries to spare, so pausing, preempting and cancelling
//! need no bookkeeping here.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use crate::pool::PrefixHash;
use crate::{Crop, CropHash, Encoding, ImageEncoder};

/// The rows take at most this much memory, unless a single crop needs more.
const DEFAULT_MAX_BYTES: usize = 512 << 20;

/// The hash of a request's cache salt, and that of a crop.
pub(crate) type RowsName = (PrefixHash, CropHash);

struct Entry {
    /// This is `None` until the outcome of the crop's last piece has come.
    rows: Option<Arc<[f32]>>,
    bytes: usize,
    used_at: u64,
}

/// The crop that the encoder has begun, and how much of it has been planned.
struct Progress {
    name: RowsName,
    crop: Arc<Crop>,
    done: usize,
    cost: usize,
}

pub(crate) struct RowCache {
    encoder: Option<ImageEncoder>,
    pub max_bytes: usize,
    bytes: usize,
    entries: HashMap<RowsName, Entry>,
    /// The entries that have their rows, in the order of eviction.
    by_use: BTreeMap<u64, RowsName>,
    uses: u64,
    progress: Option<Progress>,
    /// The crops whose last pieces are in steps in flight, the oldest first.
    arriving: VecDeque<RowsName>,
}

impl RowCache {
    pub fn new(encoder: Option<ImageEncoder>) -> Self {
        Self {
            encoder,
            max_bytes: DEFAULT_MAX_BYTES,
            bytes: 0,
            entries: HashMap::new(),
            by_use: BTreeMap::new(),
            uses: 0,
            progress: None,
            arriving: VecDeque::new(),
        }
    }

    pub fn has_rows(&self, name: &RowsName) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.rows.is_some())
    }

    /// Returns whether the crop's rows are here, or will come without any further piece.
    pub fn is_planned(&self, name: &RowsName) -> bool {
        self.entries.contains_key(name) && self.in_progress() != Some(*name)
    }

    pub fn in_progress(&self) -> Option<RowsName> {
        self.progress.as_ref().map(|progress| progress.name)
    }

    /// Returns rows that are here, and makes them the last to be evicted.
    pub fn take(&mut self, name: RowsName) -> Arc<[f32]> {
        let entry = self.entries.get_mut(&name).expect("a span ends before a crop without rows");
        self.uses += 1;
        self.by_use.remove(&std::mem::replace(&mut entry.used_at, self.uses));
        self.by_use.insert(self.uses, name);
        Arc::clone(entry.rows.as_ref().expect("a span ends before a crop without rows"))
    }

    /// Makes this the crop in progress in place of any other, if there is room once the rows that are not `spared` have
    /// been evicted.
    pub fn try_begin(&mut self, name: RowsName, crop: &Arc<Crop>, spared: &HashSet<RowsName>) -> bool {
        let Some(encoder) = self.encoder else { return false };
        let bytes = crop.grid.tokens() * encoder.row_len * size_of::<f32>();
        let allowed = self.max_bytes.saturating_sub(bytes);
        let mut evicted = Vec::new();
        let mut left = self.bytes;
        for other in self.in_progress().iter().chain(self.by_use.values().filter(|other| !spared.contains(*other))) {
            if left <= allowed && self.in_progress() != Some(*other) {
                break;
            }
            left -= self.entries[other].bytes;
            evicted.push(*other);
        }
        if left > allowed {
            return false;
        }
        for entry in evicted.iter().filter_map(|other| self.entries.remove(other)) {
            self.by_use.remove(&entry.used_at);
        }
        self.bytes = left + bytes;
        self.entries.insert(name, Entry { rows: None, bytes, used_at: 0 });
        self.progress = Some(Progress { name, crop: Arc::clone(crop), done: 0, cost: encoder.cost(crop.grid) });
        true
    }

    /// Returns how much of the crop in progress has not been planned.
    pub fn work_left(&self) -> usize {
        self.progress.as_ref().map_or(0, |progress| progress.cost - progress.done)
    }

    /// Plans the next `units` of the crop in progress. They join the step's last piece if they continue that.
    pub fn plan_piece(&mut self, units: usize, encodings: &mut Vec<Encoding>) {
        let Some(Progress { name, crop, done, cost }) = &mut self.progress else { return };
        match encodings.last_mut() {
            Some(last) if *done > 0 => last.piece.end += units,
            _ => encodings.push(Encoding { crop: Arc::clone(crop), piece: *done..*done + units }),
        }
        *done += units;
        if done == cost {
            self.arriving.push_back(*name);
            self.progress = None;
        }
    }

    /// Takes in the rows of the oldest crop in flight. An outcome names no salt, so the order tells whose they are.
    pub fn fill(&mut self, hash: CropHash, rows: Arc<[f32]>) {
        let name = self.arriving.pop_front().filter(|name| name.1 == hash).expect("crops are finished in order");
        self.entries.get_mut(&name).expect("a crop in flight is not evicted").rows = Some(rows);
        self.take(name);
    }

    pub fn audit(&self) -> Result<(), String> {
        if self.bytes != self.entries.values().map(|entry| entry.bytes).sum::<usize>() {
            return Err("the bytes are miscounted".into());
        }
        if self.bytes > self.max_bytes && self.entries.len() > 1 {
            return Err(format!("{} bytes are in use, of {}", self.bytes, self.max_bytes));
        }
        let unfinished = self.arriving.len() + usize::from(self.progress.is_some());
        if self.entries.len() != self.by_use.len() + unfinished || !self.by_use.values().all(|name| self.has_rows(name))
        {
            return Err("an entry is not exactly one of in progress, in flight and finished".into());
        }
        Ok(())
    }
}
