//! What every operation works with: the stream, and scratch buffers in which one of its kernels leaves results for the
//! next.

use std::collections::HashMap;
use std::io;

use crate::adapter::Adapter;
use crate::stream::Stream;
use crate::tiles::Tile;

/// All operations share one scratch buffer for each of these purposes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Scratch {
    /// A product's input rows in f16 or int8. `InputScales` has their scales.
    Encoded,
    InputScales,
    /// Attention's rotated queries. `Partials` has its result for each split of the context.
    Queries,
    Partials,
    /// The keys and values that each row of sparse attention sees. `IndexScores` has the scores that choose them.
    Gathered,
    IndexScores,
    /// The keys and values of an encoder's segments. Attention multiplies leftover values by zero, and a key may be
    /// NaN, so heads of different sizes must not share this.
    Segments {
        cached_quads: usize,
    },
    /// Each expert's list of rows. `Picks` has each row's experts and their weights.
    Routes,
    Picks,
    ExpertOutputs,
    /// The logits after masks, biases and penalties. `Answers` has the tokens, and `Scores` what their logprobs need.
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

    /// Returns a scratch buffer, after replacing it if it is too small. A program reserves what it needs when it is
    /// loaded, before its cache takes the rest of the memory.
    pub fn reserve(&mut self, (purpose, bytes): Need) -> io::Result<wgpu::Buffer> {
        if self.scratch.get(&purpose).is_none_or(|buffer| buffer.size() < bytes as u64) {
            self.scratch.insert(purpose, self.stream.connection.buffer(bytes)?);
        }
        Ok(self.scratch[&purpose].clone())
    }

    /// Returns a scratch buffer as `reserve` does, but during a step. If memory runs out, the device is marked as
    /// failed, and runs nothing more.
    pub fn scratch(&mut self, need: Need) -> wgpu::Buffer {
        self.reserve(need).unwrap_or_else(|error| {
            self.stream.connection.fail(error);
            self.stream.nothing.clone()
        })
    }
}
