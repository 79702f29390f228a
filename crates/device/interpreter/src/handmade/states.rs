//! Checks the ways in which steps can use the state slots, for any operation that carries a state.

use std::ops::Range;

use flowrig_device::{Batch, Executable};
use flowrig_program::{BufferId, Operation, Store};
use flowrig_step::{CacheEntry, Span, StateView, StateWrite};

use super::{Load, Model, assert_close, bits, run, span};

/// An operation with a state, and what its input buffer holds for one sequence.
pub(super) struct Recurrent {
    pub operation: Operation,
    pub input: (BufferId, Vec<f32>),
    pub output: BufferId,
}

pub(super) struct Tolerances {
    pub outputs: f32,
    pub states: f32,
}

/// Describes a span by its positions, the slot that it reads, and the end and the slot of each write.
fn with_state(positions: Range<usize>, read: Option<u32>, writes: &[(usize, u32)]) -> Span {
    let writes = writes.iter().map(|&(end, slot)| StateWrite { end, slot }).collect();
    Span { state: StateView { read, writes }, ..span(positions) }
}

/// Runs the spans through each layer, and returns all rows of its output. Each position has the row of the same number.
fn step(executable: &mut dyn Executable, model: &Model, layers: &[Recurrent], spans: &[Span]) -> Vec<Vec<f32>> {
    let len = model.settings.max_step_tokens;
    let batch = Batch::of_spans(spans[0].start, spans);
    let compute = |Recurrent { operation, input: (input, values), output }: &Recurrent| {
        executable.write_rows(*input, 0..len, values);
        let adds = matches!(operation, Operation::Convolve(convolve) if convolve.form.store() == Store::Add);
        let stale = vec![if adds { 0.25 } else { f32::NAN }; batch.rows.len() * model.program.buffers[*output].columns];
        executable.write_rows(*output, batch.rows.clone(), &stale);
        run(executable, operation.clone(), &batch);
        executable.read_rows(*output, 0..len).unwrap()
    };
    layers.iter().map(compute).collect()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect()
}

/// Checks that the layers match the interpreter, in the same bits however their states travel. The model must have at
/// least 13 rows.
pub(super) fn check(load: Load, model: &Model, layers: &[Recurrent], tolerances: Tolerances) {
    let len = model.settings.max_step_tokens;
    let mut sides = [load(model), model.interpreted()];
    // The first step has two sequences, and leaves a state after fewer tokens than a filter covers.
    let steps = [
        vec![with_state(0..10, None, &[(1, 0), (10, 1)]), with_state(10..len, None, &[(len, 2)])],
        vec![with_state(0..len, None, &[(9, 3), (len, 4)])],
    ];
    let mut whole = Vec::new();
    for spans in steps {
        let [actual, expected] = sides.each_mut().map(|side| step(side.as_mut(), model, layers, &spans));
        for (layer, (actual, expected)) in layers.iter().zip(actual.iter().zip(expected)) {
            assert_close(actual, &expected, tolerances.outputs, (&layer.operation, &spans));
        }
        whole = actual.concat();
    }
    let slots = [0, 1, 2, 3, 4].map(CacheEntry::State);
    let [states, expected] = sides.each_mut().map(|side| side.read_cache(&slots).unwrap());
    let [device, _] = &mut sides;
    let state_bytes = device.limits().cache.state_bytes;
    for (slot, pair) in states.chunks(state_bytes).zip(expected.chunks(state_bytes)).enumerate() {
        for cache in &model.program.state_caches {
            let [actual, expected] = [pair.0, pair.1].map(|bytes| floats(&bytes[4 * cache.offset..][..4 * cache.len]));
            assert_close(&actual, &expected, tolerances.states, (slot, cache));
        }
    }

    device.write_cache(CacheEntry::State(5), &states[3 * state_bytes..][..state_bytes]);
    let cuts: [&[Span]; 9] = [
        &[with_state(1..2, Some(0), &[(2, 0)])],
        &[with_state(2..9, Some(0), &[])],
        // The slot that is read is overwritten by the first write, although the second needs it too.
        &[with_state(9..13, Some(5), &[(10, 5), (11, 6)])],
        &[with_state(10..12, Some(5), &[(12, 5)])],
        &[with_state(9..10, Some(3), &[(10, 3)]), with_state(10..11, Some(1), &[(11, 0)])],
        &[with_state(11..13, Some(6), &[])],
        &[with_state(11..13, Some(0), &[])],
        &[with_state(10..12, Some(3), &[]), with_state(12..len, Some(5), &[(len, 7)])],
        // What an earlier sequence has left in a slot must not matter.
        &[with_state(0..10, None, &[(10, 2)])],
    ];
    for spans in cuts {
        assert!(bits(&step(device.as_mut(), model, layers, spans).concat()) == bits(&whole), "{spans:?}");
    }
    for (slot, same_as) in [(1, 1), (2, 1), (3, 1), (7, 4)] {
        let state = device.read_cache(&[CacheEntry::State(slot)]).unwrap();
        assert!(state == states[same_as * state_bytes..][..state_bytes], "slot {slot}");
    }
}
