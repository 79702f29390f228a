//! Lowers the sublayers in their order: each one's body, and then what adds its output to the residual stream.

use std::ops::Range;

use flowrig_spec::{Body, Role, Share};

use crate::ids::{BufferId, LinearId, NormId};
use crate::lower::builder::{Builder, Purpose};
use crate::operation::{Operation, Project, Store};
use crate::parameter::{Cut, Linear};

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
    /// Lowers the shard's sublayers. After the last that writes a cache, only the rows whose logits are wanted have to
    /// go on. So the head starts there, provided that it may start after `head_after` layers.
    pub(crate) fn sublayers(&mut self, head_after: Option<usize>) {
        let (spec, shares) = (self.spec, &self.shard.shares);
        let residual = self.residual();
        let sublayer = |place: usize| &spec.sublayers[shares[place].0];
        let last_of_forward = (0..shares.len()).rfind(|&place| sublayer(place).remembers());
        let last_of_forward = last_of_forward.filter(|&last| head_after.is_some_and(|own| own <= sublayer(last).layer));
        for (place, (index, share)) in shares.iter().enumerate() {
            if let Some(mut closing) = self.open(*index, share) {
                if last_of_forward == Some(place) {
                    self.start_head(residual);
                    let selected = self.buffer(Purpose::MixerOutput, self.program.buffers[closing.input].columns);
                    self.emit(Operation::Select { input: closing.input, output: selected });
                    closing.input = selected;
                }
                // A rank routes only its share of the rows to spread experts, but a shared expert needs all rows.
                // So does the mix of several streams.
                let next = shares.get(place + 1).map(|(_, share)| share);
                let scatters =
                    matches!(next, Some(Share::Experts { owners: Some(_), shared, .. }) if shared.is_empty());
                self.close(closing, scatters && spec.streams.is_none());
            }
            self.add_deepstack();
            if self.ends_layer {
                self.tap(sublayer(place).layer + 1);
            }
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
