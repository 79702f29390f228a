//! The wire formats. Each reads its body into a job, and writes the job's output.

mod blocks;
mod chat;
mod choices;
mod completions;
mod encoding;
mod logprobs;
mod messages;
mod relayed;
pub(crate) mod responses;
mod settings;
mod structured;
pub(crate) mod tokenize;

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures_util::{Stream, stream};
pub(crate) use relayed::Relayed;
use serde::Serialize;
use serde_json::{Value, json};

use crate::cluster::Origin;
use crate::fields::Fields;
use crate::{ApiError, Caller, Delta, Job, Output, ServedModel, Service};

/// The routes that generate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Completions,
    Chat,
    Responses,
    Messages,
}

/// Holds the state of one reply. Streamed text is server-sent events.
trait Writer: Send {
    fn whole(&mut self, output: &Output, choices: Vec<Delta>) -> String;

    fn delta(&mut self, output: &Output, delta: Delta) -> String;

    /// Takes in a delta whose text another worker has already sent.
    fn replay(&mut self, output: &Output, delta: Delta) {
        self.delta(output, delta);
    }

    fn end(&mut self, output: &Output) -> String;

    fn fail(&mut self, output: &Output, error: &ApiError) -> String;
}

type Reading = (Job, Box<dyn Writer>);

impl Route {
    pub const ALL: [Self; 4] = [Self::Completions, Self::Chat, Self::Responses, Self::Messages];

    pub fn path(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
        }
    }

    pub(crate) fn error_body(self, error: &ApiError) -> Value {
        if self == Self::Messages { error.anthropic_body() } else { error.body() }
    }

    /// Ends a stream with an error, for one who does not have the reply's state.
    pub fn error_event(self, error: &ApiError) -> String {
        match self {
            Self::Completions | Self::Chat => event(&error.body()) + choices::DONE,
            Self::Messages => named_event(&error.anthropic_body()),
            Self::Responses => named_event(
                &json!({"type": "error", "code": "server_error", "message": error.to_string(), "param": null}),
            ),
        }
    }

    fn read(self, model: &ServedModel, fields: &Fields) -> Result<Reading, ApiError> {
        settings::check_model(model, fields)?;
        match self {
            Self::Completions => completions::read(model, fields),
            Self::Chat => chat::read(model, fields),
            Self::Responses => responses::read(model, fields),
            Self::Messages => messages::read(model, fields),
        }
    }

    /// Takes time in proportion to the body.
    pub fn job(self, model: &ServedModel, body: &[u8]) -> Result<Job, ApiError> {
        Ok(self.read(model, &Fields::parse(body)?)?.0)
    }

    pub(crate) async fn start(
        self,
        service: Arc<Service>,
        body: impl AsRef<[u8]> + Send + 'static,
        caller: Caller,
        origin: Origin,
    ) -> Result<Reply, ApiError> {
        let (reader, body_bytes) = (Arc::clone(&service), body.as_ref().len());
        // The body is kept, so that it goes on counting as memory in use while its job waits for a compiler.
        let read = move || {
            let fields = Fields::parse(body.as_ref())?;
            let (wants_stream, (mut job, writer)) = (fields.flag("stream", false)?, self.read(&reader.model, &fields)?);
            job.settings_bytes = fields.parsed_bytes_without(&["prompt", "messages", "input"]);
            job.origin = origin;
            let has_grammar = job.has_grammar();
            let start = move |is_cancelled: &AtomicBool| {
                Ok(Reply { output: reader.start_unless(job, caller, is_cancelled)?, writer, wants_stream })
            };
            Ok(if has_grammar {
                ControlFlow::Continue((start, body))
            } else {
                ControlFlow::Break(start(&AtomicBool::new(false))?)
            })
        };
        let (start, _body) = match service.background.read(caller.client, body_bytes, read).await? {
            ControlFlow::Break(reply) => return Ok(reply),
            ControlFlow::Continue(rest) => rest,
        };
        service.background.run(caller.client, start).await
    }
}

/// Dropping this, or what it is turned into, cancels the job.
pub(crate) struct Reply {
    pub output: Output,
    pub wants_stream: bool,
    writer: Box<dyn Writer>,
}

impl Reply {
    pub async fn into_json(mut self) -> Result<String, ApiError> {
        let choices = self.output.collect().await?;
        // A thousand choices with logprobs take a while to write.
        off_thread(move || Ok(self.writer.whole(&self.output, choices))).await
    }

    pub fn into_events(self) -> impl Stream<Item = Result<String, Infallible>> {
        stream::unfold(Some(self), async |reply| {
            let mut reply = reply?;
            let (text, has_more) = match reply.output.next().await {
                Ok(Some(delta)) if delta.is_large() => {
                    let write = move || Ok((Ok(reply.writer.delta(&reply.output, delta)), Some(reply)));
                    return off_thread(write).await.ok();
                }
                Ok(Some(delta)) => (reply.writer.delta(&reply.output, delta), true),
                Ok(None) => (reply.writer.end(&reply.output), false),
                Err(error) => (reply.writer.fail(&reply.output, &error), false),
            };
            Some((Ok(text), has_more.then_some(reply)))
        })
    }
}

/// Runs parsing, templates and tokenizing away from the runtime's threads, where they would hold up the streams of other requests.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| ApiError::internal("The request ran into an internal error."))?
}

/// Compact JSON has no line breaks, so no text can end its event early.
fn event(data: &impl Serialize) -> String {
    format!("data: {}\n\n", serde_json::to_string(data).expect("all keys are strings"))
}

/// An event that is named after its `type`.
fn named_event(data: &Value) -> String {
    format!("event: {}\n{}", data["type"].as_str().unwrap_or_default(), event(data))
}

fn invalid_at(field: &'static str, index: usize) -> impl Fn(String) -> ApiError {
    move |problem| ApiError::bad_field(field, format_args!("is not valid at [{index}]: {problem}"))
}
