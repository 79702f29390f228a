//! The features that put a mixture of experts in the place of feed-forward networks.

use std::ops::RangeInclusive;

use serde_json::json;

use crate::ExpertNames::Separate;
use crate::config::{ConfigError, Fields, as_index};
use crate::features::qwen_hybrids::require;
use crate::features::{Applied, is_set, replace_feed_forwards};
use crate::names::{STACKED_EXPERTS, USUAL};
use crate::{
    Activation, Body, FeedForwardSpec, Gate, MixtureSpec, ModelSpec, Role, Routing, SharedExpert, SigmoidScores,
    TensorNames,
};

/// A program lists every expert of every layer, so their total is bounded. Published models have under 50,000.
const MAX_EXPERTS: usize = 1 << 20;
/// Published models scale their experts' weights by at most five.
const ROUTING_SCALES: RangeInclusive<f32> = 1e-3..=1e3;
const CHOSEN: &str = "num_experts_per_tok";
const BIASED: SigmoidScores = SigmoidScores { has_choice_bias: true, groups: 1, chosen_groups: 1, epsilon: 0.0 };

pub(crate) const SHARED_GATE_UP: (Role, &[&str]) =
    (Role::SharedGateUp, &["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"]);
pub(crate) const SHARED_DOWN: (Role, &[&str]) = (Role::SharedDown, &["mlp.shared_experts.down_proj"]);

/// The names of DeepSeek-V3's mixtures, which other families have taken over.
pub(crate) const DEEPSEEK_NAMES: TensorNames = TensorNames {
    own: &[SHARED_GATE_UP, SHARED_DOWN],
    draft_marker: Some("enorm.weight"),
    routers: &["mlp.gate"],
    experts: &[
        Separate { experts: "mlp.experts", gate_up: &["gate_proj", "up_proj"], down: "down_proj" },
        STACKED_EXPERTS,
    ],
    ..USUAL
};

/// Reads the number of experts, and of those that a token chooses, from the fields with these names.
pub(crate) fn routing(
    config: &Fields,
    spec: &ModelSpec,
    experts_field: &str,
    chosen_field: &str,
) -> Result<Routing, ConfigError> {
    let experts = config.required_size(experts_field)?;
    if experts * spec.layer_count() > MAX_EXPERTS {
        return Err(config.invalid(experts_field, format!("at most {}", MAX_EXPERTS / spec.layer_count())));
    }
    let chosen = config.required_size(chosen_field)?;
    if chosen > experts {
        return Err(config.invalid(chosen_field, format!("at most the {experts} experts")));
    }
    Ok(Routing::softmax(experts, chosen))
}

fn usual_routing(config: &Fields, spec: &ModelSpec) -> Result<Routing, ConfigError> {
    routing(config, spec, config.either("num_local_experts", "num_experts"), CHOSEN)
}

pub(crate) fn experts(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let routing = usual_routing(config, spec)?;
    replace_feed_forwards(spec, |_, expert| Body::Experts(MixtureSpec::new(expert, routing)))
}

/// Qwen's experts have a size of their own, and some layers may stay dense.
pub(crate) fn experts_in_some_layers(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let routing = Routing { normalises: is_set(config, "norm_topk_prob")?, ..usual_routing(config, spec)? };
    let size = config.required_size("moe_intermediate_size")?;
    let period = config.size("decoder_sparse_step")?.unwrap_or(1);
    let dense_layers = config.list("mlp_only_layers", "layer numbers", as_index)?.unwrap_or_default();
    replace_feed_forwards(spec, |layer, dense| {
        if (layer + 1).is_multiple_of(period) && !dense_layers.contains(&layer) {
            Body::Experts(MixtureSpec::new(FeedForwardSpec { size, ..dense }, routing))
        } else {
            Body::FeedForward(dense)
        }
    })
}

/// The experts of gpt-oss and their router have biases, and their gate is clamped.
pub(crate) fn clamped_experts(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let routing = Routing { bias: true, ..usual_routing(config, spec)? };
    let slope = config.required_positive("swiglu_alpha")?;
    let activation = Activation::Gated(Gate::Clamped { slope, limit: config.required_positive("swiglu_limit")? });
    replace_feed_forwards(spec, |_, dense| {
        Body::Experts(MixtureSpec::new(FeedForwardSpec { bias: true, activation, ..dense }, routing))
    })
}

/// Returns the number of groups of experts, and of those that a token may choose from. If it may choose from all, there
/// is one group.
fn groups(config: &Fields, Routing { experts, chosen, .. }: Routing) -> Result<(usize, usize), ConfigError> {
    let groups = config.size("n_group")?.unwrap_or(1);
    let chosen_groups = config.size("topk_group")?.unwrap_or(groups);
    if chosen_groups > groups {
        return Err(config.invalid("topk_group", format!("at most the {groups} groups of `n_group`")));
    }
    if chosen_groups == groups {
        return Ok((1, 1));
    }
    if !experts.is_multiple_of(groups) || experts == groups {
        return Err(config.invalid("n_group", format!("a divisor of the {experts} experts that leaves two a group")));
    }
    if groups > SigmoidScores::MAX_GROUPS {
        return Err(config.unsupported("n_group", format!("at most {} groups", SigmoidScores::MAX_GROUPS)));
    }
    if chosen_groups * (experts / groups) < chosen {
        return Err(config.invalid("topk_group", format!("enough groups for the {chosen} experts of a token")));
    }
    Ok((groups, chosen_groups))
}

/// Reads how the sigmoids of the chosen experts become their weights.
fn scaled_sigmoids(config: &Fields, plain: Routing, sigmoid: SigmoidScores) -> Result<Routing, ConfigError> {
    Ok(Routing {
        normalises: is_set(config, "norm_topk_prob")?,
        scale: config.within("routed_scaling_factor", ROUTING_SCALES)?.unwrap_or(1.0),
        sigmoid: Some(sigmoid),
        ..plain
    })
}

/// Reads the routing of DeepSeek-V3, whose fields other families have taken over.
pub(crate) fn deepseek_routing(config: &Fields, spec: &ModelSpec) -> Result<Routing, ConfigError> {
    // Transformers does not read these two, and computes as if they had these values.
    require(config, "scoring_func", &[json!("sigmoid")], "sigmoid scores")?;
    require(config, "topk_method", &[json!("noaux_tc")], "the method noaux_tc")?;
    let plain = routing(config, spec, config.either("n_routed_experts", "num_local_experts"), CHOSEN)?;
    let (groups, chosen_groups) = groups(config, plain)?;
    scaled_sigmoids(config, plain, SigmoidScores { groups, chosen_groups, epsilon: 1e-20, ..BIASED })
}

/// Returns for each layer whether it has experts, by `mlp_layer_types` or else by `first_k_dense_replace`.
fn sparse_layers(config: &Fields, count: usize) -> Result<Vec<bool>, ConfigError> {
    const TYPES: &str = "mlp_layer_types";
    require(config, "moe_layer_freq", &[json!(1)], "experts in every layer after the dense ones")?;
    let is_sparse = |name: &str| ["dense", "sparse"].contains(&name).then_some(name == "sparse");
    match config.list(TYPES, "the names dense and sparse", |name| is_sparse(name.as_str()?))? {
        Some(listed) if listed.len() == count => Ok(listed),
        Some(_) => Err(config.invalid(TYPES, format!("a list of {count} names, one a layer"))),
        None => {
            let first = config.index("first_k_dense_replace")?.unwrap_or(0);
            Ok((0..count).map(|layer| layer >= first).collect())
        }
    }
}

/// After some dense layers, DeepSeek-V3 has routed experts, and shared ones of the same size without a gate.
pub(crate) fn deepseek_experts(config: &Fields, spec: &mut ModelSpec) -> Applied {
    const SHARED: &str = "n_shared_experts";
    let routing = deepseek_routing(config, spec)?;
    let size = config.required_size("moe_intermediate_size")?;
    let shared_count = config.index(SHARED)?.unwrap_or(0);
    if shared_count > routing.experts {
        return Err(config.unsupported(SHARED, format!("at most as many as its {} routed experts", routing.experts)));
    }
    let is_sparse = sparse_layers(config, spec.layer_count())?;
    replace_feed_forwards(spec, |layer, dense| {
        if !is_sparse[layer] {
            return Body::FeedForward(dense);
        }
        let network = FeedForwardSpec { size: shared_count * size, ..dense };
        let shared = (shared_count > 0).then_some(SharedExpert { network, is_gated: false });
        Body::Experts(MixtureSpec { shared, ..MixtureSpec::new(FeedForwardSpec { size, ..dense }, routing) })
    })
}

/// MiniMax-M2 has experts in every layer, and always normalises their weights.
pub(crate) fn minimax_experts(config: &Fields, spec: &mut ModelSpec) -> Applied {
    // Transformers does not read these fields, and computes as if they had these values.
    require(config, "scoring_func", &[json!("sigmoid")], "sigmoid scores")?;
    require(config, "use_routing_bias", &[json!(true)], "a bias for the choice of experts")?;
    require(config, "shared_intermediate_size", &[json!(0)], "no shared expert")?;
    let routing = Routing { sigmoid: Some(BIASED), ..usual_routing(config, spec)? };
    replace_feed_forwards(spec, |_, expert| Body::Experts(MixtureSpec::new(expert, routing)))
}

/// LFM2 has experts after some dense layers.
pub(crate) fn lfm2_experts(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let sigmoid = SigmoidScores { has_choice_bias: is_set(config, "use_expert_bias")?, epsilon: 1e-6, ..BIASED };
    let plain = routing(config, spec, config.either("num_experts", "num_local_experts"), CHOSEN)?;
    let routing = scaled_sigmoids(config, plain, sigmoid)?;
    let size = config.required_size("moe_intermediate_size")?;
    let first = config.index("num_dense_layers")?.unwrap_or(0);
    replace_feed_forwards(spec, |layer, dense| match layer < first {
        true => Body::FeedForward(dense),
        false => Body::Experts(MixtureSpec::new(FeedForwardSpec { size, ..dense }, routing)),
    })
}
