//! Brings a head's queries, keys and values into the layouts that its two products read.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::{Bidirectional, Task};
use crate::attention::rope::norm_and_rope;
use crate::format::FloatOperand;
use crate::memory::prefetch_all;
use crate::simd::Simd;

/// The rows of a head lie pages apart, where no hardware prefetches, so packing fetches this many rows ahead.
const ROWS_AHEAD: usize = 8;

impl<S: Simd, F: FloatOperand> Task<'_, S, F> {
    /// Leaves a position's query, key or value, for a `part` of zero, one or two, in the first or the second head of
    /// `spare`. A position beyond the text gives zeros.
    #[inline(always)]
    fn prepare(&mut self, part: usize, position: usize, place: usize) {
        let Bidirectional { input, heads, head_size, norms, rotations, .. } = *self.job;
        let (places, spare) = self.spare.split_at_mut(2 * self.width);
        let prepared = &mut places[place * self.width..][..self.width];
        let row = self.text.start + position;
        if row >= self.text.end {
            return prepared.fill(0.0);
        }
        let first = (part * heads + self.head) * head_size;
        let head = &input.row(row)[first..][..head_size];
        prefetch_all(&input.row((row + ROWS_AHEAD).min(self.text.end - 1))[first..][..head_size]);
        match (norms, rotations.filter(|_| part < 2)) {
            (None, None) => {
                for (from, to) in head.chunks(S::LANES).zip(prepared.chunks_exact_mut(S::LANES)) {
                    self.simd.store(self.simd.load_part(from), to);
                }
            }
            (norms, rotations) => {
                let rotation = rotations.map_or(&[][..], |rotations| rotations.row(row));
                norm_and_rope(self.simd, head, norms.map(|norms| norms[part]), rotation, prepared, spare);
            }
        }
    }

    #[inline(always)]
    pub(super) fn pack(&mut self, positions: Range<usize>) {
        let simd = self.simd;
        let width = self.width;
        let words = width / F::GROUP;
        for position in positions.start..positions.end.next_multiple_of(S::TILE_COLUMNS) {
            self.prepare(1, position, 0);
            let (key, narrow) = self.spare.split_at_mut(2 * width);
            for channel in (0..width).step_by(S::LANES) {
                F::store_input(simd, simd.load(&key[channel..]), narrow, channel);
            }
            let lane = position % S::TILE_COLUMNS;
            let panel = &mut self.keys[(position - lane) * words..][..words * S::TILE_COLUMNS];
            panel.chunks_exact_mut(S::TILE_COLUMNS).zip(&*narrow).for_each(|(step, &word)| step[lane] = word);
        }
        for position in positions.step_by(F::GROUP) {
            for place in 0..F::GROUP {
                self.prepare(2, position + place, place);
            }
            let packed = &mut self.values[position / F::GROUP * width..][..width];
            for channel in (0..width).step_by(S::LANES) {
                let first = simd.load(&self.spare[channel..]);
                let vectors =
                    if F::GROUP == 1 { [first; 2] } else { simd.zip(first, simd.load(&self.spare[width + channel..])) };
                for index in 0..F::GROUP {
                    F::store_input(simd, vectors[index], packed, channel * F::GROUP + index * S::LANES);
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn load_queries(&mut self, group: Range<usize>) {
        let simd = self.simd;
        let scale = simd.splat(LOG2_E * self.job.scale);
        self.numerators[..group.len() * self.width].fill(0.0);
        self.denominators.fill(0.0);
        // This is finite, since a stretch may be hidden from a query, and infinities would then give NaN.
        self.maxima.fill(f32::MIN);
        for (index, position) in group.enumerate() {
            self.prepare(0, position, 0);
            for channel in (0..self.width).step_by(S::LANES) {
                let scaled = simd.mul(simd.load(&self.spare[channel..]), scale);
                F::store_input(simd, scaled, &mut self.queries[index * self.width..], channel);
            }
        }
    }
}
