//! Reads the head for multi-token prediction (MTP) that some families ship in their checkpoints: one more layer like
//! the model's own, after a projection of the next token's embedding and the model's last hidden row.

use serde_json::{Value, json};

use super::{DrafterSpec, Joining, require_same};
use crate::Role::{DraftEmbeddingNorm, DraftFinalNorm, DraftHiddenNorm, DraftInput};
use crate::config::{ConfigError, Fields};
use crate::families::QWEN_HYBRID_NAMES;
use crate::features::qwen_hybrids::require;
use crate::read::text_config;
use crate::{Body, ModelSpec, Sublayer, TensorNames};

/// Where a checkpoint keeps its head.
#[derive(Clone, Copy)]
enum Place {
    /// The head lies under `mtp.`, and may have names of its own.
    Apart(Option<&'static TensorNames>),
    /// The head is numbered as the layer after the model's last.
    AfterLayers,
    /// Its attention and its experts are the layers 0 and 1 under `mtp.`, and all else lies within those.
    TwoLayers,
}

const PLACES: [(&str, Place); 12] = [
    ("qwen3_next", Place::Apart(Some(&QWEN_NAMES))),
    ("qwen3_5_text", Place::Apart(Some(&QWEN_NAMES))),
    ("qwen3_5_moe_text", Place::Apart(Some(&QWEN_NAMES))),
    ("qwen4_text", Place::Apart(None)),
    ("qwen4_moe_text", Place::Apart(None)),
    ("deepseek_v3", Place::AfterLayers),
    ("deepseek_v32", Place::AfterLayers),
    ("kimi_k2", Place::AfterLayers),
    ("glm4_moe", Place::AfterLayers),
    ("glm4_moe_lite", Place::AfterLayers),
    ("glm_moe_dsa", Place::AfterLayers),
    ("nemotron_h", Place::TwoLayers),
];

const QWEN_NAMES: TensorNames = TensorNames {
    own: &[
        (DraftEmbeddingNorm, &["pre_fc_norm_embedding.weight"]),
        (DraftHiddenNorm, &["pre_fc_norm_hidden.weight"]),
        (DraftInput, &["fc"]),
        (DraftFinalNorm, &["norm.weight"]),
    ],
    ..QWEN_HYBRID_NAMES
};

impl DrafterSpec {
    /// Reads the MTP head of the checkpoint that has this `config`. That is the target, or what it was converted from.
    /// Of several MTP layers, the first drafts in every round.
    pub fn mtp(config: &Value, target: &ModelSpec) -> Result<Self, ConfigError> {
        let (fields, family) = text_config(&Fields::root(config)?)?;
        let Some(&(_, place)) = PLACES.iter().find(|(listed, _)| *listed == family.model_type) else {
            let types = PLACES.map(|(listed, _)| listed).join(", ");
            return Err(fields.unsupported("model_type", format!("an MTP head of one of the types {types}")));
        };
        let model = ModelSpec::from_config(config)?;
        require_same(&fields, "hidden_size", [model.hidden_size, target.hidden_size], "hidden size")?;
        require_same(&fields, "vocab_size", [model.vocab_size, target.vocab_size], "vocabulary size")?;
        require_same(&fields, "hc_count", [model.residual_size(), target.residual_size()], "streams' width")?;
        let count = fields.either("num_nextn_predict_layers", "mtp_num_hidden_layers");
        if fields.index(count)? == Some(0) {
            return Err(fields.unsupported(count, "an MTP head"));
        }
        let after_layers = format!("model.layers.{}.", model.layer_count());
        let (names, root, layer_prefixes) = match place {
            Place::Apart(names) => (names, "mtp.".into(), vec!["mtp.layers.0.".into()]),
            Place::AfterLayers => (None, after_layers.clone(), vec![after_layers]),
            Place::TwoLayers => (None, "mtp.layers.".into(), vec!["mtp.layers.0.".into(), "mtp.layers.1.".into()]),
        };
        // Where only some layers have experts, the head follows the rule for the number that it has in its names.
        let bodies = model.sublayers.iter().map(|sublayer| &sublayer.body);
        let mut networks = bodies.filter(|body| matches!(body, Body::FeedForward(_) | Body::Experts(_)));
        let network = match place {
            Place::TwoLayers => nemotron_experts(&fields, &model)?,
            Place::Apart(_) => networks.next().expect("a layer has a network").clone(),
            Place::AfterLayers => networks.next_back().expect("a layer has a network").clone(),
        };
        let sublayers = [(0, attention(&model)), (layer_prefixes.len() - 1, network)];
        let sublayers = sublayers.map(|(layer, body)| Sublayer { layer, body, has_output_norm: false }).into();
        Ok(Self {
            taps: None,
            joining: if model.streams.is_some() { Joining::Added } else { Joining::Projected },
            carries_normalised: model.streams.is_none(),
            draft_vocab_size: target.vocab_size,
            has_own_embeddings: false,
            has_own_output: false,
            root,
            layer_prefixes,
            stack: ModelSpec { sublayers, names: names.unwrap_or(model.names), ..model },
        })
    }
}

/// Returns the head's attention, which is like the model's last, but shares no indexer.
fn attention(model: &ModelSpec) -> Body {
    let mut attention = model.attentions().last().expect("these families have attention").1.clone();
    attention.latent.iter_mut().flat_map(|latent| &mut latent.indexer).for_each(|indexer| indexer.shared_from = None);
    Body::Attention(attention)
}

/// Nemotron lists the layers of its head, like those of the model.
fn nemotron_experts(config: &Fields, model: &ModelSpec) -> Result<Body, ConfigError> {
    const PATTERN: &str = "mtp_hybrid_override_pattern";
    const SUPPORTED: &str = "an MTP head of attention and then experts";
    require(config, PATTERN, &[json!("*E")], SUPPORTED)?;
    let lists = ["attention", "full_attention"].map(|attention| json!([attention, "moe"]));
    require(config, "mtp_layers_block_type", &lists, SUPPORTED)?;
    let mut bodies = model.sublayers.iter().map(|sublayer| &sublayer.body);
    bodies.rfind(|body| matches!(body, Body::Experts(_))).cloned().ok_or_else(|| config.unsupported(PATTERN, SUPPORTED))
}
