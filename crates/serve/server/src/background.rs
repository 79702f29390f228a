//! Runs the work for a request that may be costly: reading a large body, and compiling a grammar.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use flowrig_protocol::{ApiError, off_thread};
use tokio::sync::{Semaphore, oneshot};

/// A smaller body is read within milliseconds, so it does not wait for a background thread.
pub(crate) const LARGE_BODY_BYTES: usize = 64 << 10;

/// Runs work at a low priority, so that it hardly slows the forward pass. One API key can take only half of the
/// threads.
pub(crate) struct Background {
    all: Arc<Semaphore>,
    by_client: Mutex<HashMap<u32, Arc<Semaphore>>>,
    threads_per_client: usize,
}

/// Tells the work that nobody waits for it any more.
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Background {
    pub fn new(threads_per_client: usize) -> Self {
        let all = Arc::new(Semaphore::new(threads_per_client.saturating_mul(2).min(Semaphore::MAX_PERMITS)));
        Self { all, by_client: Mutex::default(), threads_per_client }
    }

    /// Waits until `client` may use a thread, and runs `work` there. Dropping the future, as happens when the client
    /// leaves, ends the wait or sets the cancellation flag that `work` is handed.
    pub async fn run<T: Send + 'static>(
        &self,
        client: u32,
        work: impl FnOnce(&AtomicBool) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let share = {
            let mut by_client = self.by_client.lock().unwrap_or_else(PoisonError::into_inner);
            Arc::clone(by_client.entry(client).or_insert_with(|| Arc::new(Semaphore::new(self.threads_per_client))))
        };
        let permits = (share.acquire_owned().await, Arc::clone(&self.all).acquire_owned().await);
        let waiting = CancelOnDrop(Arc::default());
        let (sender, receiver) = oneshot::channel();
        let is_cancelled = Arc::clone(&waiting.0);
        let span = tracing::Span::current();
        // A thread cannot regain its priority, so the work gets a new one instead of one from the runtime's pool.
        let run = move || {
            flowrig_engine::lower_priority();
            sender.send(span.in_scope(|| work(&is_cancelled))).ok();
            drop(permits);
        };
        let no_thread = |error| ApiError::unavailable(format!("No thread could be started for the request: {error}."));
        std::thread::Builder::new().name("flowrig-request".into()).spawn(run).map_err(no_thread)?;
        receiver.await.map_err(|_| ApiError::panicked())?
    }

    /// Runs `work`, whose cost grows with the size of a request's body. Only a large body waits for a background
    /// thread.
    pub async fn read<T: Send + 'static>(
        &self,
        client: u32,
        body_bytes: usize,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        if body_bytes < LARGE_BODY_BYTES { off_thread(work).await } else { self.run(client, |_| work()).await }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_key_takes_only_its_share_and_its_work_ends_when_it_leaves() {
        let background = Background::new(1);
        let (started, has_started) = oneshot::channel();
        let mut endless = Box::pin(background.run(0, |is_cancelled| {
            started.send(()).unwrap();
            while !is_cancelled.load(Ordering::Relaxed) {
                std::thread::yield_now();
            }
            Ok(())
        }));
        assert!(endless.as_mut().now_or_never().is_none());
        has_started.await.unwrap();
        let mut second = Box::pin(background.run(0, |_| Ok("second")));
        assert!(second.as_mut().now_or_never().is_none());
        assert_eq!(background.run(1, |_| Ok("other")).await.ok(), Some("other"));
        assert!(second.as_mut().now_or_never().is_none());
        drop(endless);
        assert_eq!(second.await.ok(), Some("second"));
    }
}
