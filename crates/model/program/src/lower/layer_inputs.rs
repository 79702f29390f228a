//! Lowers Gemma 4's per-layer embeddings. Before the first layer, each token gets an *input* for every layer. It is the
//! sum of a row from a table on disk and of a projection of the token's embedding.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use flowrig_spec::{LayerInputs, Role};

use crate::disk_table::{DiskTable, RowIds};
use crate::lower::builder::{Builder, Purpose};
use crate::lower::residual::Source;
use crate::operation::{Columns, Gate, Gating, Normalise, Operation, Store};
use crate::parameter::{Cut, Linear};

impl Builder<'_> {
    /// Computes the inputs of these `layers`, if the model has any. The residual stream must still hold the embeddings.
    pub fn layer_inputs(&mut self, layers: Range<usize>) {
        let Some(LayerInputs { size, layers: all_layers, rows }) = self.spec.layer_inputs else { return };
        self.layer = None;
        let kept = layers.start * size..layers.end * size;
        let buffer = self.own_buffer(kept.len());
        self.program.disk_tables.push(DiskTable {
            name: self.name(Role::LayerEmbeddings),
            rows,
            columns: all_layers * size,
            kept: kept.clone(),
            ids: RowIds::Token { in_crops: self.spec.crops.layer_input_token },
            scale: (size as f32).sqrt() * FRAC_1_SQRT_2,
            buffer,
        });
        let whole = self.plain(Role::LayerProjection, self.spec.hidden_size, &[all_layers * size], false);
        let projection = self.linear(Linear { cut: Cut::Outputs(vec![kept.clone()]), ..whole });
        let embeddings = Source { buffer: self.residual(), norm: None };
        let projected = self.project(embeddings, projection, Purpose::Unnormalised);
        // The model divides the projection by the root of the hidden size, which a norm cancels but for its epsilon.
        let norm = self.norm(Role::LayerProjectionNorm, size);
        self.program.norms[norm].epsilon *= self.spec.hidden_size as f32;
        self.program.norms[norm].scale = FRAC_1_SQRT_2;
        let of_rows = Normalise::of_rows(projected, norm, kept.len(), buffer, Store::Add);
        self.emit(Operation::Normalise(Normalise { group_len: size, ..of_rows }));
        self.layer_inputs.extend(layers.zip((0..).step_by(size).map(|first| Columns { buffer, first })));
    }

    /// Lowers a whole sublayer that gates its layer's input by the residual stream, and adds the result to the stream.
    /// Its matrices are small, so each rank computes all of it and saves a sum over the ranks.
    pub fn layer_input(&mut self, size: usize) {
        let hidden_size = self.spec.hidden_size;
        // A sublayer that is lowered by itself has no embeddings before it.
        let own = self.layer.and_then(|layer| self.layer_inputs.get(&layer).copied());
        let own = own.unwrap_or_else(|| Columns { buffer: self.own_buffer(size), first: 0 });
        let gates = Columns { buffer: self.in_section(own.buffer), ..own };
        let stream = Source { buffer: self.residual(), norm: None };
        let opening = self.linear(self.plain(Role::LayerInputGate, hidden_size, &[size], false));
        let values = self.project(stream, opening, Purpose::Inner);
        self.emit(Operation::Gate(Gate { gates, columns_per_gate: 1, values, function: Gating::Gelu }));
        let closing = self.linear(self.plain(Role::LayerInputOutput, size, &[hidden_size], false));
        let output = self.project(Source { buffer: values, norm: None }, closing, Purpose::Unnormalised);
        let norm = self.output_norm(Role::LayerInputOutputNorm);
        self.add_normalised(output, norm);
    }
}
