//! The flags of `flowrig perplexity`.

use std::path::PathBuf;

use clap::Args;
use flowrig_runtime::ModelSettings;
use flowrig_runtime::backends::DeviceChoice;

use super::model::ModelOptions;
use super::values::{count_up_to, parse_size};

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
    /// Returns the settings of the reference. It shares the hub, the threads, and the length that chooses LongRoPE's
    /// factors.
    pub fn reference(&self, model: &ModelSettings) -> Option<ModelSettings> {
        self.reference.as_ref().map(|name| ModelSettings {
            device: DeviceChoice::Cpu,
            hub: model.hub.clone(),
            threads: model.threads,
            max_model_len: model.max_model_len,
            cpu_kv_cache_bytes: model.cpu_kv_cache_bytes,
            ..ModelSettings::new(name)
        })
    }
}
