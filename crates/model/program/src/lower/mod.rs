//! The forward pass, written once for all families, devices and shards. This file has the order of its parts, and each
//! module lowers one kind of body or norm.

pub(crate) mod block_indexer;
pub(crate) mod builder;
pub(crate) mod clipping;
pub(crate) mod crops;
pub(crate) mod encoder;
pub(crate) mod latent;
pub(crate) mod layer_inputs;
pub(crate) mod mixers;
pub(crate) mod networks;
pub(crate) mod ngrams;
pub(crate) mod output_norms;
pub(crate) mod pooler;
pub(crate) mod recurrences;
pub(crate) mod residual;
pub(crate) mod tower;
pub(crate) mod wide_norms;

use std::ops::Range;

use flowrig_quant::Activation;
use flowrig_spec::{Body, ModelSpec, Role, Shard, Share};

use crate::ids::{BufferId, LinearId, NormId};
use crate::lower::builder::{Builder, Purpose};
use crate::lower::residual::Source;
use crate::operation::{Embed, Exchange, Ids, Normalise, Operation, Project, Store};
use crate::parameter::{Cut, Linear};
use crate::program::{Program, Section};

impl Program {
    /// Returns the program of the rank that holds `shard`. [`ModelSpec::whole`] gives the shard of a single rank.
    ///
    /// A pipeline is a ring: the last stage returns its rows to the first, which has both the embedding table and the
    /// output layer. Tied embeddings are thus held once, and a grammar's late mask holds up no other stage.
    pub fn lower(spec: &ModelSpec, shard: &Shard) -> Self {
        let mut builder = Builder::new(spec, shard);
        let is_pipeline = shard.layout.pipeline > 1;
        let residual = builder.residual();
        let output_layer = (!shard.vocabulary.is_empty()).then(|| builder.embed()).filter(|_| shard.stage == 0);
        builder.layer_inputs(shard.layers.clone());
        if output_layer.is_none() {
            builder.emit(Operation::Exchange(Exchange::Receive(residual)));
        }

        // After the last sublayer that writes a cache, only the rows whose logits are wanted have to go on.
        let writes_cache = |index: usize| spec.sublayers[index].remembers();
        let selects = spec.pooler.as_ref().and_then(pooler::reduction).is_none();
        let last_of_forward = shard.shares.iter().rposition(|(index, _)| writes_cache(*index));
        let last_of_forward = last_of_forward.filter(|_| selects && !is_pipeline);
        for (place, (index, share)) in shard.shares.iter().enumerate() {
            let Some(mut closing) = builder.open(*index, share) else {
                builder.add_deepstack();
                continue;
            };
            if last_of_forward == Some(place) {
                builder.start_head(residual);
                let selected = builder.buffer(Purpose::MixerOutput, builder.program.buffers[closing.input].columns);
                builder.emit(Operation::Select { input: closing.input, output: selected });
                closing.input = selected;
            }
            // A rank routes only its share of the rows to spread experts, but a shared expert needs all rows.
            // So does the mix of several streams.
            let next = shard.shares.get(place + 1).map(|(_, share)| share);
            let scatters = matches!(next, Some(Share::Experts { owners: Some(_), shared, .. }) if shared.is_empty());
            builder.close(closing, scatters && spec.streams.is_none());
            builder.add_deepstack();
        }

        if is_pipeline {
            builder.emit(Operation::Exchange(Exchange::Send(residual)));
        }
        if let Some(output_layer) = output_layer {
            if is_pipeline {
                builder.program.head.push(Operation::Exchange(Exchange::Receive(residual)));
            }
            if builder.section == Section::Forward && selects {
                builder.start_head(residual);
            }
            match &spec.pooler {
                Some(pooler) if shard.part == 0 => builder.pool(pooler),
                Some(_) => {}
                None => builder.logits(output_layer),
            }
        }
        builder.finish()
    }
}

/// What is left to do of a sublayer: its last linear layer, and perhaps a norm, before the residual add.
pub(crate) struct Closing {
    pub input: BufferId,
    pub linear: LinearId,
    pub norm: Option<NormId>,
}

impl Closing {
    pub fn project(&self, output: BufferId, store: Store) -> Operation {
        Operation::Project(Project { input: self.input, norm: None, linear: self.linear, output, store })
    }
}

impl Builder<'_> {
    /// Returns the program, in which a layer that keeps all its inputs and outputs counts as whole.
    pub(crate) fn finish(mut self) -> Program {
        for linear in &mut self.program.linears {
            if linear.inputs() == linear.whole_inputs && linear.outputs() == linear.whole_outputs() {
                linear.cut = Cut::Whole;
            }
        }
        self.program
    }

    fn logit_activation(&self) -> Activation {
        self.spec.logit_cap.map_or(Activation::None, Activation::Capped)
    }

    fn is_cut(&self) -> bool {
        self.shard.layout.tensor > 1
    }

    /// Lets `compute` store a result in `output`. With tensor parallelism, it computes a term of that result instead,
    /// and the terms are summed over the ranks.
    pub(crate) fn summed<Operations: IntoIterator<Item = Operation>>(
        &mut self,
        output: BufferId,
        store: Store,
        scatters: bool,
        compute: impl FnOnce(BufferId, Store) -> Operations,
    ) {
        if !self.is_cut() {
            return compute(output, store).into_iter().for_each(|operation| self.emit(operation));
        }
        let term = self.hidden(Purpose::Term);
        compute(term, Store::Overwrite).into_iter().for_each(|operation| self.emit(operation));
        self.emit(Operation::Exchange(Exchange::StartSum { term, scatters }));
        self.emit(Operation::Exchange(Exchange::FinishSum { output, store }));
    }

    /// Starts the residual stream, and returns the output layer, which may be the embedding table too. A model with a
    /// pooler has only that table.
    pub(crate) fn embed(&mut self) -> LinearId {
        let (spec, vocabulary) = (self.spec, &self.shard.vocabulary);
        let logit_activation = self.logit_activation();
        let mut declare_table = |role, activation| {
            let whole = self.plain(role, spec.hidden_size, &[spec.vocab_size], false);
            self.linear(Linear { activation, cut: Cut::Outputs(vec![vocabulary.clone()]), ..whole })
        };
        let pools = spec.pooler.is_some();
        let embeddings = (pools || !spec.tied_embeddings).then(|| declare_table(Role::Embeddings, Activation::None));
        let output_layer =
            embeddings.filter(|_| pools).unwrap_or_else(|| declare_table(Role::Output, logit_activation));
        let table = embeddings.unwrap_or(output_layer);
        let first_token = vocabulary.start as u32;
        let scale = spec.embedding_scale / spec.residual_scale;
        let (residual, _) = self.destination();
        let embed =
            |output, store| [Operation::Embed(Embed { table, ids: Ids::Tokens, first_token, scale, output, store })];
        self.summed(residual, Store::Overwrite, false, embed);
        if spec.normalises_embeddings {
            let norm = self.norm_without_gains(Role::Embeddings, spec.hidden_size);
            self.emit(Operation::Normalise(Normalise::of_rows(
                residual,
                norm,
                spec.hidden_size,
                residual,
                Store::Overwrite,
            )));
        }
        self.replace_embeddings(residual);
        spec.encoder_input.inspect(|&input| self.encoder_input(input));
        self.spread(None, Store::Overwrite);
        output_layer
    }

    fn start_head(&mut self, residual: BufferId) {
        self.section = Section::Head;
        let output = self.residual();
        self.emit(Operation::Select { input: residual, output });
    }

    /// Returns the input of the output layer. The logits' scale is folded into the gains of its norm, and so costs
    /// nothing when the model runs. No model with several streams has such a scale.
    pub(crate) fn final_source(&mut self) -> Source {
        self.layer = None;
        let source = self.source(Role::FinalNorm);
        let Some(norm) = source.norm else { return source };
        self.program.norms[norm].scale = self.spec.logit_scale;
        if !self.spec.offsets_final_norm {
            self.program.norms[norm].offset = 0.0;
        }
        source
    }

    fn logits(&mut self, output_layer: LinearId) {
        let source = self.final_source();
        let own = self.project(source, output_layer, Purpose::Logits);
        self.program.logits = (self.shard.part == 0).then(|| self.buffer(Purpose::Logits, self.spec.vocab_size));
        if self.is_cut() {
            self.emit(Operation::Exchange(Exchange::GatherLogits { own, all: self.program.logits }));
        }
    }

    /// Lowers a sublayer up to its last linear layer, and returns what is left for `close`. A mixture of experts, an
    /// n-gram layer and a layer's input are lowered completely, and return `None`.
    pub(crate) fn open(&mut self, index: usize, share: &Share) -> Option<Closing> {
        let sublayer = &self.spec.sublayers[index];
        self.layer = Some(sublayer.layer);
        self.ends_layer = self.spec.sublayers.get(index + 1).is_none_or(|next| next.layer != sublayer.layer);
        let ((input, linear), output_norm) = match (&sublayer.body, share) {
            (Body::Attention(attention), Share::Heads { heads, kv_heads }) => (
                self.attention(attention, self.tables.get(&index).copied().unwrap_or(0), heads, kv_heads),
                Role::AttentionOutputNorm,
            ),
            (Body::Convolution(convolution), Share::Channels(channels)) => {
                assert!(!sublayer.has_output_norm, "no role names a norm after a convolution");
                return Some(self.convolution(convolution, channels));
            }
            (Body::DeltaNet(net), Share::Heads { heads, kv_heads }) => {
                assert!(!sublayer.has_output_norm, "no role names a norm after a Gated DeltaNet");
                return Some(self.delta_net(net, heads, kv_heads));
            }
            (Body::Mamba(mamba), Share::Heads { heads, kv_heads }) => {
                assert!(!sublayer.has_output_norm, "no role names a norm after Mamba");
                return Some(self.mamba(mamba, heads, kv_heads));
            }
            (Body::FeedForward(network), Share::Channels(channels)) => {
                (self.feed_forward(network, channels), Role::FeedForwardOutputNorm)
            }
            (Body::LayerInput(size), _) => {
                self.layer_input(*size);
                return None;
            }
            (Body::Ngrams(ngrams), _) => {
                self.ngrams(ngrams);
                return None;
            }
            (Body::Experts(mixture), share) if mixture.has_own_norms => {
                self.experts_with_own_norms(mixture, share);
                return None;
            }
            (Body::Experts(mixture), share) => {
                assert!(!sublayer.has_output_norm, "experts add straight to the residual stream");
                self.experts(mixture, share);
                self.inject();
                return None;
            }
            _ => unreachable!("a shard's shares fit their bodies"),
        };
        let norm = sublayer.has_output_norm.then(|| self.output_norm(output_norm));
        Some(Closing { input, linear, norm })
    }

    pub(crate) fn close(&mut self, closing: Closing, scatters: bool) {
        let (residual, store) = self.destination();
        let project = |output, store| [closing.project(output, store)];
        let Some(norm) = closing.norm else {
            self.summed(residual, store, scatters, project);
            if let Some(role) = self.following_norm.take() {
                self.normalise(role, residual, residual);
            }
            return self.inject();
        };
        let unnormalised = self.hidden(Purpose::Unnormalised);
        self.summed(unnormalised, Store::Overwrite, scatters, project);
        self.add_normalised(unnormalised, norm);
    }

    /// Describes a sublayer's last linear layer, of whose inputs this rank has those that are `kept`.
    pub(crate) fn closing_linear(&self, role: Role, whole_inputs: usize, kept: Range<usize>, has_bias: bool) -> Linear {
        let cut = Cut::Inputs { kept, keeps_bias: self.shard.part == 0 };
        Linear { cut, ..self.plain(role, whole_inputs, &[self.spec.hidden_size], has_bias) }
    }
}
