//! OpenAI's API, with the fields that vLLM adds.

mod chat;
mod completions;
mod reply;
mod settings;

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use axum::response::Response;
pub(crate) use chat::Chat;
pub(crate) use completions::Completions;
use flowrig_text::Tokenizer;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::fields::Fields;
use crate::http::MAX_BODY_BYTES;
use crate::{ApiError, Delta, Job, ServedModel};

/// What differs between the routes that generate. A value holds the state of one reply.
pub(crate) trait Api: Default + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const STREAMED_OBJECT: &str;

    /// The prompts, and the settings that only this route has.
    fn job(model: &ServedModel, fields: &Fields) -> Result<Job, ApiError>;

    /// The name and value of the field that holds a choice's text.
    fn text(delta: &Delta, is_streamed: bool) -> (&'static str, Value);

    fn logprobs(&mut self, tokenizer: &Tokenizer, delta: &Delta) -> impl Serialize;
}

/// A list whose items are made as they are written. As one tree, a long reply's logprobs would take gigabytes.
struct Lazy<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Lazy<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

pub(crate) async fn generate<A: Api>(
    State(model): State<Arc<ServedModel>>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, ApiError> {
    let body = body.map_err(|rejection| match rejection.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            ApiError::new(status, format!("The body is larger than the limit of {} MiB.", MAX_BODY_BYTES >> 20))
        }
        status => ApiError::new(status, rejection.body_text()),
    })?;
    // Parsing, templates and tokenizing would hold up the streams of other requests.
    let started = tokio::task::spawn_blocking(move || reply::Reply::<A>::start(model, &Fields::parse(&body)?));
    started.await.map_err(ApiError::internal)??.send().await
}

pub(crate) async fn models(State(model): State<Arc<ServedModel>>) -> Json<Value> {
    static CREATED: LazyLock<u64> = LazyLock::new(reply::unix_time);
    Json(json!({"object": "list", "data": [{
        "id": model.name,
        "object": "model",
        "created": *CREATED,
        "owned_by": "flowrig",
        "root": model.name,
        "parent": null,
        "max_model_len": model.engine.limits().max_model_len,
    }]}))
}
