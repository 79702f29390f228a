//! Finds a config's family, reads the plain decoder that all families share, and applies the family's features.

use serde_json::Value;

use crate::config::{ConfigError, Fields};
use crate::families::encoders::ENCODERS;
use crate::families::multimodal::{FLAT_TYPES, MULTIMODAL, Multimodal};
use crate::families::{EARLIER_TYPES, FAMILIES, Family};
use crate::features::listed_windows;
use crate::read_pooling::encoder_of;
use crate::{Activation, AttentionSpec, FeedForwardSpec, Gate, Method, ModelSpec, STORED_NAMES, quantization};

pub const MAX_LAYERS: usize = 4096;

/// These fields would change what any family computes. Each is listed with its harmless value and with what is
/// supported.
const REFUSED: [(&str, Value, &str); 4] = [
    ("is_causal", Value::Bool(true), "causal attention"),
    ("use_bidirectional_attention", Value::Bool(false), "causal attention"),
    ("dual_chunk_attention_config", Value::Null, "plain attention"),
    ("per_layer_config", Value::Null, "layers of one shape"),
];

impl ModelSpec {
    /// Reads a model that generates text.
    pub fn from_config(config: &Value) -> Result<Self, ConfigError> {
        let root = Fields::root(config)?;
        if encoder_of(&root).is_some() {
            return Err(root.unsupported("model_type", "an output layer here, which a text encoder lacks"));
        }
        decoder(&root)
    }
}

fn multimodal_of(root: &Fields) -> Result<Option<&'static Multimodal>, ConfigError> {
    let model_type = type_of(root)?;
    Ok(MULTIMODAL.iter().find(|multimodal| Some(multimodal.model_type) == model_type))
}

/// Returns the config and the family of a checkpoint's language model.
pub(crate) fn text_config<'a>(root: &Fields<'a>) -> Result<(Fields<'a>, &'static Family), ConfigError> {
    if let Some(multimodal) = multimodal_of(root)? {
        return text_part(root, multimodal);
    }
    let model_type = type_of(root)?.ok_or_else(|| root.missing("model_type"))?;
    let family = family_of(model_type).ok_or_else(|| unknown_type(root))?;
    check_architecture(root, family.architectures)?;
    Ok((root.clone(), family))
}

pub(crate) fn decoder(root: &Fields) -> Result<ModelSpec, ConfigError> {
    let (config, family) = text_config(root)?;
    [root, &config].into_iter().try_for_each(|fields| check_support(fields, family))?;
    let [outer, inner] = [root, &config].map(|fields| quantization::read(fields, family.quantization));
    let quantization = outer?.or(inner?).unwrap_or_default();

    let defaults = family.defaults.parse().expect("a family's defaults are JSON");
    let config = config.with_defaults(&defaults);
    let mut spec = plain_decoder(&config, family)?;
    family.features.iter().try_for_each(|feature| feature(&config, &mut spec))?;
    if let Some(multimodal) = multimodal_of(root)? {
        spec.names = &multimodal.names;
        multimodal.features.iter().try_for_each(|feature| feature(root, &mut spec))?;
    }
    if quantization.method == Method::Own {
        spec.names = &STORED_NAMES;
    }
    spec.quantization = quantization;
    let differs = |listed: Vec<bool>| spec.attentions().any(|(layer, own)| own.window.is_some() != listed[layer]);
    if listed_windows(&config, &spec)?.is_some_and(differs) {
        return Err(config.unsupported("layer_types", "the layer types that its family and `sliding_window` imply"));
    }
    Ok(spec)
}

fn type_of<'a>(config: &Fields<'a>) -> Result<Option<&'a str>, ConfigError> {
    let renamed = |own| EARLIER_TYPES.iter().find(|(earlier, _)| *earlier == own).map_or(own, |&(_, later)| later);
    Ok(config.text("model_type")?.map(renamed))
}

fn family_of(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.model_type == model_type)
}

fn unknown_type(root: &Fields) -> ConfigError {
    let types = FAMILIES.iter().map(|family| family.model_type).chain(MULTIMODAL.iter().map(|outer| outer.model_type));
    let types = Vec::from_iter(types).join(", ");
    let encoders = Vec::from_iter(ENCODERS.iter().map(|encoder| encoder.model_type)).join(", ");
    root.unsupported("model_type", format!("an encoder's type ({encoders}) or one of the types {types}"))
}

/// Returns the architectures with which a config's type generates text. An unknown type has none.
pub(crate) fn architectures_of(config: &Fields) -> &'static [&'static str] {
    let Ok(Some(model_type)) = type_of(config) else { return &[] };
    let outer = MULTIMODAL.iter().find(|outer| outer.model_type == model_type).map(|outer| outer.architectures);
    outer.or(family_of(model_type).map(|family| family.architectures)).unwrap_or_default()
}

pub(crate) fn layer_count(config: &Fields, name: &str) -> Result<usize, ConfigError> {
    let count = config.required_size(name)?;
    if count <= MAX_LAYERS { Ok(count) } else { Err(config.invalid(name, format!("at most {MAX_LAYERS}"))) }
}

/// Returns the config and the family of a multimodal checkpoint's language model.
fn text_part<'a>(root: &Fields<'a>, outer: &Multimodal) -> Result<(Fields<'a>, &'static Family), ConfigError> {
    check_architecture(root, outer.architectures)?;
    let nested = root.object("text_config")?;
    let model_type = nested.as_ref().map_or(Ok(None), type_of)?.unwrap_or(outer.text_types[0]);
    let flat = FLAT_TYPES.contains(&outer.model_type).then(|| root.clone());
    let config = nested.or(flat).ok_or_else(|| root.missing("text_config"))?;
    match family_of(model_type).filter(|_| outer.text_types.contains(&model_type)) {
        Some(family) => Ok((config, family)),
        None => Err(config.unsupported("model_type", format!("the type {} there", outer.text_types.join(" or ")))),
    }
}

/// A `model_type` also covers classifiers and reward models, so the architecture must be one that generates text. Early
/// checkpoints spell it in other cases.
fn check_architecture(config: &Fields, known: &[&str]) -> Result<(), ConfigError> {
    let is_known = |name: &&str| known.iter().any(|known| known.eq_ignore_ascii_case(name));
    match config.list("architectures", "names", Value::as_str)? {
        Some(names) if !names.iter().any(is_known) => {
            Err(config.unsupported("architectures", format!("the architecture {}", known[0])))
        }
        _ => Ok(()),
    }
}

fn check_support(config: &Fields, family: &Family) -> Result<(), ConfigError> {
    let mut refused = REFUSED.iter().filter(|(name, ..)| !family.rare_fields.contains(name));
    match refused.find(|(name, harmless, _)| config.get(name).is_some_and(|value| value != harmless)) {
        Some((name, _, supported)) => Err(config.unsupported(name, *supported)),
        None => Ok(()),
    }
}

/// Reads a Llama-like model, with attention and a feed-forward network in each layer. A field that is neither given nor
/// among the family's defaults has the default of Transformers' `LlamaConfig`.
fn plain_decoder(config: &Fields, family: &'static Family) -> Result<ModelSpec, ConfigError> {
    let hidden_size = config.required_size("hidden_size")?;
    let heads = config.required_size("num_attention_heads")?;
    let kv_heads = config.size("num_key_value_heads")?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(config.invalid("num_key_value_heads", format!("a divisor of the {heads} attention heads")));
    }
    let head_size = config.size("head_dim")?.unwrap_or(hidden_size / heads);
    if head_size == 0 || !head_size.is_multiple_of(2) {
        let field = if config.get("head_dim").is_some() { "head_dim" } else { "num_attention_heads" };
        return Err(config.invalid(field, "a number that gives heads of even size"));
    }
    let layer_count = layer_count(config, "num_hidden_layers")?;
    let attention = AttentionSpec::plain(heads, kv_heads, head_size);
    let size = config.required_size("intermediate_size")?;
    let feed_forward = FeedForwardSpec { size, bias: false, activation: Activation::Gated(Gate::Silu) };
    Ok(ModelSpec {
        vocab_size: config.required_size("vocab_size")?,
        max_positions: config.size("max_position_embeddings")?.unwrap_or(2048),
        norm_epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
        tied_embeddings: config.flag("tie_word_embeddings")?.unwrap_or(false),
        ..ModelSpec::stack(hidden_size, layer_count, attention, feed_forward, &family.names)
    })
}
