//! The flags of `flowrig serve`.

use std::time::Duration;

use clap::{Args, ValueEnum};

use super::listen::ListenOptions;
use super::model::ModelOptions;
use super::values::{count_up_to, parse_seconds, parse_timeout};

#[derive(Args)]
pub struct ServeOptions {
    #[command(flatten)]
    pub listen: ListenOptions,
    /// Whether a request's `priority` counts
    #[arg(long, value_name = "POLICY", default_value = "priority")]
    pub scheduling_policy: Policy,
    /// /health fails while a step takes longer than this
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = parse_seconds)]
    pub step_timeout: Duration,
    /// This worker's part in split serving behind `flowrig route`; it needs --cluster-secret
    #[arg(long)]
    pub role: Option<Role>,
    /// A decode worker computes a prompt itself if fewer of its tokens than this are uncached
    #[arg(long, value_name = "TOKENS", default_value_t = 128, value_parser = count_up_to(1 << 30))]
    pub split_min_tokens: usize,
    /// A transfer of KV is given up when its other end is silent for this long
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = parse_timeout)]
    pub kv_transfer_timeout: Duration,
    /// Check the flags, the config and the memory, without downloading or loading weights, and exit
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub model: ModelOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Policy {
    /// Lower numbers first, then older requests
    Priority,
    /// Older requests first
    Fcfs,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    /// It computes long prompts for decode workers
    Prefill,
    /// It generates, and takes the KV of long prompts from a prefill worker
    Decode,
}
