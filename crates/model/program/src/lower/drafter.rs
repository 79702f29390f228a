//! Lowers a drafter onto the end of its target's program. Its layers are lowered like any model's, so this file has
//! only what leads into them and out of them.

use std::mem::take;

use flowrig_quant::Activation;
use flowrig_spec::{DrafterSpec, Joining, Role, Shard, Taps};

use crate::drafter::Drafter;
use crate::ids::{BufferId, LinearId, NormId};
use crate::lower::builder::{Builder, Purpose, declare};
use crate::lower::residual::Source;
use crate::operation::{Columns, Embed, Ids, Normalise, Operation, Project, Store};
use crate::parameter::{Name, Norm};
use crate::program::Section;

/// A mean square vanishes beside the square of this power of two. A norm with that square as its epsilon, and this as
/// its gains, therefore copies its columns, and devices need no other operation for that.
const COPYING_GAIN: f32 = (1u64 << 40) as f32;

/// What the target's sections leave for a drafter.
struct Target {
    residual: BufferId,
    final_norm: Norm,
    embeddings: LinearId,
    output_layer: LinearId,
}

impl<'a> Builder<'a> {
    /// Copies the target's residual stream for the drafter, if that reads it after `depth` layers.
    pub fn tap(&mut self, depth: usize) {
        let Some(Taps { depths, .. }) = self.drafter.and_then(|drafter| drafter.taps.as_ref()) else { return };
        let Some(index) = depths.iter().position(|&own| own == depth).filter(|_| !self.lowers_drafter) else { return };
        let taps = self.buffer(Purpose::Taps, depths.len() * self.spec.hidden_size);
        let norm = self.copying_norm(self.spec.hidden_size, self.spec.residual_scale);
        let residual = self.residual();
        self.normalise_part(norm, (residual, 0), (taps, index));
    }

    /// Adds the drafter's sections, once the target's are complete. `shard` is this rank's of the drafter's layers.
    pub fn drafter(&mut self, drafter: &'a DrafterSpec, shard: &'a Shard) {
        let target = self.target();
        let target_width = self.spec.hidden_size;
        let sections = (take(&mut self.program.forward), take(&mut self.program.head));
        let counted_mixtures = self.program.mixtures.len();
        self.turn_to_drafter(&drafter.stack, shard);

        let hidden = match drafter.joining {
            Joining::Attended { .. } => self.residual(),
            _ => self.buffer(Purpose::DraftHidden, self.spec.residual_size()),
        };
        match &drafter.taps {
            Some(taps) => self.project_taps(taps, target_width, hidden),
            None => self.emit(Operation::Select { input: target.residual, output: hidden }),
        }
        if drafter.taps.is_none() && drafter.joining != Joining::Added {
            let norm = declare(&mut self.program.norms, Norm { scale: 1.0, ..target.final_norm });
            self.normalise_whole(norm, hidden, hidden);
        }
        let entry = take(&mut self.program.forward);
        let embeddings = match drafter.has_own_embeddings {
            true => self.table(Role::Embeddings, Activation::None),
            false => target.embeddings,
        };
        self.join(drafter.joining, embeddings, hidden);
        self.sublayers(Some(0));
        let (carried, source) = self.finish_round(drafter.carries_normalised);
        let logits = match drafter.has_own_output {
            true => self.own_logits(source, drafter.draft_vocab_size),
            false => self.logits_of(source, target.output_layer),
        };
        let vocab_size = drafter.draft_vocab_size;
        let is_mapped = vocab_size != self.spec.vocab_size;
        let token_ids = is_mapped.then(|| self.vector(Role::DraftTokens, &[vocab_size], Some(0..vocab_size)));

        // Counts of experts place the target's on the ranks, so the drafter's stay out of them.
        self.program.mixtures[counted_mixtures..].iter_mut().for_each(|mixture| mixture.is_counted = false);
        let layers = take(&mut self.program.forward);
        self.program.drafter = Some(Drafter {
            first: [&entry[..], &layers].concat(),
            next: [vec![Operation::Select { input: carried, output: hidden }], layers].concat(),
            head: take(&mut self.program.head),
            logits,
            vocab_size,
            token_ids,
        });
        (self.program.forward, self.program.head) = sections;
    }

    fn target(&mut self) -> Target {
        self.section = Section::Forward;
        let table = |role| self.program.linears.iter().position(|linear| linear.name == Name::new(None, role));
        let output_layer = table(Role::Output).expect("a drafter's target has logits on every rank");
        let embeddings = table(Role::Embeddings).unwrap_or(output_layer);
        let final_norm = self.program.norms.iter().find(|norm| norm.name.role == Role::FinalNorm);
        let final_norm = *final_norm.expect("a drafter's target has a final norm");
        Target { residual: self.residual(), final_norm, embeddings, output_layer }
    }

    /// Declares a norm that multiplies `len` columns by `scale`, and does nothing else.
    fn copying_norm(&mut self, len: usize, scale: f32) -> NormId {
        let norm = self.norm_without_gains(Role::TapNorm, len);
        self.program.norms[norm].epsilon = COPYING_GAIN.powi(2);
        self.program.norms[norm].scale = COPYING_GAIN * scale;
        norm
    }

    /// Normalises one part of a buffer into one of another. Parts are as long as the norm, and have an index each.
    fn normalise_part(&mut self, norm: NormId, input: (BufferId, usize), output: (BufferId, usize)) {
        let len = self.program.norms[norm].len;
        let [input, output] = [input, output].map(|(buffer, part)| Columns { buffer, first: part * len });
        let of_rows = Normalise::of_rows(input.buffer, norm, len, output.buffer, Store::Overwrite);
        self.emit(Operation::Normalise(Normalise { input, output, ..of_rows }));
    }

    fn normalise_whole(&mut self, norm: NormId, input: BufferId, output: BufferId) {
        self.normalise_part(norm, (input, 0), (output, 0));
    }

    /// Declares a projection into the drafter's width, and returns its operation. Every rank computes all of it, since
    /// sharing it out would take another exchange.
    fn input_projection(&mut self, role: Role, Source { buffer: input, norm }: Source, output: BufferId) -> Operation {
        let linear =
            self.linear(self.plain(role, self.program.buffers[input].columns, &[self.spec.hidden_size], false));
        Operation::Project(Project { input, norm, linear, output, store: Store::Overwrite })
    }

    /// Makes the first round's hidden row from taps of this `width`.
    fn project_taps(&mut self, taps: &Taps, width: usize, hidden: BufferId) {
        let count = taps.depths.len();
        let [input, buffer] = [Purpose::Taps, Purpose::SelectedTaps].map(|purpose| self.buffer(purpose, count * width));
        self.emit(Operation::Select { input, output: buffer });
        let mut norm = taps.has_joint_norm.then(|| self.norm(Role::JointTapNorm, count * width));
        if taps.has_own_norms {
            norm.take().inspect(|&joint| self.normalise_whole(joint, buffer, buffer));
            for tap in 0..count {
                self.layer = Some(tap);
                let own = self.norm(Role::TapNorm, width);
                self.normalise_part(own, (buffer, tap), (buffer, tap));
            }
            self.layer = None;
        }
        let project = self.input_projection(Role::DraftInput, Source { buffer, norm }, hidden);
        self.emit(project);
    }

    /// Joins each row's token with its `hidden` row, and starts the drafter's residual stream.
    fn join(&mut self, joining: Joining, table: LinearId, hidden: BufferId) {
        let embedded = self.hidden(Purpose::DraftEmbedding);
        let first_token = self.shard.vocabulary.start as u32;
        self.summed(embedded, Store::Overwrite, false, |output, store| {
            [Operation::Embed(Embed { table, ids: Ids::Tokens, first_token, scale: 1.0, output, store })]
        });
        self.layer = matches!(joining, Joining::Attended { .. }).then_some(0);
        let embedding_norm = self.norm(Role::DraftEmbeddingNorm, self.spec.hidden_size);
        let hidden_norm = self.norm(Role::DraftHiddenNorm, self.spec.residual_size());
        if joining == Joining::Added {
            self.normalise_whole(hidden_norm, hidden, hidden);
            return self.start_streams(Source { buffer: embedded, norm: Some(embedding_norm) }, hidden);
        }
        let joined = self.buffer(Purpose::Joined, 2 * self.spec.hidden_size);
        self.normalise_part(embedding_norm, (embedded, 0), (joined, 0));
        self.normalise_part(hidden_norm, (hidden, 0), (joined, 1));
        let residual = self.residual();
        let Joining::Attended { normalises_residual } = joining else {
            let project = self.input_projection(Role::DraftInput, Source { buffer: joined, norm: None }, residual);
            return self.emit(project);
        };
        if normalises_residual {
            self.normalise_whole(hidden_norm, residual, residual);
        }
        self.normalised_input = Some(joined);
    }

    /// Projects each stream of the normalised `hidden` row with the same layer, and adds a projection of the embedding.
    fn start_streams(&mut self, embedding: Source, hidden: BufferId) {
        let width = self.spec.hidden_size;
        let residual = self.residual();
        let input = self.hidden(Purpose::BodyInput);
        let (output, _) = self.destination();
        let copy = self.copying_norm(width, 1.0);
        let project = self.input_projection(Role::DraftInput, Source { buffer: input, norm: None }, output);
        for stream in 0..self.spec.residual_size() / width {
            self.normalise_part(copy, (hidden, stream), (input, 0));
            self.emit(project.clone());
            self.normalise_part(copy, (output, 0), (residual, stream));
        }
        let project = self.input_projection(Role::DraftEmbeddingInput, embedding, output);
        self.emit(project);
        self.spread(None, Store::Add);
    }

    /// Returns the buffer of the hidden rows that the next round takes, and the input of the output layer.
    fn finish_round(&mut self, carries_normalised: bool) -> (BufferId, Source) {
        self.layer = None;
        let residual = self.residual();
        if !carries_normalised {
            let role = if self.spec.streams.is_some() { Role::FinalNorm } else { Role::DraftFinalNorm };
            return (residual, self.source(role));
        }
        let norm = self.norm(Role::DraftFinalNorm, self.spec.hidden_size);
        let carried = self.hidden(Purpose::DraftHidden);
        self.normalise_whole(norm, residual, carried);
        (carried, Source { buffer: carried, norm: None })
    }

    /// A drafter's own output layer is small, so the rank that samples holds all of it, and gathers nothing.
    fn own_logits(&mut self, source: Source, count: usize) -> Option<BufferId> {
        (self.shard.part == 0).then(|| {
            let linear = self.linear(self.plain(Role::Output, self.spec.hidden_size, &[count], false));
            self.project(source, linear, Purpose::Logits)
        })
    }
}
