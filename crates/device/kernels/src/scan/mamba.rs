//! Mamba-2 on a strip. What a row adds to the state does not depend on the state, so one pass takes in several rows.

use std::ops::Range;

use super::job::{Factors, Job, ROWS_AHEAD};
use super::strip::{Line, MAX_VECTORS, Strip};
use crate::StateRows;
use crate::memory::prefetch_all;
use crate::simd::{Simd, math};

/// A pass over this many rows has enough independent sums to keep a core's multipliers busy, and fits 16 registers.
const PASS_ROWS: usize = 2;

/// Returns a row's outputs, given the `results` that its query gets from the state.
#[inline(always)]
pub(super) fn gated<S: Simd>(simd: S, results: S::Vector, skip: f32, [values, gates]: [S::Vector; 2]) -> S::Vector {
    math::times_sigmoid(simd, simd.mul(simd.mul_add(values, simd.splat(skip), results), gates), gates)
}

/// The part of a task that one strip covers.
struct Place {
    head: usize,
    columns: Range<usize>,
    skip: f32,
}

impl Job<'_> {
    /// Passes the rows of a task's sequence over each of its strips.
    #[inline(always)]
    pub fn pass_mamba<S: Simd>(&self, task: usize, mut strip: Strip<S>, factors: &[Factors], skip: f32) {
        let width = Strip::<S>::COLUMNS;
        let (head, StateRows { rows, read, writes }, own) = self.task(task);
        let next_state = self.next_state(task);
        for first in own.clone().step_by(width) {
            let place = Place { head, columns: first..own.end.min(first + width), skip };
            self.load_strip(&mut strip, *read, head, &place.columns);
            let mut writes = writes.iter().peekable();
            let mut row = rows.start;
            while row < rows.end {
                // A pass ends where a state is to be kept.
                let end = writes.peek().map_or(rows.end, |(after, _)| after + 1);
                let count = if end - row >= PASS_ROWS { PASS_ROWS } else { 1 };
                for ahead in row + ROWS_AHEAD..rows.end.min(row + ROWS_AHEAD + count) {
                    self.prefetch_row(ahead, &place);
                }
                let factors = &factors[row - rows.start..];
                let next = next_state.filter(|_| row + count == rows.end);
                let next = next.map(|(slot, start)| (slot, start + first * self.layer.key_head_size));
                match (count, next) {
                    (PASS_ROWS, None) => self.take_in::<S, PASS_ROWS>(&mut strip, &place, row, factors, None),
                    (PASS_ROWS, _) => self.take_in::<S, PASS_ROWS>(&mut strip, &place, row, factors, next),
                    _ => self.take_in::<S, 1>(&mut strip, &place, row, factors, next),
                }
                row += count;
                while let Some(&(_, slot)) = writes.next_if(|(after, _)| after + 1 == row) {
                    self.save_strip(&strip, slot, head, &place.columns);
                }
            }
        }
    }

    #[inline(always)]
    fn prefetch_row(&self, row: usize, Place { head, columns, .. }: &Place) {
        prefetch_all(self.values(row, *head, columns.clone()));
        prefetch_all(self.gates(row, *head, columns.clone()));
        self.output.prefetch(row, head * self.layer.value_head_size + columns.start, columns.len());
    }

    /// Takes `ROWS` rows from `first_row` on into the strip, and writes their outputs. Meanwhile it prefetches as much
    /// as a strip holds from the slot and the column `next`.
    #[inline(always)]
    fn take_in<S: Simd, const ROWS: usize>(
        &self,
        strip: &mut Strip<S>,
        &Place { head, ref columns, skip }: &Place,
        first_row: usize,
        factors: &[Factors],
        next: Option<(usize, usize)>,
    ) {
        let simd = strip.simd;
        let width = Strip::<S>::COLUMNS;
        let len = self.layer.key_head_size;
        let [query, key] = self.query_and_key(head);
        // The slices are cut to one length, so that the loop needs no bounds checks.
        let mut queries: [&[f32]; ROWS] = [&[]; ROWS];
        let mut keys = queries;
        let mut decays = [simd.zero(); ROWS];
        let mut inputs: [Line<S>; ROWS] = [[simd.zero(); MAX_VECTORS]; ROWS];
        for row in 0..ROWS {
            queries[row] = &self.filtered.row(first_row + row)[query.start..][..len];
            keys[row] = &self.filtered.row(first_row + row)[key.start..][..len];
            decays[row] = simd.splat(factors[row].decay);
            let values = Strip::load_line(simd, self.values(first_row + row, head, columns.clone()));
            for index in 0..Strip::<S>::VECTORS {
                inputs[row][index] = simd.mul(values[index], simd.splat(factors[row].beta));
            }
        }

        let mut sums: [Line<S>; ROWS] = [[simd.zero(); MAX_VECTORS]; ROWS];
        let mut rest = &mut strip.values[..];
        for channel in 0..len {
            let line;
            (line, rest) = rest.split_at_mut(width);
            if let Some((slot, start)) = next {
                self.states.prefetch(slot, start + channel * width, width);
            }
            for index in 0..Strip::<S>::VECTORS {
                let place = &mut line[index * S::LANES..];
                let mut state = simd.load(place);
                for row in 0..ROWS {
                    let added = simd.mul(simd.splat(keys[row][channel]), inputs[row][index]);
                    state = simd.mul_add(state, decays[row], added);
                    sums[row][index] = simd.mul_add(state, simd.splat(queries[row][channel]), sums[row][index]);
                }
                simd.store(state, place);
            }
        }

        for (row, mut results) in (first_row..).zip(sums) {
            let values = Strip::load_line(simd, self.values(row, head, columns.clone()));
            let gates = Strip::load_line(simd, self.gates(row, head, columns.clone()));
            for index in 0..Strip::<S>::VECTORS {
                results[index] = gated(simd, results[index], skip, [values[index], gates[index]]);
            }
            let first = head * self.layer.value_head_size + columns.start;
            // SAFETY: each column of each row belongs to one task.
            Strip::store_line(simd, results, unsafe { self.output.part(row, first, columns.len()) });
        }
    }
}
