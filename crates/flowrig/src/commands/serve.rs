//! `flowrig serve`

use std::io::ErrorKind;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use flowrig_server::http::{self, Cors, Keys};
use flowrig_server::{Chat, ServedModel, ServiceOptions};
use futures_util::{Stream, StreamExt, stream};
use serde_json::json;
use tokio::net::TcpSocket;
use tracing::{info, warn};

use crate::cli::{Policy, ServeOptions};
use crate::load::{Launch, load};

/// Connections that may wait to be accepted. The usual 128 would make a burst of clients retry for seconds.
const BACKLOG: u32 = 4096;
const MAX_QUEUED_BYTES: usize = 2 << 30;
const RANK_POLL: Duration = Duration::from_millis(200);

pub fn run(options: &ServeOptions, launch: &Launch) -> Result<()> {
    let start = Instant::now();
    // Bound before the download, so that a taken port fails at once. Connections are refused until it listens.
    let socket = bind(&options.host, options.port)?;
    let cors = |origins: &Vec<_>| {
        Cors::new(origins, &options.allowed_methods, &options.allowed_headers, options.allow_credentials)
    };
    let cors = options.allowed_origins.as_ref().map(cors).transpose().map_err(anyhow::Error::msg)?;
    let keys = options.keys();
    let http = http::Options { keys: Keys::new(&keys), cors, drain_timeout: options.shutdown_timeout };
    let service = ServiceOptions {
        max_queued: options.max_num_queued_reqs,
        max_queued_bytes: MAX_QUEUED_BYTES,
        compilers: super::compilers(),
        honours_priority: options.scheduling_policy == Policy::Priority,
        step_timeout: options.step_timeout,
        ..ServiceOptions::default()
    };
    let service = load(&options.model, Some(launch), service)?;
    describe_chat(&service.model);
    let runtime = super::network_runtime()?;
    let result = runtime.block_on(async {
        let listener = socket.listen(BACKLOG).map_err(|error| cannot_listen(&options.host, options.port, &error))?;
        let (signals, address) = (with_those_of_ranks(stop_signals()?, launch), listener.local_addr()?);
        if keys.is_empty() && !address.ip().is_loopback() {
            warn!("anyone who can reach this machine can use the model; --api-key limits that");
        }
        info!("ready in {:.2} s at http://{address}", start.elapsed().as_secs_f64());
        Ok(http::serve(listener, service, http, signals).await?)
    });
    runtime.shutdown_background();
    result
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

#[cfg(unix)]
fn stop_signals() -> Result<impl Stream<Item = ()> + Unpin> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(stream::select(
        stream::poll_fn(move |context| terminate.poll_recv(context)),
        stream::poll_fn(move |context| interrupt.poll_recv(context)),
    ))
}

#[cfg(windows)]
fn stop_signals() -> Result<impl Stream<Item = ()> + Unpin> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(stream::poll_fn(move |context| interrupt.poll_recv(context)))
}

fn bind(host: &str, port: u16) -> Result<TcpSocket> {
    let bind_to = |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address).map(|()| socket)
    };
    // Clients that resolve `localhost` to both kinds of address fall back to IPv4, but not all do the reverse.
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs();
    let address =
        addresses.and_then(|all| all.min_by_key(SocketAddr::is_ipv6).ok_or(ErrorKind::AddrNotAvailable.into()));
    address.and_then(bind_to).map_err(|error| cannot_listen(host, port, &error))
}

fn cannot_listen(host: &str, port: u16, error: &std::io::Error) -> anyhow::Error {
    let flag =
        if matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) { "--port" } else { "--host" };
    anyhow!("cannot listen on {host}:{port}: {error}; choose another {flag}")
}
