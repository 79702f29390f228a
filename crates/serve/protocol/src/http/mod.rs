//! The HTTP server around a router's or a worker's routes: connections, access checks, the page and stored responses.

mod cors;
mod guard;
mod listener;
mod page;
mod sites;
mod stored;

pub use cors::Cors;
pub use guard::Keys;
pub use listener::{Options, Work, listen};
pub use sites::Sites;
