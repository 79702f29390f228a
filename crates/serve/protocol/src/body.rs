//! Reads request bodies within limits of size, time and total memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::timeout;

use crate::ApiError;

/// The limit on one body, which leaves room for a million token ids or several million words.
pub const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_TOTAL_BYTES: usize = 512 << 20;
/// Small bodies are let in beyond the total, so that a few large uploads cannot lock everyone out.
const SMALL_BODY_BYTES: usize = 64 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads bodies, and counts the bytes of all those that are being received or parsed.
#[derive(Clone, Default)]
pub struct Bodies(Arc<AtomicUsize>);

/// A body, which counts towards the total until it is dropped.
pub struct Received {
    pub bytes: Vec<u8>,
    total: Arc<AtomicUsize>,
}

impl Received {
    /// Removes the first `len` bytes, and takes them out of the total.
    pub fn skip(&mut self, len: usize) {
        self.bytes.drain(..len);
        self.total.fetch_sub(len, Ordering::Relaxed);
    }

    /// Takes the bytes out of the total. The caller counts them from here on.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.total.fetch_sub(self.bytes.len(), Ordering::Relaxed);
        std::mem::take(&mut self.bytes)
    }
}

impl AsRef<[u8]> for Received {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes.len(), Ordering::Relaxed);
    }
}

impl Bodies {
    pub async fn read(&self, body: Body) -> Result<Received, ApiError> {
        self.read_at_most(body, MAX_BODY_BYTES).await
    }

    pub async fn read_at_most(&self, body: Body, limit: usize) -> Result<Received, ApiError> {
        let announced = body.size_hint().lower();
        let mut chunks = body.into_data_stream();
        // A small body is never copied to make room. A large one gets its memory only as it arrives and is counted.
        let bytes = Vec::with_capacity(announced.min(SMALL_BODY_BYTES as u64) as usize);
        let mut received = Received { bytes, total: Arc::clone(&self.0) };
        let too_late =
            |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("The body did not arrive in {READ_TIMEOUT:?}."));
        let result = timeout(READ_TIMEOUT, receive(&mut chunks, announced, limit, &mut received)).await;
        result.map_err(too_late).flatten().map(|()| received).inspect_err(|_| discard(chunks))
    }
}

async fn receive(
    chunks: &mut BodyDataStream,
    announced: u64,
    limit: usize,
    received: &mut Received,
) -> Result<(), ApiError> {
    while announced.max(received.bytes.len() as u64) <= limit as u64 {
        let Some(chunk) = chunks.next().await else { return Ok(()) };
        let chunk = chunk.map_err(|error| ApiError::bad_request(format!("The body could not be read: {error}.")))?;
        received.bytes.extend_from_slice(&chunk);
        if received.total.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_TOTAL_BYTES
            && received.bytes.len() > SMALL_BODY_BYTES
        {
            let message = format!("Over {} MiB of requests are being read. Try again later.", MAX_TOTAL_BYTES >> 20);
            return Err(ApiError::unavailable(message));
        }
    }
    let message = format!("The body is larger than the limit of {} MiB.", MAX_BODY_BYTES >> 20);
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
}

/// Reads a refused body to its end. Most clients send all of it before they read, and would see a reset instead of the
/// refusal if the connection were closed.
pub(crate) fn discard(mut chunks: BodyDataStream) {
    tokio::spawn(timeout(DISCARD_TIMEOUT, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}
