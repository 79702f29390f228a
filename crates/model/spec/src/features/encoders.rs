//! The ways in which text encoders differ from each other, and the heads of classifiers.

pub(crate) use super::attention_bias;
use super::{Applied, FULL, SLIDING, in_each_attention, is_set, listed_windows, replace_feed_forwards, set_rope};
use crate::config::{ConfigError, Fields};
use crate::rope::{Dialect, RopeFields};
use crate::{
    Activation, AttentionSpec, Bidirectional, Body, EncoderInput, FeedForwardSpec, Gate, HeadLayer, ModelSpec,
    NormKind, PoolerSpec, PoolingMode,
};

const POSITIONS: &str = "max_position_embeddings";

pub(crate) fn gelu_or_silu(config: &Fields, name: &str) -> Result<Gate, ConfigError> {
    match config.text(name)? {
        None | Some("gelu") => Ok(Gate::Gelu),
        Some("gelu_new" | "gelu_pytorch_tanh") => Ok(Gate::GeluTanh),
        Some("silu" | "swish") => Ok(Gate::Silu),
        Some(_) => Err(config.unsupported(name, "the activation gelu, gelu_new or silu")),
    }
}

fn input(spec: &mut ModelSpec) -> &mut EncoderInput {
    spec.encoder_input.get_or_insert_default()
}

pub(crate) fn token_types(config: &Fields, spec: &mut ModelSpec) -> Applied {
    input(spec).types = Some(config.required_size("type_vocab_size")?);
    Ok(())
}

/// The first token's position is the one after the `padding` token's id, so a text cannot use the rows up to that.
fn positions_after(config: &Fields, spec: &mut ModelSpec, padding: usize) -> Applied {
    if padding >= spec.max_positions - 1 {
        return Err(config.invalid(POSITIONS, "more than one above the id of the padding token"));
    }
    spec.max_positions -= padding + 1;
    input(spec).positions_after = Some(padding as u32);
    Ok(())
}

pub(crate) fn positions_after_padding(config: &Fields, spec: &mut ModelSpec) -> Applied {
    positions_after(config, spec, config.index("pad_token_id")?.ok_or_else(|| config.missing("pad_token_id"))?)
}

/// Transformers fixes MPNet's padding token and its buckets, whatever the config says.
pub(crate) fn mpnet(config: &Fields, spec: &mut ModelSpec) -> Applied {
    const BUCKETS: &str = "relative_attention_num_buckets";
    if config.size(BUCKETS)?.is_some_and(|count| count != Bidirectional::BUCKETS) {
        return Err(config.unsupported(BUCKETS, format!("{} buckets", Bidirectional::BUCKETS)));
    }
    positions_after(config, spec, 1)?;
    in_each_attention(spec, |own| own.bidirectional = Some(Bidirectional { reach: None, has_distance_biases: true }))
}

/// ModernBERT has its norms before its sublayers, gated networks, and no table of positions.
pub(crate) fn modernbert(config: &Fields, spec: &mut ModelSpec) -> Applied {
    spec.norms_follow = false;
    spec.norm_kind = NormKind::Layer { has_bias: is_set(config, "norm_bias")? };
    spec.norm_epsilon = config.required_positive("norm_eps")?;
    input(spec).positions = None;
    let activation = Activation::Gated(gelu_or_silu(config, "hidden_activation")?);
    let bias = is_set(config, "mlp_bias")?;
    replace_feed_forwards(spec, |_, dense| Body::FeedForward(FeedForwardSpec { activation, bias, ..dense }))
}

/// Most of ModernBERT's layers see only nearby tokens, and have a RoPE of their own.
pub(crate) fn modernbert_attention(config: &Fields, spec: &mut ModelSpec) -> Applied {
    const LOCAL_THETA: &str = "local_rope_theta";
    const GLOBAL_THETA: &str = "global_rope_theta";
    let listed = listed_windows(config, spec)?;
    let period = config.required_size("global_attn_every_n_layers")?;
    let reach = config.required_size("local_attention")? / 2;
    for (layer, attention) in spec.attentions_mut() {
        if !attention.head_size.is_multiple_of(2) {
            return Err(config.invalid("num_attention_heads", "a number that gives heads of even size"));
        }
        let is_local = listed.as_ref().map_or(!layer.is_multiple_of(period), |listed| listed[layer]);
        attention.bidirectional = Some(Bidirectional { reach: is_local.then_some(reach), has_distance_biases: false });
    }
    let is_local = |attention: &AttentionSpec| attention.bidirectional.is_some_and(|own| own.reach.is_some());
    let by_type = config.object("rope_parameters")?;
    let local_theta = if config.get(LOCAL_THETA).is_some() { LOCAL_THETA } else { GLOBAL_THETA };
    for (kind, theta) in [(FULL, GLOBAL_THETA), (SLIDING, local_theta)] {
        let parameters = by_type.as_ref().map_or(Ok(None), |fields| fields.object(kind))?;
        let scaling = config.object("rope_scaling")?;
        let fields = RopeFields { config, theta, parameters, scaling, dialect: Dialect::Usual };
        set_rope(spec, &fields, |attention| is_local(attention) == (kind == SLIDING))?;
    }
    Ok(())
}

fn dense(module: &str, outputs: usize, has_bias: bool, activation: Activation) -> HeadLayer {
    HeadLayer::Dense { module: module.into(), outputs, has_bias, activation }
}

/// Returns a classifier's last layer. Transformers leaves its default of two labels out of a config.
fn labels(config: &Fields, module: &str, has_bias: bool) -> Result<HeadLayer, ConfigError> {
    let listed = config.object("id2label")?.map(|labels| labels.names().count());
    if listed == Some(0) {
        return Err(config.invalid("id2label", "an object with at least one label"));
    }
    Ok(dense(module, listed.or(config.size("num_labels")?).unwrap_or(2), has_bias, Activation::None))
}

/// Passes the first token through two layers with `tanh` between them.
fn tanh_classifier(config: &Fields, spec: &mut ModelSpec, [first, last]: [&str; 2]) -> Applied {
    let layers = vec![dense(first, spec.hidden_size, true, Activation::Capped(1.0)), labels(config, last, true)?];
    spec.pooler = Some(PoolerSpec { pooling: PoolingMode::First, layers });
    Ok(())
}

pub(crate) fn bert_classifier(config: &Fields, spec: &mut ModelSpec) -> Applied {
    tanh_classifier(config, spec, ["pooler.dense", "classifier"])
}

pub(crate) fn roberta_classifier(config: &Fields, spec: &mut ModelSpec) -> Applied {
    tanh_classifier(config, spec, ["classifier.dense", "classifier.out_proj"])
}

/// Its head has a ReLU, which no device has.
pub(crate) fn distilbert_classifier(config: &Fields, _: &mut ModelSpec) -> Applied {
    Err(config.unsupported("architectures", "the architecture DistilBertModel, or a classifier of another family"))
}

pub(crate) fn modernbert_classifier(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let pooling = match config.text("classifier_pooling")? {
        None | Some("cls") => PoolingMode::First,
        Some("mean") => PoolingMode::Mean,
        Some(_) => return Err(config.invalid("classifier_pooling", "cls or mean")),
    };
    let activation = Activation::Ungated(gelu_or_silu(config, "classifier_activation")?);
    let first = dense("head.dense", spec.hidden_size, is_set(config, "classifier_bias")?, activation);
    let layers = vec![first, HeadLayer::Norm { module: "head.norm" }, labels(config, "classifier", true)?];
    spec.pooler = Some(PoolerSpec { pooling, layers });
    Ok(())
}

pub(crate) fn decoder_classifier(config: &Fields, spec: &mut ModelSpec) -> Applied {
    spec.pooler = Some(PoolerSpec { pooling: PoolingMode::Last, layers: vec![labels(config, "score", false)?] });
    Ok(())
}
