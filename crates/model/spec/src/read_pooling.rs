//! Reads a config as that of a model which pools: a text encoder, or a decoder without its output layer.

use serde_json::Value;

use crate::config::{ConfigError, Fields};
use crate::families::encoders::{ENCODERS, Encoder};
use crate::features::encoders::{decoder_classifier, gelu_or_silu};
use crate::features::{Applied, Feature};
use crate::read::{architectures_of, decoder, layer_count};
use crate::{
    Activation, AttentionSpec, EncoderInput, FeedForwardSpec, ModelSpec, NormKind, PoolerSpec, PoolingMode,
    quantization,
};

const ARCHITECTURES: &str = "architectures";
/// An architecture's name is its family's class and one of these endings.
const BARE: &str = "Model";
const CLASSIFIER: &str = "ForSequenceClassification";
const ENCODER_ENDINGS: [&str; 4] = [BARE, CLASSIFIER, "ForMaskedLM", "ForPreTraining"];

/// The architecture that a config names, as far as that decides what the model gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// This is also the answer for a config that is not supported.
    Generative,
    /// It gives hidden states. An encoder's head for masked words is left out.
    Bare,
    Classifier,
}

impl Architecture {
    pub fn of(config: &Value) -> Self {
        let Ok(root) = Fields::root(config) else { return Self::Generative };
        let known = architectures_of(&root);
        let decoders = known.iter().filter_map(|name| Some(name.split_once("For")?.0));
        let classes = Vec::from_iter(decoders.chain(encoder_of(&root).map(|encoder| encoder.class)));
        let ends_in = |ending| classes.iter().any(|class| names(&root, &format!("{class}{ending}")));
        if known.iter().any(|name| names(&root, name)) {
            Self::Generative
        } else if ends_in(CLASSIFIER) {
            Self::Classifier
        } else if ends_in(BARE) || encoder_of(&root).is_some() {
            Self::Bare
        } else {
            Self::Generative
        }
    }
}

fn names(config: &Fields, architecture: &str) -> bool {
    let listed = config.get(ARCHITECTURES).and_then(Value::as_array).into_iter().flatten();
    listed.filter_map(Value::as_str).any(|name| name.eq_ignore_ascii_case(architecture))
}

pub(crate) fn encoder_of(config: &Fields) -> Option<&'static Encoder> {
    let model_type = config.get("model_type")?.as_str()?;
    ENCODERS.iter().find(|encoder| encoder.model_type == model_type)
}

impl ModelSpec {
    /// Reads a model with the pooler of a classifier if that is wanted, and otherwise with the one that a model without
    /// sentence-transformers' files gets: the mean in an encoder, and the last token in a decoder.
    pub fn from_pooling_config(config: &Value, classifies: bool) -> Result<Self, ConfigError> {
        let root = Fields::root(config)?;
        let (mut spec, pooling, classifier): (_, _, Feature) = match encoder_of(&root) {
            Some(family) => (encoder(&root, family)?, PoolingMode::Mean, family.classifier),
            None => {
                // The architectures that pool have the same layers as the one that generates.
                let mut config = config.clone();
                if Architecture::of(&config) != Architecture::Generative {
                    config[ARCHITECTURES] = Value::Null;
                }
                (decoder(&Fields::root(&config)?)?, PoolingMode::Last, decoder_classifier)
            }
        };
        spec.pooler = Some(PoolerSpec { pooling, layers: Vec::new() });
        if classifies {
            classifier(&root, &mut spec)?;
        }
        Ok(spec)
    }
}

fn check_encoder(config: &Fields, Encoder { class, .. }: &Encoder) -> Applied {
    const POSITIONS: &str = "position_embedding_type";
    let known = ENCODER_ENDINGS.map(|ending| format!("{class}{ending}"));
    if config.get(ARCHITECTURES).is_some() && !known.iter().any(|name| names(config, name)) {
        return Err(config.unsupported(ARCHITECTURES, format!("one of the architectures {}", known.join(", "))));
    }
    for name in ["is_decoder", "is_causal", "causal_mask"] {
        if config.flag(name)? == Some(true) {
            return Err(config.unsupported(name, "attention in both directions"));
        }
    }
    // ModernBERT's configs may have any value here, which nothing reads.
    if *class != "ModernBert" && config.text(POSITIONS)?.is_some_and(|kind| kind != "absolute") {
        return Err(config.unsupported(POSITIONS, "absolute positions"));
    }
    Ok(())
}

/// Reads a model like BERT, and applies the family's features.
fn encoder(root: &Fields, family: &'static Encoder) -> Result<ModelSpec, ConfigError> {
    check_encoder(root, family)?;
    let defaults = family.defaults.parse().expect("a family's defaults are JSON");
    let config = root.clone().with_defaults(&defaults);
    let [width_field, layers_field, heads_field, channels_field] = family.sizes;
    let width = config.required_size(width_field)?;
    let heads = config.required_size(heads_field)?;
    if !width.is_multiple_of(heads) {
        return Err(config.invalid(heads_field, format!("a divisor of the width {width}")));
    }
    let attention = AttentionSpec::of_encoder(heads, width / heads, true);
    let activation = Activation::Ungated(gelu_or_silu(&config, family.activation)?);
    let network = FeedForwardSpec { size: config.required_size(channels_field)?, bias: true, activation };
    let max_positions = config.required_size("max_position_embeddings")?;
    let mut spec = ModelSpec {
        vocab_size: config.required_size("vocab_size")?,
        max_positions,
        norm_kind: NormKind::Layer { has_bias: true },
        norms_follow: true,
        norm_epsilon: config.positive("layer_norm_eps")?.unwrap_or(1e-12),
        encoder_input: Some(EncoderInput { positions: Some(max_positions), ..EncoderInput::default() }),
        quantization: quantization::read(root, None)?.unwrap_or_default(),
        ..ModelSpec::stack(width, layer_count(&config, layers_field)?, attention, network, &family.names)
    };
    family.features.iter().try_for_each(|feature| feature(&config, &mut spec))?;
    Ok(spec)
}
