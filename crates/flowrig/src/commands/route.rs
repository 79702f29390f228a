//! `flowrig route` passes requests on to a fleet of workers.

use anyhow::Result;
use flowrig_protocol::admission::Usage;
use flowrig_router::{Options, Router};
use tracing::warn;

use super::listen::{MAX_QUEUED_BYTES, Port, stop_signals};
use crate::cli::{ListenOptions, RouteOptions};

pub fn run(options: &RouteOptions) -> Result<()> {
    let listen = &options.listen;
    let port = Port::bind(listen)?;
    let routing = routing(options, listen)?;
    let runtime = super::runtime_with(flowrig_cpu::machine::threads())?;
    let result = runtime.block_on(async {
        let router = Router::start(routing).await.map_err(anyhow::Error::msg)?;
        if router.open_workers() == 0 {
            warn!("no worker is up yet");
        }
        let signals = stop_signals()?;
        let (listener, http) = port.listen()?;
        flowrig_router::serve(listener, router, http, signals).await;
        Ok(())
    });
    runtime.shutdown_background();
    result
}

/// Returns the settings of a router that has the keys and the limits of `listen`.
pub fn routing(options: &RouteOptions, listen: &ListenOptions) -> Result<Options> {
    let worker_key = options.worker_api_key.clone().filter(|key| !key.is_empty());
    Ok(Options {
        workers: options.worker.clone(),
        services: options.service.clone(),
        size_routes: options.size_route.clone(),
        policy: options.policy.with_target(options.target_ttft_ms),
        worker_keys: worker_key.map_or_else(|| listen.keys(), |key| Ok(vec![key]))?,
        secret: listen.secret()?,
        tls: listen.tls.load()?,
        max_queued: Usage { choices: listen.max_num_queued_reqs, bytes: MAX_QUEUED_BYTES },
        max_retries: options.max_retries.into(),
        worker_timeout: options.worker_timeout,
        failover_timeout: options.failover_timeout,
    })
}
