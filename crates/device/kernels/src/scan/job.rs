//! The tasks of a recurrence. A task is some columns of one value head for one sequence.
//!
//! A task with a single row updates the state in its slot (`decode`), and any other takes it strip by strip (`strip`).
//! Both do the same arithmetic on each column.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::strip::Strip;
use super::{Recurrence, Rule};
use crate::gate::sigmoid;
use crate::matrix::SharedMatrix;
use crate::memory::{prefetch_all, with_scratch};
use crate::pool::Pool;
use crate::simd::{Simd, math, vectorized};
use crate::{Matrix, StateRows};

/// Heads are cut into several tasks only if each thread would otherwise get fewer than this many.
const TASKS_PER_THREAD: usize = 2;
/// A smaller decay counts as zero, so that the state stays clear of subnormals, which are slow.
const MIN_DECAY: f32 = 1e-20;
/// Rows lie too far apart for the hardware to prefetch them, so a task asks for them this many rows early.
pub(super) const ROWS_AHEAD: usize = 4;

/// What all columns of a head share in one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Factors {
    pub decay: f32,
    /// This weights what the row adds to the state. It is `sigmoid(b)` in the delta rule, and `dt` in Mamba-2.
    pub beta: f32,
    /// The delta rule uses the query and the key as they are, and applies these scales to their products.
    pub query_scale: f32,
    pub key_scale: f32,
}

pub(super) struct Job<'a> {
    pub layer: Recurrence<'a>,
    /// Each head has a task for each of these sequences and ranges of its columns.
    parts: Vec<(&'a StateRows, Range<usize>)>,
    input: &'a Matrix,
    pub filtered: &'a Matrix,
    pub states: SharedMatrix<'a>,
    pub output: SharedMatrix<'a>,
}

/// Leaves each head's results in `output`, before any norm.
pub(super) fn run<S: Simd>(
    simd: S,
    pool: &mut Pool,
    sequences: &[StateRows],
    states: &mut Matrix,
    layer: Recurrence,
    [input, filtered]: [&Matrix; 2],
    output: &mut Matrix,
) {
    let Recurrence { value_heads, key_head_size, value_head_size, .. } = layer;
    let all_rows: usize = sequences.iter().map(|sequence| sequence.rows.len()).sum();
    let mut parts = Vec::new();
    for sequence in sequences.iter().filter(|sequence| !sequence.rows.is_empty()) {
        let count = (TASKS_PER_THREAD * pool.threads() * sequence.rows.len()).div_ceil(all_rows * value_heads);
        let len = value_head_size.div_ceil(count).next_multiple_of(Strip::<S>::COLUMNS);
        parts.extend((0..value_head_size).step_by(len).map(|at| (sequence, at..value_head_size.min(at + len))));
    }
    let job = Job { layer, parts, input, filtered, states: states.share(), output: output.share() };
    let strip_len = key_head_size * Strip::<S>::COLUMNS;
    pool.run(value_heads * job.parts.len(), &|task| {
        let (head, StateRows { rows, read, writes }, _) = job.task(task);
        let work_len = strip_len.max(2 * value_head_size.next_multiple_of(S::LANES));
        with_scratch(work_len + rows.len() * size_of::<Factors>() / size_of::<f32>(), |scratch| {
            let (work, factors) = scratch.split_at_mut(work_len);
            let factors = bytemuck::cast_slice_mut(factors);
            vectorized!(simd, job.work_out(simd, head, rows.clone(), factors));
            match (&*factors, *read, &writes[..]) {
                (&[factors], Some(from), &[(_, to)]) if value_head_size.is_multiple_of(S::LANES) => {
                    vectorized!(simd, job.decode(simd, task, [from, to], factors, work));
                }
                _ => {
                    let strip = Strip { simd, values: &mut work[..strip_len] };
                    match layer.rule {
                        Rule::Delta { .. } => vectorized!(simd, job.pass_delta(task, strip, factors)),
                        Rule::Mamba { skips } => vectorized!(simd, job.pass_mamba(task, strip, factors, skips[head])),
                    }
                }
            }
        });
    });
}

impl Job<'_> {
    /// Returns a task's value head, sequence and columns. Each thread starts on all sequences of some heads, which is
    /// equally much work however the sequences differ in length.
    #[inline(always)]
    pub fn task(&self, task: usize) -> (usize, &StateRows, Range<usize>) {
        let (sequence, columns) = &self.parts[task % self.parts.len()];
        (task / self.parts.len(), sequence, columns.clone())
    }

    /// Returns the columns of `filtered` with the query and with the key of a value head.
    #[inline(always)]
    pub fn query_and_key(&self, head: usize) -> [Range<usize>; 2] {
        let Recurrence { key_heads, value_heads, key_head_size: size, .. } = self.layer;
        let query = head / (value_heads / key_heads) * size;
        let key = query + key_heads * size;
        [query..query + size, key..key + size]
    }

    /// Returns the column of a slot at which a head's state starts.
    #[inline(always)]
    pub fn state_start(&self, head: usize) -> usize {
        self.layer.state_offset + head * self.layer.key_head_size * self.layer.value_head_size
    }

    /// Works out the factors of a head for each of `rows`.
    #[inline(always)]
    fn work_out<S: Simd>(&self, simd: S, head: usize, rows: Range<usize>, factors: &mut [Factors]) {
        let Recurrence { rule, value_heads, key_head_size, value_head_size, a_log, dt_bias, .. } = self.layer;
        let [query, key] = self.query_and_key(head);
        let rate = -a_log[head].exp();
        // These columns go from the head's `b`, if it has one, to its `a`.
        let first_rate = self.filtered.columns() + value_heads * value_head_size + head;
        let a = if matches!(rule, Rule::Delta { .. }) { value_heads } else { 0 };
        let rates = |row: usize| &self.input.row(row)[first_rate..][..=a];
        for (row, factors) in rows.clone().zip(factors) {
            if row + ROWS_AHEAD < rows.end {
                prefetch_all(&self.filtered.row(row + ROWS_AHEAD)[query.clone()]);
                prefetch_all(&self.filtered.row(row + ROWS_AHEAD)[key.clone()]);
                prefetch_all(rates(row + ROWS_AHEAD));
            }
            let dt = softplus(rates(row)[a] + dt_bias[head]);
            let decay = (rate * dt).exp();
            let decay = if decay < MIN_DECAY { 0.0 } else { decay };
            *factors = Factors { decay, beta: dt, query_scale: 1.0, key_scale: 1.0 };
            if let Rule::Delta { epsilon, .. } = rule {
                let query_squares = sum_of_squares(simd, &self.filtered.row(row)[query.clone()]);
                let key_squares = sum_of_squares(simd, &self.filtered.row(row)[key.clone()]);
                factors.beta = sigmoid(rates(row)[0]);
                factors.query_scale = ((query_squares + epsilon) * key_head_size as f32).sqrt().recip();
                factors.key_scale = (key_squares + epsilon).sqrt().recip();
            }
        }
    }

    /// Returns the slot that the next task reads, and the column at which its state starts, if it takes a whole head.
    /// Short spans are bound by memory, so a task prefetches that state while it computes.
    #[inline(always)]
    pub fn next_state(&self, task: usize) -> Option<(usize, usize)> {
        let (head, sequence, columns) = self.task(task + 1);
        let is_whole_head = head < self.layer.value_heads && columns.len() == self.layer.value_head_size;
        Some((sequence.read.filter(|_| is_whole_head)?, self.state_start(head)))
    }

    /// Returns the values of a row at some `columns` of a head.
    #[inline(always)]
    pub fn values(&self, row: usize, head: usize, columns: Range<usize>) -> &[f32] {
        let Recurrence { key_heads, key_head_size, value_head_size, .. } = self.layer;
        &self.filtered.row(row)[2 * key_heads * key_head_size + head * value_head_size..][columns]
    }

    /// Returns the output gates of a row at some `columns` of a head.
    #[inline(always)]
    pub fn gates(&self, row: usize, head: usize, columns: Range<usize>) -> &[f32] {
        &self.input.row(row)[self.filtered.columns() + head * self.layer.value_head_size..][columns]
    }
}

#[inline(always)]
fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut sums = simd.zero();
    for part in values.chunks(S::LANES) {
        let vector = simd.load_part(part);
        sums = simd.mul_add(vector, vector, sums);
    }
    math::sum_lanes(simd, sums)
}

/// Returns `ln(1 + exp(value))`, in a form that neither overflows nor loses small results.
fn softplus(value: f32) -> f32 {
    value.max(0.0) + (-value.abs()).exp().ln_1p()
}
