//! `flowrig serve`

use std::io::ErrorKind;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use flowrig_cpu::machine;
use serde_json::{Map, json};
use tokio::net::TcpSocket;
use tracing::{info, warn};

use crate::cli::ServeOptions;
use crate::load::load;

/// Connections that may wait to be accepted. The usual 128 would make a burst of clients retry for seconds.
const BACKLOG: u32 = 4096;
/// The compute threads use every core, so each HTTP thread takes time from them.
const CORES_PER_HTTP_THREAD: usize = 8;

pub fn run(options: &ServeOptions) -> Result<()> {
    let start = Instant::now();
    // Bound before the download, so that a taken port fails at once. Connections are refused until it listens.
    let socket = bind(&options.host, options.port)?;
    let model = Arc::new(load(&options.model)?);
    if let Err(error) = model.chat_prompt(vec![json!({"role": "user", "content": "Hi"})], Map::new(), false) {
        warn!("a plain chat request fails: {}", error.to_string().escape_debug());
    }
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(machine::threads().div_ceil(CORES_PER_HTTP_THREAD))
        .max_blocking_threads(2 * machine::threads())
        .enable_all()
        .build()?;
    let result = runtime.block_on(async {
        let listener = socket.listen(BACKLOG).map_err(|error| cannot_listen(&options.host, options.port, &error))?;
        info!("ready in {:.2} s at http://{}", start.elapsed().as_secs_f64(), listener.local_addr()?);
        tokio::select! {
            result = flowrig_server::serve(listener, Arc::clone(&model)) => Ok(result?),
            stopped = model.engine.stopped() => Err(stopped.into()),
        }
    });
    runtime.shutdown_background();
    result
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
