//! The forward pass, written once for all families, devices and shards. This file has the order of its parts, and each
//! module lowers one kind of body or norm.

pub(crate) mod block_indexer;
pub(crate) mod builder;
pub(crate) mod clipping;
pub(crate) mod crops;
pub(crate) mod drafter;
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
mod sublayers;
pub(crate) mod tower;
pub(crate) mod wide_norms;

use flowrig_quant::Activation;
use flowrig_spec::{DrafterSpec, ModelSpec, Role, Shard};

use crate::ids::{BufferId, LinearId};
use crate::lower::builder::{Builder, Purpose};
use crate::lower::residual::Source;
pub(crate) use crate::lower::sublayers::Closing;
use crate::operation::{Embed, Exchange, Ids, Normalise, Operation, Store};
use crate::parameter::{Cut, Linear};
use crate::program::{Program, Section};

impl Program {
    /// Returns the program of the rank that holds `shard`. [`ModelSpec::whole`] gives the shard of a single rank.
    ///
    /// A pipeline is a ring: the last stage returns its rows to the first, which has both the embedding table and the
    /// output layer. Tied embeddings are thus held once, and a grammar's late mask holds up no other stage.
    pub fn lower(spec: &ModelSpec, shard: &Shard) -> Self {
        let mut builder = Builder::new(spec, shard);
        builder.model();
        builder.finish()
    }

    /// Returns the same with a drafter's sections. `drafter_shard` is the rank's of the drafter's own layers. The
    /// layout must have no pipeline.
    pub fn lower_with_drafter(spec: &ModelSpec, shard: &Shard, drafter: &DrafterSpec, drafter_shard: &Shard) -> Self {
        assert!(shard.layout.pipeline == 1, "a drafter reads the rows of several layers");
        let mut builder = Builder::with_drafter(spec, shard, Some(drafter));
        builder.model();
        builder.drafter(drafter, drafter_shard);
        builder.finish()
    }
}

impl Builder<'_> {
    fn model(&mut self) {
        let (spec, shard) = (self.spec, self.shard);
        let is_pipeline = shard.layout.pipeline > 1;
        let residual = self.residual();
        let output_layer = (!shard.vocabulary.is_empty()).then(|| self.embed()).filter(|_| shard.stage == 0);
        self.layer_inputs(shard.layers.clone());
        if output_layer.is_none() {
            self.emit(Operation::Exchange(Exchange::Receive(residual)));
        }
        self.tap(0);
        let selects = spec.pooler.as_ref().and_then(pooler::reduction).is_none();
        let depth = self.drafter.map_or(0, |drafter| drafter.deepest_input(spec));
        self.sublayers((selects && !is_pipeline).then_some(depth));

        if is_pipeline {
            self.emit(Operation::Exchange(Exchange::Send(residual)));
        }
        let Some(output_layer) = output_layer else { return };
        if is_pipeline {
            self.program.head.push(Operation::Exchange(Exchange::Receive(residual)));
        }
        if self.section == Section::Forward && selects {
            self.start_head(residual);
        }
        match &spec.pooler {
            Some(pooler) if shard.part == 0 => self.pool(pooler),
            Some(_) => {}
            None => {
                let source = self.final_source();
                self.program.logits = self.logits_of(source, output_layer);
            }
        }
    }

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

    /// Declares a matrix with a weight row for each token, of which this rank has those of its vocabulary.
    fn table(&mut self, role: Role, activation: Activation) -> LinearId {
        let whole = self.plain(role, self.spec.hidden_size, &[self.spec.vocab_size], false);
        self.linear(Linear { activation, cut: Cut::Outputs(vec![self.shard.vocabulary.clone()]), ..whole })
    }

    /// Starts the residual stream, and returns the output layer, which may be the embedding table too. A model with a
    /// pooler has only that table.
    pub(crate) fn embed(&mut self) -> LinearId {
        let (spec, vocabulary) = (self.spec, &self.shard.vocabulary);
        let logit_activation = self.logit_activation();
        let pools = spec.pooler.is_some();
        let embeddings = (pools || !spec.tied_embeddings).then(|| self.table(Role::Embeddings, Activation::None));
        let output_layer = embeddings.filter(|_| pools).unwrap_or_else(|| self.table(Role::Output, logit_activation));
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

    /// Returns the buffer with the logits of the whole vocabulary, if this rank gets them.
    fn logits_of(&mut self, source: Source, output_layer: LinearId) -> Option<BufferId> {
        let own = self.project(source, output_layer, Purpose::Logits);
        let all = (self.shard.part == 0).then(|| self.buffer(Purpose::Logits, self.spec.vocab_size));
        if self.is_cut() {
            self.emit(Operation::Exchange(Exchange::GatherLogits { own, all }));
        }
        all
    }
}
