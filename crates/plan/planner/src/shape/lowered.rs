//! Derives the planner's [`Shape`] of a model that the engine can run, by lowering it for a single rank and counting
//! what the program holds. A [`Part`] here is a group of weights in the cost model, and not a rank's part.

use flowrig_program::{LinearCost, Program};
use flowrig_spec::{Activation, AttentionSpec, Body, ModelSpec, Role};

use super::modules::{Module, Name, Part, Piece};
use super::{Mixture, Shape};

pub(super) fn shape(spec: &ModelSpec) -> Shape {
    let program = Program::lower(spec, &spec.whole());
    let cost = program.cost();
    let is_router = |linear: &&LinearCost| linear.role == Role::Router;
    let mut modules = Vec::new();
    for counted in cost.linears.iter().filter(|linear| !is_router(linear)) {
        // A linear layer may stack several of the checkpoint's modules, and each can have a format of its own.
        let linear = &program.linears[counted.linear];
        let rows = match counted.role {
            Role::DeltaInput => linear.rows_of_modules(spec.names.of(Role::DeltaInput).len()),
            _ => linear.modules.clone(),
        };
        let weights_per_row = counted.weights / linear.modules.iter().sum::<usize>() as f64 * counted.held as f64;
        for (index, rows) in rows.into_iter().enumerate() {
            // A network without a gate has only the second of the two modules.
            let index = index + usize::from(linear.activation == Activation::SquaredRelu);
            let (part, name) = classify(spec, counted.role, index);
            let part = if linear.experts.is_some() { Part::Experts } else { part };
            modules.push(Module { part, layer: linear.name.layer, name, weights: weights_per_row * rows as f64 });
        }
    }
    let mixtures = program.mixtures.iter().map(|mixture| Mixture {
        count: mixture.routing.experts,
        chosen: mixture.routing.chosen,
        expert_size: program.linears[mixture.down].inputs(),
        expert_weights: cost.linears[mixture.gate_up].weights + cost.linears[mixture.down].weights,
    });
    let expanded = |(_, attention): (usize, &AttentionSpec)| {
        let latent = attention.latent.filter(|latent| latent.indexer.is_none())?;
        Some(2.0 * (attention.heads * (latent.plain_size + attention.head_size + latent.output_head_size)) as f64)
    };
    Shape {
        layers: spec.layer_count(),
        hidden_size: spec.hidden_size,
        modules,
        router_weights: cost.linears.iter().filter(is_router).map(|router| router.weights).sum(),
        mixtures: mixtures.collect(),
        attention: cost.attention,
        expanded_pair_operations: spec.attentions().find_map(expanded),
        windows: program.windows,
        state_bytes: cost.state_bytes,
        recurrent_operations: cost.recurrent_operations,
        residual_adds: cost.residual_adds,
        max_positions: Some(spec.max_positions),
        ..Shape::default()
    }
}

/// Returns the part and the name of module number `index` of a linear layer.
fn classify(spec: &ModelSpec, role: Role, index: usize) -> (Part, Name) {
    let in_attention = |part, matrix| (part, Name::Usual(Piece::Attention, matrix));
    let in_feed_forward = |matrix| (Part::FeedForward, Name::Usual(Piece::FeedForward, matrix));
    let in_shared_expert = |matrix| (Part::FeedForward, Name::Usual(Piece::SharedExperts, matrix));
    let own_name = || Name::Own(spec.names.of(role).get(index).unwrap_or(&spec.names.of(role)[0]));
    let is_latent = spec.attentions().next().is_some_and(|(_, attention)| attention.latent.is_some());
    // Such a mixture's shared expert is named as a feed-forward network is, and its routed experts lie beside that.
    let has_own_norms =
        spec.sublayers.iter().any(|own| matches!(own.body, Body::Experts(mixture) if mixture.has_own_norms));
    match (role, index) {
        (Role::SharedGateUp | Role::SharedDown, _) if has_own_norms => (Part::FeedForward, own_name()),
        (Role::GateUp, 0) if has_own_norms => (Part::Experts, Name::Own("experts.0.gate_proj")),
        (Role::GateUp, _) if has_own_norms => (Part::Experts, Name::Own("experts.0.up_proj")),
        (Role::Down, _) if has_own_norms => (Part::Experts, Name::Own("experts.0.down_proj")),
        (Role::Embeddings, _) => (Part::Embeddings, Name::Table),
        (Role::Output, _) => (Part::Output, Name::Table),
        (Role::Qkv, 0) => in_attention(Part::Attention, Piece::Query),
        (Role::QueryUp, _) => in_attention(Part::Attention, Piece::QueryUp),
        (Role::QueryDown, _) => in_attention(Part::KeysAndValues, Piece::QueryDown),
        (Role::KvDown, _) => in_attention(Part::KeysAndValues, Piece::KvDown),
        (Role::Qkv, 1) if is_latent => in_attention(Part::KeysAndValues, Piece::KvDown),
        (Role::KeyUp | Role::ValueUp, _) => in_attention(Part::Attention, Piece::KvUp),
        (Role::IndexerQueries | Role::IndexerInput, _) => (Part::KeysAndValues, own_name()),
        // Each rank has all of these.
        (Role::AttentionMixDown | Role::FeedForwardMixDown | Role::FinalMixDown | Role::NgramInput, _)
        | (Role::AttentionMixUp | Role::FeedForwardMixUp | Role::FinalMixUp, _) => (Part::KeysAndValues, own_name()),
        (Role::Qkv, 1) => in_attention(Part::KeysAndValues, Piece::Key),
        (Role::Qkv, 2) => in_attention(Part::KeysAndValues, Piece::Value),
        (Role::AttentionOutput, _) => in_attention(Part::Attention, Piece::AttentionOutput),
        (Role::GateUp, 0) => in_feed_forward(Piece::Gate),
        (Role::GateUp, _) => in_feed_forward(Piece::Up),
        (Role::Down, _) => in_feed_forward(Piece::Down),
        (Role::SharedGateUp, 0) => in_shared_expert(Piece::Gate),
        (Role::SharedGateUp, _) => in_shared_expert(Piece::Up),
        (Role::SharedDown, _) => in_shared_expert(Piece::Down),
        (Role::ExpertsInput | Role::ExpertsOutput, _) => (Part::FeedForward, Name::Own(spec.names.of(role)[0])),
        // Any other projection belongs to a sublayer that stands in for attention, such as a convolution.
        _ => (Part::Attention, own_name()),
    }
}
