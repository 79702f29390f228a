//! Serves one model over HTTP and from batch files. Internal to flowrig: nothing here is a stable API.
//!
//! Each API reads its body into a [`Job`], the one internal request. Starting the job gives an [`Output`], whose
//! [`Delta`]s the API writes back in its own format. This crate knows nothing of tensors.

mod api;
mod background;
pub mod batch;
mod card;
mod chat;
mod content;
mod defaults;
mod error;
mod job;
mod metrics;
mod model;
mod output;
mod pictures;
mod pooling;
mod receipts;
mod repetition;
mod routes;
mod service;
mod split;
mod thinking;
pub mod upstream;

pub use api::request::read_job;
pub use chat::Chat;
pub use defaults::{ChatSampling, GenerationDefaults};
pub use flowrig_protocol::{ApiError, Caller, PoolingRoute, Route};
pub use job::Job;
pub use model::ServedModel;
pub use output::{Delta, Ending, Output};
pub use pooling::{Dimensions, Pooler, PoolingJob, PoolingTask, ScoreActivation, Vectors, read_pooling_job};
pub use routes::serve;
pub use service::{Service, ServiceOptions};
pub use split::options::{Split, SplitOptions};
