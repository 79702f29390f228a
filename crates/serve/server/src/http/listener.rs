//! Accepts connections, and drains them at the end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use flowrig_engine::Stopped;
use futures_util::{Stream, StreamExt};
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Gate, Options, common};

/// For a request's head, and so for an idle connection. It is longer than load balancers keep theirs.
const IDLE_TIMEOUT: Duration = Duration::from_secs(650);
/// For a peer that has vanished or reads nothing.
const PEER_TIMEOUT: Duration = Duration::from_secs(300);
/// For the errors that end the last requests.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);
/// Bounds a request's head, and the events that wait for a slow reader.
const BUFFER_BYTES: usize = 64 << 10;

/// What answers the requests.
pub trait Work {
    /// Never returns while all is well.
    fn failure(&self) -> impl Future<Output = Stopped>;

    /// Ends the requests in progress with an error.
    fn stop(&self);
}

/// Serves until `work` fails or `signals` yields, and then lets the requests in progress end. A second signal cuts
/// them short.
pub async fn listen(
    listener: TcpListener,
    routes: Router,
    work: &impl Work,
    options: Options,
    mut signals: impl Stream<Item = ()> + Unpin,
) -> Result<(), Stopped> {
    let Options { keys, sites, cors, response_store_bytes, drain_timeout } = options;
    let gate = Arc::new(Gate { keys, sites, is_draining: watch::Sender::new(false) });
    let mut router = common::complete(super::stored::with_store(routes, response_store_bytes), Arc::clone(&gate));
    if let Some(cors) = cors {
        router = router.layer(cors.0);
    }
    let connections = GracefulShutdown::new();
    tokio::select! {
        () = accept(&listener, &router, &gate, &connections) => {}
        _ = signals.next() => info!("draining: new requests are refused, and those in progress have {drain_timeout:?}"),
        _ = work.failure() => {}
    }
    gate.is_draining.send_replace(true);
    // Late arrivals, and health checks, get a refusal instead of a reset.
    let (mut drained, late) = (std::pin::pin!(connections.shutdown()), GracefulShutdown::new());
    let result = tokio::select! {
        biased;
        stopped = work.failure() => Err(stopped),
        () = &mut drained => return Ok(()),
        () = accept(&listener, &router, &gate, &late) => Ok(()),
        _ = timeout(drain_timeout, signals.next()) => Ok(()),
    };
    warn!("ending the requests that are still in progress");
    work.stop();
    timeout(FAREWELL_TIMEOUT, drained).await.ok();
    result
}

/// Never returns.
async fn accept(listener: &TcpListener, router: &Router, gate: &Gate, connections: &GracefulShutdown) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER_BYTES);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                // It fails only if the peer has already gone.
                configure(&stream).ok();
                let (routes, has_asked) = (TowerToHyperService::new(router.clone()), Arc::new(AtomicBool::new(false)));
                let is_silent = silent_in_drain(gate.is_draining.subscribe(), Arc::clone(&has_asked));
                let service = service_fn(move |request| {
                    has_asked.store(true, Ordering::Relaxed);
                    routes.call(request)
                });
                let connection = connections.watch(http.serve_connection(TokioIo::new(stream), service));
                tokio::spawn(async {
                    tokio::select! { _ = connection => {}, () = is_silent => {} }
                });
            }
            Err(error) => {
                warn!("a connection could not be accepted: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// A connection that has sent only part of its first request's head would otherwise hold up the drain to its end.
async fn silent_in_drain(mut is_draining: watch::Receiver<bool>, has_asked: Arc<AtomicBool>) {
    drop(is_draining.wait_for(|is_draining| *is_draining).await);
    sleep(FAREWELL_TIMEOUT).await;
    if has_asked.load(Ordering::Relaxed) {
        std::future::pending().await
    }
}

fn configure(stream: &TcpStream) -> std::io::Result<()> {
    // Each token is a small write that should leave at once.
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(PEER_TIMEOUT))?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PEER_TIMEOUT / 5))
}
