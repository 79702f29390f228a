//! Starts the job in a request's body, and writes its reply whole or as a stream.

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use flowrig_protocol::{ApiError, Caller, Fields, Route, off_thread};
use futures_util::{Stream, stream};

use super::request;
use super::writer::Writer;
use crate::job::Origin;
use crate::{Job, Output, Service};

/// A running job with its writer. Dropping it, or the stream that it has become, cancels the job.
pub(crate) struct Reply {
    pub output: Output,
    pub wants_stream: bool,
    pub(super) writer: Box<dyn Writer>,
}

impl Reply {
    /// Reads the body off the HTTP threads. A job with a grammar or with pictures then waits for a thread on which to
    /// compile or decode them.
    pub async fn start(
        route: Route,
        service: Arc<Service>,
        body: impl AsRef<[u8]> + Send + 'static,
        caller: Caller,
        origin: Origin,
    ) -> Result<Self, ApiError> {
        let shared = Arc::clone(&service);
        let body_bytes = body.as_ref().len();
        let read = move || {
            let fields = Fields::parse(body.as_ref())?;
            let wants_stream = fields.flag("stream", false)?;
            let (mut job, writer) = request::read(route, &shared.model, &fields)?;
            job.settings_bytes = fields.parsed_bytes_without(&["prompt", "messages", "input"]);
            job.origin = origin;
            let is_costly = job.has_grammar() || job.pictures.is_some();
            let start = move |job: Job, is_cancelled: &AtomicBool| {
                Ok(Self { output: Output::start_unless(&shared, job, caller, is_cancelled)?, writer, wants_stream })
            };
            if is_costly {
                // The body is kept, so that it goes on counting as memory in use while its job waits.
                return Ok(ControlFlow::Continue((job, start, body)));
            }
            start(job, &AtomicBool::new(false)).map(ControlFlow::Break)
        };
        match service.background.read(caller.client, body_bytes, read).await? {
            ControlFlow::Break(reply) => Ok(reply),
            ControlFlow::Continue((job, start, _body)) => service.when_fetched(caller.client, job, start).await,
        }
    }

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
