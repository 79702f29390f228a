//! The wire formats. Each API has a `read` that turns a body into a job, and a writer for that job's output.

mod blocks;
mod chat;
mod choices;
mod completions;
mod encoding;
mod logprobs;
mod messages;
pub(crate) mod relayed;
pub(crate) mod reply;
pub(crate) mod request;
mod responses;
pub(crate) mod settings;
mod structured;
pub(crate) mod tokenize;
mod writer;
