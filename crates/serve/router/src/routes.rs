//! A router's HTTP routes: those that it forwards to a worker, and those that it answers itself.

use std::collections::HashSet;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json};
use flowrig_protocol::admission::Usage;
use flowrig_protocol::{ApiError, Caller, Lineage, PoolingRoute, Route, http, off_thread};
use futures_util::Stream;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::exchange::Exchange;
use crate::request::Request;
use crate::{Router, listing};

/// These routes go to a worker too, besides those that generate or pool.
const FORWARDED: [&str; 3] = ["/tokenize", "/detokenize", "/v1/messages/count_tokens"];
/// Reading a smaller body takes less time than handing it to another thread.
const INLINE_BODY_BYTES: usize = 64 << 10;

type Shared = State<Arc<Router>>;

/// Serves until `signals` yields, and then lets the requests in progress end.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    options: http::Options,
    signals: impl Stream<Item = ()> + Unpin,
) {
    let router = Arc::new(router);
    let Ok(()) = http::listen(listener, routes(Arc::clone(&router)), &*router, options, signals).await;
}

fn routes(router: Arc<Router>) -> axum::Router {
    let to_worker = |path| {
        move |router, caller, lineage, method, headers, body| {
            forward(path, router, caller, lineage, method, headers, body)
        }
    };
    let mut routes = axum::Router::new()
        .route("/health", get(health))
        .route("/ping", get(health).post(health))
        .route("/metrics", get(metrics))
        .route("/workers", get(async |router: Shared| Json(listing::workers(&router.fleet))))
        .route("/v1/models", get(async |router: Shared| Json(json!({"object": "list", "data": models(&router)}))))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenizer_info", get(to_worker("/tokenizer_info")));
    let pooling = PoolingRoute::PATHS.map(|(path, _)| path);
    for path in Route::ALL.map(Route::path).into_iter().chain(pooling).chain(FORWARDED) {
        routes = routes.route(path, post(to_worker(path)));
    }
    routes.with_state(router)
}

async fn forward(
    path: &'static str,
    State(router): Shared,
    Extension(caller): Extension<Caller>,
    lineage: Option<Extension<Lineage>>,
    method: Method,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let body = router.bodies.read(body).await?;
    router.admission.check(caller.client)?;
    let is_small = body.bytes.len() <= INLINE_BODY_BYTES;
    let read = move || Request::read(method, path, &headers, body.into_bytes().into(), caller.tenant);
    let mut request = if is_small { read() } else { off_thread(read).await }?;
    request.lineage = lineage.unwrap_or_default().0;
    if let Some(credential) = router.credentials.get(caller.client as usize).or(router.credentials.last()) {
        request.headers.insert(AUTHORIZATION, credential.clone());
    }
    let usage = Usage { choices: request.choices, bytes: request.body.len() };
    let permit = router.admission.admit(caller.client, usage)?;
    Exchange::new(router, request, caller, permit).answer().await
}

fn no_worker() -> ApiError {
    ApiError::unavailable("No worker is up. The router's log gives the cause.")
}

async fn health(router: Shared) -> Result<(), ApiError> {
    (router.open_workers() > 0).then_some(()).ok_or_else(no_worker)
}

async fn metrics(router: Shared) -> Response {
    router.metrics.render(&router.fleet.workers())
}

/// Returns each model once, as the first of its workers lists it.
fn models(router: &Router) -> Vec<Value> {
    let known = router.fleet.known();
    let mut names = HashSet::new();
    known
        .iter()
        .flat_map(|one| &one.profile.models)
        .filter(|model| names.insert(model["id"].as_str()))
        .cloned()
        .collect()
}

async fn model(router: Shared, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    router.fleet.resolve(Some(&name))?;
    models(&router).into_iter().find(|model| model["id"] == name).map(Json).ok_or_else(no_worker)
}
