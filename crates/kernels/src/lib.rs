//! SIMD loops and the worker pool, behind safe functions. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of models or requests. Every result depends only on its own row's inputs: no sum is ever
//! split or reordered by the number of rows or threads.

#![allow(unsafe_code)]
// Register tiles are arrays indexed by constants, which the compiler unrolls and keeps in registers.
#![allow(clippy::needless_range_loop)]

mod attention;
mod format;
mod integer;
mod isa;
mod linear;
mod logits;
mod matrix;
mod memory;
mod norm;
mod pool;
mod simd;
mod tile;

pub use attention::{AttentionPlan, HeadShape, KvCache, KvLayout, MAX_HEAD_SIZE, SLAB_TOKENS, Scoring, SequenceRows};
pub use isa::Isa;
pub use linear::{Choice, Expert, Linear, LinearSource, ReadRows, Routes, Store};
pub use matrix::Matrix;
pub use norm::Norm;

/// An instruction set, the threads that run it, and the memory that they work in.
pub struct Kernels {
    isa: Isa,
    pool: pool::Pool,
    arena: memory::Arena,
    inputs: linear::EncodedRows,
}

impl Kernels {
    /// Starts `threads - 1` workers. The calling thread is the last.
    pub fn new(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Ok(Self { isa, pool: pool::Pool::new(threads)?, arena: memory::Arena::default(), inputs: Default::default() })
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// A matrix of zeros.
    pub fn matrix(&mut self, rows: usize, columns: usize) -> std::io::Result<Matrix> {
        Matrix::new(&mut self.arena, rows, columns)
    }

    /// Calls `work` on every item, on all threads.
    pub fn for_each<T: Send>(&mut self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        self.pool.for_each(items, |_, item| work(item));
    }
}
