//! Short convolutions, whose state is their last few inputs. Each takes one kernel.

use flowrig_program::{Convolve, Form, Store};

use crate::cache::Caches;
use crate::kernel::Kernel;
use crate::model::Model;
use crate::states::StatePlan;
use crate::stream::{Cost, Stream};

pub(crate) fn convolve(stream: &mut Stream, model: &Model, caches: &Caches, operation: &Convolve, plan: &StatePlan) {
    let &Convolve { form, filters, bias, width, state, .. } = operation;
    let [input, output] = [operation.input, operation.output].map(|id| &model.buffers[id]);
    let rows = &plan.rows;
    let channels = output.columns;
    let is_gated = form == Form::Gated;
    let inputs = if is_gated { 3 * channels } else { channels };
    let states = &caches.state_banks[state];
    assert!(inputs <= input.columns && rows.end <= input.rows.min(output.rows));
    assert!(width >= 2 && states.part_bytes == 4 * operation.reach() * channels);
    let biases = bias.map_or(&stream.nothing, |id| &model.vectors[id]).clone();
    let sizes = [plan.of_rows, rows.start, channels, width, form.dilation(), input.stride(), output.stride()];
    let flags = [bias.is_some(), is_gated, form.store() == Store::Add].map(usize::from);
    stream.dispatch(
        Kernel::Convolve,
        &[&stream.tables(), &input.buffer, &model.vectors[filters], &biases, &states.buffer, &output.buffer],
        &[&sizes[..], &flags].concat(),
        [rows.len(), channels.div_ceil(128), 1],
        Cost { operations: 2 * rows.len() * width * channels, ..Cost::moving(4 * rows.len() * (inputs + channels)) },
    );
}
