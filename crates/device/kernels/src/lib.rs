//! The CPU's SIMD kernels and their thread pool, behind the safe methods of [`Kernels`]. This is not a stable API.
//!
//! This crate knows nothing of models or requests. The result for a row depends only on that row's inputs: no sum is
//! ever split or reordered by the number of rows or threads, so a request gets the same bits in any batch. Norms, RoPE
//! and activations are fused into the jobs beside them, so that no part of a layer runs on one thread.

#![allow(unsafe_code)]
// Register tiles are arrays indexed by constants, which the compiler unrolls and keeps in registers.
#![allow(clippy::needless_range_loop)]

#[cfg(target_arch = "x86_64")]
mod amx;
mod attention;
mod convolution;
mod format;
mod gate;
#[cfg(target_arch = "aarch64")]
mod i8mm;
mod integer;
mod isa;
mod linear;
mod logits;
mod matrix;
mod memory;
mod norm;
#[cfg(target_arch = "x86_64")]
mod paired;
mod peak;
mod pool;
mod rows;
mod scan;
mod simd;
mod streams;
mod sum;
mod tile;
mod topology;
mod unit;

pub use attention::{
    AttentionInputs, AttentionPlan, Bidirectional, Budget, HeadKind, HeadShape, Indexer, KeysAndValues, KvCache,
    KvLayout, MAX_HEAD_SIZE, SLAB_TOKENS, Scoring, Selection, SequenceRows,
};
pub use convolution::{Convolution, Form, StateRows};
pub use isa::Isa;
pub use linear::{
    Choice, Expert, HeadLinears, Linear, LinearSource, Pick, ReadRows, Router, Routes, SigmoidChoice, Store,
};
pub use matrix::Matrix;
pub use norm::{Norm, Normalisation};
pub use peak::Peaks;
pub use pool::Playback;
pub use scan::{Recurrence, Rule};
pub use streams::StreamWeights;
pub use sum::Terms;
pub use topology::{CoreShare, allowed_cores, allowed_cpus};

/// An instruction set, the threads that run it, and the memory that they work in.
pub struct Kernels {
    isa: Isa,
    pool: pool::Pool,
    /// The smallest share of an L2 cache that any of the cores has.
    cache_bytes: usize,
    arena: memory::Arena,
    inputs: linear::EncodedRows,
    /// There is one for each thread's share of a product.
    shared_sums: Vec<linear::SharedSums>,
    attention_memory: memory::Scratch,
    expert_terms: Option<Matrix>,
}

impl Kernels {
    /// Starts `threads - 1` workers. The thread that calls a kernel works too.
    pub fn new(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Self::on_share(isa, threads, CoreShare::ALL)
    }

    /// Like [`Self::new`], but the workers keep to a share of the cores, because other ranks use the rest.
    pub fn on_share(isa: Isa, threads: usize, share: CoreShare) -> std::io::Result<Self> {
        let topology::Topology { cores, cache_bytes } = topology::Topology::detect();
        Ok(Self::on(isa, pool::Pool::new(topology::Seating::new(threads, &cores, share))?, cache_bytes))
    }

    /// Returns kernels with memory of their own for a second model, which takes turns on the same threads.
    pub fn sibling(&self) -> Self {
        Self::on(self.isa, self.pool.clone(), self.cache_bytes)
    }

    fn on(isa: Isa, pool: pool::Pool, cache_bytes: usize) -> Self {
        Self {
            isa,
            arena: memory::Arena::on(pool.nodes()),
            pool,
            cache_bytes,
            inputs: Default::default(),
            shared_sums: Vec::new(),
            attention_memory: Default::default(),
            expert_terms: None,
        }
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Allocates a matrix that is filled with zeros.
    pub fn matrix(&mut self, rows: usize, columns: usize) -> std::io::Result<Matrix> {
        Matrix::new(&mut self.arena, rows, columns)
    }

    /// Like [`Self::for_each`], but each call gets kernels that compute on its thread alone, and have memory of their
    /// own. This suits many small layers, none of which has work for all threads.
    pub fn for_each_alone<T: Send>(&mut self, items: &mut [T], work: impl Fn(&mut Self, &mut T) + Sync) {
        let alone = |_| Self::on(self.isa, self.pool.alone(), self.cache_bytes);
        let idle = std::sync::Mutex::new(Vec::from_iter((0..self.threads()).map(alone)));
        let idle = || idle.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        self.pool.for_each(items, |_, item| {
            let mut kernels = idle().pop().expect("there are kernels for each thread");
            work(&mut kernels, item);
            idle().push(kernels);
        });
    }

    /// Calls `work` on every item, spread over all threads.
    pub fn for_each<T: Send>(&mut self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        self.pool.for_each(items, |_, item| work(item));
    }
}
