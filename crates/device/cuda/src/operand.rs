//! A product's input, in the layout that `kernels/operand.cuh` describes.

use std::io;

use bytemuck::{Pod, Zeroable};

use crate::driver::{Address, Buffer};
use crate::stream::Stream;

pub(crate) const SLICE_BYTES: usize = 128;

/// What tensor cores multiply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    Bf16,
    F16,
    Int8,
    /// This is E4M3.
    Fp8,
}

impl Element {
    pub fn is_byte(self) -> bool {
        matches!(self, Self::Int8 | Self::Fp8)
    }

    /// Returns the number of elements in a slice.
    pub fn slice_len(self) -> usize {
        if self.is_byte() { SLICE_BYTES } else { SLICE_BYTES / 2 }
    }
}

/// An operand as kernels take it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Operand {
    pub bytes: Address,
    pub scales: Address,
    pub capacity: u64,
}

/// The memory for one operand at a time.
pub(crate) struct OperandMemory {
    bytes: Buffer,
    scales: Buffer,
}

impl OperandMemory {
    /// Returns the number of rows that each slice has room for. A few rows get the size of their tile, so that the
    /// slices lie in memory as they do in a stage, and one copy fetches them all.
    pub fn capacity(rows: usize) -> usize {
        if (2..=32).contains(&rows) { rows.next_power_of_two().max(8) } else { rows }
    }

    pub fn new(stream: &Stream, bytes: usize, rows: usize) -> io::Result<Self> {
        Ok(Self { bytes: Buffer::zeroed(&stream.context, bytes)?, scales: Buffer::zeroed(&stream.context, 4 * rows)? })
    }

    pub fn fill(&self, words: impl Iterator<Item = u32>) -> io::Result<()> {
        self.bytes.upload(0, &Vec::from_iter(words.take(self.bytes.bytes / 4)))
    }

    pub fn scaled(&self, rows: usize) -> Operand {
        Operand { bytes: self.bytes.address, scales: self.scales.address, capacity: Self::capacity(rows) as u64 }
    }

    pub fn unscaled(&self, rows: usize) -> Operand {
        Operand { scales: 0, ..self.scaled(rows) }
    }
}
