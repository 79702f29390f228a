//! `flowrig serve` loads a model and answers HTTP requests until it is told to stop.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flowrig_protocol::cluster;
use flowrig_runtime::{Launch, LaunchOptions, ModelSettings};
use flowrig_server::{Chat, ServedModel, ServiceOptions, Split, SplitOptions};
use futures_util::{Stream, StreamExt, stream};
use serde_json::json;
use tracing::{info, warn};

use super::listen::{MAX_QUEUED_BYTES, Port, stop_signals};
use super::spawn::{self, Plan, workers};
use crate::cli::{Policy, Role, ServeOptions};

const RANK_POLL: Duration = Duration::from_millis(200);
const NEEDS_SECRET: &str =
    "--role needs --cluster-secret, or FLOWRIG_CLUSTER_SECRET, the same on all workers and routers";

pub fn run(options: &ServeOptions, launch: &mut Launch) -> Result<()> {
    // These mistakes are refused before the ranks meet or anything is downloaded.
    options.listen.keys()?;
    if options.role.is_some() {
        options.listen.secret()?.context(NEEDS_SECRET)?;
    }
    let mut settings = options.model.settings();
    settings.ranks.worker = workers::own_share();
    if settings.ranks.data_parallel_size > 1 {
        ensure!(
            options.role.is_none(),
            "--role does not work with --data-parallel-size; start each worker by itself, behind `flowrig route`"
        );
        ensure!(
            settings.ranks.record_expert_counts.is_none(),
            "--record-expert-counts does not work with --data-parallel-size, whose workers would all write one file"
        );
        ensure!(
            !options.listen.tls.requires_certificates() || !options.listen.keys()?.is_empty(),
            "--ssl-cert-reqs 2 with --data-parallel-size needs --api-key, since the workers' ports on loopback ask for \
             no certificate"
        );
    }
    if options.dry_run {
        return super::dry_run::run(options, settings);
    }
    if spawn::is_needed(&settings)? {
        return serve_in_children(options);
    }
    let ranks =
        LaunchOptions { step_timeout: options.step_timeout, drains: true, transfers_kv: options.role.is_some() };
    launch.run(&settings, ranks, |launch| serve(options, &settings, launch))
}

fn serve_in_children(options: &ServeOptions) -> Result<()> {
    let port = Port::bind(&options.listen)?;
    let plan = Plan::new(&options.model)?;
    if plan.workers > 1 {
        return workers::serve(&plan, &options.listen, port);
    }
    // Rank 0 takes the port, which is now known to be free.
    drop(port);
    spawn::ranks::serve(&plan)
}

fn serve(options: &ServeOptions, settings: &ModelSettings, launch: &Launch) -> Result<()> {
    let port = Port::bind(&options.listen)?;
    let service = ServiceOptions {
        max_queued: options.listen.max_num_queued_reqs,
        max_queued_bytes: MAX_QUEUED_BYTES,
        compilers: super::compilers_per_key(),
        honours_priority: options.scheduling_policy == Policy::Priority,
        step_timeout: options.step_timeout,
        ..ServiceOptions::default()
    };
    options.model.check()?;
    let (loader, files) = flowrig_runtime::open(settings, Some(launch))?;
    let (service, split) = flowrig_runtime::start_service(loader, files, Some(launch), service, |loader, files| {
        options.role.map(|role| split(role, options, loader.kv_terms(files)?)).transpose()
    })?;
    match &service.model.pooler {
        Some(pooler) => info!("this model {}", pooler.summary()),
        None => log_chat_formats(&service.model),
    }
    let runtime = super::network_runtime()?;
    let result = runtime.block_on(async {
        let signals = with_signals_of_ranks(stop_signals()?, launch);
        let (listener, http) = port.listen()?;
        Ok(flowrig_server::serve(listener, service, split, http, signals).await?)
    });
    runtime.shutdown_background();
    result
}

fn split(role: Role, options: &ServeOptions, kv_terms: Vec<(String, String)>) -> Result<Split> {
    let options = SplitOptions {
        role: match role {
            Role::Prefill => cluster::Role::Prefill,
            Role::Decode => cluster::Role::Decode,
        },
        secret: options.listen.secret()?.context(NEEDS_SECRET)?,
        kv_terms,
        min_tokens: options.split_min_tokens,
        timeout: options.kv_transfer_timeout,
        tls: options.listen.tls.load()?,
    };
    Split::new(options).map_err(anyhow::Error::msg)
}

fn log_chat_formats(model: &ServedModel) {
    if let Err(error) = Chat::of(vec![json!({"role": "user", "content": "Hi"})]).into_job(model) {
        warn!("a plain chat request fails: {}", error.to_string().escape_debug());
    }
    if let Ok(dialect) = &model.dialect {
        let note =
            if dialect.shows_tools() { "" } else { " (described in the prompt, since the template has no tools)" };
        let thoughts = dialect.reasoning_format.map_or("none", |format| format.open);
        info!("tool calls: {:?}{note}, thoughts: {thoughts}", dialect.tool_format);
    }
}

/// Adds other ranks' stop signals to this process's `own`, so that any of them starts the graceful shutdown. A launcher
/// passes one signal to all ranks, so another rank's never counts as the second signal, which would cut that short.
fn with_signals_of_ranks(mut own: impl Stream<Item = ()> + Unpin, launch: &Launch) -> impl Stream<Item = ()> + Unpin {
    let first = async move {
        while !launch.is_asked_to_stop() && tokio::time::timeout(RANK_POLL, own.next()).await.is_err() {}
        stream::iter([()]).chain(own)
    };
    Box::pin(stream::once(first).flatten())
}
