//! Gemma 4's clipped layers, in which each module clamps its input and its output to bounds of its own.

use flowrig_quant::Activation;
use flowrig_spec::{Bound, Module, Role};

use crate::lower::builder::{Builder, Purpose, declare};
use crate::lower::residual::Source;
use crate::operation::encoder::{Map, Mapping};
use crate::operation::{Columns, Gate, Gating, Normalise, Operation, Project, Store};
use crate::parameter::{Linear, Vector};

impl Builder<'_> {
    /// Calls `lower`, and takes each projection that it emits apart into clipped modules.
    pub fn clipped(&mut self, lower: impl FnOnce(&mut Self)) {
        let first_operation = self.program.forward.len();
        let first_linear = self.program.linears.len();
        lower(self);
        let linears = self.program.linears.split_off(first_linear);
        for operation in self.program.forward.split_off(first_operation) {
            match operation {
                Operation::Project(project) => self.clip(project, &linears[project.linear - first_linear]),
                other => self.emit(other),
            }
        }
    }

    fn clip(&mut self, Project { mut input, norm, output, store, .. }: Project, whole: &Linear) {
        assert_eq!(store, Store::Overwrite, "a clipped sublayer has an output norm");
        let inputs = whole.whole_inputs;
        if let Some(norm) = norm {
            let normalised = self.hidden(Purpose::BodyInput);
            self.emit(Operation::Normalise(Normalise::of_rows(input, norm, inputs, normalised, Store::Overwrite)));
            input = normalised;
        }
        let start = |buffer| Columns { buffer, first: 0 };
        let mut destination = start(output);
        for (&module, &outputs) in Module::of(whole.name.role).iter().zip(&whole.modules) {
            let clamped = self.buffer(Purpose::ClampedInput, inputs);
            self.clamp(module, [Bound::InputMin, Bound::InputMax], start(input), inputs, start(clamped));
            let linear = self.linear(self.plain(Role::Clipped(module), inputs, &[outputs], whole.has_bias));
            let sums = start(self.project(Source { buffer: clamped, norm: None }, linear, Purpose::UnclampedOutput));
            let bounds = [Bound::OutputMin, Bound::OutputMax];
            if module == Module::Up {
                assert_eq!(whole.activation, Activation::Gated(flowrig_quant::Gate::GeluTanh));
                self.clamp(module, bounds, sums, outputs, sums);
                let gate = Gate { gates: sums, columns_per_gate: 1, values: output, function: Gating::Gelu };
                self.emit(Operation::Gate(gate));
            } else {
                self.clamp(module, bounds, sums, outputs, destination);
                destination.first += outputs;
            }
        }
    }

    fn clamp(&mut self, module: Module, bounds: [Bound; 2], input: Columns, len: usize, output: Columns) {
        let [min, max] = bounds.map(|bound| {
            let name = self.name(Role::Bound(module, bound));
            declare(&mut self.program.vectors, Vector { name, shape: Vec::new(), kept: Vec::from_iter(Some(0..1)) })
        });
        self.emit(Operation::Map(Map { input, len, function: Mapping::Clamp { min, max }, output }));
    }
}
