//! The HTTP server around a router's or a worker's routes: connections, access checks, the page and stored responses.

mod connections;
mod cors;
mod guard;
mod listener;
mod page;
mod request_id;
mod root_path;
mod sites;
mod stored;

pub use cors::Cors;
pub use guard::Keys;
pub use listener::{Options, Work, listen};
pub use request_id::REQUEST_ID;
pub use root_path::RootPath;
pub use sites::Sites;
