//! The gated short convolution, which mixes each channel with its own values at the last few positions.
//!
//! Prefill and decode are the same loop in `f32`, and channels are independent, so a row's result is the same bits
//! however its sequence was cut into steps, and on any number of threads.

use std::ops::Range;

use crate::isa::with_simd;
use crate::matrix::SharedMatrix;
use crate::memory::with_scratch;
use crate::simd::{MAX_LANES, Simd, vectorized};
use crate::{Kernels, Matrix};

/// Each thread gets about this many tasks, so that the others can take over some from a slow one.
const TASKS_PER_THREAD: usize = 4;

/// The consecutive rows of one sequence, and the state slots that they read and write.
pub struct StateRows {
    pub rows: Range<usize>,
    /// The slot with the state before the first row. Without one, that state is zero.
    pub read: Option<usize>,
    /// Each pair is a row, and the slot that receives the state after that row. The pairs must be sorted by row.
    pub writes: Vec<(usize, usize)>,
}

/// The parameters of one layer, and where its state lies.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    /// The number of positions that a filter covers, including the current one.
    pub width: usize,
    /// The filter of each channel, with the weight of the oldest position first.
    pub filters: &'a [f32],
    pub bias: Option<&'a [f32]>,
    /// The state starts at this column of a slot. It is the filters' inputs at the last `width - 1` positions, oldest
    /// first.
    pub state_offset: usize,
}

/// The arguments of [`Kernels::convolve`], as its tasks share them.
struct Job<'a> {
    layer: Convolution<'a>,
    sequences: &'a [StateRows],
    input: &'a Matrix,
    states: SharedMatrix<'a>,
    output: SharedMatrix<'a>,
}

impl Kernels {
    /// Computes `output_gate * (bias + filter(input_gate * value))` for each channel of each sequence's rows.
    ///
    /// A row of `input` holds all input gates, then the output gates, then the values. A row of `states` is a state
    /// slot.
    pub fn convolve(
        &mut self,
        sequences: &[StateRows],
        states: &mut Matrix,
        layer: Convolution,
        input: &Matrix,
        output: &mut Matrix,
    ) {
        let channels = output.columns();
        assert_eq!((input.columns(), layer.filters.len()), (3 * channels, layer.width * channels));
        assert!(layer.state_offset + (layer.width - 1) * channels <= states.columns());
        let job = Job { layer, sequences, input, states: states.share(), output: output.share() };
        let isa = self.isa;
        let per_task = channels.div_ceil(TASKS_PER_THREAD * self.threads()).next_multiple_of(4 * MAX_LANES);
        self.pool.run(channels.div_ceil(per_task), &|task| {
            let own = task * per_task..channels.min((task + 1) * per_task);
            with_scratch(2 * layer.width * own.len(), |scratch| {
                with_simd!(isa, |simd| vectorized!(simd, job.run(own, scratch)));
            });
        });
    }
}

impl Job<'_> {
    /// Computes the task's `own` channels of all sequences.
    #[inline(always)]
    fn run(&self, own: Range<usize>, scratch: &mut [f32]) {
        let Convolution { width, bias, state_offset, .. } = self.layer;
        let channels = self.input.columns() / 3;
        let len = own.len();
        // The filters are transposed, so that the loops below run along the channels.
        let (filters, history) = scratch.split_at_mut(width * len);
        for (channel, filter) in self.layer.filters.chunks_exact(width).skip(own.start).take(len).enumerate() {
            filter.iter().enumerate().for_each(|(index, &weight)| filters[index * len + channel] = weight);
        }
        // The history is a ring of the last `width` inputs. In the filter of a row, input `index` lies here.
        let in_ring = |row: usize, index: usize| (row + index) % width * len..((row + index) % width + 1) * len;
        // SAFETY: each channel of each slot belongs to one task, which holds only one such part at a time.
        let state =
            |slot, index: usize| unsafe { self.states.part(slot, state_offset + index * channels + own.start, len) };
        for StateRows { rows, read, writes } in self.sequences {
            // The state is copied before any write, which may go to the same slot.
            for index in 0..width - 1 {
                match *read {
                    Some(slot) => history[in_ring(rows.start, index)].copy_from_slice(state(slot, index)),
                    None => history[in_ring(rows.start, index)].fill(0.0),
                }
            }
            let mut writes = writes.iter().peekable();
            for row in rows.clone() {
                let part = |number: usize| &self.input.row(row)[number * channels..][own.clone()];
                let [input_gates, output_gates, values] = [0, 1, 2].map(part);
                for (input, (gate, value)) in
                    history[in_ring(row, width - 1)].iter_mut().zip(input_gates.iter().zip(values))
                {
                    *input = gate * value;
                }
                // SAFETY: each channel of each row belongs to one task.
                let sums = unsafe { self.output.part(row, own.start, len) };
                match bias {
                    Some(bias) => sums.copy_from_slice(&bias[own.clone()]),
                    None => sums.fill(0.0),
                }
                for (index, weights) in filters.chunks_exact(len).enumerate() {
                    for (sum, (weight, input)) in sums.iter_mut().zip(weights.iter().zip(&history[in_ring(row, index)]))
                    {
                        *sum += weight * input;
                    }
                }
                for (sum, gate) in sums.iter_mut().zip(output_gates) {
                    *sum *= gate;
                }
                while let Some(&(_, slot)) = writes.next_if(|(after, _)| *after == row) {
                    (0..width - 1)
                        .for_each(|index| state(slot, index).copy_from_slice(&history[in_ring(row + 1, index)]));
                }
            }
        }
    }
}
