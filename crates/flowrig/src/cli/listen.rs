//! The flags that a server and a router share.

use std::time::Duration;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use flowrig_server::cluster::Secret;

use crate::sizes::{count_up_to, parse_seconds};

/// Written so that clap takes it as one value.
type List = std::vec::Vec<String>;

#[derive(Args)]
pub struct ListenOptions {
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// Keys, of which a request needs one; keys that wait get equal shares of the server [env: VLLM_API_KEY]
    #[arg(long, value_name = "KEY", num_args = 1.., value_parser = NonEmptyStringValueParser::new())]
    api_key: Vec<String>,
    /// The most requests that run or wait; more get a 503
    #[arg(long, value_name = "N", default_value_t = 16_384, value_parser = count_up_to(1 << 30))]
    pub max_num_queued_reqs: usize,
    /// How long requests in progress may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = parse_seconds)]
    pub shutdown_timeout: Duration,
    /// The sites whose pages may call the server, such as '["https://example.com"]' or '*' [default: none]
    #[arg(long, value_name = "LIST", value_parser = parse_list)]
    pub allowed_origins: Option<List>,
    /// The methods that they may use
    #[arg(long, value_name = "LIST", default_value = "*", value_parser = parse_list)]
    pub allowed_methods: List,
    /// The headers that they may send
    #[arg(long, value_name = "LIST", default_value = "*", value_parser = parse_list)]
    pub allowed_headers: List,
    /// Let them send cookies
    #[arg(long)]
    pub allow_credentials: bool,
    /// The secret that routers and workers share for split serving
    #[arg(long, value_name = "SECRET", env = "FLOWRIG_CLUSTER_SECRET", hide_env_values = true)]
    cluster_secret: Option<String>,
}

impl ListenOptions {
    /// As in vLLM, an empty variable sets no key.
    pub fn keys(&self) -> Vec<String> {
        let variable = std::env::var_os("VLLM_API_KEY").filter(|key| !key.is_empty() && self.api_key.is_empty());
        self.api_key.iter().cloned().chain(variable.map(|key| key.to_string_lossy().into())).collect()
    }

    /// Not checked by clap, whose errors quote the value.
    pub fn secret(&self) -> anyhow::Result<Option<Secret>> {
        let given = self.cluster_secret.as_deref().filter(|text| !text.is_empty());
        given.map(Secret::parse).transpose().map_err(anyhow::Error::msg)
    }
}

/// In JSON, as vLLM wants it, or with commas.
fn parse_list(text: &str) -> Result<List, String> {
    if text.trim_start().starts_with('[') {
        serde_json::from_str(text).map_err(|error| format!("expected a JSON list of strings ({error})"))
    } else {
        Ok(text.split(',').map(|item| item.trim().into()).collect())
    }
}
