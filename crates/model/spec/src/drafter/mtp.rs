//! Reads the head for multi-token prediction (MTP) that some families ship in their checkpoints: one more layer like
//! the model's own, after a projection of the next token's embedding and the model's last hidden row.

use serde_json::Value;

use super::{DrafterSpec, Joining, require_same};
use crate::Role::{DraftEmbeddingNorm, DraftFinalNorm, DraftHiddenNorm, DraftInput};
use crate::config::{ConfigError, Fields};
use crate::families::QWEN_HYBRID_NAMES;
use crate::read::text_config;
use crate::{Body, ModelSpec, Sublayer, TensorNames};

/// Where a checkpoint keeps its head.
#[derive(Clone, Copy)]
enum Place {
    /// The head lies under `mtp.`.
    Apart,
    /// The head is numbered as the layer after the model's last.
    AfterLayers,
}

const PLACES: [(&str, Place); 9] = [
    ("qwen3_next", Place::Apart),
    ("qwen3_5_text", Place::Apart),
    ("qwen3_5_moe_text", Place::Apart),
    ("deepseek_v3", Place::AfterLayers),
    ("deepseek_v32", Place::AfterLayers),
    ("kimi_k2", Place::AfterLayers),
    ("glm4_moe", Place::AfterLayers),
    ("glm4_moe_lite", Place::AfterLayers),
    ("glm_moe_dsa", Place::AfterLayers),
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
        let count = fields.either("num_nextn_predict_layers", "mtp_num_hidden_layers");
        if fields.index(count)? == Some(0) {
            return Err(fields.unsupported(count, "an MTP head"));
        }
        let after_layers = format!("model.layers.{}.", model.layer_count());
        let (names, root, layer) = match place {
            Place::Apart => (&QWEN_NAMES, "mtp.".into(), "mtp.layers.0.".into()),
            Place::AfterLayers => (model.names, after_layers.clone(), after_layers),
        };
        Ok(Self {
            stack: ModelSpec { sublayers: sublayers(&model), names, ..model },
            taps: None,
            joining: Joining::Projected,
            carries_normalised: true,
            draft_vocab_size: target.vocab_size,
            has_own_embeddings: false,
            has_own_output: false,
            root,
            layer_prefixes: vec![layer],
        })
    }
}

/// Returns the head's layer. It has the model's last attention, with any indexer to itself, and its last network.
fn sublayers(model: &ModelSpec) -> Vec<Sublayer> {
    let mut attention = model.attentions().last().expect("these families have attention").1.clone();
    attention.latent.iter_mut().flat_map(|latent| &mut latent.indexer).for_each(|indexer| indexer.shared_from = None);
    let network = model.sublayers.last().expect("a model has layers").body.clone();
    [Body::Attention(attention), network].map(|body| Sublayer { layer: 0, body, has_output_norm: false }).into()
}
