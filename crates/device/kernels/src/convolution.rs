//! The short convolution, which mixes each channel with its own values at the last few positions.
//!
//! Prefill and decode are the same loop in `f32`, and channels are independent, so a row's result is the same bits
//! however its sequence was cut into steps, and on any number of threads.

use std::ops::Range;

use crate::isa::with_simd;
use crate::matrix::SharedMatrix;
use crate::memory::{prefetch_all, with_scratch};
use crate::simd::{MAX_LANES, Simd, math, vectorized};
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
    /// The state starts at this column of a slot. It is the filters' inputs at all the positions that they reach back
    /// to, oldest first.
    pub state_offset: usize,
}

/// What surrounds the filters.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// A channel becomes `output_gate * filter(input_gate * value)`. A row of the input holds all input gates, then the
    /// output gates, then the values.
    Gated,
    /// The filters read the first columns of the input as they are, and SiLU follows them.
    Activated,
    /// The same is added to the output, and a filter's positions lie this far apart.
    Dilated(usize),
}

/// The arguments of [`Kernels::filter`], as its tasks share them.
struct Job<'a> {
    form: Form,
    channels: usize,
    dilation: usize,
    /// The number of positions in a state.
    reach: usize,
    layer: Convolution<'a>,
    sequences: &'a [StateRows],
    input: &'a Matrix,
    states: SharedMatrix<'a>,
    output: SharedMatrix<'a>,
}

impl Kernels {
    /// Passes each channel of each sequence's rows through its filter. A row of `states` is a state slot.
    pub fn filter(
        &mut self,
        form: Form,
        sequences: &[StateRows],
        states: &mut Matrix,
        layer: Convolution,
        input: &Matrix,
        output: &mut Matrix,
    ) {
        let channels = output.columns();
        assert_eq!(layer.filters.len(), layer.width * channels);
        assert!(form != Form::Gated || input.columns() == 3 * channels);
        let dilation = if let Form::Dilated(dilation) = form { dilation } else { 1 };
        let reach = (layer.width - 1) * dilation;
        assert!(layer.state_offset + reach * channels <= states.columns());
        let job = Job {
            form,
            channels,
            dilation,
            reach,
            layer,
            sequences,
            input,
            states: states.share(),
            output: output.share(),
        };
        let isa = self.isa;
        let per_task = channels.div_ceil(TASKS_PER_THREAD * self.threads()).next_multiple_of(4 * MAX_LANES);
        self.pool.run(channels.div_ceil(per_task), &|task| {
            let own = task * per_task..channels.min((task + 1) * per_task);
            with_scratch((layer.width + reach + 1) * own.len().next_multiple_of(MAX_LANES), |scratch| {
                with_simd!(isa, |simd| vectorized!(simd, job.run(simd, own, scratch)));
            });
        });
    }
}

impl Job<'_> {
    /// Computes the task's `own` channels of all sequences.
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, own: Range<usize>, scratch: &mut [f32]) {
        let Convolution { width, bias, state_offset, .. } = self.layer;
        let Self { channels, dilation, reach, .. } = *self;
        let ring = reach + 1;
        let len = own.len();
        // What lies between `len` and `stride` is left over from other tasks, and its results are not stored.
        let stride = len.next_multiple_of(MAX_LANES);
        // The filters are transposed, so that the loops below run along the channels.
        let (filters, history) = scratch.split_at_mut(width * stride);
        for (channel, filter) in self.layer.filters.chunks_exact(width).skip(own.start).take(len).enumerate() {
            filter.iter().enumerate().for_each(|(index, &weight)| filters[index * stride + channel] = weight);
        }
        // The history is a ring of the last inputs. Of those that a row reaches, number `index` lies here.
        let in_ring = |row: usize, index: usize| {
            let start = (row + index) % ring * stride;
            start..start + len
        };
        // SAFETY: each channel of each slot belongs to one task, which holds only one such part at a time.
        let state =
            |slot, index: usize| unsafe { self.states.part(slot, state_offset + index * channels + own.start, len) };
        for StateRows { rows, read, writes } in self.sequences {
            // The state is copied before any write, which may go to the same slot.
            for index in 0..reach {
                match *read {
                    Some(slot) => history[in_ring(rows.start, index)].copy_from_slice(state(slot, index)),
                    None => history[in_ring(rows.start, index)].fill(0.0),
                }
            }
            let mut writes = writes.iter().peekable();
            for row in rows.clone() {
                let part = |number: usize| &self.input.row(row)[number * channels..][own.clone()];
                let newest = &mut history[in_ring(row, reach)];
                newest.copy_from_slice(part(0));
                if self.form == Form::Gated {
                    newest.iter_mut().zip(part(2)).for_each(|(input, value)| *input *= value);
                }
                // A task's parts of two rows lie too far apart for the hardware to prefetch them.
                if row + 1 < rows.end {
                    prefetch_all(&self.input.row(row + 1)[own.clone()]);
                    self.output.prefetch(row + 1, own.start, len);
                }
                // SAFETY: each channel of each row belongs to one task.
                let sums = unsafe { self.output.part(row, own.start, len) };
                let oldest = row % ring;
                for (sums, at) in sums.chunks_mut(S::LANES).zip((0..).step_by(S::LANES)) {
                    let mut sum = match bias {
                        Some(bias) => simd.load_part(&bias[own.start + at..]),
                        None => simd.zero(),
                    };
                    let mut place = oldest;
                    for index in 0..width {
                        let weights = simd.load(&filters[index * stride + at..]);
                        sum = simd.mul_add(weights, simd.load(&history[place * stride + at..]), sum);
                        place += dilation;
                        place -= if place >= ring { ring } else { 0 };
                    }
                    sum = match self.form {
                        Form::Gated => simd.mul(sum, simd.load_part(&part(1)[at..])),
                        Form::Activated => math::times_sigmoid(simd, sum, sum),
                        Form::Dilated(_) => simd.add(simd.load_part(sums), math::times_sigmoid(simd, sum, sum)),
                    };
                    simd.store_part(sum, sums);
                }
                while let Some(&(_, slot)) = writes.next_if(|(after, _)| *after == row) {
                    (0..reach).for_each(|index| state(slot, index).copy_from_slice(&history[in_ring(row + 1, index)]));
                }
            }
        }
    }
}
