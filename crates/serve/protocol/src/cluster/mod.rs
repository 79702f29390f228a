//! What routers and workers say to each other.
//!
//! Releases are mixed during an update, so the serialized form of these types changes only with [`RELAY_VERSION`].

mod card;
pub mod frames;
mod relay;
mod secret;

pub use card::{CARD_HEADER, Card, RELAY_VERSION, Role};
pub use relay::{Frame, Halt, Handover, Mark, PICTURES_HEADER, RELAY_HEADER, Referral};
pub use secret::Secret;

/// A decode worker fetches a prompt's KV from this route of a prefill worker.
pub const PREFILL_ROUTE: &str = "/cluster/prefill";
/// A router posts a reply's [`RECEIPT_HEADER`] to this route of the worker that it has moved the reply off.
pub const HANDOVER_ROUTE: &str = "/cluster/handover";
/// This header of a relayed reply names it to its worker. Older workers send none, and are not told of handovers.
pub const RECEIPT_HEADER: &str = "flowrig-receipt";
