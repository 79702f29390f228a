//! A device that hands each operation to a function of the test's, which can watch it or plant a fault in it.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::{Answer, Batch, BatchId, Device, Executable, ExpertCounter, Limits, Settings, Submission};
use flowrig_program::{BufferId, Operation, VectorId};
use flowrig_step::{CacheEntry, Query};
use flowrig_weights::Weights;

/// An operation that the device underneath has been asked to run.
pub struct Call<'a> {
    pub executable: &'a mut dyn Executable,
    pub operation: Operation,
    pub rows: Range<usize>,
    batch: BatchId,
}

impl Call<'_> {
    pub fn run(&mut self) -> io::Result<()> {
        self.executable.run(std::slice::from_ref(&self.operation), self.batch)
    }

    /// Lets `change` alter what a buffer holds in the rows of the batch, which follow each other.
    pub fn edit(&mut self, buffer: BufferId, change: impl FnOnce(&mut [f32])) -> io::Result<()> {
        let mut values = self.executable.read_rows(buffer, self.rows.clone())?;
        change(&mut values);
        self.executable.write_rows(buffer, self.rows.clone(), &values);
        Ok(())
    }
}

type Hook = Arc<dyn Fn(Call) -> io::Result<()> + Send + Sync>;

pub struct Intercepted<'a> {
    device: &'a dyn Device,
    hook: Hook,
}

impl<'a> Intercepted<'a> {
    /// An operation runs only if `hook` runs it.
    pub fn new(device: &'a dyn Device, hook: impl Fn(Call) -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self { device, hook: Arc::new(hook) }
    }
}

impl Device for Intercepted<'_> {
    fn compile(&self, weights: &Weights, settings: &Settings) -> io::Result<Box<dyn Executable>> {
        let inner = self.device.compile(weights, settings)?;
        Ok(Box::new(InterceptedExecutable { inner, hook: Arc::clone(&self.hook), rows: HashMap::new() }))
    }

    fn multiplies_fp8(&self) -> bool {
        self.device.multiplies_fp8()
    }
}

struct InterceptedExecutable {
    inner: Box<dyn Executable>,
    hook: Hook,
    rows: HashMap<BatchId, Range<usize>>,
}

impl Executable for InterceptedExecutable {
    fn prepare(&mut self, batch: &Batch) -> BatchId {
        let id = self.inner.prepare(batch);
        self.rows.insert(id, batch.rows.clone());
        id
    }

    fn run(&mut self, operations: &[Operation], batch: BatchId) -> io::Result<()> {
        operations.iter().cloned().try_for_each(|operation| {
            (self.hook)(Call { executable: self.inner.as_mut(), operation, rows: self.rows[&batch].clone(), batch })
        })
    }

    fn limits(&self) -> Limits {
        self.inner.limits()
    }

    fn expert_counters(&self) -> Vec<ExpertCounter> {
        self.inner.expert_counters()
    }

    fn sample(&mut self, logits: BufferId, queries: &[&Query], tokenizer_len: usize) {
        self.inner.sample(logits, queries, tokenizer_len);
    }

    fn sample_among(&mut self, logits: BufferId, queries: &[&Query], token_ids: VectorId) {
        self.inner.sample_among(logits, queries, token_ids);
    }

    fn next_answer_id(&self) -> u32 {
        self.inner.next_answer_id()
    }

    fn submit(&mut self) -> io::Result<Submission> {
        self.inner.submit()
    }

    fn wait(&mut self, step: Submission) -> io::Result<Vec<Answer>> {
        self.inner.wait(step)
    }

    fn read_rows(&mut self, buffer: BufferId, rows: Range<usize>) -> io::Result<Vec<f32>> {
        self.inner.read_rows(buffer, rows)
    }

    fn write_rows(&mut self, buffer: BufferId, rows: Range<usize>, values: &[f32]) {
        self.inner.write_rows(buffer, rows, values);
    }

    fn read_cache(&mut self, entries: &[CacheEntry]) -> io::Result<Vec<u8>> {
        self.inner.read_cache(entries)
    }

    fn write_cache(&mut self, entry: CacheEntry, bytes: &[u8]) {
        self.inner.write_cache(entry, bytes);
    }
}
