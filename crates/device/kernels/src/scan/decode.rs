//! The recurrence for a single row. It is bound by memory, so it goes through the state in the order of its addresses,
//! and copies nothing. The delta rule takes one pass that reads the state into the cache, and another that writes the
//! new one. Mamba-2 needs only the second.

use super::job::{Factors, Job};
use super::{Recurrence, Rule, mamba};
use crate::simd::Simd;

impl Job<'_> {
    /// Computes a task whose columns are whole vectors, and moves its state `from` one slot `to` the same or another.
    /// `work` must have room for two values for each column.
    #[inline(always)]
    pub fn decode<S: Simd>(&self, simd: S, task: usize, [from, to]: [usize; 2], factors: Factors, work: &mut [f32]) {
        let Recurrence { rule, key_head_size, value_head_size, .. } = self.layer;
        let (head, sequence, columns) = self.task(task);
        let row = sequence.rows.start;
        let [query, key] = self.query_and_key(head).map(|columns| &self.filtered.row(row)[columns]);
        let len = columns.len();
        let start = self.state_start(head) + columns.start;
        let next_state = self.next_state(task);
        // Each pass asks for an equal part of the next state, so that memory is busy during all.
        let passes = if matches!(rule, Rule::Delta { .. }) { 2 } else { 1 };
        let turn_len = value_head_size / passes;
        let prefetch_next = |turn: usize| {
            if let Some((slot, next)) = next_state {
                self.states.prefetch(slot, next + turn * turn_len, turn_len);
            }
        };
        let (errors, results) = work[..2 * len].split_at_mut(len);
        let values = self.values(row, head, columns.clone());

        if let Rule::Delta { .. } = rule {
            errors.fill(0.0);
            for channel in 0..key_head_size {
                prefetch_next(channel);
                if from != to {
                    self.states.prefetch(to, start + channel * value_head_size, len);
                }
                let key = simd.splat(key[channel]);
                // SAFETY: no other sequence writes this slot, and no other task of this one these columns.
                let stored = unsafe { self.states.read(from, start + channel * value_head_size, len) };
                for (sums, stored) in errors.chunks_exact_mut(S::LANES).zip(stored.chunks_exact(S::LANES)) {
                    simd.store(simd.mul_add(simd.load(stored), key, simd.load(sums)), sums);
                }
            }
            for (errors, values) in errors.chunks_exact_mut(S::LANES).zip(values.chunks_exact(S::LANES)) {
                simd.store(factors.errors(simd, simd.load(values), simd.load(errors)), errors);
            }
        } else {
            errors.iter_mut().zip(values).for_each(|(error, value)| *error = value * factors.beta);
        }

        results.fill(0.0);
        let decay = simd.splat(factors.decay);
        for channel in 0..key_head_size {
            prefetch_next((passes - 1) * key_head_size + channel);
            let key = simd.splat(key[channel]);
            let query = simd.splat(query[channel]);
            let column = start + channel * value_head_size;
            // SAFETY: no other sequence writes `from` or uses `to`, and no other task of this one these columns.
            let (old, new) = unsafe {
                ((from != to).then(|| self.states.read(from, column, len)), self.states.part(to, column, len))
            };
            for index in 0..len / S::LANES {
                let at = index * S::LANES;
                let value =
                    simd.mul_add(simd.load(&old.unwrap_or(new)[at..]), decay, simd.mul(key, simd.load(&errors[at..])));
                simd.store(value, &mut new[at..]);
                simd.store(simd.mul_add(value, query, simd.load(&results[at..])), &mut results[at..]);
            }
        }
        // SAFETY: each column of each row belongs to one task.
        let output = unsafe { self.output.part(row, head * value_head_size + columns.start, len) };
        let Rule::Mamba { skips } = rule else {
            return output.iter_mut().zip(results).for_each(|(output, result)| *output = *result * factors.query_scale);
        };
        let gates = self.gates(row, head, columns);
        for at in (0..len).step_by(S::LANES) {
            let inputs = [simd.load(&values[at..]), simd.load(&gates[at..])];
            simd.store(mamba::gated(simd, simd.load(&results[at..]), skips[head], inputs), &mut output[at..]);
        }
    }
}
