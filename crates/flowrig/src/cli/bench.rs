//! The flags of `flowrig bench`.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Args, Command, ValueEnum, parser::ValueSource};
use flowrig_planner::Engine;

use super::line::WITHOUT_EFFECT;
use super::model::ModelOptions;
use super::values::{count_up_to, number_within};

/// With `--url` and `--catalog`, these say how that server was started.
const DESCRIBING_FLAGS: [&str; 9] = [
    "enable_expert_parallel",
    "kv_cache_dtype",
    "max_num_batched_tokens",
    "max_num_seqs",
    "no_enable_prefix_caching",
    "pipeline_parallel_size",
    "quantization",
    "revision",
    "tensor_parallel_size",
];

#[derive(Args)]
#[command(mut_arg("positional_model", |model| model.required_unless_present("url")))]
pub struct BenchOptions {
    /// What to run, with commas: batch (32 clients), prefix (32 clients that share 2,048 tokens), long (two prompts of
    /// 4,096 tokens), single (one stream) or saturate (1,024 clients); batch:256 has another number of clients
    #[arg(long, value_name = "NAME[:CLIENTS]", value_delimiter = ',', default_value = "batch,prefix,long,single")]
    #[arg(value_parser = parse_workload)]
    pub workload: Vec<WorkloadChoice>,
    /// Requests in each workload [default: its own number for each client]
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 16))]
    pub requests: Option<usize>,
    /// Tokens in each prompt, after any shared ones [default: the workload's own]
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 20))]
    pub input_len: Option<usize>,
    /// Tokens in each reply [default: the workload's own]
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 20))]
    pub output_len: Option<usize>,
    /// Predict how well this many CPU threads would be used, from the measured times of their tasks
    #[arg(long, value_name = "N", value_parser = count_up_to(1024))]
    #[arg(conflicts_with_all = ["url", "threads", "catalog", "trace_out"])]
    pub replay_threads: Option<usize>,
    /// Drive this OpenAI-compatible server instead of loading the model
    #[arg(long)]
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
    pub calibration: CalibrationOptions,
    #[command(flatten)]
    pub model: ModelOptions,
}

#[derive(Args)]
#[command(next_help_heading = "For the planner")]
pub struct CalibrationOptions {
    /// Fit the cost model to these runs, and keep the result in this TOML file; with --url, repeat the server's flags
    /// for quantization, ranks and batch limits
    #[arg(long, value_name = "FILE")]
    pub catalog: Option<PathBuf>,
    /// The device's name in the catalog [default for this machine's CPU: this-machine]
    #[arg(long, value_name = "NAME", requires = "catalog")]
    pub gpu: Option<String>,
    /// What the server at --url is: vllm, sglang, trtllm or flowrig
    #[arg(long, requires_all = ["catalog", "url"])]
    pub engine: Option<Engine>,
    /// The device's price
    #[arg(long, value_name = "USD", requires = "catalog", value_parser = number_within(0.000001..=1e6))]
    pub usd_per_hour: Option<f64>,
    /// The hub id, folder or config.json of the server's model [default: MODEL, or the server's name for it]
    #[arg(long, value_name = "MODEL", requires = "catalog")]
    pub model_config: Option<String>,
}

/// Returns a model's flag that was given with `--url`. The server would not get it, which would falsify a comparison.
pub(super) fn flag_ignored_with_url(given: &ArgMatches) -> Option<String> {
    let is_given = |id: &str| given.value_source(id) == Some(ValueSource::CommandLine);
    let is_kept = |id: &str| {
        ["config", "model", "positional_model"].contains(&id) || is_given("catalog") && DESCRIBING_FLAGS.contains(&id)
    };
    let is_ignored =
        |flag: &&Arg| is_given("url") && is_given(flag.get_id().as_str()) && !is_kept(flag.get_id().as_str());
    let model = ModelOptions::augment_args(Command::new("model"));
    match model.get_arguments().find(is_ignored)?.get_long()? {
        WITHOUT_EFFECT => given.get_one("without_effect").cloned(),
        name => Some(name.into()),
    }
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
    /// 1,024 clients with the lengths of batch, for a large GPU
    Saturate,
}

#[derive(Clone, Copy)]
pub struct WorkloadChoice {
    pub name: WorkloadName,
    /// This replaces the workload's own number of clients.
    pub clients: Option<usize>,
}

fn parse_workload(text: &str) -> Result<WorkloadChoice, String> {
    let (name, clients) = text.split_once(':').map_or((text, None), |(name, clients)| (name, Some(clients)));
    let name = WorkloadName::from_str(name, false).map_err(|_| "expected batch, prefix, long, single or saturate")?;
    Ok(WorkloadChoice { name, clients: clients.map(count_up_to(1 << 14)).transpose()? })
}
