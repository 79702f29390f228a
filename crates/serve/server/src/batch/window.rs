//! The *window* holds the lines of a batch that have been read but whose results are not written yet. It chooses which
//! line runs next, so that prompts with a common prefix run together and hit the prefix cache.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use super::Line;
use super::result::ResultLine;

pub(super) const MAX_LINES: usize = 16_384;
/// No more is read once the requests, or the results that wait for earlier ones, take this much. At twice as much in
/// results, no more lines start either.
const MAX_BYTES: usize = 128 << 20;
/// A line runs out of the file's order only if that shares this many more bytes of prefix, or about one KV block.
const MIN_GAIN_BYTES: usize = 64;

pub(super) enum Finished {
    New(ResultLine),
    /// An earlier run's result stays. This is its byte range in the output that is being replaced.
    Kept(Range<u64>),
}

enum Slot {
    /// The line has not started. It comes with the start of its prompt, which is its [`Line::prefix_key`].
    Waiting(Line, Rc<[u8]>),
    /// The line is in progress, and has this many bytes.
    Running(usize),
    Done(Finished),
}

#[derive(Default)]
pub(super) struct Window {
    slots: VecDeque<Slot>,
    /// This is the index of the first slot among all the lines of this run.
    first: usize,
    /// No line before this index waits.
    oldest_waiting: usize,
    /// This sorts the waiting lines by their prefix keys.
    by_key: BTreeSet<(Rc<[u8]>, usize)>,
    last_key: Rc<[u8]>,
    request_bytes: usize,
    pub result_bytes: usize,
}

impl Finished {
    fn bytes(&self) -> usize {
        if let Self::New(result) = self { result.bytes.len() } else { 0 }
    }
}

fn shared_len(a: &[u8], b: &[u8]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Window {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.slots.len() < MAX_LINES && self.request_bytes.max(self.result_bytes) < MAX_BYTES
    }

    pub fn add(&mut self, line: Line) {
        let key: Rc<[u8]> = line.prefix_key().into();
        self.request_bytes += line.bytes.len() + key.len();
        self.by_key.insert((Rc::clone(&key), self.first + self.slots.len()));
        self.slots.push_back(Slot::Waiting(line, key));
    }

    pub fn add_finished(&mut self, finished: Finished) {
        self.result_bytes += finished.bytes();
        self.slots.push_back(Slot::Done(finished));
    }

    /// Takes the oldest waiting line, unless another shares more of its prompt with the last one started, which is
    /// cached.
    pub fn start_next(&mut self) -> Option<(usize, Line)> {
        self.oldest_waiting = self.oldest_waiting.max(self.first);
        let oldest_key = loop {
            match self.slots.get(self.oldest_waiting - self.first)? {
                Slot::Waiting(_, key) => break key,
                _ => self.oldest_waiting += 1,
            }
        };
        let index = if self.result_bytes >= 2 * MAX_BYTES {
            // So many results wait that only the line which holds them up may start.
            Some(self.oldest_waiting).filter(|&index| index == self.first)?
        } else {
            let last = (Rc::clone(&self.last_key), 0);
            let neighbours =
                self.by_key.range(..&last).next_back().into_iter().chain(self.by_key.range(&last..).next());
            let closest = neighbours.map(|(key, index)| (shared_len(key, &last.0), *index)).max();
            let least = shared_len(oldest_key, &last.0) + MIN_GAIN_BYTES;
            closest.filter(|&(shared, _)| shared >= least).map_or(self.oldest_waiting, |(_, index)| index)
        };
        let Slot::Waiting(line, key) = std::mem::replace(&mut self.slots[index - self.first], Slot::Running(0)) else {
            unreachable!("only lines that wait have a key");
        };
        self.by_key.remove(&(Rc::clone(&key), index));
        self.slots[index - self.first] = Slot::Running(line.bytes.len());
        self.request_bytes -= key.len();
        self.last_key = key;
        Some((index, line))
    }

    pub fn has_first(&self) -> bool {
        matches!(self.slots.front(), Some(Slot::Done(_)))
    }

    pub fn is_first(&self, index: usize) -> bool {
        index == self.first
    }

    pub fn finish(&mut self, index: usize, result: ResultLine) {
        self.result_bytes += result.bytes.len();
        let slot = std::mem::replace(&mut self.slots[index - self.first], Slot::Done(Finished::New(result)));
        if let Slot::Running(bytes) = slot {
            self.request_bytes -= bytes;
        }
    }

    /// Takes the next result in the file's order, if it is there.
    pub fn take_first(&mut self) -> Option<Finished> {
        let Slot::Done(result) = self.slots.pop_front_if(|slot| matches!(slot, Slot::Done(_)))? else { return None };
        self.first += 1;
        self.result_bytes -= result.bytes();
        Some(result)
    }

    pub fn results(&self) -> impl Iterator<Item = &ResultLine> {
        let slots = self.slots.iter();
        slots.filter_map(|slot| if let Slot::Done(Finished::New(result)) = slot { Some(result) } else { None })
    }
}
