//! What every operation works with: the stream, and scratch buffers in which one of its kernels leaves results for the next.

use std::collections::HashMap;
use std::io;

use crate::adapter::Adapter;
use crate::stream::Stream;
use crate::tiles::Tile;

/// All operations share one scratch buffer for each of these purposes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Scratch {
    Encoded,
    InputScales,
    Queries,
    Partials,
    Routes,
    Picks,
    ExpertOutputs,
    EditedLogits,
    Answers,
    Scores,
}

/// A scratch buffer, and the number of bytes that an operation needs in it.
pub(crate) type Need = (Scratch, usize);

pub(crate) struct Workspace {
    pub stream: Stream,
    /// Products choose among these tiles, which go from the smallest to the largest.
    pub tiles: Vec<Tile>,
    scratch: HashMap<Scratch, wgpu::Buffer>,
}

impl Workspace {
    pub fn open(adapter: &Adapter) -> io::Result<Self> {
        Ok(Self { stream: Stream::open(adapter)?, tiles: Tile::all(adapter.features), scratch: HashMap::new() })
    }

    /// Returns a scratch buffer, after replacing it if it is too small. A program reserves what it needs when it is loaded,
    /// before its cache takes the rest of the memory.
    pub fn reserve(&mut self, (purpose, bytes): Need) -> io::Result<wgpu::Buffer> {
        if self.scratch.get(&purpose).is_none_or(|buffer| buffer.size() < bytes as u64) {
            self.scratch.insert(purpose, self.stream.connection.buffer(bytes)?);
        }
        Ok(self.scratch[&purpose].clone())
    }

    /// Does the same during a step. If the memory cannot be had, the device has failed, and runs nothing more.
    pub fn scratch(&mut self, need: Need) -> wgpu::Buffer {
        self.reserve(need).unwrap_or_else(|error| {
            self.stream.connection.fail(error);
            self.stream.nothing.clone()
        })
    }
}
