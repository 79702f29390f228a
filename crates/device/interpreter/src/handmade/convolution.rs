//! Checks short convolutions and the pool of states, in a program that has no paged cache.

use flowrig_program::{Convolve, Form, Operation, StateCache};
use rand::prelude::*;

use super::states::{self, Recurrent, Tolerances};
use super::{Load, Model, push, values};

const LEN: usize = 24;

/// Checks that a convolution matches the interpreter, in the same bits however its state travels.
pub fn check(load: Load) {
    let random = &mut StdRng::seed_from_u64(8);
    let mut model = Model::new(LEN);
    let cases = [
        (Form::Gated, 1, 2, false),
        (Form::Gated, 127, 3, true),
        (Form::Gated, 128, 3, false),
        (Form::Gated, 257, 6, true),
        (Form::Activated, 20, 3, true),
        (Form::Dilated(3), 257, 4, false),
    ];
    let cases = cases.map(|(form, channels, width, has_bias)| {
        let state = StateCache { offset: model.program.state_len(), len: (width - 1) * form.dilation() * channels };
        let convolve = Convolve {
            form,
            input: model.buffer(3 * channels),
            filters: model.vector(values(random, channels * width)),
            bias: has_bias.then(|| model.vector(values(random, channels))),
            width,
            state: push(&mut model.program.state_caches, state),
            output: model.buffer(channels),
        };
        (convolve, values(random, LEN * 3 * channels))
    });
    let layers = cases.map(|(convolve, input)| Recurrent {
        operation: Operation::Convolve(convolve),
        input: (convolve.input, input),
        output: convolve.output,
    });
    // A state is a plain product of two inputs, so it is exact.
    states::check(load, &model, &layers, Tolerances { outputs: 1e-6, states: 0.0 });
}
