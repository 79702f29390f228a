//! Sends a job's output, whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::Api;
use super::settings::read_job;
use crate::fields::Fields;
use crate::{ApiError, Delta, Ending, Output, ServedModel};

const DONE: &str = "data: [DONE]\n\n";

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

#[derive(Serialize)]
struct Message {
    #[serde(flatten)]
    fields: Value,
    choices: Vec<Box<RawValue>>,
}

#[derive(Serialize)]
struct Choice<Logprobs> {
    #[serde(flatten)]
    fields: Value,
    logprobs: Option<Logprobs>,
}

pub(super) struct Reply<A> {
    model: Arc<ServedModel>,
    output: Output,
    /// One for each choice.
    writers: Vec<A>,
    id: String,
    created: u64,
    is_streamed: bool,
    final_usage: bool,
    running_usage: bool,
    has_logprobs: bool,
    has_token_ids: bool,
}

pub(super) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

impl<A: Api> Reply<A> {
    pub fn start(model: Arc<ServedModel>, fields: &Fields) -> Result<Self, ApiError> {
        let is_streamed = fields.flag("stream", false)?;
        let options: StreamOptions = fields.get("stream_options")?.unwrap_or_default();
        let has_token_ids = fields.flag("return_token_ids", false)?;
        let job = read_job::<A>(&model, fields)?;
        let has_logprobs = job.logprobs.is_some();
        let output = job.start(&model)?;
        Ok(Self {
            writers: (0..output.choice_count()).map(|_| A::default()).collect(),
            id: format!("{}-{:032x}", A::ID_PREFIX, rand::random::<u128>()),
            created: unix_time(),
            final_usage: options.include_usage == Some(true),
            running_usage: options.continuous_usage_stats == Some(true),
            model,
            output,
            is_streamed,
            has_logprobs,
            has_token_ids,
        })
    }

    /// When the client leaves, this future or the body is dropped, and the job with it.
    pub async fn send(mut self) -> Result<Response, ApiError> {
        if !self.is_streamed {
            let choices = self.output.collect().await?;
            // A thousand choices with logprobs take a while to write.
            let write = move || Json(self.message(&choices, true)).into_response();
            return tokio::task::spawn_blocking(write).await.map_err(ApiError::internal);
        }
        let events = stream::unfold(Some(self), async |reply| {
            let mut reply = reply?;
            let (text, has_more) = match reply.output.next().await {
                Ok(Some(delta)) => (event(&reply.message(&[delta], reply.running_usage)), true),
                Ok(None) if reply.final_usage => (event(&reply.message(&[], true)) + DONE, false),
                Ok(None) => (DONE.into(), false),
                Err(error) => (event(&error.body()) + DONE, false),
            };
            Some((Ok::<_, Infallible>(text), has_more.then_some(reply)))
        });
        let headers = [(CONTENT_TYPE, "text/event-stream; charset=utf-8"), (CACHE_CONTROL, "no-cache")];
        Ok((headers, Body::from_stream(events)).into_response())
    }

    fn message(&mut self, deltas: &[Delta], with_usage: bool) -> Message {
        let object = if self.is_streamed { A::STREAMED_OBJECT } else { A::OBJECT };
        let mut message = json!({"id": self.id, "object": object, "created": self.created, "model": self.model.name});
        if with_usage {
            let usage = self.output.usage();
            message["usage"] = json!({
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.output,
                "total_tokens": usage.prompt + usage.output,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
            });
        }
        Message { fields: message, choices: deltas.iter().map(|delta| self.choice(delta)).collect() }
    }

    fn choice(&mut self, delta: &Delta) -> Box<RawValue> {
        let (finish_reason, stop_reason) = match &delta.ending {
            None => (None, Value::Null),
            Some(Ending::Length) => (Some("length"), Value::Null),
            Some(Ending::EndToken) => (Some("stop"), Value::Null),
            Some(Ending::StopToken(id)) => (Some("stop"), json!(id)),
            Some(Ending::StopString(stop)) => (Some("stop"), json!(stop)),
        };
        let mut choice = json!({"index": delta.choice});
        let (name, text) = A::text(delta, self.is_streamed);
        choice[name] = text;
        choice["finish_reason"] = finish_reason.into();
        choice["stop_reason"] = stop_reason;
        if self.has_token_ids {
            choice["token_ids"] = delta.tokens.iter().map(|token| token.id).collect();
            if delta.is_first {
                choice["prompt_token_ids"] = json!(self.output.prompt(delta.choice).tokens);
            }
        }
        let logprobs = self.has_logprobs.then(|| self.writers[delta.choice].logprobs(&self.model.tokenizer, delta));
        to_raw_value(&Choice { fields: choice, logprobs }).expect("all keys are strings")
    }
}

/// Compact JSON has no line breaks, so no text can end its event early.
fn event(data: &impl Serialize) -> String {
    format!("data: {}\n\n", serde_json::to_string(data).expect("all keys are strings"))
}
