//! Server-sent events, in which every API streams its replies.

use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;

/// This event ends a stream of chat or text completions.
pub const DONE: &str = "data: [DONE]\n\n";
/// Without this header, nginx holds a stream back until its buffer is full.
pub const UNBUFFERED: [(&str, &str); 1] = [("x-accel-buffering", "no")];

/// Writes one event. Compact JSON has no line breaks, so no text in `data` can end the event early.
pub fn event(data: &impl Serialize) -> String {
    format!("data: {}\n\n", serde_json::to_string(data).expect("all keys are strings"))
}

/// Writes an event that is named after its `type`, as the Responses and Messages APIs have it.
pub fn named_event(data: &Value) -> String {
    format!("event: {}\n{}", data["type"].as_str().unwrap_or_default(), event(data))
}

pub fn event_stream(events: Body) -> Response {
    let headers = [(CONTENT_TYPE, "text/event-stream; charset=utf-8"), (CACHE_CONTROL, "no-cache")];
    (headers, UNBUFFERED, events).into_response()
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}
