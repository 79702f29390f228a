//! A router's settings, and the parsers of the flags that name its workers.

use std::time::Duration;

use flowrig_protocol::admission::Usage;
use flowrig_protocol::cluster::Secret;
use flowrig_protocol::tls::Tls;
use reqwest::Url;

use crate::ServiceName;
use crate::routing::{Policy, SizeRoute, is_pool_name};

pub struct Options {
    /// The URLs are in the form that [`parse_url`] returns.
    pub workers: Vec<Pooled<String>>,
    pub services: Vec<Pooled<ServiceName>>,
    pub size_routes: Vec<SizeRoute>,
    pub policy: Policy,
    /// Workers are sent the key with the same index as the client's key, or else the last one.
    pub worker_keys: Vec<String>,
    pub secret: Option<Secret>,
    pub tls: Tls,
    pub max_queued: Usage,
    /// A request may lose this many workers and still go on.
    pub max_retries: usize,
    /// A worker that does not answer for this long counts as dead. A new request waits as long for any worker.
    pub worker_timeout: Duration,
    /// A request that has lost its worker waits this long for another.
    pub failover_timeout: Duration,
}

impl Options {
    /// Returns the pool of each `--worker`, and then that of each `--service`.
    pub(crate) fn pools(&self) -> impl Iterator<Item = &Option<String>> {
        self.workers.iter().map(|worker| &worker.pool).chain(self.services.iter().map(|service| &service.pool))
    }

    pub(crate) fn check_size_routes(&self) -> Result<(), String> {
        let is_unknown = |name: &&String| self.pools().all(|pool| pool.as_ref() != Some(name));
        for (index, route) in self.size_routes.iter().enumerate() {
            if self.size_routes[..index].iter().any(|other| other.min_tokens == route.min_tokens) {
                return Err(format!("two of --size-route start at {}; list both pools in one", route.min_tokens));
            }
            if let Some(name) = route.pools.iter().map(|(name, _)| name).find(is_unknown) {
                let remedy = format!("give it some with --worker {name}=URL");
                return Err(format!("--size-route {route} names no pool of workers; {remedy}"));
            }
        }
        Ok(())
    }
}

/// A worker's URL or a Service's name, with the pool that it belongs to. A flag writes it as `[POOL=]ADDRESS`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pooled<Address> {
    pub pool: Option<String>,
    pub address: Address,
}

impl<Address> Pooled<Address> {
    pub fn parse<Error>(text: &str, address: impl FnOnce(&str) -> Result<Address, Error>) -> Result<Self, Error> {
        let (pool, rest) = text.split_once('=').filter(|(pool, _)| is_pool_name(pool)).unzip();
        Ok(Self { pool: pool.map(String::from), address: address(rest.unwrap_or(text))? })
    }
}

/// Returns a worker's URL without a final `/` or `/v1`, so that routers which spell it differently hash it alike.
pub fn parse_url(text: &str) -> Result<String, &'static str> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.filter(|url| url.query().is_none() && url.fragment().is_none());
    let url = url.ok_or("expected a URL such as http://localhost:8001")?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("a worker's URL is logged, so pass its key with --worker-api-key");
    }
    Ok(url.as_str().trim_end_matches('/').trim_end_matches("/v1").into())
}
