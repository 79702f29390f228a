//! The ways in which families differ from a plain decoder. Each reads its fields as Transformers does.

pub(crate) mod encoders;
pub(crate) mod gemma4;
pub(crate) mod mixtures;
pub(crate) mod muse_glimmer;
pub(crate) mod partial_attention;
pub(crate) mod qwen_hybrids;

use std::ops::RangeInclusive;

use serde_json::Value;

use crate::config::{ConfigError, Fields, as_index};
use crate::rope::{Dialect, RopeFields};
use crate::{Activation, AttentionSpec, Body, ConvolutionSpec, FeedForwardSpec, Gate, ModelSpec};

pub(crate) type Applied = Result<(), ConfigError>;
pub(crate) type Feature = fn(&Fields, &mut ModelSpec) -> Applied;

pub(crate) const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";
const CONVOLUTION: &str = "conv";
/// The allowed soft caps of scores and logits. The kernels' error grows with a cap, and published ones are at most 50.
const CAPS: RangeInclusive<f32> = 1e-3..=1e3;
/// The squares and quotients of Granite's multipliers must stay far within `f32`.
pub(crate) const MULTIPLIERS: RangeInclusive<f32> = 1e-6..=1e6;

pub(crate) fn in_each_attention(spec: &mut ModelSpec, mut change: impl FnMut(&mut AttentionSpec)) -> Applied {
    spec.attentions_mut().for_each(|(_, attention)| change(attention));
    Ok(())
}

/// Replaces each dense feed-forward body by what `replace` makes of it and of its layer's number.
pub(crate) fn replace_feed_forwards(spec: &mut ModelSpec, replace: impl Fn(usize, FeedForwardSpec) -> Body) -> Applied {
    for sublayer in &mut spec.sublayers {
        if let Body::FeedForward(dense) = sublayer.body {
            sublayer.body = replace(sublayer.layer, dense);
        }
    }
    Ok(())
}

pub(crate) fn is_set(config: &Fields, name: &str) -> Result<bool, ConfigError> {
    Ok(config.flag(name)? == Some(true))
}

pub(crate) fn gate(config: &Fields, spec: &mut ModelSpec, name: &str, default: Gate) -> Applied {
    let gate = match config.text(name)? {
        None => default,
        Some("silu" | "swish") => Gate::Silu,
        Some("gelu_pytorch_tanh" | "gelu_new") => Gate::GeluTanh,
        Some(_) => return Err(config.unsupported(name, "the activation silu or gelu_pytorch_tanh")),
    };
    replace_feed_forwards(spec, |_, dense| {
        Body::FeedForward(FeedForwardSpec { activation: Activation::Gated(gate), ..dense })
    })
}

pub(crate) fn hidden_act(config: &Fields, spec: &mut ModelSpec) -> Applied {
    gate(config, spec, "hidden_act", Gate::Silu)
}

pub(crate) fn attention_bias(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let bias = is_set(config, "attention_bias")?;
    in_each_attention(spec, |attention| attention.qkv_bias = bias)?;
    in_each_attention(spec, |attention| attention.output_bias = bias)
}

pub(crate) fn qkv_bias(_: &Fields, spec: &mut ModelSpec) -> Applied {
    in_each_attention(spec, |attention| attention.qkv_bias = true)
}

pub(crate) fn mlp_bias(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let bias = is_set(config, "mlp_bias")?;
    replace_feed_forwards(spec, |_, dense| Body::FeedForward(FeedForwardSpec { bias, ..dense }))
}

pub(crate) fn head_norms(_: &Fields, spec: &mut ModelSpec) -> Applied {
    in_each_attention(spec, |attention| attention.head_norms = true)
}

pub(crate) fn sinks(_: &Fields, spec: &mut ModelSpec) -> Applied {
    in_each_attention(spec, |attention| attention.sinks = true)
}

pub(crate) fn score_cap(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let cap = config.within("attn_logit_softcapping", CAPS)?;
    in_each_attention(spec, |attention| attention.score_cap = cap)
}

pub(crate) fn logit_cap(config: &Fields, spec: &mut ModelSpec) -> Applied {
    spec.logit_cap = config.within("final_logit_softcapping", CAPS)?;
    Ok(())
}

/// A multimodal model has its own output layer.
pub(crate) fn outer_tying(config: &Fields, spec: &mut ModelSpec) -> Applied {
    spec.tied_embeddings = config.flag("tie_word_embeddings")?.unwrap_or(spec.tied_embeddings);
    Ok(())
}

/// In most multimodal models, that output layer has no cap.
pub(crate) fn outer_output_layer(config: &Fields, spec: &mut ModelSpec) -> Applied {
    spec.logit_cap = None;
    outer_tying(config, spec)
}

/// Gemma normalises each sublayer's output, stores its gains less one, scales its embeddings, and has fields of its own
/// for the gate and for the scale of attention scores.
pub(crate) fn gemma(config: &Fields, spec: &mut ModelSpec) -> Applied {
    gate(config, spec, "hidden_activation", Gate::GeluTanh)?;
    spec.norm_offset = 1.0;
    spec.embedding_scale = (spec.hidden_size as f32).sqrt();
    let scale = config.required_positive("query_pre_attn_scalar")?.sqrt().recip();
    spec.sublayers.iter_mut().for_each(|sublayer| sublayer.has_output_norm = true);
    in_each_attention(spec, |attention| attention.score_scale = scale)
}

pub(crate) fn multipliers(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let multiplier = |name| Ok(config.within(name, MULTIPLIERS)?.unwrap_or(1.0));
    spec.embedding_scale = multiplier("embedding_multiplier")?;
    spec.residual_scale = multiplier("residual_multiplier")?;
    spec.logit_scale = multiplier("logits_scaling")?.recip();
    let scale = multiplier("attention_multiplier")?;
    in_each_attention(spec, |attention| attention.score_scale = scale)
}

pub(crate) fn layer_types<'a>(config: &Fields<'a>, spec: &ModelSpec) -> Result<Option<Vec<&'a str>>, ConfigError> {
    // Transformers 5 renames this type when it reads an older config.
    let renamed = |name| if name == "attention" { FULL } else { name };
    let types = config.list("layer_types", "names", |name| name.as_str().map(renamed))?;
    if types.as_ref().is_some_and(|types| types.len() != spec.layer_count()) {
        return Err(config.invalid("layer_types", format!("a list of {} names, one a layer", spec.layer_count())));
    }
    Ok(types)
}

/// Returns for each layer whether `layer_types` gives it a window, or `None` if the config has no such list. It refuses
/// any other type of layer, unless a feature has already replaced that layer's attention.
pub(crate) fn listed_windows(config: &Fields, spec: &ModelSpec) -> Result<Option<Vec<bool>>, ConfigError> {
    let Some(types) = layer_types(config, spec)? else { return Ok(None) };
    let dense = spec.attentions().filter(|(_, own)| !own.is_sparse());
    if let Some(other) = dense.map(|(layer, _)| types[layer]).find(|name| ![FULL, SLIDING].contains(name)) {
        return Err(config.unsupported("layer_types", format!("{FULL} and {SLIDING} layers, not {other:.40?}")));
    }
    Ok(Some(types.into_iter().map(|name| name == SLIDING).collect()))
}

/// Gives a window to the layers that `layer_types` says, or without it to those that `has_window` says.
pub(crate) fn windows(config: &Fields, spec: &mut ModelSpec, has_window: impl Fn(usize) -> bool) -> Applied {
    let window = config.size("sliding_window")?;
    let listed = listed_windows(config, spec)?;
    for (layer, attention) in spec.attentions_mut() {
        let has_window = listed.as_ref().map_or_else(|| has_window(layer), |listed| listed[layer]);
        attention.window = window.filter(|_| has_window);
    }
    Ok(())
}

pub(crate) fn windows_unless_listed(config: &Fields, spec: &mut ModelSpec) -> Applied {
    windows(config, spec, |_| true)
}

pub(crate) fn windows_in_even_layers(config: &Fields, spec: &mut ModelSpec) -> Applied {
    windows(config, spec, |index| index.is_multiple_of(2))
}

pub(crate) fn windows_by_pattern(config: &Fields, spec: &mut ModelSpec) -> Applied {
    // A layer's RoPE follows from its having a window, so there must be one.
    config.required_size("sliding_window")?;
    let period = match config.get("layer_types") {
        Some(_) => 1,
        None => config.required_size("sliding_window_pattern")?,
    };
    windows(config, spec, |index| !(index + 1).is_multiple_of(period))
}

pub(crate) fn windows_in_late_layers_if_used(config: &Fields, spec: &mut ModelSpec) -> Applied {
    if !is_set(config, "use_sliding_window")? {
        return Ok(());
    }
    let first = config.index("max_window_layers")?.ok_or_else(|| config.missing("max_window_layers"))?;
    windows(config, spec, |index| index >= first)
}

pub(crate) fn windows_everywhere(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let window = config.size("sliding_window")?;
    in_each_attention(spec, |attention| attention.window = window)
}

pub(crate) fn windows_everywhere_if_used(config: &Fields, spec: &mut ModelSpec) -> Applied {
    if is_set(config, "use_sliding_window")? { windows_everywhere(config, spec) } else { Ok(()) }
}

fn set_rope(spec: &mut ModelSpec, fields: &RopeFields, applies: impl Fn(&AttentionSpec) -> bool) -> Applied {
    let first = spec.attentions().find(|(_, own)| applies(own)).or(spec.attentions().next());
    let head_size = first.map_or(0, |(_, attention)| attention.head_size);
    let rope = fields.read(head_size, spec.max_positions)?;
    spec.max_positions = spec.max_positions.max(rope.extended_len().unwrap_or(0));
    spec.attentions_mut().filter(|(_, own)| applies(own)).for_each(|(_, attention)| attention.rope = rope.clone());
    Ok(())
}

pub(crate) fn shared_rope(config: &Fields, spec: &mut ModelSpec, dialect: Dialect) -> Applied {
    let parameters = config.object("rope_parameters")?;
    // A family's default scaling gives way to either field.
    let scaled = if parameters.is_some() { &config.without_defaults() } else { config };
    let scaling = scaled.object("rope_scaling")?;
    if parameters.as_ref().is_some_and(|fields| fields.get(FULL).or(fields.get(SLIDING)).is_some()) {
        return Err(config.unsupported("rope_parameters", "the same RoPE in all layers"));
    }
    set_rope(spec, &RopeFields { config, theta: "rope_theta", parameters, scaling, dialect }, |_| true)
}

pub(crate) fn rope(config: &Fields, spec: &mut ModelSpec) -> Applied {
    shared_rope(config, spec, Dialect::Usual)
}

pub(crate) fn partial_rope(config: &Fields, spec: &mut ModelSpec) -> Applied {
    shared_rope(config, spec, Dialect::Phi)
}

pub(crate) fn rope_with_query_scale(config: &Fields, spec: &mut ModelSpec) -> Applied {
    shared_rope(config, spec, Dialect::Ministral3)
}

pub(crate) fn rope_by_layer_type(config: &Fields, spec: &mut ModelSpec) -> Applied {
    rope_of_each_type(config, spec, Dialect::Usual)
}

/// Reads a RoPE for each type of layer. Layers with a sliding window have their own base, and ignore `rope_scaling`.
pub(crate) fn rope_of_each_type(config: &Fields, spec: &mut ModelSpec, dialect: Dialect) -> Applied {
    let by_type = config.object("rope_parameters")?;
    if by_type.as_ref().is_some_and(|fields| fields.get(FULL).or(fields.get(SLIDING)).is_none()) {
        return Err(config.invalid("rope_parameters", format!("an object with `{FULL}` and `{SLIDING}`")));
    }
    for (kind, theta, scaling) in
        [(FULL, "rope_theta", config.object("rope_scaling")?), (SLIDING, "rope_local_base_freq", None)]
    {
        let parameters = by_type.as_ref().map_or(Ok(None), |fields| fields.object(kind))?;
        let fields = RopeFields { config, theta, parameters, scaling, dialect };
        set_rope(spec, &fields, |attention| attention.window.is_some() == (kind == SLIDING))?;
    }
    Ok(())
}

/// LFM2 has names of its own for several fields.
pub(crate) fn lfm2_fields(config: &Fields, spec: &mut ModelSpec) -> Applied {
    // Transformers does not read these two, and computes as if they were true.
    for (name, supported) in [("block_use_swiglu", "a gated feed-forward layer"), ("use_pos_enc", "a RoPE")] {
        if config.flag(name)? == Some(false) {
            return Err(config.unsupported(name, supported));
        }
    }
    // Transformers 4 takes this for the RoPE's base, and Transformers 5 does not.
    if let Some(theta) = config.positive("theta")?
        && spec.attentions().any(|(_, attention)| attention.rope.theta != theta)
    {
        return Err(config.unsupported("theta", "the same value in `rope_theta`"));
    }
    spec.norm_epsilon = config.required_positive("norm_eps")?;
    spec.tied_embeddings = config.flag("tie_embedding")?.unwrap_or(spec.tied_embeddings);
    Ok(())
}

/// LFM2 may derive its feed-forward size as Meta's code for Llama does.
pub(crate) fn lfm2_size(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let field = if config.get("block_ff_dim").is_some() { "block_ff_dim" } else { "intermediate_size" };
    let mut size = config.required_size(field)?;
    if is_set(config, "block_auto_adjust_ff_dim")? {
        size = 2 * size / 3;
        // The product is rounded down, so it takes the multiplier in `f64`, as Python does.
        const MULTIPLIER: &str = "block_ffn_dim_multiplier";
        if let Some(multiplier) =
            config.within(MULTIPLIER, 0.01..=100.0)?.and(config.get(MULTIPLIER)).and_then(Value::as_f64)
        {
            size = ((multiplier * size as f64) as usize).next_multiple_of(config.required_size("block_multiple_of")?);
        }
    }
    if size == 0 {
        return Err(config.invalid(field, "large enough to leave a channel after `block_auto_adjust_ff_dim`"));
    }
    replace_feed_forwards(spec, |_, dense| Body::FeedForward(FeedForwardSpec { size, ..dense }))
}

/// Puts a convolution in the place of attention where `layer_types` says so, or without it outside `full_attn_idxs`.
pub(crate) fn convolutions(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let width = config.required_size("conv_L_cache")?;
    if width < 2 {
        return Err(config.unsupported("conv_L_cache", "filters over at least two positions"));
    }
    let convolution = ConvolutionSpec { channels: spec.hidden_size, width, bias: is_set(config, "conv_bias")? };
    let types = layer_types(config, spec)?;
    let attending = config.list("full_attn_idxs", "layer numbers", as_index)?;
    for sublayer in spec.sublayers.iter_mut().filter(|sublayer| matches!(sublayer.body, Body::Attention(_))) {
        let convolves = match &types {
            Some(types) => types[sublayer.layer] == CONVOLUTION,
            None => attending.as_ref().is_some_and(|layers| !layers.contains(&sublayer.layer)),
        };
        if convolves {
            sublayer.body = Body::Convolution(convolution);
        }
    }
    // The scheduler finds a cached prefix by its blocks, so a model needs some.
    if spec.attentions().next().is_none() {
        return Err(config.unsupported(config.either("layer_types", "full_attn_idxs"), "at least one attention layer"));
    }
    Ok(())
}
