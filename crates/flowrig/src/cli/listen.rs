//! The flags that a server and a router share.

use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use flowrig_protocol::cluster::Secret;
use flowrig_protocol::http::RootPath;

use super::tls::TlsOptions;
use super::values::{count_up_to, parse_seconds, parse_size};

/// clap would treat a field of type `Vec` as a repeated flag, but here one value holds the whole list.
type List = std::vec::Vec<String>;

#[derive(Args)]
pub struct ListenOptions {
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// The prefix under which a proxy publishes the server, such as /llm; routes answer with it and without it
    #[arg(long, value_name = "PATH")]
    pub root_path: Option<RootPath>,
    #[command(flatten)]
    pub tls: TlsOptions,
    /// Keys, of which a request needs one; keys that wait get equal shares of the server [env: VLLM_API_KEY]
    #[arg(long, value_name = "KEY", num_args = 1..)]
    api_key: Vec<String>,
    /// Let all keys use one prefix cache; a key can then find out whether another has sent a certain prompt
    #[arg(long)]
    pub share_prefix_cache: bool,
    /// The most requests that run or wait; more get a 503
    #[arg(long, value_name = "N", default_value_t = 16_384, value_parser = count_up_to(1 << 30))]
    pub max_num_queued_reqs: usize,
    /// The memory for stored responses, which `previous_response_id` and `item_reference` need; 0 stores none
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = parse_size_or_zero)]
    pub response_store_bytes: usize,
    /// How long requests in progress may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = parse_seconds)]
    pub shutdown_timeout: Duration,
    /// More names in `Host` that a server on loopback without a key answers to, such as a proxy's, or '*'
    #[arg(long, value_name = "LIST", value_parser = parse_list)]
    pub allowed_hosts: Option<List>,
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

fn parse_size_or_zero(text: &str) -> Result<usize, String> {
    if text == "0" { Ok(0) } else { parse_size(text) }
}

impl ListenOptions {
    /// Returns the API keys. An empty one is an error, since it mostly comes from a secret that was meant to close the
    /// server and is missing.
    pub fn keys(&self) -> anyhow::Result<Vec<String>> {
        let (origin, keys) = match std::env::var_os("VLLM_API_KEY") {
            Some(key) if self.api_key.is_empty() => ("VLLM_API_KEY", vec![key.to_string_lossy().into_owned()]),
            _ => ("--api-key", self.api_key.clone()),
        };
        ensure!(
            keys.iter().all(|key| !key.trim().is_empty()),
            "{origin} is empty; give it a key, or leave it out for a server that needs none"
        );
        Ok(keys)
    }

    /// Returns the cluster secret. clap does not check it, since its errors would quote the value.
    pub fn secret(&self) -> anyhow::Result<Option<Secret>> {
        let given = self.cluster_secret.as_deref().filter(|text| !text.is_empty());
        given.map(Secret::parse).transpose().map_err(anyhow::Error::msg)
    }
}

/// Takes a list in JSON, as vLLM does, or separated by commas.
fn parse_list(text: &str) -> Result<List, String> {
    if text.trim_start().starts_with('[') {
        serde_json::from_str(text).map_err(|error| format!("expected a JSON list of strings ({error})"))
    } else {
        Ok(text.split(',').map(|item| item.trim().into()).collect())
    }
}
