//! Bounds the memory by which grammar matchers grow while they follow their replies.
//!
//! The lexer keeps every state that a mask has visited, and the parser every item of the reply so far.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

const MAX_BYTES: usize = 128 << 20;
const MAX_BYTES_OF_ALL_COPIES: usize = 1 << 30;

/// What a matcher has grown by since its reply began, and the sum of that over its copies, which serve one request.
#[derive(Default)]
pub(super) struct Growth {
    own: usize,
    all: Arc<AtomicUsize>,
}

impl Growth {
    pub fn add(&mut self, bytes: usize) -> Result<(), String> {
        self.own += bytes;
        if self.all.fetch_add(bytes, Ordering::Relaxed) + bytes > MAX_BYTES_OF_ALL_COPIES || self.own > MAX_BYTES {
            return Err("following the reply takes more memory than a grammar may have".into());
        }
        Ok(())
    }
}

impl Clone for Growth {
    fn clone(&self) -> Self {
        self.all.fetch_add(self.own, Ordering::Relaxed);
        Self { own: self.own, all: Arc::clone(&self.all) }
    }
}

impl Drop for Growth {
    fn drop(&mut self) {
        self.all.fetch_sub(self.own, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_hold_for_each_copy_and_for_all_that_are_alive() {
        let mut first = Growth::default();
        assert!(first.add(MAX_BYTES).is_ok() && first.clone().add(1).is_err());
        let mut copies = vec![first.clone(); MAX_BYTES_OF_ALL_COPIES / MAX_BYTES];
        assert!(first.add(0).is_err());
        copies.pop();
        assert!(first.add(0).is_ok());
    }
}
