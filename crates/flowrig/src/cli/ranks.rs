//! The flags that spread a model over the ranks of an MPI job, or copy it to several workers.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use flowrig_runtime::settings::RankSettings;

use super::values::{count_up_to, parse_seconds};

/// A shorter timeout would be less than two of the heartbeats that ranks send each other.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    parse_seconds(text).ok().filter(|time| *time >= MIN_TIMEOUT).ok_or("expected a number of seconds, at least 1")
}

#[derive(Args)]
#[command(next_help_heading = "Ranks and workers")]
pub struct RankOptions {
    /// Cut each layer into this many parts [default: 1, or with --enable-expert-parallel all ranks of a stage]
    #[arg(long, value_name = "N", alias = "tp", value_parser = count_up_to(1 << 16))]
    tensor_parallel_size: Option<usize>,
    /// Cut the layers into this many stages
    #[arg(long, value_name = "N", alias = "pp", default_value_t = 1, value_parser = count_up_to(1 << 16))]
    pipeline_parallel_size: usize,
    /// Serve this many copies of the model behind a router; with --enable-expert-parallel they share the experts
    #[arg(long, value_name = "N", alias = "dp", default_value_t = 1, value_parser = count_up_to(256))]
    data_parallel_size: usize,
    /// Give each rank of a stage whole experts, and send tokens to them
    #[arg(long, alias = "ep", overrides_with = "no_enable_expert_parallel")]
    enable_expert_parallel: bool,
    #[arg(long, hide = true, overrides_with = "enable_expert_parallel")]
    no_enable_expert_parallel: bool,
    /// Keep this file up to date with how many tokens each expert has had
    #[arg(long, value_name = "FILE")]
    record_expert_counts: Option<PathBuf>,
    /// Place experts by such a file, so that the ranks are equally busy
    #[arg(long, value_name = "FILE", requires = "enable_expert_parallel")]
    expert_counts: Option<PathBuf>,
    /// A rank that is silent for this long has died
    #[arg(long, value_name = "SECONDS", value_parser = parse_timeout)]
    #[arg(default_value = RankSettings::default().timeout.as_secs().to_string())]
    distributed_timeout_seconds: Duration,
}

impl RankOptions {
    pub fn settings(&self) -> RankSettings {
        RankSettings {
            tensor_parallel_size: self.tensor_parallel_size,
            pipeline_parallel_size: self.pipeline_parallel_size,
            expert_parallel: self.enable_expert_parallel,
            data_parallel_size: self.data_parallel_size,
            worker: None,
            record_expert_counts: self.record_expert_counts.clone(),
            expert_counts: self.expert_counts.clone(),
            timeout: self.distributed_timeout_seconds,
        }
    }
}
