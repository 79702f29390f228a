//! The features and tensor names of Gemma 4.

use serde_json::json;

use crate::ExpertNames::{Separate, Stacked};
use crate::Role::*;
use crate::config::{ConfigError, Fields};
use crate::features::mixtures::routing;
use crate::features::qwen_hybrids::require;
use crate::features::{Applied, gate, in_each_attention, is_set, replace_feed_forwards, rope_of_each_type, windows};
use crate::names::BESIDE_IMAGE_ENCODER;
use crate::rope::Dialect;
use crate::{
    AttentionSpec, Body, FeedForwardSpec, Gate, KvSource, LayerInputs, MixtureSpec, ModelSpec, Routing, SharedExpert,
    Sublayer, TensorNames,
};

const BY_LAYER: &str = "per_layer_config";
pub(crate) const DIRECTIONS: &str = "use_bidirectional_attention";
const KEYS_AS_VALUES: &str = "attention_k_eq_v";
const SHARING_LAYERS: &str = "num_kv_shared_layers";
const INPUT_SIZE: &str = "hidden_size_per_layer_input";
const HAS_EXPERTS: &str = "enable_moe_block";
/// Without `layer_types`, every layer has a window but each of this number, and the last.
const PERIOD: usize = 6;

/// Other families refuse these fields.
pub(crate) const GEMMA4_FIELDS: &[&str] = &[BY_LAYER, DIRECTIONS];

pub(crate) const GEMMA4_NAMES: TensorNames = TensorNames {
    foreign: &["vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder."],
    own: &[
        (FeedForwardNorm, &["pre_feedforward_layernorm.weight"]),
        (SharedGateUp, &["mlp.gate_proj", "mlp.up_proj"]),
        (SharedDown, &["mlp.down_proj"]),
        (SharedOutputNorm, &["post_feedforward_layernorm_1.weight"]),
        (RouterNorm, &["router.scale"]),
        (ExpertScales, &["router.per_expert_scale"]),
        (ExpertsNorm, &["pre_feedforward_layernorm_2.weight"]),
        (ExpertsOutputNorm, &["post_feedforward_layernorm_2.weight"]),
        (LayerEmbeddings, &["embed_tokens_per_layer"]),
        (LayerProjection, &["per_layer_model_projection"]),
        (LayerProjectionNorm, &["per_layer_projection_norm.weight"]),
        (LayerInputGate, &["per_layer_input_gate"]),
        (LayerInputOutput, &["per_layer_projection"]),
        (LayerInputOutputNorm, &["post_per_layer_input_norm.weight"]),
        (LayerScale, &["layer_scalar"]),
    ],
    routers: &["router.proj"],
    // Google publishes the experts stacked, and quantizers take them apart.
    experts: &[
        Separate { experts: "experts", gate_up: &["gate_proj", "up_proj"], down: "down_proj" },
        Separate { experts: "moe.experts", gate_up: &["gate_proj", "up_proj"], down: "down_proj" },
        Stacked { gate_up: "experts.gate_up_proj", down: "experts.down_proj" },
    ],
    ..BESIDE_IMAGE_ENCODER
};

/// Reads what all forms of Gemma 4 have. Unlike earlier Gemmas, it stores its gains as they are.
pub(crate) fn gemma4(config: &Fields, spec: &mut ModelSpec) -> Applied {
    // With `vision`, only the tokens of an image see those after them.
    require(config, DIRECTIONS, &[json!("vision"), json!(false)], "causal attention over text")?;
    require(config, "rope_scaling", &[], "any scaling within `rope_parameters`")?;
    gate(config, spec, "hidden_activation", Gate::GeluTanh)?;
    spec.embedding_scale = (spec.hidden_size as f32).sqrt();
    spec.has_layer_scales = true;
    spec.sublayers.iter_mut().for_each(|sublayer| sublayer.has_output_norm = true);
    config.required_size("sliding_window")?;
    let layers = spec.layer_count();
    windows(config, spec, |layer| layer + 1 < layers && !(layer + 1).is_multiple_of(PERIOD))?;
    if spec.attentions().last().is_some_and(|(_, last)| last.window.is_some()) {
        return Err(config.unsupported("layer_types", "full attention in its last layer"));
    }
    let has_one_projection = is_set(config, KEYS_AS_VALUES)?;
    in_each_attention(spec, |attention| {
        attention.score_scale = 1.0;
        attention.value_norm = true;
        if has_one_projection && attention.window.is_none() {
            attention.kv_source = KvSource::OneProjection;
        }
    })?;
    shapes_by_layer(config, spec)?;
    rope_of_each_type(config, spec, Dialect::Gemma4)?;
    shared_caches(config, spec)
}

/// Gives attention the head size and the number of KV heads that these two fields have, if they are there.
fn reshape(attention: &mut AttentionSpec, fields: &Fields, head_size: &str, kv_heads: Option<&str>) -> Applied {
    if let Some(size) = fields.size(head_size)? {
        if !size.is_multiple_of(2) {
            return Err(fields.invalid(head_size, "an even number"));
        }
        attention.head_size = size;
        attention.value_head_size = size;
    }
    if let Some(name) = kv_heads
        && let Some(count) = fields.size(name)?
    {
        if !attention.heads.is_multiple_of(count) {
            return Err(fields.invalid(name, format!("a divisor of the {} attention heads", attention.heads)));
        }
        attention.kv_heads = count;
    }
    Ok(())
}

/// Layers with full attention have heads of their own. The first configs have two fields for that, and later ones list
/// each such layer in `per_layer_config`.
fn shapes_by_layer(config: &Fields, spec: &mut ModelSpec) -> Applied {
    const KNOWN: [&str; 2] = ["head_dim", "num_key_value_heads"];
    if config.get(BY_LAYER).is_none() {
        let kv_heads = is_set(config, KEYS_AS_VALUES)?.then_some("num_global_key_value_heads");
        let mut full = spec.attentions_mut().filter(|(_, attention)| attention.window.is_none());
        return full.try_for_each(|(_, attention)| reshape(attention, config, "global_head_dim", kv_heads));
    }
    for (key, fields) in config.members(BY_LAYER)? {
        if let Some(name) = fields.names().find(|name| !KNOWN.contains(name)) {
            return Err(fields.unsupported(name, "layers that differ only in `head_dim` and `num_key_value_heads`"));
        }
        let Some((_, attention)) = spec.attentions_mut().find(|(layer, _)| key.parse() == Ok(*layer)) else {
            return Err(config.invalid(BY_LAYER, "an object whose keys are the numbers of layers"));
        };
        reshape(attention, &fields, KNOWN[0], Some(KNOWN[1]))?;
    }
    for window in [true, false] {
        let of_type = spec.attentions().filter(|(_, own)| own.window.is_some() == window);
        if Vec::from_iter(of_type.map(|(_, own)| (own.head_size, own.kv_heads))).windows(2).any(|two| two[0] != two[1])
        {
            return Err(config.unsupported(BY_LAYER, "the same heads in all layers of one type"));
        }
    }
    Ok(())
}

/// The last layers have no cache. Each reads that of the last layer of its type before them, and may spend the weights
/// that it saves on a feed-forward network of twice the size.
fn shared_caches(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let first = spec.layer_count().saturating_sub(config.index(SHARING_LAYERS)?.unwrap_or(0));
    let mut owners = [None; 2];
    for (layer, attention) in spec.attentions_mut() {
        let owner = &mut owners[usize::from(attention.window.is_some())];
        if layer < first {
            *owner = Some(layer);
            continue;
        }
        let lacks_owner = || config.invalid(SHARING_LAYERS, "small enough to leave a layer of each type with a cache");
        attention.kv_source = KvSource::Layer(owner.ok_or_else(lacks_owner)?);
    }
    let doubles = is_set(config, "use_double_wide_mlp")?;
    replace_feed_forwards(spec, |layer, dense| {
        let size = if doubles && layer >= first { 2 * dense.size } else { dense.size };
        Body::FeedForward(FeedForwardSpec { size, ..dense })
    })
}

/// The feed-forward network stays, as a shared expert, and routed experts run beside it.
pub(crate) fn experts_beside_dense(config: &Fields, spec: &mut ModelSpec) -> Applied {
    if !is_set(config, HAS_EXPERTS)? {
        return Ok(());
    }
    let routing = Routing { has_expert_scales: true, ..routing(config, spec, "num_experts", "top_k_experts")? };
    let size = config.required_size(config.either("moe_intermediate_size", "expert_intermediate_size"))?;
    replace_feed_forwards(spec, |_, network| {
        let routed = MixtureSpec::new(FeedForwardSpec { size, ..network }, routing);
        let shared = Some(SharedExpert { network, is_gated: false });
        Body::Experts(MixtureSpec { shared, has_own_norms: true, ..routed })
    })
}

fn read_layer_inputs(config: &Fields, spec: &ModelSpec) -> Result<Option<LayerInputs>, ConfigError> {
    const ROWS: &str = "vocab_size_per_layer_input";
    if config.index(INPUT_SIZE)?.unwrap_or(0) == 0 {
        return Ok(None);
    }
    let gelu = [json!("gelu_pytorch_tanh"), json!("gelu_new")];
    require(config, "hidden_activation", &gelu, "gelu_pytorch_tanh, since it has per-layer embeddings")?;
    let rows = config.required_size(ROWS)?;
    if rows < spec.vocab_size {
        return Err(config.unsupported(ROWS, format!("per-layer embeddings for all {} tokens", spec.vocab_size)));
    }
    Ok(Some(LayerInputs { size: config.required_size(INPUT_SIZE)?, layers: spec.layer_count(), rows }))
}

/// Ends each layer with a sublayer that takes in the token's embedding for that layer.
pub(crate) fn per_layer_embeddings(config: &Fields, spec: &mut ModelSpec) -> Applied {
    spec.layer_inputs = read_layer_inputs(config, spec)?;
    if let Some(LayerInputs { size, layers, .. }) = spec.layer_inputs {
        let sublayer = |layer| Sublayer { layer, body: Body::LayerInput(size), has_output_norm: true };
        spec.sublayers.extend((0..layers).map(sublayer));
        spec.sublayers.sort_by_key(|sublayer| sublayer.layer);
    }
    Ok(())
}

/// Transformers does not read these fields for `gemma4_unified`, so other values have no agreed meaning there.
pub(crate) fn only_dense_layers(config: &Fields, _: &mut ModelSpec) -> Applied {
    require(config, INPUT_SIZE, &[json!(0)], "no per-layer embeddings")?;
    require(config, HAS_EXPERTS, &[json!(false)], "no experts")
}
