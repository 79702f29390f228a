//! The port of a server or a router, and the signals that stop it.

use std::io::ErrorKind;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Instant;

use anyhow::{Result, anyhow};
use flowrig_protocol::http::{self, Cors, Keys, RootPath, Sites};
use flowrig_protocol::tls::Tls;
use futures_util::{Stream, stream};
use tokio::net::{TcpListener, TcpSocket};
use tracing::{info, warn};

use super::spawn::{self, workers};
use crate::cli::ListenOptions;

/// So many connections may wait to be accepted. The usual 128 would make a burst of clients retry for seconds.
const BACKLOG: u32 = 4096;
/// The requests that run or wait may hold this much memory together.
pub const MAX_QUEUED_BYTES: usize = 2 << 30;

/// A port that is bound but refuses connections until [`Port::listen`]. It is bound before anything slow, so that a
/// port that is in use fails at once.
pub struct Port<'a> {
    options: &'a ListenOptions,
    socket: TcpSocket,
    keys: Vec<String>,
    sites: Sites,
    cors: Option<Cors>,
    tls: Tls,
    root_path: RootPath,
    start: Instant,
}

/// Returns the rules for the sites that may call the server.
pub fn site_rules(options: &ListenOptions) -> Result<(Sites, Option<Cors>)> {
    let cors = |origins: &Vec<_>| {
        Cors::new(origins, &options.allowed_methods, &options.allowed_headers, options.allow_credentials)
    };
    let cors = options.allowed_origins.as_ref().map(cors).transpose().map_err(anyhow::Error::msg)?;
    let origins = options.allowed_origins.as_deref().unwrap_or_default();
    let hosts = options.allowed_hosts.as_deref().unwrap_or_default();
    let sites = Sites::new(origins, hosts).map_err(anyhow::Error::msg)?;
    Ok((sites, cors))
}

impl<'a> Port<'a> {
    pub fn bind(options: &'a ListenOptions) -> Result<Self> {
        let start = Instant::now();
        let socket = bind(&options.host, options.port)?;
        let (sites, cors) = site_rules(options)?;
        // Only the router in front of a worker of --data-parallel-size faces the user's clients.
        let (tls, root_path) = match workers::own_share() {
            Some(_) => Default::default(),
            None => (options.tls.load()?, options.root_path.clone().unwrap_or_default()),
        };
        Ok(Self { options, socket, keys: options.keys()?, sites, cors, tls, root_path, start })
    }

    /// Starts to accept connections, and logs that the server is ready.
    pub fn listen(self) -> Result<(TcpListener, http::Options)> {
        let Self { options, socket, keys, mut sites, cors, tls, root_path, start } = self;
        let listener = socket.listen(BACKLOG).map_err(|error| cannot_listen(&options.host, options.port, &error))?;
        let address = listener.local_addr()?;
        let is_loopback = address.ip().to_canonical().is_loopback();
        // Checking `Host` keeps web pages away from a local server without a key. A key does that by itself, and a
        // server on the network cannot know the names that lead to it.
        sites.allow_host(if keys.is_empty() && is_loopback { &options.host } else { "*" });
        if keys.is_empty() && !is_loopback {
            warn!("anyone who can reach this machine can use the model; --api-key limits that");
        }
        spawn::report_ready(address.port());
        // Only the router in front of a worker is ready for the user.
        if workers::own_share().is_none() {
            info!("ready in {:.2} s at {}://{address}", start.elapsed().as_secs_f64(), tls.scheme());
        }
        let keys = Keys::new(&keys, options.share_prefix_cache);
        let response_store_bytes = options.response_store_bytes;
        let drain_timeout = options.shutdown_timeout;
        Ok((listener, http::Options { keys, sites, cors, tls, root_path, response_store_bytes, drain_timeout }))
    }
}

#[cfg(unix)]
pub fn stop_signals() -> Result<impl Stream<Item = ()> + Unpin> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(stream::select(
        stream::poll_fn(move |context| terminate.poll_recv(context)),
        stream::poll_fn(move |context| interrupt.poll_recv(context)),
    ))
}

#[cfg(windows)]
pub fn stop_signals() -> Result<impl Stream<Item = ()> + Unpin> {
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
