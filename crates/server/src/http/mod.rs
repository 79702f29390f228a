//! The server's routes and connections.

mod body;
mod cors;
mod guard;
mod listener;
mod page;
mod routes;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

pub(crate) use body::MAX_BODY_BYTES;
pub use cors::Cors;
pub use guard::Keys;
pub use listener::serve;
use tokio::sync::watch;

use crate::Service;

pub struct Options {
    pub keys: Keys,
    pub cors: Option<Cors>,
    /// How long requests in progress may go on once the server has been told to stop.
    pub drain_timeout: Duration,
}

struct Server {
    service: Arc<Service>,
    keys: Keys,
    is_draining: watch::Sender<bool>,
    /// Of the bodies that are being received or parsed.
    body_bytes: Arc<AtomicUsize>,
    started: u64,
}
