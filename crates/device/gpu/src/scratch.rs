//! What one kernel of an operation leaves for the next. A model reserves all that it needs before its cache takes the rest.

use std::io;

use flowrig_spec::{LayerSpec, ModelSpec};

use crate::attention::{Heads, MAX_HEAD_SIZE};
use crate::cache::SPARE_BYTES;
use crate::experts::{FIRST_LIST, MAX_EXPERTS};
use crate::matrix::{MAX_WORKGROUPS, padded};
use crate::{Adapter, Gpu};

/// More could overflow the sums of sampling.
const MAX_VOCABULARY: usize = (1 << 19) - 1;
const MAX_LOGIT_ROWS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Purpose {
    Encoded,
    InputScales,
    Queries,
    Partials,
    Routes,
    Picks,
    ExpertOutputs,
    Edited,
    Tokens,
    Scores,
}

/// So many bytes for one purpose.
#[derive(Clone, Copy)]
pub(crate) struct Use(Purpose, usize);

impl Use {
    /// It never grows, since the next step reads it.
    pub const TOKENS: Self = Self(Purpose::Tokens, 4 * MAX_WORKGROUPS);

    pub fn encoding(rows: usize, inputs: usize) -> [Self; 2] {
        [Self(Purpose::Encoded, 2 * rows * padded(inputs)), Self(Purpose::InputScales, rows * padded(inputs) / 4)]
    }

    pub fn attention(rows: usize, shape: Heads) -> [Self; 2] {
        [
            Self(Purpose::Queries, rows * shape.heads * shape.head_quads() * 8),
            Self(Purpose::Partials, rows * shape.partial_bytes_per_row()),
        ]
    }

    pub fn routes(rows: usize, experts: usize) -> Self {
        Self(Purpose::Routes, 4 * (FIRST_LIST + rows * experts))
    }

    pub fn pairs(pairs: usize, outputs: usize) -> [Self; 2] {
        [Self(Purpose::Picks, 8 * pairs), Self(Purpose::ExpertOutputs, 4 * pairs * padded(outputs))]
    }

    pub fn edited(rows: usize, vocab_size: usize) -> Self {
        Self(Purpose::Edited, 4 * rows * padded(vocab_size))
    }

    pub fn scores(words: usize) -> Self {
        Self(Purpose::Scores, 4 * words)
    }
}

pub(crate) fn logit_rows(max_buffer_bytes: usize, vocab_size: usize) -> usize {
    (max_buffer_bytes / (4 * padded(vocab_size))).clamp(1, MAX_LOGIT_ROWS)
}

fn largest(spec: &ModelSpec, size: impl Fn(&LayerSpec) -> usize) -> usize {
    spec.layers.iter().map(size).max().unwrap_or(0)
}

fn chosen(layer: &LayerSpec) -> usize {
    layer.feed_forward.routing.map_or(1, |routing| routing.chosen)
}

/// The most for each purpose, in steps of `rows`.
fn needs(spec: &ModelSpec, rows: usize, max_buffer_bytes: usize) -> Vec<Use> {
    let logit_rows = rows.min(logit_rows(max_buffer_bytes, spec.vocab_size));
    // The scores have room for the default `--max-logprobs`, and grow if longer lists are asked for.
    let mut needs = vec![Use::TOKENS, Use::edited(logit_rows, spec.vocab_size), Use::scores(64 * logit_rows)];
    for layer in &spec.layers {
        let (attention, routing) = (&layer.attention, layer.feed_forward.routing);
        let pairs = rows * chosen(layer);
        needs.extend(Use::encoding(rows, spec.hidden_size.max(attention.query_size())));
        needs.extend(Use::encoding(pairs, layer.feed_forward.size));
        needs.extend(Use::attention(rows, Heads::of(attention)));
        needs.extend(routing.map(|routing| Use::routes(rows, routing.experts)));
        needs.extend(routing.into_iter().flat_map(|_| Use::pairs(pairs, spec.hidden_size)));
    }
    needs.sort_by_key(|&Use(purpose, bytes)| (purpose, std::cmp::Reverse(bytes)));
    needs.dedup_by_key(|need| need.0);
    needs
}

impl Adapter {
    /// What a model takes beside its weights and its cache, in steps of `rows`. `None` if they are too large.
    pub fn working_bytes(&self, spec: &ModelSpec, rows: usize) -> Option<usize> {
        let logit_rows = rows.min(logit_rows(self.max_buffer_bytes, spec.vocab_size));
        let widths = [
            padded(spec.hidden_size),
            padded(spec.hidden_size),
            largest(spec, |layer| padded(layer.attention.query_size() + 2 * layer.attention.kv_size())),
            largest(spec, |layer| padded(layer.attention.query_size())),
            largest(spec, |layer| chosen(layer) * padded(layer.feed_forward.size)),
        ];
        let matrices = widths.into_iter().flat_map(|width| [rows, logit_rows].map(|rows| 4 * rows * width));
        let scratch = needs(spec, rows, self.max_buffer_bytes).into_iter().map(|Use(_, bytes)| bytes);
        let all = Vec::from_iter(matrices.chain(scratch).chain([4 * logit_rows * padded(spec.vocab_size)]));
        let fits =
            rows * largest(spec, chosen) <= MAX_WORKGROUPS && all.iter().all(|&bytes| bytes <= self.max_buffer_bytes);
        fits.then(|| all.iter().sum::<usize>() + SPARE_BYTES)
    }

    /// The most rows in a step, up to `wanted`.
    pub fn step_rows(&self, spec: &ModelSpec, wanted: usize) -> usize {
        let all = Vec::from_iter(1..=wanted.min(MAX_WORKGROUPS));
        all.partition_point(|&rows| self.working_bytes(spec, rows).is_some()).max(1)
    }
}

impl Gpu {
    pub(crate) fn reserve(&mut self, spec: &ModelSpec, rows: usize) -> io::Result<()> {
        let limits = [
            ("`head_dim`", largest(spec, |layer| layer.attention.head_size), MAX_HEAD_SIZE),
            (
                "number of experts",
                largest(spec, |layer| layer.feed_forward.routing.map_or(0, |routing| routing.experts)),
                MAX_EXPERTS,
            ),
            ("`vocab_size`", spec.vocab_size, MAX_VOCABULARY),
        ];
        if let Some((name, size, limit)) = limits.into_iter().find(|(_, size, limit)| size > limit) {
            return Err(io::Error::other(format!(
                "the model's {name} is {size}, and a GPU takes at most {limit}; use --device cpu"
            )));
        }
        needs(spec, rows, self.stream.max_buffer_bytes)
            .into_iter()
            .try_for_each(|need| self.try_scratch(need).map(drop))
    }

    fn try_scratch(&mut self, Use(purpose, bytes): Use) -> io::Result<wgpu::Buffer> {
        if self.scratch.get(&purpose).is_none_or(|buffer| buffer.size() < bytes as u64) {
            self.scratch.insert(purpose, self.stream.buffer(bytes)?);
        }
        Ok(self.scratch[&purpose].clone())
    }

    /// If it was not reserved and cannot be had, the stream has failed, and runs nothing more.
    pub(crate) fn scratch(&mut self, need: Use) -> wgpu::Buffer {
        self.try_scratch(need).unwrap_or_else(|error| {
            self.stream.fail(error.to_string());
            self.stream.nothing()
        })
    }
}
