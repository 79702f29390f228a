//! Makes this worker's [`Card`], the header of `/health` that tells a router the worker's role in split serving and
//! whose replies it can continue.

use flowrig_protocol::cluster::{Card, RELAY_VERSION};
use flowrig_text::Dialect;
use serde::Serialize;
use serde_json::json;

use crate::{GenerationDefaults, ServedModel, Split};

pub(crate) fn card(model: &ServedModel, split: Option<&Split>) -> Card {
    Card {
        version: RELAY_VERSION,
        instance: rand::random(),
        model_digest: model_digest(model),
        role: split.map(|split| split.options.role),
        kv_digest: split.map(|split| digest(&split.options.kv_terms)),
    }
}

/// Hashes everything that turns a request into a reply. A worker that continues a reply renders its prompt again and
/// replays its tokens through the parsers, so the digest covers the template and the parsers as well as the weights.
fn model_digest(model: &ServedModel) -> u64 {
    let ServedModel { fingerprint, special_tokens, chat_bos, template_variables, dialect, defaults, .. } = model;
    // `max_logprobs` only decides which requests are refused, so it may differ.
    let defaults = GenerationDefaults { max_logprobs: 0, ..defaults.clone() };
    let mut variables = json!([special_tokens, template_variables]);
    variables.sort_all_objects();
    let dialect = dialect.as_ref().ok().map(Dialect::settings);
    digest(&(fingerprint, chat_bos, variables.to_string(), dialect, format!("{defaults:?}")))
}

pub(crate) fn digest(value: &impl Serialize) -> u64 {
    let bytes = postcard::to_stdvec(value).expect("its lengths are known");
    u64::from_le_bytes(*blake3::hash(&bytes).as_bytes().first_chunk().expect("a hash is longer"))
}
