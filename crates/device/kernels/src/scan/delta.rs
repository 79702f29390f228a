//! The gated delta rule on a strip.

use super::Recurrence;
use super::job::{Factors, Job, ROWS_AHEAD};
use super::strip::{Line, MAX_VECTORS, Strip};
use crate::StateRows;
use crate::memory::prefetch_all;
use crate::simd::Simd;

impl Factors {
    /// Returns what the key is multiplied by before it is added to the decayed state. `recalled` is the product of the
    /// key and the state before its decay.
    #[inline(always)]
    pub fn errors<S: Simd>(self, simd: S, values: S::Vector, recalled: S::Vector) -> S::Vector {
        let errors = simd.mul_add(recalled, simd.splat(-self.decay * self.key_scale), values);
        simd.mul(errors, simd.splat(self.beta * self.key_scale))
    }
}

/// What one row does to a strip, which becomes `decay * strip + key * errors`.
struct Update<'a, S: Simd> {
    decay: f32,
    key: &'a [f32],
    errors: Line<S>,
}

impl<S: Simd> Strip<'_, S> {
    /// Returns the dot product of each column with `key`, in the very bits that [`Self::update`] would give.
    #[inline(always)]
    fn recall(&self, key: &[f32]) -> Line<S> {
        let simd = self.simd;
        let mut sums = [simd.zero(); MAX_VECTORS];
        for (row, &key) in self.values.chunks_exact(Self::COLUMNS).zip(key) {
            for index in 0..Self::VECTORS {
                sums[index] = simd.mul_add(simd.load(&row[index * S::LANES..]), simd.splat(key), sums[index]);
            }
        }
        sums
    }

    /// Updates the strip, and returns its columns' dot products with the row's query and with the next row's key, so
    /// that a row takes a single pass. `meanwhile` is called with each channel, to spread prefetches over the pass.
    #[inline(always)]
    fn update(&mut self, update: Update<S>, probes: [&[f32]; 2], meanwhile: impl Fn(usize)) -> [Line<S>; 2] {
        let simd = self.simd;
        let decay = simd.splat(update.decay);
        let mut sums = [[simd.zero(); MAX_VECTORS]; 2];
        // The slices are cut to one length, so that the loop needs no bounds checks.
        let len = update.key.len();
        let queries = &probes[0][..len];
        let next_keys = &probes[1][..len];
        let mut rest = &mut self.values[..];
        for channel in 0..len {
            let row;
            (row, rest) = rest.split_at_mut(Self::COLUMNS);
            let key = simd.splat(update.key[channel]);
            let query = simd.splat(queries[channel]);
            let next_key = simd.splat(next_keys[channel]);
            meanwhile(channel);
            for index in 0..Self::VECTORS {
                let place = &mut row[index * S::LANES..];
                let value = simd.mul_add(simd.load(place), decay, simd.mul(key, update.errors[index]));
                simd.store(value, place);
                sums[0][index] = simd.mul_add(value, query, sums[0][index]);
                sums[1][index] = simd.mul_add(value, next_key, sums[1][index]);
            }
        }
        sums
    }
}

impl Job<'_> {
    /// Passes the rows of a task's sequence over each of its strips.
    #[inline(always)]
    pub fn pass_delta<S: Simd>(&self, task: usize, mut strip: Strip<S>, factors: &[Factors]) {
        let Recurrence { key_head_size, value_head_size, .. } = self.layer;
        let simd = strip.simd;
        let width = Strip::<S>::COLUMNS;
        let (head, StateRows { rows, read, writes }, own) = self.task(task);
        let [query, key] = self.query_and_key(head);
        let next_state = self.next_state(task);
        for first in own.clone().step_by(width) {
            let len = width.min(own.end - first);
            let column = head * value_head_size + first;
            self.load_strip(&mut strip, *read, head, &(first..first + len));
            let mut writes = writes.iter().peekable();
            let mut recalled = strip.recall(&self.filtered.row(rows.start)[key.clone()]);
            for (row, factors) in rows.clone().zip(factors) {
                if row + ROWS_AHEAD < rows.end {
                    prefetch_all(self.values(row + ROWS_AHEAD, head, first..first + len));
                    self.output.prefetch(row + ROWS_AHEAD, column, len);
                }
                let mut errors = Strip::load_line(simd, self.values(row, head, first..first + len));
                for index in 0..Strip::<S>::VECTORS {
                    errors[index] = factors.errors(simd, errors[index], recalled[index]);
                }
                let update = Update { decay: factors.decay, key: &self.filtered.row(row)[key.clone()], errors };
                let next_key = &self.filtered.row((row + 1).min(rows.end - 1))[key.clone()];
                let probes = [&self.filtered.row(row)[query.clone()], next_key];
                let [mut results, next_recalled] = match next_state.filter(|_| row + 1 == rows.end) {
                    Some((slot, next)) => strip.update(update, probes, |channel| {
                        self.states.prefetch(slot, next + first * key_head_size + channel * width, width);
                    }),
                    None => strip.update(update, probes, |_| {}),
                };
                recalled = next_recalled;
                for index in 0..Strip::<S>::VECTORS {
                    results[index] = simd.mul(results[index], simd.splat(factors.query_scale));
                }
                // SAFETY: each column of each row belongs to one task.
                Strip::store_line(simd, results, unsafe { self.output.part(row, column, len) });
                while let Some(&(_, slot)) = writes.next_if(|(after, _)| *after == row) {
                    self.save_strip(&strip, slot, head, &(first..first + len));
                }
            }
        }
    }
}
