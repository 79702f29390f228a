//! Translates attention and its indexer into calls of the kernels.

use flowrig_kernels::{
    self as kernels, AttentionInputs, AttentionPlan, Budget, Indexer, Kernels, KvCache, Matrix, Scoring,
};
use flowrig_program::{Attend, Columns, Index, NormId, Selection};

use crate::parameters::Parameters;

/// What these operations read and write, for one batch and one block table.
pub(crate) struct Attention<'a> {
    pub kernels: &'a mut Kernels,
    pub buffers: &'a mut [Matrix],
    pub parameters: &'a Parameters,
    pub cache: &'a mut KvCache,
    pub plan: &'a AttentionPlan,
}

fn budget(Selection { group_len, groups, .. }: Selection) -> Budget {
    Budget { group_len, groups }
}

impl Attention<'_> {
    pub fn attend(self, attend: &Attend) {
        let Self { kernels, buffers, parameters, cache, plan } = self;
        let norm = |norm: Option<NormId>| norm.map(|norm| &parameters.norms[norm]);
        let mut output = buffers[attend.output].take();
        let new = attend.stored.map(|stored| kernels::KeysAndValues {
            layer: attend.cache,
            matrix: &buffers[stored.buffer],
            first_key: stored.first_key,
            first_value: stored.first_value,
            key_norm: norm(stored.key_norm),
            value_norm: norm(stored.value_norm),
            rotations: &buffers[stored.rotations],
        });
        let inputs = AttentionInputs { queries: &buffers[attend.queries], rotations: &buffers[attend.rotations], new };
        let scoring = Scoring {
            layer: attend.cache,
            query_norm: norm(attend.query_norm),
            scale: attend.score_scale,
            cap: attend.score_cap,
            window: attend.window,
            selection: attend
                .selection
                .map(|own| kernels::Selection { budget: budget(own), groups: &buffers[own.buffer] }),
            sinks: attend.sinks.map(|sinks| &parameters.vectors[sinks][..]),
        };
        kernels.attend(plan, cache, scoring, inputs, &mut output);
        buffers[attend.output] = output;
    }

    pub fn index(self, index: &Index) {
        let Self { kernels, buffers, parameters, cache, plan } = self;
        let mut output = buffers[index.selection.buffer].take();
        let columns = |Columns { buffer, first }| (&buffers[buffer], first);
        let indexer = Indexer {
            layer: index.cache,
            queries: columns(index.queries),
            query_norm: index.query_norm.map(|norm| &parameters.norms[norm]),
            weights: index.weights.map(columns),
            key: columns(index.key),
            key_norm: &parameters.norms[index.key_norm],
            key_bias: index.key_bias.map(|bias| &parameters.vectors[bias][..]),
            rotations: index.rotations.map(|buffer| &buffers[buffer]),
            budget: budget(index.selection),
        };
        kernels.index(plan, cache, &indexer, &mut output);
        buffers[index.selection.buffer] = output;
    }
}
