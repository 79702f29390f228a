//! Lowers the bodies that work on each token alone: feed-forward networks, and mixtures of experts.

use std::ops::Range;

use flowrig_spec::{FeedForwardSpec, MixtureSpec, Role, Share};

use crate::ids::{BufferId, LinearId};
use crate::lower::Closing;
use crate::lower::builder::{Builder, Purpose, declare};
use crate::lower::residual::Source;
use crate::operation::{Columns, Exchange, Experts, Gate, Gating, Operation, Project, Store};
use crate::parameter::{Cut, Linear, Mixture};

/// The roles of the two layers of a feed-forward network or a routed expert, and of those of a shared expert.
pub(crate) const NETWORK: [Role; 2] = [Role::GateUp, Role::Down];
pub(crate) const SHARED_NETWORK: [Role; 2] = [Role::SharedGateUp, Role::SharedDown];

const FITS: &str = "a shard's shares fit their bodies";

impl Builder<'_> {
    fn width(&self, source: Source) -> usize {
        self.program.buffers[source.buffer].columns
    }

    /// Declares the two layers of a network, or of these `experts`. Its input and its output have `width` columns.
    fn layers(
        &mut self,
        spec: &FeedForwardSpec,
        roles: [Role; 2],
        width: usize,
        kept: &Range<usize>,
        experts: Option<Vec<usize>>,
    ) -> [LinearId; 2] {
        let gate_up = Linear {
            activation: spec.activation,
            experts: experts.clone(),
            cut: Cut::Feeds { next: self.program.linears.len() + 1, kept: kept.clone() },
            ..self.plain(roles[0], width, &vec![spec.size; spec.activation.rows_per_output()], spec.bias)
        };
        let closing = self.closing_linear(roles[1], spec.size, kept.clone(), spec.bias);
        [self.linear(gate_up), self.linear(Linear { experts, modules: vec![width], ..closing })]
    }

    /// Lowers a network's first layer, for the channels that are `kept`, and returns what is left to do.
    pub fn open_network(
        &mut self,
        spec: &FeedForwardSpec,
        roles: [Role; 2],
        source: Source,
        kept: &Range<usize>,
        purpose: Purpose,
    ) -> Closing {
        let [gate_up, down] = self.layers(spec, roles, self.width(source), kept, None);
        Closing { input: self.project(source, gate_up, purpose), linear: down, norm: None }
    }

    /// Lowers a sublayer's feed-forward network up to its second layer, and returns that layer's input and the layer.
    pub fn feed_forward(&mut self, spec: &FeedForwardSpec, channels: &Range<usize>) -> (BufferId, LinearId) {
        let source = self.source(Role::FeedForwardNorm);
        let Closing { input, linear, .. } = self.open_network(spec, NETWORK, source, channels, Purpose::Inner);
        (input, linear)
    }

    /// Lowers the first layer of one `expert` as if it were a dense network's, for the calibration pass, and returns
    /// its output.
    pub fn single_expert(&mut self, spec: &MixtureSpec, expert: usize) -> BufferId {
        let source = self.source(if spec.has_own_norms { Role::ExpertsNorm } else { Role::FeedForwardNorm });
        let source = self.experts_input(spec, source);
        let channels = 0..spec.expert.size;
        let [gate_up, _] = self.layers(&spec.expert, NETWORK, self.width(source), &channels, Some(vec![expert]));
        self.project(source, gate_up, Purpose::Inner)
    }

    /// Returns the input of a mixture's routed experts. For latent experts, every rank projects all of it.
    fn experts_input(&mut self, spec: &MixtureSpec, source: Source) -> Source {
        let Some(size) = spec.latent_size else { return source };
        let linear = self.linear(self.plain(Role::ExpertsInput, self.width(source), &[size], false));
        Source { buffer: self.project(source, linear, Purpose::ExpertsInput), norm: None }
    }

    /// Declares a mixture's router, and returns its projection, which the caller emits. If the shared expert has a
    /// gate, its score follows those of the routed experts.
    pub fn router(&mut self, spec: &MixtureSpec, source: Source) -> Project {
        let gates = spec.shared.filter(|shared| shared.is_gated).map(|_| 1);
        let scored = Vec::from_iter([spec.routing.experts].into_iter().chain(gates));
        let router = self.linear(self.plain(Role::Router, self.width(source), &scored, spec.routing.bias));
        let output = self.buffer(Purpose::Scores, scored.iter().sum());
        Project { input: source.buffer, norm: source.norm, linear: router, output, store: Store::Overwrite }
    }

    /// Declares what this rank holds of the routed experts, and returns their operation, which the caller emits. As it
    /// is returned, it adds to its own input. With several ranks, its result is one term of a sum over them.
    pub fn routed(&mut self, spec: &MixtureSpec, share: &Share, source: Source, scores: BufferId) -> Experts {
        let Share::Experts { channels, owners, .. } = share else { unreachable!("{FITS}") };
        let routing = spec.routing;
        let part = self.shard.part;
        let held = (0..routing.experts).filter(|&expert| owners.as_ref().is_none_or(|owners| owners[expert] == part));
        let [gate_up, down] = self.layers(&spec.expert, NETWORK, self.width(source), channels, Some(held.collect()));
        let mut for_each_expert = |role| self.vector(role, &[routing.experts], Some(0..routing.experts));
        let has_choice_bias = routing.sigmoid.is_some_and(|sigmoid| sigmoid.has_choice_bias);
        let mixture = Mixture {
            choice_bias: has_choice_bias.then(|| for_each_expert(Role::ChoiceBias)),
            expert_scales: routing.has_expert_scales.then(|| for_each_expert(Role::ExpertScales)),
            layer: self.layer.expect("a sublayer has a layer"),
            routing,
            gate_up,
            down,
            is_counted: owners.is_some() || part == 0,
        };
        Experts {
            input: source.buffer,
            norm: source.norm,
            scores,
            mixture: declare(&mut self.program.mixtures, mixture),
            inner: self.buffer_with_rows(Purpose::Inner, channels.len(), routing.chosen),
            output: source.buffer,
            store: Store::Add,
        }
    }

    /// Lowers a whole sublayer of experts.
    pub fn experts(&mut self, spec: &MixtureSpec, share: &Share) {
        let Share::Experts { owners, shared: shared_channels, .. } = share else { unreachable!("{FITS}") };
        let source = self.source(Role::FeedForwardNorm);
        let route = self.router(spec, source);
        let input = self.experts_input(spec, source);
        let routed = self.routed(spec, share, input, route.output);
        // This layer has no bias, so each rank can apply it to its own term of the experts' sum.
        let from_latent = spec.latent_size.map(|size| Closing {
            input: self.buffer(Purpose::ExpertsOutput, size),
            linear: self.linear(self.plain(Role::ExpertsOutput, size, &[self.width(source)], false)),
            norm: None,
        });
        // The shared expert reads the residual stream before the others add to it, and adds its own output after them.
        let shared = spec.shared.map(|shared| {
            self.open_network(&shared.network, SHARED_NETWORK, source, shared_channels, Purpose::SharedInner)
        });
        let gate = shared.as_ref().filter(|_| spec.shared.is_some_and(|shared| shared.is_gated)).map(|closing| {
            let gates = Columns { buffer: route.output, first: spec.routing.experts };
            let columns_per_gate = shared_channels.len();
            Operation::Gate(Gate { gates, columns_per_gate, values: closing.input, function: Gating::Sigmoid })
        });
        // `SpreadExperts` adds to its input. Otherwise all ranks route all rows, and sum what their own experts give.
        let (output, store) = self.destination();
        let owners = owners.as_ref().filter(|_| (output, store) == (input.buffer, Store::Add));
        // Spread experts run the router themselves, perhaps on only some rows. A gate needs the scores of all.
        if owners.is_none() || gate.is_some() {
            self.emit(Operation::Project(route));
        }
        let mix = |output, store| Operation::Experts(Experts { output, store, ..routed });
        let Some(owners) = owners else {
            return self.summed(output, store, false, |output, store| {
                let shared = shared.map(|closing| closing.project(output, Store::Add));
                let routed = match from_latent {
                    Some(closing) => vec![mix(closing.input, Store::Overwrite), closing.project(output, store)],
                    None => vec![mix(output, store)],
                };
                routed.into_iter().chain(gate).chain(shared)
            });
        };
        let operations = Box::new([Operation::Project(route), mix(self.hidden(Purpose::Term), Store::Overwrite)]);
        self.emit(Operation::Exchange(Exchange::SpreadExperts { operations, owners: owners.clone() }));
        gate.into_iter().for_each(|gate| self.emit(gate));
        shared.into_iter().for_each(|closing| self.close(closing, false));
    }
}
