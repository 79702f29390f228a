//! `flowrig serve`

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flowrig_protocol::cluster;
use flowrig_server::{Chat, ServedModel, ServiceOptions, Split, SplitOptions};
use futures_util::{Stream, StreamExt, stream};
use serde_json::json;
use tracing::{info, warn};

use super::listen::{MAX_QUEUED_BYTES, Port, stop_signals};
use crate::cli::{Policy, Role, ServeOptions};
use crate::load::{Hardware, Launch, SmallFiles, open};

const RANK_POLL: Duration = Duration::from_millis(200);
const NEEDS_SECRET: &str =
    "--role needs --cluster-secret, or FLOWRIG_CLUSTER_SECRET, the same on all workers and routers";

/// What can be refused before ranks meet or anything is downloaded.
pub fn check(options: &ServeOptions) -> Result<()> {
    options.listen.keys()?;
    if options.role.is_some() {
        options.listen.secret()?.context(NEEDS_SECRET)?;
        let ranks = options.model.ranks.count(flowrig_ranks::launched_ranks().unwrap_or(1));
        ensure!(ranks == 1, "--role needs a model in one process; KV cannot move between groups of ranks");
    }
    Ok(())
}

pub fn run(options: &ServeOptions, launch: &Launch) -> Result<()> {
    let port = Port::bind(&options.listen)?;
    let service = ServiceOptions {
        max_queued: options.listen.max_num_queued_reqs,
        max_queued_bytes: MAX_QUEUED_BYTES,
        compilers: super::compilers(),
        honours_priority: options.scheduling_policy == Policy::Priority,
        step_timeout: options.step_timeout,
        ..ServiceOptions::default()
    };
    let (hardware, files) = open(&options.model, Some(launch))?;
    let split = options.role.map(|role| split(role, options, &hardware, &files)).transpose()?;
    let service = files.start(&hardware, &options.model, Some(launch), service)?;
    describe_chat(&service.model);
    let runtime = super::network_runtime()?;
    let result = runtime.block_on(async {
        let signals = with_those_of_ranks(stop_signals()?, launch);
        let (listener, http) = port.listen()?;
        Ok(flowrig_server::serve(listener, service, split, http, signals).await?)
    });
    runtime.shutdown_background();
    result
}

fn split(role: Role, options: &ServeOptions, hardware: &Hardware, files: &SmallFiles) -> Result<Split> {
    let options = SplitOptions {
        role: match role {
            Role::Prefill => cluster::Role::Prefill,
            Role::Decode => cluster::Role::Decode,
        },
        secret: options.listen.secret()?.context(NEEDS_SECRET)?,
        kv_terms: files.kv_terms(hardware, &options.model)?,
        min_tokens: options.split_min_tokens,
        timeout: options.kv_transfer_timeout,
    };
    Split::new(options).map_err(anyhow::Error::msg)
}

fn describe_chat(model: &ServedModel) {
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

/// A launcher passes one signal to all ranks, so those of the others can only be the first.
fn with_those_of_ranks(mut own: impl Stream<Item = ()> + Unpin, launch: &Launch) -> impl Stream<Item = ()> + Unpin {
    let first = async move {
        let is_quiet = || !launch.group.as_ref().is_some_and(|group| group.is_asked_to_stop());
        while is_quiet() && tokio::time::timeout(RANK_POLL, own.next()).await.is_err() {}
        stream::iter([()]).chain(own)
    };
    Box::pin(stream::once(first).flatten())
}
