//! Lends the CPU's vector instructions and threads to sampling.

use flowrig_device::Answer;
use flowrig_device::sampling::{self, Threads, VectorMath};
use flowrig_kernels::{Isa, Kernels, Matrix};
use flowrig_step::Query;

/// Answers each query from the row of `logits` with its index.
pub(crate) fn answer_all(
    kernels: &mut Kernels,
    logits: &Matrix,
    queries: &[&Query],
    tokenizer_len: usize,
) -> Vec<Answer> {
    let rows = queries.iter().enumerate().map(|(row, &query)| (logits.row(row), query));
    sampling::answer_all(&HostMath(kernels.isa()), &mut PoolThreads(kernels), rows, tokenizer_len)
}

struct PoolThreads<'a>(&'a mut Kernels);

impl Threads for PoolThreads<'_> {
    fn count(&self) -> usize {
        self.0.threads()
    }

    fn for_each<T: Send>(&mut self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        self.0.for_each(items, work);
    }
}

/// Does sampling's passes over a vocabulary with the CPU's vector instructions.
pub struct HostMath(pub Isa);

impl VectorMath for HostMath {
    fn max(&self, logits: &[f32]) -> f32 {
        self.0.max(logits)
    }

    fn exponentiate(&self, logits: &[f32], max: f32, scale: f32, weights: &mut [f32]) -> f32 {
        self.0.exponentiate(logits, max, scale, weights)
    }
}
