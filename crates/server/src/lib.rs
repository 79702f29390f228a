//! The HTTP API. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of tensors. Each API translates its body into one [`Job`], and the job's [`Delta`]s back.

mod defaults;
mod error;
mod fields;
mod generate;
mod http;
mod model;
mod openai;

pub use defaults::GenerationDefaults;
pub use error::ApiError;
pub use generate::{Delta, Ending, Job, Output};
pub use http::serve;
pub use model::{Prompt, ServedModel};
