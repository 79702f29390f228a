//! One attempt to get a request's reply, or the rest of it, from one worker. A *foreign* worker is one that does not
//! speak this version of flowrig's relay protocol, such as vLLM. A [`Lease`] counts the request as load on its worker.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use flowrig_protocol::client::cause;
use flowrig_protocol::cluster::frames::FrameReader;
use flowrig_protocol::cluster::{Frame, HANDOVER_ROUTE, Handover, Mark, PICTURES_HEADER, RECEIPT_HEADER, RELAY_HEADER};
use flowrig_protocol::events::is_event_stream;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::events::{EventReader, has_framing};
use crate::fleet::{Candidate, Lease};
use crate::request::Request;
use crate::worker::{Health, Status};

const MAX_FRAME_BYTES: usize = 1 << 30;
/// While a worker takes no new requests, the attempts on it check this often whether to give it up.
const RECHECK_PERIOD: Duration = Duration::from_millis(100);

/// A whole reply, a refusal, or the last events of a stream.
pub(crate) struct Answer {
    pub status: StatusCode,
    headers: HeaderMap,
    pub body: Bytes,
}

impl Answer {
    fn new(status: StatusCode, body: Bytes) -> Self {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        Self { status, headers, body }
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
    }

    /// Returns whether a worker cannot continue a reply because it gets other pictures from the request.
    pub fn has_other_pictures(&self) -> bool {
        self.status == StatusCode::CONFLICT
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

/// The next piece of a reply.
pub(crate) enum Part {
    /// These are whole server-sent events. A flowrig worker adds a [`Mark`], which records their token so that another
    /// worker could continue the reply.
    More(Option<Mark>, Bytes),
    End(Answer),
}

/// Why a worker gives no answer.
pub(crate) enum NoAnswer {
    /// The request has not reached the worker.
    Unreached,
    /// The worker has failed after it got the request, which may have been the cause.
    Lost(String),
}

/// The start of a worker's answer: a reply that is still to be read, or all of it.
pub(crate) enum Opened {
    Reply(Box<Attempt>),
    Whole(Answer),
}

/// What a worker must have in common with the one that writes a reply, in order to continue it.
#[derive(Clone, Copy)]
pub(crate) struct Digests {
    pub model: u64,
    pub pictures: Option<u64>,
}

enum ReplyReader {
    /// A flowrig worker sends frames. It may give a receipt, by which it can be told of a handover.
    Frames {
        frames: FrameReader,
        digests: Digests,
        receipt: Option<HeaderValue>,
    },
    Events(EventReader),
}

/// An attempt whose worker has been chosen, and whose request is still to be sent.
pub(crate) struct PendingAttempt {
    pub request: Arc<Request>,
    /// This tells the worker the reply's id, seed and tokens so far. It is `None` for a foreign worker, and for a
    /// request that generates nothing.
    pub handover: Option<Handover>,
    pub lease: Lease,
    pub prefill: Option<Lease>,
}

pub(crate) struct Attempt {
    pub lease: Lease,
    /// In split serving, the prompt counts as load on the prefill worker until the first token.
    prefill: Option<Lease>,
    /// This is `None` once the reply has ended.
    reader: Option<ReplyReader>,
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

/// Runs `work` until it ends, or the worker is given up. That happens sooner if the request can go elsewhere.
async fn unless_lost<T>(
    lease: &Lease,
    heard_at: Instant,
    fallback: Fallback,
    work: impl Future<Output = T>,
) -> Result<T, String> {
    let fleet = &lease.fleet;
    let mut status = lease.worker.status.subscribe();
    let can_move = fallback != Fallback::Nowhere;
    let is_peer = |one: Candidate| match fallback {
        Fallback::SameModel(digest) => one.profile.model_digest() == Some(digest),
        Fallback::AnyWorker | Fallback::Nowhere => true,
    };
    let has_peer = || lease.profile.names().flat_map(|model| fleet.available(model)).any(is_peer);
    let loss = async {
        loop {
            status.wait_for(|status| !status.health.takes_requests()).await.ok();
            sleep(RECHECK_PERIOD).await;
            let Status { health, since } = *status.borrow();
            let has_waited_long = heard_at.max(since).elapsed() >= fleet.failover_timeout;
            match health {
                Health::Silent if has_waited_long || can_move && heard_at.elapsed() >= fleet.prober.timeout => {
                    return "it does not answer";
                }
                // A closed worker may only be draining, so it gets all the time that it needs if no other could take
                // over.
                Health::Closed if has_waited_long && has_peer() => return "it is not healthy, and sends nothing",
                _ => {}
            }
        }
    };
    tokio::select! {
        biased;
        outcome = work => Ok(outcome),
        problem = loss => Err(problem.into()),
    }
}

impl PendingAttempt {
    pub async fn open(self) -> Result<Opened, NoAnswer> {
        let Self { request, handover, mut lease, prefill } = self;
        let url = format!("{}{}", lease.worker.url, request.path);
        let call = lease.fleet.prober.client.request(request.method.clone(), url).headers(request.headers.clone());
        let call = match handover.map(|handover| serde_json::to_vec(&handover).expect("all keys are strings")) {
            Some(json) => call.header(RELAY_HEADER, json.len()).body([&json[..], &request.body].concat()),
            None => {
                if !request.wants_stream {
                    // The first token will not be seen, and the prompt must not count as queued until the last.
                    lease.end_prefill(false);
                }
                call.header(CONTENT_TYPE, "application/json").body(request.plain_body())
            }
        };
        let sending = send(call, request.wants_stream);
        let reader =
            match unless_lost(&lease, Instant::now(), Fallback::AnyWorker, sending).await.map_err(NoAnswer::Lost)?? {
                Continue(reader) => Some(reader),
                Break(answer) => return Ok(Opened::Whole(answer)),
            };
        Ok(Opened::Reply(Box::new(Attempt { lease, prefill, reader, heard_at: Instant::now() })))
    }
}

/// Sends the request. It returns a reader if the reply comes in parts, and else the whole answer.
async fn send(call: reqwest::RequestBuilder, wants_stream: bool) -> Result<ControlFlow<Answer, ReplyReader>, NoAnswer> {
    let no_answer =
        |error: reqwest::Error| if error.is_connect() { NoAnswer::Unreached } else { NoAnswer::Lost(cause(&error)) };
    let response = call.send().await.map_err(no_answer)?;
    let status = response.status();
    let is_stream = is_event_stream(response.headers());
    let digest = |name| response.headers().get(name)?.to_str().ok()?.parse().ok();
    if let Some(model) = digest(RELAY_HEADER).filter(|_| status == StatusCode::OK) {
        let digests = Digests { model, pictures: digest(PICTURES_HEADER) };
        let receipt = response.headers().get(RECEIPT_HEADER).cloned();
        let frames = FrameReader::new(response, MAX_FRAME_BYTES);
        return Ok(Continue(ReplyReader::Frames { frames, digests, receipt }));
    }
    match status {
        StatusCode::OK if is_stream && wants_stream => Ok(Continue(ReplyReader::Events(EventReader::new(response)))),
        StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => Err(NoAnswer::Lost(format!("it answers {status}"))),
        _ => {
            let header = |name: HeaderName| Some((name.clone(), response.headers().get(name)?.clone()));
            let headers = [CONTENT_TYPE, RETRY_AFTER].into_iter().filter_map(header).collect();
            let may_be_cut = status.is_success() && !is_stream && !has_framing(&response);
            let body = response.bytes().await.map_err(no_answer)?;
            if may_be_cut && serde_json::from_slice::<IgnoredAny>(&body).is_err() {
                return Err(NoAnswer::Lost("its reply ended early".into()));
            }
            Ok(Break(Answer { status, headers, body }))
        }
    }
}

impl ReplyReader {
    async fn next(&mut self) -> Result<Part, String> {
        Ok(match self {
            Self::Frames { frames, .. } => match Frame::parse(&frames.next().await?)? {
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
    /// Returns `None` if the worker is a foreign one.
    pub fn digests(&self) -> Option<Digests> {
        if let Some(ReplyReader::Frames { digests, .. }) = self.reader { Some(digests) } else { None }
    }

    pub fn model_digest(&self) -> Option<u64> {
        self.digests().map(|digests| digests.model)
    }

    /// Tells the worker that another attempt continues the reply, and then closes the connection. The reply does not
    /// wait for this, and if the notice is lost, only the worker's log is wrong.
    pub fn close_as_handed_over(self, request: &Request) {
        let Some(ReplyReader::Frames { frames, receipt: Some(receipt), .. }) = self.reader else { return };
        let prober = &self.lease.fleet.prober;
        let notice = prober.client.post(format!("{}{HANDOVER_ROUTE}", self.lease.worker.url));
        let notice = notice.headers(request.headers.clone()).header(RECEIPT_HEADER, receipt).timeout(prober.timeout);
        tokio::spawn(async move {
            notice.send().await.ok();
            drop(frames);
        });
    }

    /// Returns the next part of the reply, or how the worker was lost. This is cancel safe.
    pub async fn next(&mut self, fallback: Fallback) -> Result<Part, String> {
        let reader = self.reader.as_mut().ok_or("its reply has ended")?;
        let part = unless_lost(&self.lease, self.heard_at, fallback, reader.next()).await??;
        if let Some(ReplyReader::Frames { frames, .. }) = self.reader.take_if(|_| matches!(part, Part::End(_))) {
            frames.finish();
        }
        self.heard_at = Instant::now();
        self.lease.end_prefill(true);
        self.prefill.take().into_iter().for_each(|mut prefill| prefill.end_prefill(true));
        Ok(part)
    }
}
