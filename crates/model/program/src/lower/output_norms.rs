//! Lowers the norms between a body's output and the residual stream.

use flowrig_spec::{MixtureSpec, Role, Share};

use crate::ids::{BufferId, NormId};
use crate::lower::builder::{Builder, Purpose};
use crate::lower::networks::SHARED_NETWORK;
use crate::operation::{Experts, Normalise, Operation, Store};

impl Builder<'_> {
    /// Declares a norm of a body's output.
    pub fn output_norm(&mut self, role: Role) -> NormId {
        let norm = self.norm(role, self.spec.hidden_size);
        self.program.norms[norm].epsilon = self.spec.output_norm_epsilon.unwrap_or(self.spec.norm_epsilon);
        norm
    }

    /// Normalises a body's output and adds it to the residual stream. If that ends a layer with a scale, the same
    /// operation applies the scale.
    pub fn add_normalised(&mut self, output: BufferId, norm: NormId) {
        let (stream, store) = self.destination();
        let is_scaled = self.spec.has_layer_scales && self.ends_layer;
        let factor = is_scaled.then(|| self.vector(Role::LayerScale, &[1], Some(0..1)));
        let of_rows = Normalise::of_rows(output, norm, self.spec.hidden_size, stream, store);
        self.emit(Operation::Normalise(Normalise { factor, ..of_rows }));
    }

    /// Lowers a whole sublayer whose shared expert and routed experts each have a norm before and after them, and whose
    /// router has one too. With tensor parallelism, each of the two outputs takes a sum over the ranks.
    pub fn experts_with_own_norms(&mut self, spec: &MixtureSpec, share: &Share) {
        let (Some(shared), Share::Experts { shared: channels, .. }) = (spec.shared, share) else {
            unreachable!("such a mixture has a shared expert, and a shard's shares fit their bodies")
        };
        let hidden_size = self.spec.hidden_size;
        let unnormalised = self.hidden(Purpose::Unnormalised);
        let both = self.hidden(Purpose::BothExperts);
        let keep = |builder: &mut Self, role, store| {
            let norm = builder.output_norm(role);
            builder.emit(Operation::Normalise(Normalise::of_rows(unnormalised, norm, hidden_size, both, store)));
        };

        let source = self.source(Role::FeedForwardNorm);
        let closing = self.open_network(&shared.network, SHARED_NETWORK, source, channels, Purpose::SharedInner);
        self.summed(unnormalised, Store::Overwrite, false, |output, store| [closing.project(output, store)]);
        keep(self, Role::SharedOutputNorm, Store::Overwrite);

        let source = self.source(Role::RouterNorm);
        source.norm.inspect(|&norm| self.program.norms[norm].scale = (hidden_size as f32).sqrt().recip());
        let route = self.router(spec, source);
        self.emit(Operation::Project(route));
        let source = self.source(Role::ExpertsNorm);
        let routed = self.routed(spec, share, source, route.output);
        let mix = |output, store| [Operation::Experts(Experts { output, store, ..routed })];
        self.summed(unnormalised, Store::Overwrite, false, mix);
        keep(self, Role::ExpertsOutputNorm, Store::Add);

        let norm = self.output_norm(Role::FeedForwardOutputNorm);
        self.add_normalised(both, norm);
    }
}
