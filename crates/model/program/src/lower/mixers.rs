//! Lowers the bodies that mix a sequence's positions, each up to its last linear layer.

use std::ops::Range;

use flowrig_spec::{AttentionSpec, ConvolutionSpec, KvSource, Role};

use crate::ids::{BufferId, LinearId, NormId, PagedCacheId, StateCacheId};
use crate::lower::Closing;
use crate::lower::builder::{Builder, Purpose, declare};
use crate::operation::attention::{Attend, KeysAndValues};
use crate::operation::{Columns, Convolve, Form, Gate, Gating, Operation};
use crate::parameter::{Cut, Linear};
use crate::program::{PagedCache, StateCache};

/// Returns the channels of some `heads` of one `size`, where those of head zero start at `first`.
pub(crate) fn channels(first: usize, heads: &Range<usize>, size: usize) -> Range<usize> {
    first + heads.start * size..first + heads.end * size
}

impl Builder<'_> {
    pub fn state(&mut self, len: usize) -> StateCacheId {
        let state = StateCache { offset: self.program.state_len(), len };
        declare(&mut self.program.state_caches, state)
    }

    /// Returns the cache that attention reads. A sublayer that is lowered without the layer whose cache it shares gets
    /// one of its own, which nothing writes.
    fn cache(&mut self, source: KvSource, shape: PagedCache) -> PagedCacheId {
        let owner = if let KvSource::Layer(layer) = source { layer } else { self.layer.expect("it is in a layer") };
        *self.caches.entry(owner).or_insert_with(|| declare(&mut self.program.paged_caches, shape))
    }

    pub fn head_norm(&mut self, spec: &AttentionSpec, role: Role) -> Option<NormId> {
        let declare = if spec.head_norm_gains { Self::norm } else { Self::norm_without_gains };
        spec.head_norms.then(|| declare(self, role, spec.head_size))
    }

    pub fn attention(
        &mut self,
        spec: &AttentionSpec,
        table: usize,
        heads: &Range<usize>,
        kv_heads: &Range<usize>,
    ) -> (BufferId, LinearId) {
        if let Some(bidirectional) = spec.bidirectional {
            return self.self_attention(spec, bidirectional, heads);
        }
        if let Some(latent) = &spec.latent {
            return self.latent_attention(spec, latent, table, heads);
        }
        let AttentionSpec { head_size, value_head_size, .. } = *spec;
        let mut modules = spec.projected_sizes();
        let own = |(module, (heads, size))| channels(modules[..module].iter().sum(), heads, size);
        let parts = [(heads, head_size), (kv_heads, head_size), (kv_heads, value_head_size)];
        let mut outputs = Vec::from_iter(parts.into_iter().take(modules.len()).enumerate().map(own));
        let first_gate = outputs.iter().map(Range::len).sum();
        outputs.extend(spec.is_gated.then(|| channels(modules.iter().sum(), heads, value_head_size)));
        match spec.has_gate_module {
            true => modules.push(spec.gate_count()),
            false => modules[0] += spec.gate_count(),
        }
        let cut = Cut::Outputs(outputs);
        let source = self.source(Role::AttentionNorm);
        let inputs = self.program.buffers[source.buffer].columns;
        let qkv = self.linear(Linear { cut, ..self.plain(Role::Qkv, inputs, &modules, spec.qkv_bias) });
        let cache = PagedCache { table, kv_heads: kv_heads.len(), key_head_size: head_size, value_head_size };
        let qkv = self.project(source, qkv, Purpose::MixerInput);
        let selection = spec.block_indexer.map(|indexer| self.block_indexer(indexer, source, &spec.rope, table));
        if spec.has_norms_over_all_heads {
            self.normalise_all_heads(spec, qkv, heads, kv_heads);
        }
        let [query_rope, key_rope] = spec.rope.of_queries_and_keys();
        let first_key = heads.len() * head_size;
        let first_value = match spec.kv_source {
            KvSource::Projections => Some(first_key + kv_heads.len() * head_size),
            KvSource::OneProjection => Some(first_key),
            KvSource::Layer(_) => None,
        };
        let attend = Attend {
            queries: qkv,
            heads: heads.len(),
            query_norm: self.head_norm(spec, Role::QueryNorm),
            rotations: self.rotations(&query_rope),
            stored: first_value.map(|first_value| KeysAndValues {
                buffer: qkv,
                first_key,
                first_value,
                key_norm: self.head_norm(spec, Role::KeyNorm),
                value_norm: spec.value_norm.then(|| self.norm_without_gains(Role::KeyNorm, value_head_size)),
                rotations: self.rotations(&key_rope),
            }),
            cache: self.cache(spec.kv_source, cache),
            is_latent: false,
            sees_whole_crops: spec.sees_whole_crops,
            score_scale: spec.score_scale,
            score_cap: spec.score_cap,
            window: spec.window,
            selection,
            sinks: spec.sinks.then(|| self.vector(Role::Sinks, &[spec.heads], [heads.clone()])),
            output: self.buffer(Purpose::MixerOutput, heads.len() * value_head_size),
        };
        self.emit(Operation::Attend(attend));
        if spec.is_gated {
            let gates = Columns { buffer: qkv, first: first_gate };
            let gate = Gate { gates, columns_per_gate: 1, values: attend.output, function: Gating::Sigmoid };
            self.emit(Operation::Gate(gate));
        }
        let kept = channels(0, heads, value_head_size);
        let closing = self.closing_linear(Role::AttentionOutput, spec.output_size(), kept, spec.output_bias);
        (attend.output, self.linear(closing))
    }

    /// Channels are independent, so a rank needs the filters, gates and state of only the `kept` ones.
    pub fn convolution(&mut self, spec: &ConvolutionSpec, kept: &Range<usize>) -> Closing {
        let ConvolutionSpec { channels, width, bias } = *spec;
        let cut = Cut::Outputs((0..3).map(|part| part * channels + kept.start..part * channels + kept.end).collect());
        let source = self.source(Role::ConvolutionNorm);
        let whole = self.plain(Role::ConvolutionInput, self.spec.hidden_size, &[3 * channels], bias);
        let opening = self.linear(Linear { cut, ..whole });
        let convolve = Convolve {
            form: Form::Gated,
            input: self.project(source, opening, Purpose::MixerInput),
            filters: self.vector(Role::Filters, &[channels, 1, width], [kept.clone()]),
            bias: bias.then(|| self.vector(Role::FilterBias, &[channels], [kept.clone()])),
            width,
            state: self.state((width - 1) * kept.len()),
            output: self.buffer(Purpose::MixerOutput, kept.len()),
        };
        self.emit(Operation::Convolve(convolve));
        let linear = self.linear(self.closing_linear(Role::ConvolutionOutput, channels, kept.clone(), bias));
        Closing { input: convolve.output, linear, norm: None }
    }
}
