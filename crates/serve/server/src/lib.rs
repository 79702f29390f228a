//! The HTTP API and batch files. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of tensors. Each API translates its body into one [`Job`], and the job's [`Delta`]s back.

pub mod admission;
mod api;
mod background;
pub mod batch;
mod chat;
pub mod cluster;
mod defaults;
mod error;
mod fields;
pub mod http;
mod job;
pub mod metrics;
mod model;
mod output;
mod repetition;
mod service;
mod tenant;
mod thinking;
pub mod upstream;

pub use api::responses::history::Lineage;
pub use api::{Route, off_thread};
pub use chat::Chat;
pub use defaults::GenerationDefaults;
pub use error::ApiError;
pub use fields::Fields;
pub use job::Job;
pub use model::ServedModel;
pub use output::{Delta, Ending, Output, unix_time};
pub use service::{Caller, Service, ServiceOptions};
pub use tenant::Tenant;

/// The log's target for its one line about each request.
pub const REQUEST_LOG: &str = "flowrig::requests";
