//! Lowers the head of a model that gives one vector for a whole text.

use flowrig_spec::{HeadLayer, PoolerSpec, PoolingMode, Role};

use crate::ids::BufferId;
use crate::lower::builder::{Builder, Purpose};
use crate::operation::encoder::{Pool, Reduction};
use crate::operation::{Normalise, Operation, Project, Store};
use crate::parameter::{Cut, Linear};
use crate::program::Section;

/// Returns how all of a text's rows are reduced, or `None` if one of them is selected.
pub(crate) fn reduction(pooler: &PoolerSpec) -> Option<Reduction> {
    match pooler.pooling {
        PoolingMode::First | PoolingMode::Last => None,
        PoolingMode::Mean => Some(Reduction::Mean),
        PoolingMode::Max => Some(Reduction::Max),
    }
}

impl Builder<'_> {
    /// Pools the residual stream, unless the head has selected its rows already, and applies the pooler's layers.
    pub fn pool(&mut self, pooler: &PoolerSpec) {
        self.layer = None;
        let mut input = self.final_states(pooler);
        if let Some(reduction) = reduction(pooler) {
            self.section = Section::Head;
            let output = self.hidden(Purpose::Residual);
            self.emit(Operation::Pool(Pool { input, reduction, output }));
            input = output;
        }
        for (index, layer) in pooler.layers.iter().enumerate() {
            let role = Role::Head(index);
            let width = self.program.buffers[input].columns;
            let linear = match *layer {
                HeadLayer::Dense { outputs, has_bias, activation, .. } => {
                    Linear { activation, ..self.plain(role, width, &[outputs], has_bias) }
                }
                HeadLayer::Verdict(tokens) => Linear {
                    activation: self.logit_activation(),
                    cut: Cut::Outputs(tokens.map(|token| token as usize..token as usize + 1).into()),
                    ..self.plain(role, width, &[self.spec.vocab_size], false)
                },
                HeadLayer::Norm { .. } => {
                    self.normalise(role, input, input);
                    continue;
                }
            };
            let output = self.buffer(Purpose::HeadLayer(index), linear.outputs());
            let linear = self.linear(linear);
            self.emit(Operation::Project(Project { input, norm: None, linear, output, store: Store::Overwrite }));
            input = output;
        }
        self.program.outputs = vec![input];
    }

    /// Returns a buffer with what Transformers calls the last hidden states.
    fn final_states(&mut self, pooler: &PoolerSpec) -> BufferId {
        if self.spec.norms_follow {
            return self.residual();
        }
        let source = self.final_source();
        if let Some(norm) = source.norm {
            if !pooler.gives_verdict() {
                // The scale of the logits is no part of those states.
                self.program.norms[norm].scale = 1.0;
            }
            let (buffer, len) = (source.buffer, self.spec.hidden_size);
            self.emit(Operation::Normalise(Normalise::of_rows(buffer, norm, len, buffer, Store::Overwrite)));
        }
        source.buffer
    }
}
