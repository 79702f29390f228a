//! A body as a series of frames, each of which is used whole or not at all: its length in four bytes, then itself.

use bytes::{Buf, Bytes, BytesMut};

use crate::upstream::cause;

const HEAD_BYTES: usize = size_of::<u32>();

pub(super) fn head(len: usize) -> [u8; HEAD_BYTES] {
    u32::try_from(len).unwrap_or(u32::MAX).to_le_bytes()
}

pub struct Frames {
    response: reqwest::Response,
    received: BytesMut,
    max_len: usize,
}

impl Frames {
    pub fn new(response: reqwest::Response, max_len: usize) -> Self {
        Self { response, received: BytesMut::new(), max_len }
    }

    /// A reader knows which frame is the last, so the body's end is an error. Dropping the future loses nothing.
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

    /// Follows the last frame. A connection is used again only if its body was read to the end.
    pub fn finish(mut self) {
        tokio::spawn(tokio::time::timeout(
            std::time::Duration::from_secs(1),
            async move { self.response.chunk().await },
        ));
    }
}
