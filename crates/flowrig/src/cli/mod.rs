//! The command line: every flag with its help, and the conversion of the model's flags into the runtime's settings.
//!
//! clap prints the doc comments of fields and variants as `--help`, so editing one changes what users see.

mod batch;
mod bench;
mod devices;
mod formats;
mod generation;
mod line;
mod listen;
mod media;
mod model;
mod perplexity;
mod planner;
mod pooling;
mod quantize;
mod ranks;
mod route;
mod serve;
mod sources;
mod speculation;
mod text;
mod tls;
mod values;

use std::ffi::OsString;

pub use batch::BatchOptions;
pub use bench::{BenchOptions, WorkloadChoice, WorkloadName};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, FromArgMatches, Parser};
pub use devices::DevicesOptions;
pub use listen::ListenOptions;
pub use model::ModelOptions;
pub use perplexity::PerplexityOptions;
pub use planner::{CommonOptions, PlanOptions, SimulateOptions, TrafficOptions};
pub use quantize::QuantizeOptions;
pub use route::RouteOptions;
pub use serve::{Policy, Role, ServeOptions};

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
    /// List the CPU and the GPUs that --device can name, or test a GPU's kernels
    Devices(DevicesOptions),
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

/// Rewrites a user's command line for [`parse`], with the flags of any `--config`. After a mistake, it exits.
pub fn expand(mut words: Vec<OsString>) -> Vec<OsString> {
    let mut command = Command::command();
    command.build();
    // clap's own `help` takes the names of commands, and no flags.
    if let Some(subcommand) = words.get(1).filter(|name| *name != "help").and_then(|name| command.find_subcommand(name))
    {
        let rewritten = line::rewrite(subcommand, words.split_off(2));
        words.extend(
            rewritten.unwrap_or_else(|mistakes| clap::Error::raw(ErrorKind::InvalidValue, mistakes + "\n").exit()),
        );
    }
    words
}

/// Reads an expanded command line. After a mistake, or after printing help, it exits.
pub fn parse(words: &[OsString]) -> Command {
    let mut command = Command::command();
    let given = command.try_get_matches_from_mut(words).unwrap_or_else(|error| error.exit());
    if let Some(flag) = given.subcommand_matches("bench").and_then(bench::flag_ignored_with_url) {
        let bench = command.find_subcommand_mut("bench").expect("it has just been matched");
        bench.error(ErrorKind::ArgumentConflict, format!("the argument '--url' cannot be used with '--{flag}'")).exit();
    }
    Command::from_arg_matches(&given).unwrap_or_else(|error| error.exit())
}
