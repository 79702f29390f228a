//! Adds the routes that routers and workers share, serves them, and drains the connections at the end.

use std::sync::Arc;
use std::time::Duration;

use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{Stream, StreamExt};
use hyper_util::server::graceful::GracefulShutdown;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{info, warn};

use super::connections::{Endpoint, FAREWELL_TIMEOUT};
use super::guard::{Gate, guard};
use super::{Cors, Keys, RootPath, Sites, page, stored};
use crate::ApiError;
use crate::tls::Tls;

pub struct Options {
    pub keys: Keys,
    pub sites: Sites,
    pub cors: Option<Cors>,
    pub tls: Tls,
    pub root_path: RootPath,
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
    let Options { keys, sites, cors, tls, root_path, response_store_bytes, drain_timeout } = options;
    let gate = Arc::new(Gate { keys, sites, has_tls: tls.acceptor.is_some(), is_draining: watch::Sender::new(false) });
    let mut router = with_common_routes(stored::with_store(routes, response_store_bytes))
        .layer(from_fn_with_state(Arc::clone(&gate), guard));
    if let Some(cors) = cors {
        router = router.layer(cors.0);
    }
    let is_draining = gate.is_draining.subscribe();
    let endpoint = Arc::new(Endpoint { routes: router, root_path, tls: tls.acceptor, is_draining });
    let connections = GracefulShutdown::new();
    tokio::select! {
        () = endpoint.accept(&listener, &connections) => {}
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
        () = endpoint.accept(&listener, &late) => Ok(()),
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
