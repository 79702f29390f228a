//! Accepts connections, adds the routes that routers and workers share, and drains the connections at the end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{Stream, StreamExt};
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use serde_json::json;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::guard::{Gate, guard};
use super::{Cors, Keys, Sites, page, stored};
use crate::ApiError;

/// A connection is closed if no request's head arrives for this long. Load balancers close their idle connections
/// sooner, so they never reuse one that has just been closed here.
const IDLE_TIMEOUT: Duration = Duration::from_secs(650);
/// A connection is closed if its peer has vanished, or has read nothing, for this long.
const PEER_TIMEOUT: Duration = Duration::from_secs(300);
/// After a stop, the errors that end the last requests have this long to reach their clients.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);
/// This bounds a request's head, and the events that wait for a slow reader.
const BUFFER_BYTES: usize = 64 << 10;

pub struct Options {
    pub keys: Keys,
    pub sites: Sites,
    pub cors: Option<Cors>,
    /// Stored responses may take this much memory. With 0, none is stored.
    pub response_store_bytes: usize,
    /// Requests in progress may go on for this long once the server has been told to stop.
    pub drain_timeout: Duration,
}

/// The part of a worker or a router that answers the requests, as far as the listener must know it.
pub trait Work {
    type Failure;

    /// Resolves only if no request can be answered any more.
    fn failure(&self) -> impl Future<Output = Self::Failure>;

    /// Ends the requests in progress with an error.
    fn stop(&self);
}

/// Serves until `work` fails or `signals` yields, and then lets the requests in progress end. A second signal cuts
/// them short.
pub async fn listen<W: Work>(
    listener: TcpListener,
    routes: Router,
    work: &W,
    options: Options,
    mut signals: impl Stream<Item = ()> + Unpin,
) -> Result<(), W::Failure> {
    let Options { keys, sites, cors, response_store_bytes, drain_timeout } = options;
    let gate = Arc::new(Gate { keys, sites, is_draining: watch::Sender::new(false) });
    let mut router = with_common_routes(stored::with_store(routes, response_store_bytes))
        .layer(from_fn_with_state(Arc::clone(&gate), guard));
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
    let late = GracefulShutdown::new();
    let mut drained = std::pin::pin!(connections.shutdown());
    let result = tokio::select! {
        biased;
        failure = work.failure() => Err(failure),
        () = &mut drained => return Ok(()),
        () = accept(&listener, &router, &gate, &late) => Ok(()),
        _ = timeout(drain_timeout, signals.next()) => Ok(()),
    };
    warn!("ending the requests that are still in progress");
    work.stop();
    timeout(FAREWELL_TIMEOUT, drained).await.ok();
    result
}

fn with_common_routes(routes: Router) -> Router {
    routes
        .route("/", get(async || page::page()))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/v1/load_lora_adapter", post(async || ApiError::bad_request("LoRA adapters are not supported.")))
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("There is no route {}.", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}.", uri.path()))
        })
}

/// Serves each new connection in a task of its own. It never returns.
async fn accept(listener: &TcpListener, router: &Router, gate: &Gate, connections: &GracefulShutdown) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER_BYTES);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                // Setting the options fails only if the peer has already gone.
                configure(&stream).ok();
                let routes = TowerToHyperService::new(router.clone());
                let has_asked = Arc::new(AtomicBool::new(false));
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

/// Resolves if a drain has begun and the connection has not sent one whole request head. Such a connection would
/// otherwise hold up the drain to its end.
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
