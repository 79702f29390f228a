//! Lowers Qwen4's n-gram layer. Its matrices are a small part of the model, so each rank computes all of it, and saves
//! a sum over the ranks.

use flowrig_spec::{NgramSpec, Role};

use crate::disk_table::{DiskTable, RowIds};
use crate::lower::builder::{Builder, Purpose};
use crate::lower::residual::Source;
use crate::operation::streams::{Compare, Inject, StreamOperation, Weighting};
use crate::operation::{Columns, Convolve, Form, Operation, Store};

impl Builder<'_> {
    /// Lowers the whole sublayer, which adds to all residual streams.
    pub fn ngrams(&mut self, spec: &NgramSpec) {
        let hidden_size = self.spec.hidden_size;
        let channels = self.spec.residual_size();
        let streams = self.residual();
        let embeddings = self.own_buffer(spec.embedding_size());
        self.program.disk_tables.push(DiskTable {
            name: self.name(Role::NgramTable),
            rows: spec.rows,
            columns: spec.columns,
            kept: 0..spec.columns,
            ids: RowIds::Ngrams(spec.hash.clone()),
            scale: 1.0,
            buffer: embeddings,
        });
        let linear = self.linear(self.plain(Role::NgramInput, spec.embedding_size(), &[channels, hidden_size], false));
        let keys = self.project(Source { buffer: embeddings, norm: None }, linear, Purpose::MixerInput);
        let value = Columns { buffer: keys, first: channels };

        let queries = self.buffer(Purpose::NormalisedStreams, channels);
        self.normalise_streams(Role::NgramKeyNorm, (hidden_size as f32).sqrt().recip(), keys, keys);
        self.normalise_streams(Role::NgramQueryNorm, 1.0, streams, queries);
        let scores = self.buffer(Purpose::StreamScores, channels / hidden_size);
        self.emit(Operation::Streams(StreamOperation::Compare(Compare { queries, keys, output: scores })));

        // The gated value is added to the streams, and also passes the filters. It takes the place of the queries.
        let gated = queries;
        let scores = Some((Columns { buffer: scores, first: 0 }, Weighting::Rooted));
        for (output, store) in [(streams, Store::Add), (gated, Store::Overwrite)] {
            self.emit(Operation::Streams(StreamOperation::Inject(Inject { input: value, scores, output, store })));
        }
        self.normalise_streams(Role::NgramFilterNorm, 1.0, gated, gated);
        let dilation = spec.hash.multipliers.len();
        let convolve = Convolve {
            form: Form::Dilated(dilation),
            input: gated,
            filters: self.vector(Role::NgramFilters, &[channels, 1, spec.width], Some(0..channels)),
            bias: None,
            width: spec.width,
            state: self.state((spec.width - 1) * dilation * channels),
            output: streams,
        };
        self.emit(Operation::Convolve(convolve));
    }
}
