//! Checks the Gated DeltaNet and Mamba-2, with heads around the edges of a device's vectors and tiles.

use flowrig_program::{Operation, OutputGate, Rule, Scan, StateCache};
use rand::prelude::*;

use super::states::{self, Recurrent, Tolerances};
use super::{Load, Model, push, values};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Delta(OutputGate),
    Mamba,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub form: Form,
    /// These are the numbers of key heads and of value heads, and then their sizes.
    pub shape: [usize; 4],
    pub width: usize,
}

/// The first two have the published heads. The third leaves the states of the others at odd offsets.
pub const CASES: [Case; 7] = [
    Case { form: Form::Delta(OutputGate::Silu), shape: [1, 2, 128, 128], width: 4 },
    Case { form: Form::Mamba, shape: [2, 4, 128, 64], width: 4 },
    Case { form: Form::Delta(OutputGate::Sigmoid), shape: [3, 9, 3, 5], width: 2 },
    Case { form: Form::Delta(OutputGate::Silu), shape: [2, 2, 129, 70], width: 6 },
    Case { form: Form::Delta(OutputGate::Sigmoid), shape: [1, 1, 256, 33], width: 3 },
    Case { form: Form::Mamba, shape: [1, 3, 129, 70], width: 3 },
    Case { form: Form::Mamba, shape: [3, 3, 3, 5], width: 2 },
];

impl Case {
    /// Adds the layer, with its buffers, parameters and states, to `model`.
    pub fn declare(self, model: &mut Model, random: &mut StdRng) -> Scan {
        let Self { form, shape: [key_heads, value_heads, key_head_size, value_head_size], width } = self;
        let outputs = value_heads * value_head_size;
        let channels = 2 * key_heads * key_head_size + outputs;
        let [history, state] = [(width - 1) * channels, key_head_size * outputs].map(|len| {
            let cache = StateCache { offset: model.program.state_len(), len };
            push(&mut model.program.state_caches, cache)
        });
        // The first head remembers the whole sequence, and some of the others forget nearly all at once.
        let a_log = (0..value_heads).map(|head| 0.7 * head as f32 - 4.0).collect();
        let (rule, rates) = match form {
            Form::Delta(gate) => (Rule::Delta { norm: model.norm(values(random, value_head_size)), gate }, 2),
            Form::Mamba => (Rule::Mamba { skips: model.vector(values(random, value_heads)) }, 1),
        };
        let scan = Scan {
            rule,
            input: model.buffer(channels + outputs + rates * value_heads),
            key_heads,
            value_heads,
            key_head_size,
            value_head_size,
            filters: model.vector(values(random, channels * width)),
            filter_bias: (form == Form::Mamba).then(|| model.vector(values(random, channels))),
            width,
            a_log: model.vector(a_log),
            dt_bias: model.vector(values(random, value_heads)),
            history,
            state,
            filtered: model.buffer(channels),
            output: model.buffer(outputs),
        };
        // A device may size its working memory by the program's operations.
        model.program.forward.push(Operation::Scan(scan));
        scan
    }
}

/// Checks that a sequence of `len` tokens, at least 13, matches the interpreter, in the same bits however it is cut.
pub fn check(load: Load, cases: &[Case], len: usize) {
    let random = &mut StdRng::seed_from_u64(9);
    let mut model = Model::new(len);
    let layers = Vec::from_iter(cases.iter().map(|case| {
        let scan = case.declare(&mut model, random);
        let columns = model.program.buffers[scan.input].columns;
        let mut input = Vec::from_iter(values(random, len * columns).iter().map(|value| 3.0 * value));
        // In two rows, the rates are so large that a plain softplus or sigmoid would overflow.
        for (row, extreme) in [(4, -120.0), (6, 120.0)] {
            input[row * columns..][scan.rates().first..columns].fill(extreme);
        }
        Recurrent { operation: Operation::Scan(scan), input: (scan.input, input), output: scan.output }
    }));
    states::check(load, &model, &layers, Tolerances { outputs: 2e-4, states: 2e-5 });
}
