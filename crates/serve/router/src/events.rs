//! Reads the event stream of a *foreign* worker, which is one that does not speak flowrig's relay protocol, such as
//! vLLM. Only whole events are passed on, so that an error event can follow any of them.

use axum::http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use bytes::{Bytes, BytesMut};
use flowrig_protocol::client::cause;

/// The last event of each API contains one of these.
const END_MARKERS: [&str; 6] = [
    "[DONE]",
    "\"message_stop\"",
    "\"response.completed\"",
    "\"response.incomplete\"",
    "\"response.failed\"",
    "\"error\"",
];

/// Returns whether HTTP itself marks the end of the body. Otherwise that end looks just like the worker's death.
pub(crate) fn has_framing(response: &reqwest::Response) -> bool {
    [CONTENT_LENGTH, TRANSFER_ENCODING].iter().any(|name| response.headers().contains_key(name))
}

pub(crate) struct EventReader {
    response: reqwest::Response,
    partial_event: BytesMut,
    /// These are the latest events that were passed on.
    last: Bytes,
}

impl EventReader {
    pub fn new(response: reqwest::Response) -> Self {
        Self { response, partial_event: BytesMut::new(), last: Bytes::new() }
    }

    /// Returns the next events, and whether more follow. This is cancel safe.
    pub async fn next(&mut self) -> Result<(Bytes, bool), String> {
        let received = &mut self.partial_event;
        while let Some(chunk) = self.response.chunk().await.map_err(|error| cause(&error))? {
            let old = received.len();
            received.extend_from_slice(&chunk);
            let ends_event = |&end: &usize| received[..end].ends_with(b"\n\n") || received[..end].ends_with(b"\n\r\n");
            if let Some(end) = (old + 1..=received.len()).rfind(ends_event) {
                self.last = received.split_to(end).freeze();
                return Ok((self.last.clone(), true));
            }
        }
        let last = String::from_utf8_lossy(if received.trim_ascii().is_empty() { &self.last } else { received });
        if !last.is_empty() && (has_framing(&self.response) || END_MARKERS.iter().any(|word| last.contains(word))) {
            return Ok((received.split().freeze(), false));
        }
        Err("its reply ended early".into())
    }
}
