//! Reads a body that is a series of frames. Each is its length in four bytes, and then its content. A frame is used
//! whole or not at all, so a worker that dies leaves no half of a message.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::time::timeout;

use crate::client::cause;

const HEAD_BYTES: usize = size_of::<u32>();

/// Returns the bytes that go before a frame of `len` bytes.
pub fn head(len: usize) -> [u8; HEAD_BYTES] {
    u32::try_from(len).unwrap_or(u32::MAX).to_le_bytes()
}

pub struct FrameReader {
    response: reqwest::Response,
    received: BytesMut,
    max_len: usize,
}

impl FrameReader {
    pub fn new(response: reqwest::Response, max_len: usize) -> Self {
        Self { response, received: BytesMut::new(), max_len }
    }

    /// Returns the next frame. The caller knows which is the last, so the body's end is an error. This is cancel safe.
    pub async fn next(&mut self) -> Result<Bytes, String> {
        loop {
            if let Some(len) = self.received.first_chunk().map(|&head| u32::from_le_bytes(head) as usize) {
                if len > self.max_len {
                    return Err(format!("it sent a frame of {len} bytes"));
                }
                if self.received.len() >= HEAD_BYTES + len {
                    self.received.advance(HEAD_BYTES);
                    return Ok(self.received.split_to(len).freeze());
                }
                self.received.reserve(HEAD_BYTES + len - self.received.len());
            }
            let chunk = self.response.chunk().await.map_err(|error| cause(&error))?;
            self.received.extend_from_slice(&chunk.ok_or("its reply ended early")?);
        }
    }

    /// Reads the end of the body after the last frame, since only then can the connection be used again.
    pub fn finish(mut self) {
        tokio::spawn(timeout(Duration::from_secs(1), async move { self.response.chunk().await }));
    }
}
