//! The event stream of a worker that is not flowrig's. Only whole events go on, so that an error can follow any of them.

use axum::http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use bytes::{Bytes, BytesMut};
use flowrig_server::upstream::cause;

/// The last event of each API has one of these.
const LAST_WORDS: [&str; 6] = [
    "[DONE]",
    "\"message_stop\"",
    "\"response.completed\"",
    "\"response.incomplete\"",
    "\"response.failed\"",
    "\"error\"",
];

/// Otherwise its end looks just like a worker's death.
pub(crate) fn tells_its_end(response: &reqwest::Response) -> bool {
    [CONTENT_LENGTH, TRANSFER_ENCODING].iter().any(|name| response.headers().contains_key(name))
}

pub(crate) struct Events {
    response: reqwest::Response,
    unfinished: BytesMut,
    last: Bytes,
}

impl Events {
    pub fn new(response: reqwest::Response) -> Self {
        Self { response, unfinished: BytesMut::new(), last: Bytes::new() }
    }

    /// The next events, and whether more follow. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<(Bytes, bool), String> {
        let received = &mut self.unfinished;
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
        if !last.is_empty() && (tells_its_end(&self.response) || LAST_WORDS.iter().any(|word| last.contains(word))) {
            return Ok((received.split().freeze(), false));
        }
        Err("its reply ended early".into())
    }
}
