//! The command line.

mod batch;
mod bench;
mod generation;
mod ignored;
mod listen;
mod model;
mod perplexity;
mod planner;
mod quantize;
mod ranks;
mod route;
mod serve;
mod speculation;
mod text;

use std::ffi::OsString;

pub use batch::BatchOptions;
pub use bench::{BenchOptions, WorkloadName};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, FromArgMatches, Parser};
pub use generation::GenerationOptions;
pub use listen::ListenOptions;
pub use model::{CachePrecision, DeviceKind, ModelOptions, Quantization};
pub use perplexity::PerplexityOptions;
pub use planner::{CommonOptions, PlanOptions, SimulateOptions, TrafficOptions};
pub use quantize::QuantizeOptions;
pub use ranks::RankOptions;
pub use route::{RouteOptions, RoutingPolicy};
pub use serve::{Policy, Role, ServeOptions};
pub use speculation::{DraftOptions, Method, Speculation};
pub use text::TextOptions;

#[derive(Parser)]
#[command(name = "flowrig", version, about, args_override_self = true)]
pub enum Command {
    /// Serve a model over the HTTP APIs of OpenAI and Anthropic
    Serve(ServeOptions),
    /// Serve the same APIs from a fleet of servers, with cache-aware routing and failover
    Route(RouteOptions),
    /// Run a file of requests; after an interruption, the same command resumes
    RunBatch(BatchOptions),
    /// Chat with a model in the terminal
    Chat(ChatOptions),
    /// Measure a model's speed against this machine's limits, or that of any server
    Bench(BenchOptions),
    /// Predict how a deployment would serve your traffic, on hardware that you do not have
    Simulate(SimulateOptions),
    /// Find the cheapest deployment that meets a latency target
    Plan(PlanOptions),
    /// Write a model with smaller weights, calibrated to keep its quality
    Quantize(QuantizeOptions),
    /// Score a text, to judge a format or to compare two models
    Perplexity(PerplexityOptions),
    /// List the CPU and the GPUs that --device can name
    Devices {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct ChatOptions {
    /// A system message that opens the conversation
    #[arg(long, value_name = "TEXT")]
    pub system_prompt: Option<String>,
    #[command(flatten)]
    pub model: ModelOptions,
}

pub fn parse() -> Command {
    let mut command = Command::command();
    let given = command
        .try_get_matches_from_mut(std::env::args_os().map(as_clap_spells_it))
        .unwrap_or_else(|error| error.exit());
    if let Some((flag, bench)) =
        given.subcommand_matches("bench").and_then(bench::lost_flag).zip(command.find_subcommand_mut("bench"))
    {
        bench.error(ErrorKind::ArgumentConflict, format!("the argument '--url' cannot be used with '--{flag}'")).exit();
    }
    Command::from_arg_matches(&given).unwrap_or_else(|error| error.exit())
}

/// vLLM takes `--max_model_len` for `--max-model-len`, and some long flags with one hyphen.
fn as_clap_spells_it(argument: OsString) -> OsString {
    let Some(flag) = argument.to_str() else { return argument };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    match name {
        "-tp" | "-pp" | "-dp" | "-ep" | "-cc" | "-sc" => format!("-{flag}").into(),
        _ if name.starts_with("--") => (name.replace('_', "-") + value).into(),
        _ => argument,
    }
}
