//! Gives each request an id, which its reply and all its lines in the log carry.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue};
use axum::response::Response;
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use tracing::{Instrument, Span};

/// Every request that reaches a route has this header, with one value that is safe to log.
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;

/// Runs `answer`, and later the body of its response, in a span that has the request's id.
pub(super) async fn with_id<F>(mut request: Request, answer: impl FnOnce(Request) -> F) -> Response
where
    F: Future<Output = Response>,
{
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(|id| is_safe(id));
    let id = given.map_or_else(|| format!("{:032x}", rand::random::<u128>()), String::from);
    // At a lower level, the span would be missing from the warnings of a log that has only those.
    let span = tracing::error_span!("http", request_id = %id);
    let id = HeaderValue::try_from(id).expect("it is visible ASCII");
    request.headers_mut().insert(REQUEST_ID, id.clone());
    let mut response = answer(request).instrument(span.clone()).await;
    response.headers_mut().insert(REQUEST_ID, id);
    response.map(|body| Body::new(InSpan { body, span }))
}

/// Returns whether the id can neither fill a line of the log nor pass for another part of it.
fn is_safe(id: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/+=@".contains(&byte);
    (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(is_plain)
}

/// A stream does most of its work, and writes its line in the log, after its handler has returned.
struct InSpan {
    body: Body,
    span: Span,
}

impl HttpBody for InSpan {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { body, span } = self.get_mut();
        span.in_scope(|| Pin::new(body).poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for InSpan {
    fn drop(&mut self) {
        self.span.in_scope(|| drop(std::mem::take(&mut self.body)));
    }
}
