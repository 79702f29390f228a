//! A request at one worker.

use std::time::Duration;

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use flowrig_server::cluster::frames::Frames;
use flowrig_server::cluster::{Frame, Handover, Mark, RELAY_HEADER};
use flowrig_server::upstream::cause;
use tokio::time::{Instant, sleep};

use crate::fleet::Lease;
use crate::request::Request;
use crate::worker::{Health, Worker};

const MAX_FRAME_BYTES: usize = 1 << 30;
/// A client that is busy may leave a worker's bytes unread, and those come first.
const SILENCE_RECHECK: Duration = Duration::from_millis(10);

/// A reply that is not streamed, or the last events of one that is.
pub(crate) struct Answer {
    pub status: StatusCode,
    headers: HeaderMap,
    pub body: Bytes,
}

impl Answer {
    fn new(status: StatusCode, body: Bytes) -> Self {
        Self {
            status,
            headers: HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]),
            body,
        }
    }
}

impl IntoResponse for Answer {
    fn into_response(self) -> Response {
        (self.status, self.headers, self.body).into_response()
    }
}

pub(crate) enum Part {
    /// Whole events, with the mark from which another flowrig worker could go on.
    More(Option<Mark>, Bytes),
    End(Answer),
}

/// Why a worker gives no reply.
pub(crate) enum Miss {
    /// The request has not reached it.
    Unreached,
    Busy(Answer),
    /// The request may have been the cause.
    Lost(String),
}

pub(crate) enum Opened {
    Reply(Box<Attempt>),
    Whole(Answer),
}

enum Source {
    Frames(Frames),
    /// With the start of an event.
    Events(reqwest::Response, BytesMut),
}

pub(crate) struct Attempt {
    pub lease: Lease,
    /// Until the first token.
    pub prefill: Option<Lease>,
    /// `None` after its end.
    source: Option<Source>,
    pub heard_at: Instant,
}

/// Returns once the worker's probes have timed out, and nothing has been heard since `since` for `patience`.
pub(crate) async fn silence(worker: &Worker, since: Instant, patience: Duration) {
    let mut health = worker.health.subscribe();
    loop {
        health.wait_for(|&health| health == Health::Silent).await.ok();
        sleep(patience.saturating_sub(since.elapsed()).max(SILENCE_RECHECK)).await;
        if worker.health() == Health::Silent {
            return;
        }
    }
}

impl Attempt {
    /// With a `handover`, the request is relayed.
    pub async fn open(
        client: &reqwest::Client,
        request: &Request,
        handover: Option<&Handover>,
        mut lease: Lease,
        prefill: Option<Lease>,
    ) -> Result<Opened, Miss> {
        let url = format!("{}{}", lease.worker.url, request.path);
        let call = client.request(request.method.clone(), url).headers(request.headers.clone());
        let call = match handover.map(|handover| serde_json::to_vec(handover).expect("all keys are strings")) {
            Some(first) => call.header(RELAY_HEADER, first.len()).body([&first[..], &request.body].concat()),
            None => call.header(CONTENT_TYPE, "application/json").body(request.body.clone()),
        };
        if handover.is_none() && !request.wants_stream {
            // Its first token will not show, and it must not count as waiting until its last.
            lease.start(false);
        }
        let response = call.send().await.map_err(|error| match error.is_connect() {
            true => Miss::Unreached,
            false => Miss::Lost(cause(&error)),
        })?;
        let (status, headers) = (response.status(), response.headers());
        let is_stream = headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        let source = match status {
            StatusCode::OK if headers.contains_key(RELAY_HEADER) => {
                Source::Frames(Frames::new(response, MAX_FRAME_BYTES))
            }
            StatusCode::OK if is_stream && request.wants_stream => Source::Events(response, BytesMut::new()),
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => {
                return Err(Miss::Lost(format!("it answers {status}")));
            }
            _ => {
                let kept = [CONTENT_TYPE, RETRY_AFTER]
                    .into_iter()
                    .filter_map(|name| Some((name.clone(), headers.get(name)?.clone())));
                let headers = kept.collect();
                let body = response.bytes().await.map_err(|error| Miss::Lost(cause(&error)))?;
                let (answer, is_busy) = (Answer { status, headers, body }, matches!(status.as_u16(), 429 | 503));
                return if is_busy { Err(Miss::Busy(answer)) } else { Ok(Opened::Whole(answer)) };
            }
        };
        Ok(Opened::Reply(Box::new(Self { lease, prefill, source: Some(source), heard_at: Instant::now() })))
    }

    pub fn is_relayed(&self) -> bool {
        matches!(self.source, Some(Source::Frames(_)))
    }

    /// The error says how the worker was lost. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Part, String> {
        let part = match self.source.as_mut().ok_or("its reply has ended")? {
            Source::Frames(frames) => match Frame::parse(&frames.next().await?)? {
                Frame::Delta(mark, text) => Part::More(Some(mark), text.into()),
                Frame::End { status: 503, .. } => return Err("its engine has stopped".into()),
                Frame::End { status, text } => Part::End(Answer::new(
                    StatusCode::from_u16(status).map_err(|error| error.to_string())?,
                    text.into(),
                )),
            },
            Source::Events(response, received) => next_events(response, received).await?,
        };
        if let Some(Source::Frames(frames)) = self.source.take_if(|_| matches!(part, Part::End(_))) {
            frames.finish();
        }
        self.heard_at = Instant::now();
        self.lease.start(true);
        self.prefill.take().into_iter().for_each(|mut prefill| prefill.start(true));
        Ok(part)
    }
}

/// Only whole events go on, so that an error can follow any of them.
async fn next_events(response: &mut reqwest::Response, received: &mut BytesMut) -> Result<Part, String> {
    while let Some(chunk) = response.chunk().await.map_err(|error| cause(&error))? {
        let old = received.len();
        received.extend_from_slice(&chunk);
        let ends_event = |&end: &usize| received[..end].ends_with(b"\n\n") || received[..end].ends_with(b"\n\r\n");
        if let Some(end) = (old + 1..=received.len()).rfind(ends_event) {
            return Ok(Part::More(None, received.split_to(end).freeze()));
        }
    }
    Ok(Part::End(Answer::new(StatusCode::OK, received.split().freeze())))
}
