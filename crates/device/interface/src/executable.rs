//! What running a program needs from hardware.

use std::any::Any;
use std::io;
use std::ops::Range;

use flowrig_program::{BufferId, Operation, VectorId};
use flowrig_step::{CacheEntry, NotFinite, Query, Span, Token};
use flowrig_weights::Weights;

use crate::answer_slots::FIRST_ANSWER;
use crate::batch::Batch;
use crate::expert_counter::ExpertCounter;
use crate::link::Link;
use crate::settings::{CacheSize, Settings};

/// Hardware that has been opened, and holds no model yet.
pub trait Device {
    /// Loads `weights`, and makes the buffers and the caches of their program. It refuses, by name, whatever in the
    /// program it cannot compute. The caches are made last, so that they can take the memory that is left.
    fn compile(&self, weights: &Weights, settings: &Settings) -> io::Result<Box<dyn Executable>>;

    /// Says whether layers with an [`Fp8Scaling`](flowrig_weights::Fp8Scaling) keep their codes, and have their inputs
    /// rounded to FP8.
    fn multiplies_fp8(&self) -> bool {
        false
    }
}

/// Refers to a prepared batch until its step is submitted.
pub type BatchId = usize;
/// A step that may still be running. Only the executable that made it knows its type. It may be dropped unread.
pub type Submission = Box<dyn Any + Send>;
pub type Answer = Result<Token, NotFinite>;

/// What a device decided when it compiled a program.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub cache: CacheSize,
    /// The number of rows in the buffers of the program's head. It depends only on the kind of device, the settings and
    /// the size of the vocabulary, so all the ranks of a stage have the same.
    pub head_rows: usize,
    /// Whether the device computes a step while the host records the next one.
    pub runs_ahead: bool,
}

/// A program on a device, with its weights, buffers and caches. Calls take effect in the order in which they are made,
/// though a device may only record them until the step is submitted or something is read.
pub trait Executable: Any + Send {
    fn limits(&self) -> Limits;

    /// Returns a counter for each of the program's mixtures.
    fn expert_counters(&self) -> Vec<ExpertCounter>;

    /// Works out once what all operations on a batch share, such as the plan of its attention.
    fn prepare(&mut self, batch: &Batch) -> BatchId;

    /// Runs some of the program's operations, none of which is an exchange. If a `Project` without a norm takes the
    /// output of an `Attend`, a `SelfAttend`, a `Scan`, a `Gate` or a `Project` with an inner activation just before
    /// it, a device may hand the rows on and leave that buffer unwritten.
    fn run(&mut self, operations: &[Operation], batch: BatchId) -> io::Result<()>;

    /// Says whether a step is faster as two microbatches that [`Self::run_beside`] runs.
    fn overlaps(&self, _spans: &[Span]) -> bool {
        false
    }

    /// Has the effect of [`Self::run`] on the first microbatch and then on the second, but may run them side by side.
    fn run_beside(&mut self, operations: &[Operation], microbatches: [BatchId; 2]) -> io::Result<()> {
        microbatches.into_iter().try_for_each(|batch| self.run(operations, batch))
    }

    /// Answers each query from its row of `logits`, which may be overwritten. Only ids below `tokenizer_len` are
    /// sampled.
    fn sample(&mut self, logits: BufferId, queries: &[&Query], tokenizer_len: usize);

    /// Samples from logits that have columns for only some tokens, whose ids the vector `token_ids` holds. The queries
    /// themselves know only the columns, and so do any alternatives among the logprobs.
    fn sample_among(&mut self, logits: BufferId, queries: &[&Query], token_ids: VectorId);

    /// On a device that runs ahead, this returns the id that stands for the answer to the next query. Those of the
    /// submission's further queries follow it. [`crate::AnswerSlots`] says how long it is valid.
    fn next_answer_id(&self) -> u32 {
        FIRST_ANSWER
    }

    /// Ends a step.
    fn submit(&mut self) -> io::Result<Submission>;

    /// Returns the answers to all of a step's queries. A recorded operation that has failed is reported here at the
    /// latest.
    fn wait(&mut self, step: Submission) -> io::Result<Vec<Answer>>;

    /// Returns the values of `rows`, one row after the other.
    fn read_rows(&mut self, buffer: BufferId, rows: Range<usize>) -> io::Result<Vec<f32>>;

    fn write_rows(&mut self, buffer: BufferId, rows: Range<usize>, values: &[f32]);

    /// Returns the bytes of `entries`, one after the other.
    fn read_cache(&mut self, entries: &[CacheEntry]) -> io::Result<Vec<u8>>;

    /// Overwrites an entry with bytes from `read_cache` of an executable with the same kind of device, program and
    /// settings.
    fn write_cache(&mut self, entry: CacheEntry, bytes: &[u8]);

    /// Returns the device's own way of exchanging rows with other ranks, if it has one.
    fn link(&mut self) -> Option<&mut dyn Link> {
        None
    }
}
