//! A request at one worker.

use std::sync::Arc;
use std::time::Duration;

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use flowrig_server::cluster::frames::Frames;
use flowrig_server::cluster::{Frame, Handover, Mark, RELAY_HEADER};
use flowrig_server::upstream::cause;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::events::{Events, tells_its_end};
use crate::fleet::{Candidate, Lease};
use crate::request::Request;
use crate::worker::{Health, Status};

const MAX_FRAME_BYTES: usize = 1 << 30;
/// While a worker takes no requests, those that it has check this often whether to give it up.
const RECHECK: Duration = Duration::from_millis(100);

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

    pub fn is_busy(&self) -> bool {
        matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
    }

    pub fn message(&self) -> String {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        body["error"]["message"].as_str().map_or_else(|| self.status.to_string(), String::from)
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

/// Why a worker gives no answer.
pub(crate) enum Miss {
    /// The request has not reached it.
    Unreached,
    /// The request may have been the cause.
    Lost(String),
}

pub(crate) enum Opened {
    Reply(Box<Attempt>),
    Whole(Answer),
}

enum Source {
    /// These come with the digest of the worker's model.
    Frames(Frames, u64),
    Events(Events),
}

/// An attempt that is still to be made.
pub(crate) struct Call {
    pub request: Arc<Request>,
    /// With one, the request is relayed.
    pub handover: Option<Handover>,
    pub lease: Lease,
    pub prefill: Option<Lease>,
}

pub(crate) struct Attempt {
    pub lease: Lease,
    /// Until the first token.
    prefill: Option<Lease>,
    /// `None` after its end.
    source: Option<Source>,
    heard_at: Instant,
}

/// Where a reply could go on if it lost its worker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fallback {
    /// The client has nothing of the reply, so any worker can start it again.
    AnyWorker,
    /// Only a worker with this model digest can continue the stream.
    SameModel(u64),
    Nowhere,
}

/// Runs `work` until it ends, or the worker is given up. A request that can go elsewhere is less patient.
async fn watched<T>(
    lease: &Lease,
    heard_at: Instant,
    fallback: Fallback,
    work: impl Future<Output = T>,
) -> Result<T, String> {
    let (fleet, mut status) = (&lease.fleet, lease.worker.status.subscribe());
    let can_move = fallback != Fallback::Nowhere;
    let is_peer = |one: Candidate| match fallback {
        Fallback::SameModel(digest) => one.profile.model_digest() == Some(digest),
        Fallback::AnyWorker | Fallback::Nowhere => true,
    };
    let has_peer = || lease.profile.names().flat_map(|model| fleet.open(model)).any(is_peer);
    let trouble = async {
        loop {
            status.wait_for(|status| !status.health.takes_requests()).await.ok();
            sleep(RECHECK).await;
            let Status { health, since } = *status.borrow();
            let has_waited_long = heard_at.max(since).elapsed() >= fleet.failover_timeout;
            match health {
                Health::Silent if has_waited_long || can_move && heard_at.elapsed() >= fleet.prober.timeout => {
                    return "it does not answer";
                }
                // It may only be draining, so the last worker gets all the time it needs.
                Health::Closed if has_waited_long && has_peer() => return "it is not healthy, and sends nothing",
                _ => {}
            }
        }
    };
    tokio::select! {
        biased;
        outcome = work => Ok(outcome),
        problem = trouble => Err(problem.into()),
    }
}

impl Call {
    pub async fn open(self) -> Result<Opened, Miss> {
        let Self { request, handover, mut lease, prefill } = self;
        let url = format!("{}{}", lease.worker.url, request.path);
        let call = lease.fleet.prober.client.request(request.method.clone(), url).headers(request.headers.clone());
        let call = match handover.map(|handover| serde_json::to_vec(&handover).expect("all keys are strings")) {
            Some(first) => call.header(RELAY_HEADER, first.len()).body([&first[..], &request.body].concat()),
            None => {
                if !request.wants_stream {
                    // Its first token will not show, and it must not count as waiting until its last.
                    lease.start(false);
                }
                call.header(CONTENT_TYPE, "application/json").body(request.plain_body())
            }
        };
        let sending = send(call, request.wants_stream);
        match watched(&lease, Instant::now(), Fallback::AnyWorker, sending).await.map_err(Miss::Lost)?? {
            Ok(source) => {
                Ok(Opened::Reply(Box::new(Attempt { lease, prefill, source: Some(source), heard_at: Instant::now() })))
            }
            Err(answer) => Ok(Opened::Whole(answer)),
        }
    }
}

/// What the reply can be read from, or all of it.
async fn send(call: reqwest::RequestBuilder, wants_stream: bool) -> Result<Result<Source, Answer>, Miss> {
    let miss = |error: reqwest::Error| if error.is_connect() { Miss::Unreached } else { Miss::Lost(cause(&error)) };
    let response = call.send().await.map_err(miss)?;
    let (status, headers) = (response.status(), response.headers());
    let is_stream = headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
    let model_digest = headers.get(RELAY_HEADER).and_then(|digest| digest.to_str().ok()?.parse().ok());
    if let Some(digest) = model_digest.filter(|_| status == StatusCode::OK) {
        return Ok(Ok(Source::Frames(Frames::new(response, MAX_FRAME_BYTES), digest)));
    }
    match status {
        StatusCode::OK if is_stream && wants_stream => Ok(Ok(Source::Events(Events::new(response)))),
        StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => Err(Miss::Lost(format!("it answers {status}"))),
        _ => {
            let kept = [CONTENT_TYPE, RETRY_AFTER]
                .into_iter()
                .filter_map(|name| Some((name.clone(), headers.get(name)?.clone())));
            let (headers, may_be_cut) =
                (kept.collect(), status.is_success() && !is_stream && !tells_its_end(&response));
            let body = response.bytes().await.map_err(miss)?;
            if may_be_cut && serde_json::from_slice::<IgnoredAny>(&body).is_err() {
                return Err(Miss::Lost("its reply ended early".into()));
            }
            Ok(Err(Answer { status, headers, body }))
        }
    }
}

impl Source {
    async fn next(&mut self) -> Result<Part, String> {
        Ok(match self {
            Self::Frames(frames, _) => match Frame::parse(&frames.next().await?)? {
                Frame::Delta(mark, text) => Part::More(Some(mark), text.into()),
                Frame::End { status: 503, .. } => return Err("its engine has stopped".into()),
                Frame::End { status, text } => Part::End(Answer::new(
                    StatusCode::from_u16(status).map_err(|error| error.to_string())?,
                    text.into(),
                )),
            },
            Self::Events(events) => match events.next().await? {
                (events, true) => Part::More(None, events),
                (rest, false) => Part::End(Answer::new(StatusCode::OK, rest)),
            },
        })
    }
}

impl Attempt {
    /// The digest of the model that writes the reply, if that is relayed.
    pub fn model_digest(&self) -> Option<u64> {
        if let Some(Source::Frames(_, digest)) = self.source { Some(digest) } else { None }
    }

    /// The error says how the worker was lost. Dropping the future loses nothing.
    pub async fn next(&mut self, fallback: Fallback) -> Result<Part, String> {
        let source = self.source.as_mut().ok_or("its reply has ended")?;
        let part = watched(&self.lease, self.heard_at, fallback, source.next()).await??;
        if let Some(Source::Frames(frames, _)) = self.source.take_if(|_| matches!(part, Part::End(_))) {
            frames.finish();
        }
        self.heard_at = Instant::now();
        self.lease.start(true);
        self.prefill.take().into_iter().for_each(|mut prefill| prefill.start(true));
        Ok(part)
    }
}
