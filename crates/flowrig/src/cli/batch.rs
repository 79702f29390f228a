//! The flags of `flowrig run-batch`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use flowrig_server::batch::Shard;

use super::model::ModelOptions;
use super::values::{count_up_to, parse_seconds};

#[derive(Args)]
#[command(mut_arg("positional_model", |model| model.required_unless_present("url")))]
pub struct BatchOptions {
    /// Requests in OpenAI's batch format, one on each line
    #[arg(long, short, value_name = "FILE")]
    pub input_file: PathBuf,
    /// Gets a result for each request, in the same order
    #[arg(long, short, value_name = "FILE", required_unless_present = "dry_run")]
    pub output_file: Option<PathBuf>,
    /// Check the lines and count their tokens, without the weights
    #[arg(long)]
    pub dry_run: bool,
    /// Run only every Nth request, starting at the Ith; I may count from 0 or from 1
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
    /// Run the requests again whose results are errors; their lines may be corrected first
    #[arg(long)]
    pub retry_failed: bool,
    /// Send the requests to this server, at low priority, instead of loading the model
    #[arg(long)]
    pub url: Option<String>,
    /// The server's key
    #[arg(long, value_name = "KEY", env = "VLLM_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// How long the server may take for one request, before it is sent again
    #[arg(long, value_name = "SECONDS", default_value = "3600", value_parser = parse_seconds)]
    pub request_timeout: Duration,
    /// The most requests in progress [default: --max-num-seqs, and a quarter more]
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 14))]
    pub max_concurrency: Option<usize>,
    #[command(flatten)]
    pub model: ModelOptions,
}
