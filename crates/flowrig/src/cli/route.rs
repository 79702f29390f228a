//! The flags of `flowrig route`.

use std::time::Duration;

use clap::{ArgGroup, Args, Command, FromArgMatches, ValueEnum};
use flowrig_router::routing::{Policy, SizeRoute};
use flowrig_router::{Pooled, ServiceName, parse_url};

use super::listen::ListenOptions;
use super::values::{parse_milliseconds, parse_seconds, parse_timeout};

#[derive(Args)]
#[command(group = ArgGroup::new("fleet").required(true).multiple(true))]
pub struct RouteOptions {
    /// A flowrig server, or any other with OpenAI's API; repeat it for each
    #[arg(long, value_name = "[POOL=]URL", group = "fleet", num_args = 1..)]
    #[arg(value_parser = |text: &str| Pooled::parse(text, parse_url))]
    pub worker: Vec<Pooled<String>>,
    /// A Kubernetes Service whose ready endpoints are workers; PORT defaults to its only one, or that named http
    #[arg(long, value_name = "[POOL=][NAMESPACE/]NAME[:PORT]", group = "fleet")]
    #[arg(value_parser = |text: &str| Pooled::parse(text, str::parse::<ServiceName>))]
    pub service: Vec<Pooled<ServiceName>>,
    /// Prompts from this size up to the next route's go to these pools, in these shares; repeat it for each size
    #[arg(long, value_name = "TOKENS:POOL[=SHARE],...")]
    pub size_route: Vec<SizeRoute>,
    /// How a worker is chosen
    #[arg(long, default_value = "dualmap")]
    pub policy: RoutingPolicy,
    /// A request leaves the worker that has its prefix if its first token would take longer there
    #[arg(long, value_name = "MS", default_value = "5000", value_parser = parse_milliseconds)]
    pub target_ttft_ms: Duration,
    /// How many workers a request may lose and still go on
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub max_retries: u8,
    /// A worker that is silent for this long counts as dead; a new request waits as long for any worker
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = parse_timeout)]
    pub worker_timeout: Duration,
    /// How long a request that has lost its worker waits for another
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = parse_seconds)]
    pub failover_timeout: Duration,
    /// The key that workers are sent [default: the client's own, if the router has keys]
    #[arg(long, value_name = "KEY", env = "FLOWRIG_WORKER_API_KEY", hide_env_values = true)]
    pub worker_api_key: Option<String>,
    #[command(flatten)]
    pub listen: ListenOptions,
}

impl RouteOptions {
    /// Returns the default options of a router in front of these workers, which have the router's own keys.
    pub fn for_workers(urls: impl Iterator<Item = String>) -> Result<Self, clap::Error> {
        let command = Self::augment_args(Command::new("route").no_binary_name(true));
        let matches = command.try_get_matches_from(urls.map(|url| format!("--worker={url}")))?;
        Ok(Self { worker_api_key: None, ..Self::from_arg_matches(&matches)? })
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RoutingPolicy {
    /// The worker that has the prompt's prefix cached, as far as the load allows
    #[value(alias = "dual-map")]
    Dualmap,
    /// Each in turn
    RoundRobin,
    /// The one with the least work
    LeastLoaded,
}

impl RoutingPolicy {
    pub fn with_target(self, first_token_target: Duration) -> Policy {
        match self {
            Self::Dualmap => Policy::DualMap { first_token_target },
            Self::RoundRobin => Policy::RoundRobin,
            Self::LeastLoaded => Policy::LeastLoaded,
        }
    }
}
