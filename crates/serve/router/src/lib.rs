//! The proxy in front of a fleet of workers. Internal to flowrig: nothing here is a stable API.
//!
//! A request enters at `routes` and becomes an `Exchange`, which lasts as long as the client's reply. Its `Relay` asks
//! the `Fleet` for a worker, and makes one `Attempt` there after another until the reply is whole. [`routing`] holds
//! the policies, which the planner's simulator runs too.
//!
//! This crate knows nothing of tensors or tokenizers. Routers share no state, so any number can serve one fleet.

mod attempt;
mod discovery;
mod events;
mod exchange;
mod fleet;
mod listing;
mod metrics;
mod migration;
mod options;
mod probe;
mod relay;
mod request;
pub mod retention;
mod router;
mod routes;
pub mod routing;
mod search;
mod timeline;
mod worker;

pub use discovery::ServiceName;
pub use options::{Options, Pooled, parse_url};
pub use router::Router;
pub use routes::serve;
