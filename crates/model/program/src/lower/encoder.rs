//! Lowers what only encoders have: attention in both directions, and a text encoder's further embeddings.

use std::ops::Range;

use flowrig_spec::{AttentionSpec, Bidirectional, EncoderInput, Role};

use crate::ids::{BufferId, LinearId, VectorId};
use crate::lower::builder::{Builder, Purpose, declare};
use crate::lower::mixers::channels;
use crate::operation::encoder::SelfAttend;
use crate::operation::{Embed, Ids, Operation, Store};
use crate::parameter::{Cut, Linear, Name, Vector};

impl Builder<'_> {
    /// Adds the embeddings of types and positions to the residual stream, and normalises it.
    pub fn encoder_input(&mut self, input: EncoderInput) {
        let output = self.residual();
        let positions = input.positions_after.map_or(Ids::Positions, Ids::PositionsAfter);
        let tables =
            [(Role::TypeEmbeddings, input.types, Ids::Types), (Role::PositionEmbeddings, input.positions, positions)];
        for (role, rows, ids) in tables {
            let Some(rows) = rows else { continue };
            let table = self.linear(self.plain(role, self.spec.hidden_size, &[rows], false));
            self.emit(Operation::Embed(Embed { table, ids, first_token: 0, scale: 1.0, output, store: Store::Add }));
        }
        self.normalise(Role::EmbeddingNorm, output, output);
        self.skips_norm = true;
    }

    /// Lowers attention in both directions up to its last linear layer, and returns that layer's input and the layer.
    pub fn self_attention(
        &mut self,
        spec: &AttentionSpec,
        Bidirectional { reach, has_distance_biases }: Bidirectional,
        heads: &Range<usize>,
    ) -> (BufferId, LinearId) {
        let head_size = spec.head_size;
        let width = spec.output_size();
        let source = self.source(Role::AttentionNorm);
        let cut = Cut::Outputs((0..3).map(|part| channels(part * width, heads, head_size)).collect());
        let qkv =
            self.linear(Linear { cut, ..self.plain(Role::Qkv, self.spec.hidden_size, &[width; 3], spec.qkv_bias) });
        assert_eq!(spec.head_norms, spec.value_norm, "an encoder normalises all three kinds of heads, or none");
        let norms = self.head_norm(spec, Role::QueryNorm).zip(self.head_norm(spec, Role::KeyNorm));
        let attend = SelfAttend {
            input: self.project(source, qkv, Purpose::MixerInput),
            heads: heads.len(),
            head_size,
            norms: norms.map(|(queries, keys)| [queries, keys, self.norm_without_gains(Role::KeyNorm, head_size)]),
            rotations: (spec.rope.size > 0).then(|| self.rotations(&spec.rope)),
            score_scale: spec.score_scale,
            reach,
            distance_biases: has_distance_biases.then(|| self.distance_biases(spec.heads, heads)),
            output: self.buffer(Purpose::MixerOutput, heads.len() * head_size),
        };
        self.emit(Operation::SelfAttend(attend));
        let closing =
            self.closing_linear(Role::AttentionOutput, width, channels(0, heads, head_size), spec.output_bias);
        (attend.output, self.linear(closing))
    }

    /// Spreads the checkpoint's bias for each bucket and head over the distances, for the heads that are `kept`.
    fn distance_biases(&mut self, heads: usize, kept: &Range<usize>) -> VectorId {
        let distances = -Bidirectional::MAX_DISTANCE..=Bidirectional::MAX_DISTANCE;
        let of_head = |head| distances.clone().map(move |distance| Bidirectional::bucket(distance) * heads + head);
        let vector = Vector {
            name: Name::new(None, Role::DistanceBiases),
            shape: vec![Bidirectional::BUCKETS, heads],
            kept: kept.clone().flat_map(of_head).map(|place| place..place + 1).collect(),
        };
        let vectors = &mut self.program.vectors;
        vectors.iter().position(|known| *known == vector).unwrap_or_else(|| declare(vectors, vector))
    }
}
