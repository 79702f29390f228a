//! Between text and tokens. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of HTTP, tensors or files.

mod output;
mod python;
mod template;
mod tojson;
mod tokenizer;

pub use output::{OutputText, Stops};
pub use template::{ChatTemplate, TemplateError, special_tokens, template_in_config};
pub use tokenizer::{Tokenizer, TokenizerError};
