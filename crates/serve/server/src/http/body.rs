//! Reads request bodies within limits of size, time and total memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::timeout;

use crate::ApiError;

/// Room for a million token ids, or several million words.
pub(crate) const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_TOTAL_BYTES: usize = 512 << 20;
/// Small bodies are let in beyond the total, so that a few large uploads cannot lock everyone out.
const SMALL_BODY_BYTES: usize = 64 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

/// Counts the bytes of the bodies that are being received or parsed.
#[derive(Clone, Default)]
pub struct Bodies(Arc<AtomicUsize>);

/// Counts towards the total until it is dropped.
pub struct Received {
    pub bytes: Vec<u8>,
    total: Arc<AtomicUsize>,
}

impl Received {
    /// For one who counts them from here on.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.total.fetch_sub(self.bytes.len(), Ordering::Relaxed);
        std::mem::take(&mut self.bytes)
    }
}

/// A body without its first bytes.
pub(super) struct Rest(pub Received, pub usize);

impl AsRef<[u8]> for Rest {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes[self.1..]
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

    pub(super) async fn read_at_most(&self, body: Body, limit: usize) -> Result<Received, ApiError> {
        let (announced, mut chunks) = (body.size_hint().lower(), body.into_data_stream());
        let mut received = Received { bytes: Vec::new(), total: Arc::clone(&self.0) };
        let result = match timeout(READ_TIMEOUT, receive(&mut chunks, announced, limit, &mut received)).await {
            Ok(result) => result,
            Err(_) => {
                Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("The body did not arrive in {READ_TIMEOUT:?}.")))
            }
        };
        result.map(|()| received).inspect_err(|_| discard(chunks))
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

/// Most clients send their whole body before they read. Closing on them would show a reset instead of the refusal.
pub(super) fn discard(mut chunks: BodyDataStream) {
    tokio::spawn(timeout(DISCARD_TIMEOUT, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}
