//! How routers and workers speak HTTP. Internal to flowrig: nothing here is a stable API.
//!
//! A client must not be able to tell a router from a single server, so both take their errors, keys, limits and stored
//! responses from here. What they say to each other is in [`cluster`]. This crate knows nothing of models or
//! tokenizers.

pub mod admission;
pub mod body;
mod caller;
pub mod client;
pub mod cluster;
mod error;
pub mod events;
pub mod fields;
pub mod http;
pub mod metrics;
mod pooling_route;
mod responses;
mod route;
pub mod tls;

pub use caller::{Caller, Tenant};
pub use error::{ApiError, off_thread};
pub use fields::Fields;
pub use pooling_route::{MAX_INPUTS, PoolingRoute, SCORED_FIELDS};
pub use responses::history::Lineage;
pub use route::Route;

/// The `tracing` target of the one log line that each request gets.
pub const REQUEST_LOG: &str = "flowrig::requests";

/// Returns the seconds since 1970, which replies give as `created`.
pub fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
