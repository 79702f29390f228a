//! What a body reads of the residual stream, and where its output goes. Bodies know nothing else of the stream.
//!
//! With one stream, a body normalises it and adds to it, within its own first and last operations. With several, it
//! reads a mix of them, and its output is *injected* into each afterwards. Each rank computes all of that, since
//! sharing it out would take two more exchanges.

use flowrig_spec::{NormKind, Role, Streams};

use crate::ids::{BufferId, LinearId, NormId};
use crate::lower::builder::{Builder, Purpose};
use crate::operation::streams::{Inject, Mix, StreamOperation, Weighting};
use crate::operation::{Columns, Normalise, Operation, Project, Store};

/// The input of a body, or of the output layer: a buffer, and a norm that whatever reads it has to apply.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub buffer: BufferId,
    pub norm: Option<NormId>,
}

impl Builder<'_> {
    /// Returns the buffer with all residual streams.
    pub fn residual(&mut self) -> BufferId {
        self.buffer(Purpose::Residual, self.spec.residual_size())
    }

    /// Returns the input of the body whose norm has this role. A body calls this once, before it declares or emits
    /// anything else, since this may emit operations.
    pub fn source(&mut self, role: Role) -> Source {
        if let Some(buffer) = self.normalised_input.take() {
            return Source { buffer, norm: None };
        }
        if let Some(streams) = self.spec.streams {
            return Source { buffer: self.mix(streams, role), norm: None };
        }
        let residual = self.residual();
        self.following_norm = self.spec.norms_follow.then_some(role);
        if std::mem::take(&mut self.skips_norm) || self.spec.norms_follow {
            return Source { buffer: residual, norm: None };
        }
        if self.spec.norm_kind == NormKind::Rms {
            return Source { buffer: residual, norm: Some(self.residual_norm(role)) };
        }
        // A projection can apply only an RMS norm itself.
        let buffer = self.hidden(Purpose::BodyInput);
        self.normalise(role, residual, buffer);
        Source { buffer, norm: None }
    }

    /// Emits a norm of the model's kind over whole rows of `input`, which may be the `output` too.
    pub fn normalise(&mut self, role: Role, input: BufferId, output: BufferId) {
        self.normalise_as(self.spec.norm_kind, role, input, output);
    }

    /// Emits a norm of any kind, and returns it.
    pub fn normalise_as(&mut self, kind: NormKind, role: Role, input: BufferId, output: BufferId) -> NormId {
        let len = self.program.buffers[input].columns;
        let norm = self.norm(role, len);
        let bias = (kind == NormKind::Layer { has_bias: true }).then(|| self.vector(role, &[len], Some(0..len)));
        bias.inspect(|&bias| self.program.vectors[bias].name.is_bias = true);
        let of_rows = Normalise::of_rows(input, norm, len, output, Store::Overwrite);
        self.emit(Operation::Normalise(Normalise { is_centred: kind != NormKind::Rms, bias, ..of_rows }));
        norm
    }

    /// Returns where a body stores its output, and how. [`Self::inject`] has to follow.
    pub fn destination(&mut self) -> (BufferId, Store) {
        match self.spec.streams {
            None => (self.residual(), Store::Add),
            Some(_) => (self.hidden(Purpose::BodyOutput), Store::Overwrite),
        }
    }

    /// Projects a source into a buffer, as every body does first.
    pub fn project(&mut self, source: Source, linear: LinearId, purpose: Purpose) -> BufferId {
        let Source { buffer: input, norm } = source;
        let output = self.buffer(purpose, self.program.linears[linear].outputs());
        self.emit(Operation::Project(Project { input, norm, linear, output, store: Store::Overwrite }));
        output
    }

    /// Normalises each stream of `input` by itself, with gains that are multiplied by `scale`.
    pub fn normalise_streams(&mut self, role: Role, scale: f32, input: BufferId, output: BufferId) {
        let len = self.spec.residual_size();
        let norm = self.norm(role, len);
        self.program.norms[norm].scale = scale;
        let of_rows = Normalise::of_rows(input, norm, len, output, Store::Overwrite);
        self.emit(Operation::Normalise(Normalise { group_len: self.spec.hidden_size, ..of_rows }));
    }

    /// Mixes the streams for the body whose norm has this role, and leaves the scores of that body's injection.
    fn mix(&mut self, Streams { count, rank }: Streams, role: Role) -> BufferId {
        let len = self.spec.residual_size();
        let ([down, up], modules) = match role {
            Role::FinalNorm => ([Role::FinalMixDown, Role::FinalMixUp], vec![rank]),
            Role::FeedForwardNorm => ([Role::FeedForwardMixDown, Role::FeedForwardMixUp], vec![rank, count]),
            _ => ([Role::AttentionMixDown, Role::AttentionMixUp], vec![rank, count]),
        };
        // All that reads the normalised streams divides by their number, so that goes into the gains.
        let residual = self.residual();
        let streams = self.buffer(Purpose::NormalisedStreams, len);
        self.normalise_streams(role, (count as f32).recip(), residual, streams);

        let down = self.linear(self.plain(down, len, &modules, false));
        let sums = self.project(Source { buffer: streams, norm: None }, down, Purpose::StreamScores);
        self.injection = (modules.len() > 1).then_some(Columns { buffer: sums, first: rank });
        let inner = self.buffer(Purpose::Inner, rank);
        let silu = Mix { streams: sums, count: 1, gates: sums, output: inner };
        self.emit(Operation::Streams(StreamOperation::Mix(silu)));
        let up = self.linear(self.plain(up, rank, &[len], false));
        let gates = self.project(Source { buffer: inner, norm: None }, up, Purpose::StreamGates);

        let output = self.hidden(Purpose::BodyInput);
        self.emit(Operation::Streams(StreamOperation::Mix(Mix { streams, count, gates, output })));
        output
    }

    /// Adds a body's output to several streams. With one, the body has done so itself.
    pub fn inject(&mut self) {
        let Some(mut scores) = self.injection.take() else { return };
        // The head may have started within the sublayer.
        if self.program.buffers[scores.buffer].section != self.section {
            scores.buffer = self.in_section(scores.buffer);
        }
        self.spread(Some((scores, Weighting::Doubled)), Store::Add);
    }

    /// Stores what lies at the [`Self::destination`] in each stream, if there are several.
    pub fn spread(&mut self, scores: Option<(Columns, Weighting)>, store: Store) {
        let (buffer, _) = self.destination();
        let output = self.residual();
        if buffer != output {
            let inject = Inject { input: Columns { buffer, first: 0 }, scores, output, store };
            self.emit(Operation::Streams(StreamOperation::Inject(inject)));
        }
    }
}
