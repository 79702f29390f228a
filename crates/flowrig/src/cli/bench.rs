//! The flags of `flowrig bench`.

use std::path::PathBuf;

use clap::{Args, Command, Id, ValueEnum};

use super::ModelOptions;
use crate::sizes::count_up_to;

#[derive(Args)]
#[command(mut_arg("positional_model", |model| model.required_unless_present("url")))]
pub struct BenchOptions {
    /// What to run, with commas
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "batch,prefix,long,single")]
    pub workload: Vec<WorkloadName>,
    /// Requests in each workload [default: its own number]
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 16))]
    pub requests: Option<usize>,
    /// Drive this OpenAI-compatible server instead of loading the model
    #[arg(long, conflicts_with_all = flags_of_a_server())]
    pub url: Option<String>,
    /// The server's key
    #[arg(long, value_name = "KEY", env = "VLLM_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// Print one JSON object instead of the tables
    #[arg(long)]
    pub json: bool,
    /// Write a timeline that ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    pub trace_out: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelOptions,
}

/// With `--url` they would be lost, which falsifies a comparison.
fn flags_of_a_server() -> Vec<Id> {
    let model = ModelOptions::augment_args(Command::new("model"));
    let flags = model.get_arguments().filter(|flag| flag.get_env().is_none()).map(|flag| flag.get_id().clone());
    flags.filter(|id| id != "model" && id != "positional_model").collect()
}

#[derive(Clone, Copy, ValueEnum)]
pub enum WorkloadName {
    /// 32 clients; prompts of 128 to 384 tokens, and replies of 64 to 192
    Batch,
    /// 32 clients whose prompts share 2,048 tokens
    Prefix,
    /// Two prompts of 4,096 tokens
    Long,
    /// One stream at a time
    Single,
}
