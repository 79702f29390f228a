//! The flags of `flowrig perplexity`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;

use super::ModelOptions;
use crate::sizes::{count_up_to, parse_size};

/// The first token of a chunk's second half is not scored, so a shorter chunk would score nothing.
const MIN_CHUNK_TOKENS: usize = 3;

fn parse_chunk_tokens(text: &str) -> Result<usize, String> {
    let tokens = count_up_to(1 << 30)(text)?;
    if tokens >= MIN_CHUNK_TOKENS { Ok(tokens) } else { Err(format!("the least is {MIN_CHUNK_TOKENS}")) }
}

#[derive(Args)]
pub struct PerplexityOptions {
    /// The text to score
    #[arg(long, value_name = "FILE")]
    pub text: PathBuf,
    /// A model to compare with, which runs on the CPU in its own precision
    #[arg(long, value_name = "MODEL")]
    reference: Option<String>,
    /// The text is cut into chunks of this length, and the second half of each is scored
    #[arg(long, value_name = "TOKENS", default_value_t = 512, value_parser = parse_chunk_tokens)]
    pub chunk_tokens: usize,
    /// The most chunks to score [default: all]
    #[arg(long, value_name = "N", value_parser = parse_size)]
    pub chunks: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub model: ModelOptions,
}

impl PerplexityOptions {
    /// The reference shares the threads, and the length that chooses LongRoPE's factors.
    pub fn reference(&self) -> Result<Option<ModelOptions>, String> {
        let Some(name) = &self.reference else { return Ok(None) };
        let shared = [("threads", self.model.threads), ("max-model-len", self.model.max_model_len)];
        let flags = shared.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
        ModelOptions::from_flags(
            flags.chain(["--device=cpu".into(), format!("--model={name}")]).map(OsString::from).collect(),
        )
        .map(Some)
    }
}
