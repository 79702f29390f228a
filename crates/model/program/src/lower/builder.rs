//! The bookkeeping of lowering: it numbers buffers and parameters, and appends operations to the current section.

use std::collections::HashMap;
use std::ops::Range;

use flowrig_quant::Activation;
use flowrig_spec::{Body, DrafterSpec, KvSource, ModelSpec, Role, Rope, Shard};

use crate::block_tables::BlockTables;
use crate::ids::{BufferId, LinearId, NormId, PagedCacheId, VectorId};
use crate::operation::{Columns, Operation};
use crate::parameter::{Cut, Linear, Name, Norm, Vector};
use crate::program::{Buffer, Program, Section};

/// What a buffer holds. Sublayers share a buffer if they need one of the same shape for the same purpose.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Purpose {
    Residual,
    /// With several residual streams: the steps from those to a body's input, and the body's output. A LayerNorm gives
    /// that input too.
    NormalisedStreams,
    StreamScores,
    StreamGates,
    BodyInput,
    BodyOutput,
    /// The input and the output of an operation that mixes positions, such as attention.
    MixerInput,
    MixerOutput,
    /// The steps of latent attention between those two.
    CompressedQueries,
    Latents,
    AbsorbedQueries,
    AttendedLatents,
    IndexerQueries,
    IndexerInput,
    /// The positions that an indexer has chosen.
    Selection,
    /// The channels of a scan after their filters.
    Filtered,
    /// The activations between the two layers of a feed-forward network or of experts.
    Inner,
    SharedInner,
    /// The input and the output of latent experts.
    ExpertsInput,
    ExpertsOutput,
    Scores,
    /// A sublayer's output before its norm.
    Unnormalised,
    /// The sum of the normalised outputs of a shared expert and of the routed ones.
    BothExperts,
    /// This rank's term of a sum over the ranks.
    Term,
    /// The input and the output of a clipped module.
    ClampedInput,
    UnclampedOutput,
    /// The mean squares of the norms that span the ranks.
    MeanSquares,
    Logits,
    /// The output of the layer with this index in a pooler.
    HeadLayer(usize),
    /// The rows of the target's residual stream that a drafter reads, and its copy of those that it runs on.
    Taps,
    SelectedTaps,
    /// The hidden row that a drafter's round takes or passes on.
    DraftHidden,
    /// The embedding of a drafter's token, and that beside the hidden row.
    DraftEmbedding,
    Joined,
}

pub(crate) struct Builder<'a> {
    pub spec: &'a ModelSpec,
    pub shard: &'a Shard,
    pub drafter: Option<&'a DrafterSpec>,
    /// Whether `spec` and `shard` have become those of the drafter's layers.
    pub lowers_drafter: bool,
    pub program: Program,
    pub section: Section,
    /// The layer whose parameters are being declared.
    pub layer: Option<usize>,
    /// The block table of each attention sublayer that has a cache, by its index in the model.
    pub tables: HashMap<usize, usize>,
    drafter_tables: HashMap<usize, usize>,
    /// The cache of each layer whose attention has been lowered.
    pub caches: HashMap<usize, PagedCacheId>,
    /// Whether the sublayer that is being lowered is the last of its layer.
    pub ends_layer: bool,
    /// Where each layer finds its input from the per-layer embeddings.
    pub layer_inputs: HashMap<usize, Columns>,
    /// The scores with which the body that is being lowered is injected into several residual streams.
    pub injection: Option<Columns>,
    /// Whether the residual stream has just been normalised, so that the next sublayer has no norm before it.
    pub skips_norm: bool,
    /// The next sublayer reads this buffer as it is, and not the residual stream.
    pub normalised_input: Option<BufferId>,
    /// The norm that follows the residual add of the sublayer that is being lowered.
    pub following_norm: Option<Role>,
    /// The head's copies of buffers of the forward section.
    selected: HashMap<BufferId, BufferId>,
    shared: HashMap<(Purpose, Section, usize, usize), BufferId>,
}

/// Appends `item` and returns its index.
pub(crate) fn declare<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

/// Returns the index of each sublayer that has a cache, and that cache's window and number of values for a token.
fn caches_of(spec: &ModelSpec) -> (Vec<usize>, Vec<(Option<usize>, usize)>) {
    let mut indices = Vec::new();
    let mut caches = Vec::new();
    for (index, sublayer) in spec.sublayers.iter().enumerate() {
        if let Body::Attention(attention) = &sublayer.body
            && attention.bidirectional.is_none()
            && !matches!(attention.kv_source, KvSource::Layer(_))
        {
            indices.push(index);
            caches.push((attention.window, attention.cached_values()));
        }
    }
    (indices, caches)
}

impl<'a> Builder<'a> {
    pub fn new(spec: &'a ModelSpec, shard: &'a Shard) -> Self {
        Self::with_drafter(spec, shard, None)
    }

    pub fn with_drafter(spec: &'a ModelSpec, shard: &'a Shard, drafter: Option<&'a DrafterSpec>) -> Self {
        // Tables follow from the whole model, so that one block table serves all ranks.
        let (indices, caches) = caches_of(spec);
        let (drafter_indices, drafter_caches) = drafter.map(|drafter| caches_of(&drafter.stack)).unwrap_or_default();
        let BlockTables { windows, mut of_cache } = BlockTables::new(&[caches, drafter_caches].concat());
        let program = Program::empty(windows, spec.vocab_size, shard.layout);
        let drafter_tables = drafter_indices.into_iter().zip(of_cache.split_off(indices.len())).collect();
        let tables = indices.into_iter().zip(of_cache).collect();
        Self {
            spec,
            shard,
            drafter,
            lowers_drafter: false,
            program,
            section: Section::Forward,
            layer: None,
            tables,
            drafter_tables,
            caches: HashMap::new(),
            ends_layer: false,
            layer_inputs: HashMap::new(),
            injection: None,
            skips_norm: false,
            normalised_input: None,
            following_norm: None,
            selected: HashMap::new(),
            shared: HashMap::new(),
        }
    }

    /// Goes on with the layers of the drafter. They get a residual stream of their own, and share all other buffers.
    pub fn turn_to_drafter(&mut self, stack: &'a ModelSpec, shard: &'a Shard) {
        self.spec = stack;
        self.shard = shard;
        self.lowers_drafter = true;
        self.layer = None;
        self.tables = std::mem::take(&mut self.drafter_tables);
        self.caches.clear();
        self.selected.clear();
        self.shared.retain(|(purpose, ..), _| *purpose != Purpose::Residual);
    }

    pub fn emit(&mut self, operation: Operation) {
        match self.section {
            Section::Forward => self.program.forward.push(operation),
            Section::Head => self.program.head.push(operation),
        }
    }

    pub fn buffer(&mut self, purpose: Purpose, columns: usize) -> BufferId {
        self.buffer_with_rows(purpose, columns, 1)
    }

    pub fn buffer_with_rows(&mut self, purpose: Purpose, columns: usize, rows_per_token: usize) -> BufferId {
        let section = self.section;
        let shared = self.shared.entry((purpose, section, columns, rows_per_token));
        *shared.or_insert_with(|| declare(&mut self.program.buffers, Buffer { section, columns, rows_per_token }))
    }

    /// Declares a buffer of the forward section that no sublayer reuses, such as one that the host fills.
    pub fn own_buffer(&mut self, columns: usize) -> BufferId {
        declare(&mut self.program.buffers, Buffer { section: Section::Forward, columns, rows_per_token: 1 })
    }

    /// Makes a buffer of the forward section that no longer changes available in the current section. The head gets a
    /// copy of its own rows.
    pub fn in_section(&mut self, input: BufferId) -> BufferId {
        if self.section == Section::Forward {
            return input;
        }
        *self.selected.entry(input).or_insert_with(|| {
            let shape = Buffer { section: Section::Head, ..self.program.buffers[input] };
            let output = declare(&mut self.program.buffers, shape);
            self.program.head.push(Operation::Select { input, output });
            output
        })
    }

    /// Returns a buffer as wide as one residual stream.
    pub fn hidden(&mut self, purpose: Purpose) -> BufferId {
        self.buffer(purpose, self.spec.hidden_size)
    }

    pub fn rotations(&mut self, rope: &Rope) -> BufferId {
        if let Some(&(_, buffer)) = self.program.rotations.iter().find(|(known, _)| known == rope) {
            return self.in_section(buffer);
        }
        let buffer = self.own_buffer(rope.size);
        self.program.rotations.push((rope.clone(), buffer));
        self.in_section(buffer)
    }

    pub fn name(&self, role: Role) -> Name {
        Name { is_drafter: self.lowers_drafter, ..Name::new(self.layer, role) }
    }

    /// Describes a whole linear layer without an activation. Callers change what differs, and pass it to `linear`.
    pub fn plain(&self, role: Role, whole_inputs: usize, modules: &[usize], has_bias: bool) -> Linear {
        let (name, modules) = (self.name(role), modules.to_vec());
        Linear { name, whole_inputs, modules, activation: Activation::None, has_bias, experts: None, cut: Cut::Whole }
    }

    pub fn linear(&mut self, linear: Linear) -> LinearId {
        declare(&mut self.program.linears, linear)
    }

    pub fn norm(&mut self, role: Role, len: usize) -> NormId {
        let ModelSpec { norm_offset: offset, norm_epsilon: epsilon, .. } = *self.spec;
        let norm =
            Norm { name: self.name(role), len, whole_len: len, first: 0, has_gains: true, offset, scale: 1.0, epsilon };
        declare(&mut self.program.norms, norm)
    }

    /// Declares a norm with `whole_len` gains, of which this rank has those that are `kept`.
    pub fn cut_norm(&mut self, role: Role, whole_len: usize, kept: Range<usize>) -> NormId {
        let norm = self.norm(role, kept.len());
        self.program.norms[norm].whole_len = whole_len;
        self.program.norms[norm].first = kept.start;
        norm
    }

    /// Declares a norm that only divides by the root mean square. Its `role` just says where it is used.
    pub fn norm_without_gains(&mut self, role: Role, len: usize) -> NormId {
        let norm = self.norm(role, len);
        self.program.norms[norm].has_gains = false;
        norm
    }

    /// Declares a norm of the residual stream. The stream is held divided by `residual_scale`, so that sublayers can
    /// add to it unscaled. A norm cancels that factor, provided that its epsilon is scaled to match.
    pub fn residual_norm(&mut self, role: Role) -> NormId {
        let norm = self.norm(role, self.spec.hidden_size);
        self.program.norms[norm].epsilon /= self.spec.residual_scale.powi(2);
        norm
    }

    /// Declares a small tensor, of whose first dimension this rank keeps the ranges `kept`.
    pub fn vector(&mut self, role: Role, shape: &[usize], kept: impl IntoIterator<Item = Range<usize>>) -> VectorId {
        let stride: usize = shape[1..].iter().product();
        let kept = kept.into_iter().map(|kept| kept.start * stride..kept.end * stride).collect();
        let vector = Vector { name: self.name(role), shape: shape.into(), kept };
        declare(&mut self.program.vectors, vector)
    }
}
