//! Short convolutions, whose state is their last few inputs. Each takes one kernel.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_device::{Batch, state_writes};
use flowrig_program::{Convolve, Form, Store};

use crate::cache::Caches;
use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::matrix::Matrix;
use crate::model::Model;
use crate::stream::{Cost, Stream};

const THREADS: usize = 256;

/// Describes the span that a row belongs to.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SpanOfRow {
    /// This is the list that [`state_writes`] returns.
    writes: Address,
    write_count: u32,
    /// The span has so many tokens, of which so many come before the row's own.
    tokens: u32,
    token: u32,
    /// This is `u32::MAX` at the start of a sequence.
    read_slot: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Arguments {
    spans: Address,
    input: Address,
    filters: Address,
    biases: Address,
    states: Address,
    output: Address,
    slot_stride: u64,
    channels: u32,
    input_stride: u32,
    output_stride: u32,
    unused: u32,
}

/// What all convolutions of a batch share: which states its rows read and write.
pub(crate) struct StatePlan {
    spans: Address,
    rows: Range<usize>,
}

impl StatePlan {
    /// Plans a batch for a pool with this many `slots`.
    pub fn new(stream: &mut Stream, batch: &Batch, slots: usize) -> Self {
        let mut of_rows = Vec::with_capacity(batch.rows.len());
        for span in batch.spans {
            let writes = state_writes(span, slots);
            let first = SpanOfRow {
                writes: stream.list(&writes),
                write_count: writes.len() as u32,
                tokens: span.tokens.len() as u32,
                token: 0,
                read_slot: span.state.read.unwrap_or(u32::MAX),
            };
            of_rows.extend((0..first.tokens).map(|token| SpanOfRow { token, ..first }));
        }
        assert_eq!(of_rows.len(), batch.rows.len());
        Self { spans: stream.table(&of_rows), rows: batch.rows.clone() }
    }
}

/// Has the kernel for each form and each width of a filter.
#[derive(Default)]
pub(crate) struct Convolutions(HashMap<(Form, usize), Kernel<Arguments>>);

impl Convolutions {
    pub fn declare(&mut self, stream: &mut Stream, &Convolve { form, width, .. }: &Convolve) -> Kernel<Arguments> {
        assert!(width >= 2);
        *self.0.entry((form, width)).or_insert_with(|| {
            let constants = vec![
                ("WIDTH", width),
                ("DILATION", form.dilation()),
                ("GATED", usize::from(form == Form::Gated)),
                ("ADDS", usize::from(form.store() == Store::Add)),
            ];
            stream.kernels.declare(Variant {
                source: source!("convolve"),
                constants,
                threads: THREADS,
                shared_bytes: 0,
            })
        })
    }

    pub fn run(&mut self, stream: &mut Stream, model: &Model, caches: &Caches, convolve: &Convolve, plan: &StatePlan) {
        let kernel = self.declare(stream, convolve);
        let [input, output] = [convolve.input, convolve.output].map(|id| &model.buffers[id]);
        let state = &model.program.state_caches[convolve.state];
        let channels = output.columns;
        let inputs = if convolve.form == Form::Gated { 3 * channels } else { channels };
        assert!(inputs <= input.columns && state.len == convolve.reach() * channels);
        let arguments = Arguments {
            spans: plan.spans,
            input: input.row(plan.rows.start),
            filters: model.vectors[convolve.filters].address,
            biases: convolve.bias.map_or(0, |bias| model.vectors[bias].address),
            states: caches.states() + (state.offset * size_of::<f32>()) as Address,
            output: output.row(plan.rows.start),
            slot_stride: (caches.size.state_bytes / size_of::<f32>()) as u64,
            channels: channels as u32,
            input_stride: input.stride() as u32,
            output_stride: output.stride() as u32,
            unused: 0,
        };
        let cost = Cost::moving(4 * Matrix::bytes(plan.rows.len(), channels));
        stream.launch(kernel, plan.rows.len() * channels.div_ceil(THREADS), &arguments, cost);
    }
}
