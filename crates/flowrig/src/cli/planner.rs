//! The flags of `flowrig simulate` and `flowrig plan`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use flowrig_planner::{Engine, Precision, Synthetic};
use flowrig_trace::{DateOrder, TimeUnit};

use super::bench::WorkloadName;
use super::route::RoutingPolicy;
use super::values::{count_up_to, number_within, parse_milliseconds};

const MAX_TOKENS: usize = 1 << 24;

#[derive(Args)]
pub struct SimulateOptions {
    /// A hub id, a folder or a config.json; no weights are read
    pub model: String,
    /// A device of the catalog, such as H100
    #[arg(long, value_name = "NAME", alias = "device")]
    pub gpu: String,
    /// vllm, sglang, trtllm or flowrig [default: vllm, or flowrig on a CPU]
    #[arg(long)]
    pub engine: Option<Engine>,
    #[command(flatten)]
    pub common: CommonOptions,
    #[command(flatten)]
    pub server: ServerOptions,
    #[command(flatten)]
    pub traffic: TrafficOptions,
    /// Clients that each send their next request when the last has ended
    #[arg(long, value_name = "N", alias = "max-concurrency", value_parser = count_up_to(1 << 14))]
    pub concurrency: Option<usize>,
    /// One of the workloads of `flowrig bench`
    #[arg(long, value_name = "NAME", group = "requests", conflicts_with = "concurrency")]
    pub workload: Option<WorkloadName>,
}

#[derive(Args)]
#[command(next_help_heading = "Deployment")]
pub struct ServerOptions {
    /// Cut each layer into this many parts
    #[arg(long, value_name = "N", alias = "tp", default_value_t = 1, value_parser = count_up_to(1024))]
    pub tensor_parallel_size: usize,
    /// Cut the layers into this many stages
    #[arg(long, value_name = "N", alias = "pp", default_value_t = 1, value_parser = count_up_to(256))]
    pub pipeline_parallel_size: usize,
    /// Give each rank of a stage whole experts
    #[arg(long, alias = "ep")]
    pub enable_expert_parallel: bool,
    /// Of the weights: bf16, fp8, int8, fp4 or int4 [default: as the config has them]
    #[arg(long, short, value_name = "PRECISION")]
    pub quantization: Option<Precision>,
    /// Of the KV cache; auto is 16 bits [default: fp8 if the checkpoint asks for it or has fp8 or fp4 activations and the
    /// GPU has it, else 16 bits]
    #[arg(long, value_name = "PRECISION", value_parser = parse_cache_precision)]
    pub kv_cache_dtype: Option<Precision>,
    /// The most requests that run at once [default: about the engine's own]
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 14))]
    pub max_num_seqs: Option<usize>,
    /// The most tokens in one step [default: about the engine's own]
    #[arg(long, value_name = "TOKENS", value_parser = count_up_to(1 << 20))]
    pub max_num_batched_tokens: Option<usize>,
    /// The share of a GPU's memory that the engine takes
    #[arg(long, value_name = "SHARE", default_value = "0.9", value_parser = number_within(0.01..=1.0))]
    pub gpu_memory_utilization: f64,
    /// Compute every prompt in full
    #[arg(long)]
    pub no_enable_prefix_caching: bool,
    /// Copies of the model behind a router
    #[arg(long, value_name = "N", aliases = ["data-parallel-size", "dp"], default_value_t = 1)]
    #[arg(value_parser = count_up_to(4096))]
    pub replicas: usize,
    /// Further copies that compute the prompts of those
    #[arg(long, value_name = "N", value_parser = count_up_to(4096))]
    pub prefill_replicas: Option<usize>,
    /// For those [default: as the others]
    #[arg(long, value_name = "N", requires = "prefill_replicas", value_parser = count_up_to(1024))]
    pub prefill_tensor_parallel_size: Option<usize>,
    /// The same for their stages
    #[arg(long, value_name = "N", requires = "prefill_replicas", value_parser = count_up_to(256))]
    pub prefill_pipeline_parallel_size: Option<usize>,
    /// The router's, for dualmap
    #[arg(long, value_name = "MS", default_value = "5000", value_parser = parse_milliseconds)]
    pub target_ttft_ms: Duration,
}

fn parse_cache_precision(text: &str) -> Result<Precision, &'static str> {
    let precision = if text == "auto" { Ok(Precision::Bf16) } else { text.parse() };
    precision.ok().filter(|&precision| precision != Precision::Int4).ok_or("expected auto, bf16, fp8, int8 or fp4")
}

#[derive(Args)]
#[command(mut_group("requests", |group| group.arg("melange")))]
pub struct PlanOptions {
    /// A hub id, a folder or a config.json; no weights are read
    #[arg(required_unless_present = "melange")]
    pub model: Option<String>,
    /// The longest wait for a first token
    #[arg(long, value_name = "MS", required_unless_present = "melange", value_parser = parse_milliseconds)]
    pub ttft_ms: Option<Duration>,
    /// The longest mean time for a reply's further tokens
    #[arg(long, value_name = "MS", required_unless_present = "melange", value_parser = parse_milliseconds)]
    pub tpot_ms: Option<Duration>,
    /// So many percent of the requests must meet each of the two
    #[arg(long, value_name = "P", default_value = "99", value_parser = number_within(1.0..=100.0))]
    pub percentile: f64,
    /// The targets must also hold with this much more traffic; 0.1 is 10%
    #[arg(long, value_name = "SHARE", default_value = "0.1", value_parser = number_within(0.0..=9.0))]
    pub spare: f64,
    /// Try only these devices, with commas; NAME=COUNT says how many there are [default: all of the catalog]
    #[arg(long, value_name = "NAME[=COUNT]", aliases = ["gpus", "device"], value_delimiter = ',')]
    #[arg(value_parser = parse_supply)]
    pub gpu: Vec<(String, Option<usize>)>,
    /// What runs on GPUs: vllm, sglang, trtllm or flowrig
    #[arg(long, default_value = "vllm")]
    pub engine: Engine,
    /// Also try weights in these precisions, with commas: fp8, int8, fp4, int4; fp8 and fp4 bring an fp8 KV cache
    #[arg(long, value_name = "PRECISION", alias = "quantization", short = 'q', value_delimiter = ',')]
    pub allow_quantization: Vec<Precision>,
    /// Do not try separate replicas for prefill and decode
    #[arg(long)]
    pub no_split: bool,
    /// Also write one page with the plan and its charts
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
    /// Solve a problem in the format of Mélange's solver instead
    #[arg(long, value_name = "FILE", conflicts_with_all = ["model", "ttft_ms", "tpot_ms", "gpu", "report"])]
    pub melange: Option<PathBuf>,
    #[command(flatten)]
    pub common: CommonOptions,
    #[command(flatten)]
    pub traffic: TrafficOptions,
}

fn parse_supply(text: &str) -> Result<(String, Option<usize>), &'static str> {
    let Some((name, count)) = text.split_once('=') else { return Ok((text.into(), None)) };
    let count = count.trim().parse::<u32>().map_err(|_| "expected NAME, or NAME=COUNT with a whole number")?;
    Ok((name.into(), Some(count as usize)))
}

#[derive(Args)]
pub struct CommonOptions {
    /// A TOML file with your own devices, prices and calibrations
    #[arg(long, value_name = "FILE", env = "FLOWRIG_CATALOG")]
    pub catalog: Option<PathBuf>,
    /// The hub's branch, tag or commit [default: main]
    #[arg(long)]
    pub revision: Option<String>,
    /// The most tokens in a prompt and its output together [default: the model's own limit]
    #[arg(long, value_name = "TOKENS", value_parser = count_up_to(1 << 30))]
    pub max_model_len: Option<usize>,
    /// How the router chooses a replica
    #[arg(long, default_value = "dualmap")]
    pub policy: RoutingPolicy,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Traffic", group = ArgGroup::new("requests").required(true))]
pub struct TrafficOptions {
    /// CSV or JSON lines, with each request's time and lengths
    #[arg(long, value_name = "FILE", group = "requests")]
    pub trace: Option<PathBuf>,
    /// Replay the trace this many times as fast
    #[arg(long, value_name = "FACTOR", requires = "trace", conflicts_with = "input_len")]
    #[arg(value_parser = number_within(0.001..=1e6))]
    pub speed_up: Option<f64>,
    /// The trace's column of times, if it is not recognised
    #[arg(long, value_name = "NAME", requires = "trace")]
    pub time_column: Option<String>,
    /// The same for prompt tokens
    #[arg(long, value_name = "NAME", requires = "trace")]
    pub input_column: Option<String>,
    /// The same for output tokens
    #[arg(long, value_name = "NAME", requires = "trace")]
    pub output_column: Option<String>,
    /// Of times that are plain numbers: s, ms, us, ns, or d for days, as in the serial dates of spreadsheets
    #[arg(long, value_name = "UNIT", requires = "trace")]
    pub time_unit: Option<TimeUnit>,
    /// Of dates such as 01/02/2025: dmy or mdy
    #[arg(long, value_name = "ORDER", requires = "trace")]
    pub date_order: Option<DateOrder>,
    /// Tokens in each prompt
    #[arg(long, value_name = "TOKENS", alias = "random-input-len", group = "requests", requires = "output_len")]
    #[arg(value_parser = count_up_to(MAX_TOKENS))]
    pub input_len: Option<usize>,
    /// Tokens in the mean reply
    #[arg(long, value_name = "TOKENS", alias = "random-output-len", requires = "input_len", conflicts_with = "trace")]
    #[arg(value_parser = count_up_to(MAX_TOKENS))]
    pub output_len: Option<usize>,
    /// How far a reply may be from that; with 0, clients stay in lockstep
    #[arg(long, value_name = "SHARE", default_value_t = Synthetic::DEFAULT_SPREAD, conflicts_with = "trace")]
    #[arg(value_parser = number_within(0.0..=1.0))]
    pub output_spread: f64,
    /// Requests a second, at random times
    #[arg(long, value_name = "PER_SECOND", alias = "request-rate", requires = "input_len", conflicts_with = "trace")]
    #[arg(value_parser = number_within(0.0001..=1e6))]
    pub rate: Option<f64>,
    /// How many requests [default: all of a trace, ten for each client, or enough for a rate to settle]
    #[arg(long, value_name = "N", alias = "requests", value_parser = count_up_to(10_000_000))]
    pub num_prompts: Option<usize>,
    /// For the times and lengths that are drawn
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}
