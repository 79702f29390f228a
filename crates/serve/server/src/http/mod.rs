//! Routes and connections. A router uses all but a worker's routes.

mod body;
mod common;
mod cors;
mod guard;
mod listener;
mod page;
mod routes;
mod sites;
mod stored;

use std::time::Duration;

pub(crate) use body::MAX_BODY_BYTES;
pub use body::{Bodies, Received};
pub use common::event_stream;
pub use cors::Cors;
pub use flowrig_engine::Stopped;
pub use guard::Keys;
pub use listener::{Work, listen};
pub use routes::serve;
pub use sites::Sites;
use tokio::sync::watch;

pub struct Options {
    pub keys: Keys,
    pub sites: Sites,
    pub cors: Option<Cors>,
    /// The most memory for stored responses. With 0, none is stored.
    pub response_store_bytes: usize,
    /// How long requests in progress may go on once the server has been told to stop.
    pub drain_timeout: Duration,
}

/// Decides who is let in.
struct Gate {
    keys: Keys,
    sites: Sites,
    is_draining: watch::Sender<bool>,
}
