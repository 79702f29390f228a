//! Lowers latent attention and its indexer, up to the last linear layer.
//!
//! Ranks share out the heads. What all heads read is repeated on each: the compressed queries, the cache of latents,
//! and the whole indexer, which thus chooses the same positions everywhere without an exchange.

use std::ops::Range;

use flowrig_spec::{AttentionSpec, LatentSpec, LightningIndexer, Role};

use crate::ids::{BufferId, LinearId, NormId};
use crate::lower::builder::{Builder, Purpose, declare};
use crate::lower::mixers::channels;
use crate::lower::residual::Source;
use crate::operation::attention::{Attend, Index, KeysAndValues, ProjectHeads, Selection};
use crate::operation::{Columns, Operation};
use crate::parameter::{Cut, Linear};
use crate::program::PagedCache;

/// What a sublayer has projected from its input.
struct Projected {
    /// Each head has its rotary channels first.
    queries: BufferId,
    /// The latent, which the rotary key follows.
    latent: Columns,
    /// What the queries were made from, if they are compressed.
    compressed: Option<Source>,
}

impl Builder<'_> {
    pub fn latent_attention(
        &mut self,
        spec: &AttentionSpec,
        latent: &LatentSpec,
        table: usize,
        heads: &Range<usize>,
    ) -> (BufferId, LinearId) {
        let AttentionSpec { head_size: rotary_size, value_head_size: latent_size, .. } = *spec;
        let source = self.source(Role::AttentionNorm);
        let projected = self.project_latents(spec, latent, source, heads);
        let rotations = self.rotations(&spec.rope);
        let selection = latent.indexer.map(|indexer| {
            let compressed = projected.compressed.expect("the spec gives an indexer compressed queries");
            self.lightning_indexer(&indexer, [source, compressed], rotations, table)
        });

        let key_up = self.head_matrices(Role::KeyUp, [latent.plain_size, latent_size], spec.heads, heads);
        let queries = self.project_heads(projected.queries, heads.len(), rotary_size, key_up, Purpose::AbsorbedQueries);
        let stored = KeysAndValues {
            buffer: projected.latent.buffer,
            first_key: projected.latent.first + latent_size,
            first_value: projected.latent.first,
            key_norm: None,
            value_norm: Some(self.latent_norm(Role::KvLatentNorm, latent_size)),
            rotations,
        };
        let cache = PagedCache { table, kv_heads: 1, key_head_size: rotary_size, value_head_size: latent_size };
        let attend = Attend {
            queries,
            heads: heads.len(),
            query_norm: None,
            rotations,
            stored: Some(stored),
            cache: declare(&mut self.program.paged_caches, cache),
            is_latent: true,
            sees_whole_crops: false,
            score_scale: spec.score_scale,
            score_cap: None,
            window: None,
            selection,
            sinks: None,
            output: self.buffer(Purpose::AttendedLatents, heads.len() * latent_size),
        };
        self.emit(Operation::Attend(attend));
        let value_up = self.head_matrices(Role::ValueUp, [latent_size, latent.output_head_size], spec.heads, heads);
        let output = self.project_heads(attend.output, heads.len(), 0, value_up, Purpose::MixerOutput);
        let kept = channels(0, heads, latent.output_head_size);
        (output, self.linear(self.closing_linear(Role::AttentionOutput, spec.output_size(), kept, spec.output_bias)))
    }

    fn latent_norm(&mut self, role: Role, len: usize) -> NormId {
        let norm = self.norm(role, len);
        self.program.norms[norm].epsilon = LatentSpec::EPSILON;
        norm
    }

    /// Projects a source with a linear layer that every rank has whole.
    fn project_whole(&mut self, source: Source, role: Role, modules: &[usize], bias: bool, to: Purpose) -> BufferId {
        let linear = self.linear(self.plain(role, self.program.buffers[source.buffer].columns, modules, bias));
        self.project(source, linear, to)
    }

    fn project_latents(
        &mut self,
        spec: &AttentionSpec,
        latent: &LatentSpec,
        source: Source,
        heads: &Range<usize>,
    ) -> Projected {
        let query_size = spec.head_size + latent.plain_size;
        let all_queries = spec.heads * query_size;
        let own_queries = channels(0, heads, query_size);
        let cached = spec.value_head_size + spec.head_size;
        let Some(rank) = latent.query_rank else {
            let first = own_queries.len();
            let cut = Cut::Outputs(vec![own_queries, all_queries..all_queries + cached]);
            let whole = self.plain(Role::Qkv, self.spec.hidden_size, &[all_queries, cached], false);
            let linear = self.linear(Linear { cut, ..whole });
            let buffer = self.project(source, linear, Purpose::MixerInput);
            return Projected { queries: buffer, latent: Columns { buffer, first }, compressed: None };
        };
        let buffer = self.project_whole(source, Role::QueryDown, &[rank], spec.qkv_bias, Purpose::CompressedQueries);
        let compressed = Source { buffer, norm: Some(self.latent_norm(Role::QueryLatentNorm, rank)) };
        let buffer = self.project_whole(source, Role::KvDown, &[cached], spec.qkv_bias, Purpose::Latents);
        let cut = Cut::Outputs(vec![own_queries]);
        let query_up = self.linear(Linear { cut, ..self.plain(Role::QueryUp, rank, &[all_queries], false) });
        let queries = self.project(compressed, query_up, Purpose::MixerInput);
        Projected { queries, latent: Columns { buffer, first: 0 }, compressed: Some(compressed) }
    }

    /// Declares a matrix for each of `count` heads, of which this rank has those that are `kept`.
    fn head_matrices(
        &mut self,
        role: Role,
        [inputs, outputs]: [usize; 2],
        count: usize,
        kept: &Range<usize>,
    ) -> LinearId {
        let cut = Cut::Outputs(vec![channels(0, kept, outputs)]);
        self.linear(Linear { cut, ..self.plain(role, inputs, &[count * outputs], false) })
    }

    fn project_heads(
        &mut self,
        input: BufferId,
        heads: usize,
        passed: usize,
        linear: LinearId,
        to: Purpose,
    ) -> BufferId {
        let output = self.buffer(to, heads * passed + self.program.linears[linear].outputs());
        self.emit(Operation::ProjectHeads(ProjectHeads { input, heads, passed, linear, output }));
        output
    }

    /// Returns the positions that attention sees. All layers use one buffer for them, so one without an indexer finds
    /// there what the last indexer has chosen.
    ///
    /// The model also multiplies the scores by two positive constants, which change no choice.
    fn lightning_indexer(
        &mut self,
        indexer: &LightningIndexer,
        [source, compressed]: [Source; 2],
        rotations: BufferId,
        table: usize,
    ) -> Selection {
        let LightningIndexer { heads, head_size, budget, .. } = *indexer;
        let selection = Selection { buffer: self.buffer(Purpose::Selection, budget), group_len: 1, groups: budget };
        if indexer.shared_from.is_some() {
            return selection;
        }
        let queries =
            self.project_whole(compressed, Role::IndexerQueries, &[heads * head_size], false, Purpose::IndexerQueries);
        let input = self.project_whole(source, Role::IndexerInput, &[head_size, heads], false, Purpose::IndexerInput);
        let cache = PagedCache { table, kv_heads: 1, key_head_size: head_size, value_head_size: 0 };
        let index = Index {
            queries: Columns { buffer: queries, first: 0 },
            heads,
            query_norm: None,
            weights: Some(Columns { buffer: input, first: head_size }),
            key: Columns { buffer: input, first: 0 },
            key_norm: self.latent_norm(Role::IndexerNorm, head_size),
            key_bias: Some(self.vector(Role::IndexerNormBias, &[head_size], std::iter::once(0..head_size))),
            rotations: [rotations; 2],
            cache: declare(&mut self.program.paged_caches, cache),
            selection,
        };
        self.emit(Operation::Index(index));
        selection
    }
}
