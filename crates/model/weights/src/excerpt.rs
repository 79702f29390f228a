//! Cuts a model down to one sublayer of each kind, for a quick check of a device.

use std::collections::BTreeSet;
use std::sync::Arc;

use flowrig_program::{Attend, Index, Linear, Operation, Program};
use flowrig_quant::WeightFormat;
use flowrig_quant::groups::Layout;
use flowrig_spec::{ModelSpec, Sublayer};

use crate::linear::LinearWeights;
use crate::weights::{Found, Weights};

/// Returns what a device picks a layer's kernels by, beside its shape.
fn encoding(linear: &LinearWeights) -> (WeightFormat, Vec<Layout>) {
    let format = linear.format(None);
    let mut layouts = Vec::new();
    if matches!(format, WeightFormat::Groups(_)) {
        for layout in linear.scheme().parts.into_iter().flat_map(|part| part.layouts) {
            if !layouts.contains(&layout) {
                layouts.push(layout);
            }
        }
        layouts.sort_by_cached_key(|layout| format!("{layout:?}"));
    }
    (format, layouts)
}

impl Found<'_> {
    /// Returns a model of just these sublayers.
    fn with_sublayers(&self, sublayers: Vec<Sublayer>) -> ModelSpec {
        ModelSpec { sublayers, ..self.spec.clone() }
    }

    /// Returns the first sublayer of each kind, and those that they read from. Two are of a kind if their shapes, their
    /// options and the encodings of their weights are equal.
    fn distinct_sublayers(&self) -> Vec<Sublayer> {
        let mut kinds = Vec::new();
        let mut indices = BTreeSet::new();
        for (index, sublayer) in self.spec.sublayers.iter().enumerate() {
            let alone = self.with_sublayers(vec![sublayer.clone()]);
            let linears = Program::lower(&alone, &alone.whole()).linears;
            let own = linears.iter().filter(|linear| linear.name.layer.is_some());
            let encodings = Vec::from_iter(own.map(|Linear { name, .. }| encoding(&self.linears[name][0])));
            let kind = (Sublayer { layer: 0, ..sublayer.clone() }, encodings);
            if !kinds.contains(&kind) {
                kinds.push(kind);
                indices.insert(index);
                indices.extend(sublayer.earlier_layer().and_then(|layer| self.spec.attention_index(layer)));
            }
        }
        indices.into_iter().map(|index| self.spec.sublayers[index].clone()).collect()
    }
}

impl Weights<'_> {
    /// Returns the smallest model that has every kind of operation of this one. If `tokens` are given, its vocabulary
    /// has only those, numbered from zero.
    pub fn excerpt(&self, tokens: Option<&[usize]>) -> Self {
        let mut spec = self.found.with_sublayers(self.found.distinct_sublayers());
        spec.vocab_size = tokens.map_or(spec.vocab_size, <[usize]>::len);
        let mut excerpt = Self::bind(self.spec, Arc::clone(&self.found), Program::lower(&spec, &spec.whole()));
        for (Linear { name, .. }, layers) in excerpt.program.linears.iter().zip(&mut excerpt.linears) {
            if let Some(tokens) = tokens.filter(|_| name.is_table()) {
                layers[0] = Arc::new(Arc::clone(&self.found.linears[name][0]).keep_outputs(tokens.iter().copied()));
            }
        }
        excerpt
    }

    /// Makes every indexer choose this many positions, rounded up to whole groups.
    pub fn with_index_budget(mut self, positions: usize) -> Self {
        let Program { forward, buffers, .. } = Arc::make_mut(&mut self.program);
        for operation in forward {
            if let Operation::Index(Index { selection, .. })
            | Operation::Attend(Attend { selection: Some(selection), .. }) = operation
            {
                selection.groups = positions.div_ceil(selection.group_len);
                buffers[selection.buffer].columns = selection.groups;
            }
        }
        self
    }
}
