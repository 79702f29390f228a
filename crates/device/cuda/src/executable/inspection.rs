//! What tests and benchmarks can see of a loaded program, and do to it.

use std::io;

use flowrig_device::{BatchId, Executable};
use flowrig_program::{Attend, BufferId, LinearId, Scan};
use flowrig_step::Query;

use super::CudaExecutable;
use crate::attention::Output;
use crate::kernel::KernelText;
use crate::linear::{Products, Tile};
use crate::stream::Stream;

impl CudaExecutable {
    /// Returns the source of every kernel that has been declared.
    pub fn kernel_texts(&self) -> Vec<KernelText> {
        self.stream.kernels.texts()
    }

    /// Returns the tiles that the products of a layer can take.
    pub fn tiles(&self, linear: LinearId) -> Vec<Tile> {
        Products::tiles(&self.stream, &self.model, linear)
    }

    /// Makes all products use one tile, so that tests can compare tiles.
    pub fn use_tile(&mut self, tile: Tile) {
        self.products.forced_tile = Some(tile);
    }

    /// Returns the seconds that the GPU takes to answer these queries so many `times` in one graph.
    #[doc(hidden)]
    pub fn time_sampling(&mut self, logits: BufferId, queries: &[&Query], times: usize) -> io::Result<f64> {
        let logits = &self.model.buffers[logits];
        let record = |stream: &mut Stream| {
            (0..times).for_each(|_| self.sampler.sample(stream, logits, queries, logits.columns, None))
        };
        let seconds = self.stream.time(record)?;
        self.submit().map(|_| seconds)
    }

    /// Returns the seconds that some attention operations take on a batch, when they are replayed as one graph.
    #[doc(hidden)]
    pub fn time_attention(&mut self, operations: &[Attend], batch: BatchId) -> io::Result<f64> {
        let Self { stream, model, attention, caches, batches, .. } = self;
        stream.time(|stream| {
            for attend in operations {
                let output = Output::Matrix(&model.buffers[attend.output]);
                attention.attend(stream, model, caches, attend, &mut batches[batch].attention, output);
            }
        })
    }

    /// Does the same for some scans.
    #[doc(hidden)]
    pub fn time_scans(&mut self, operations: &[Scan], batch: BatchId) -> io::Result<f64> {
        let Self { stream, model, scans, caches, batches, .. } = self;
        let plan = batches[batch].scans.as_ref().expect("the batch has spans, and the program has the operations");
        stream.time(|stream| operations.iter().for_each(|scan| scans.run(stream, model, caches, scan, plan, None)))
    }
}
