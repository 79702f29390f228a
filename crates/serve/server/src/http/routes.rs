//! A worker's routes: which path leads where.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use flowrig_engine::{Engine, Stopped};
use futures_util::Stream;
use prometheus_client::encoding::prometheus_text;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::body::{MAX_BODY_BYTES, Rest};
use super::common::{event_stream, unsupported};
use super::{Bodies, Options, Work, listen};
use crate::api::{Relayed, tokenize};
use crate::cluster::{self, CARD_HEADER, Card, Handover, Origin, PREFILL_ROUTE, RELAY_HEADER, Split};
use crate::fields::Fields;
use crate::output::unix_time;
use crate::{ApiError, Caller, Lineage, Route, ServedModel, Service};

type Shared = State<Arc<Server>>;
type TextRoute = fn(&ServedModel, &Fields) -> tokenize::Answer;

struct Server {
    service: Arc<Service>,
    split: Option<Arc<Split>>,
    bodies: Bodies,
    started: u64,
    card: HeaderValue,
    /// The same as in the card.
    model_digest: u64,
}

impl Work for Engine {
    fn failure(&self) -> impl Future<Output = Stopped> {
        self.stopped()
    }

    fn stop(&self) {
        Engine::stop(self);
    }
}

/// As [`listen`], with the routes of a model.
pub async fn serve(
    listener: TcpListener,
    service: Arc<Service>,
    split: Option<Split>,
    options: Options,
    signals: impl Stream<Item = ()> + Unpin,
) -> Result<(), Stopped> {
    let card = Card::new(&service.model, split.as_ref());
    let model_digest = card.model_digest;
    let card = json!(card).to_string().try_into().expect("it is plain text");
    let (split, bodies) = (split.map(Arc::new), Bodies::default());
    let server = Server { service: Arc::clone(&service), split, bodies, started: unix_time(), card, model_digest };
    listen(listener, router(Arc::new(server)), &service.engine, options, signals).await
}

fn router(server: Arc<Server>) -> Router {
    let health = async |server: Shared| server.service.health().map(|()| [(CARD_HEADER, server.card.clone())]);
    let text = |route: TextRoute| post(move |server, caller, body| answer(route, server, caller, body));
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/ping", get(health).post(health))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", text(tokenize::tokenize))
        .route("/detokenize", text(tokenize::detokenize))
        .route("/v1/messages/count_tokens", text(tokenize::count_tokens))
        .route("/tokenizer_info", get(async |server: Shared| Json(tokenize::info(&server.service.model))))
        .route("/v1/embeddings", unsupported("Embeddings"))
        .route(PREFILL_ROUTE, post(prefill));
    for route in Route::ALL {
        let handler =
            move |server, caller, lineage, headers, body| generate(route, server, caller, lineage, headers, body);
        router = router.route(route.path(), post(handler));
    }
    router.with_state(server)
}

/// When the client leaves, this future or the body is dropped, and the job with it.
async fn generate(
    route: Route,
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    lineage: Option<Extension<Lineage>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    if let Some(len) = headers.get(RELAY_HEADER) {
        return relay(route, &server, caller, len, body).await;
    }
    let body = Rest(server.bodies.read(body).await?, 0);
    server.service.admission.check(caller.client)?;
    let origin = Origin { lineage: lineage.unwrap_or_default().0, ..Origin::default() };
    let reply = route.start(Arc::clone(&server.service), body, caller, origin).await?;
    Ok(if reply.wants_stream {
        event_stream(Body::from_stream(reply.into_events()))
    } else {
        ([(CONTENT_TYPE, "application/json")], reply.into_json().await?).into_response()
    })
}

async fn relay(
    route: Route,
    server: &Server,
    caller: Caller,
    len: &HeaderValue,
    body: Body,
) -> Result<Response, ApiError> {
    let bad_len = || ApiError::bad_request(format!("`{RELAY_HEADER}` must be the length of the body's first part."));
    let len =
        len.to_str().ok().and_then(|len| len.parse().ok()).filter(|&len| len <= MAX_BODY_BYTES).ok_or_else(bad_len)?;
    let body = server.bodies.read_at_most(body, len + MAX_BODY_BYTES).await?;
    server.service.admission.check(caller.client)?;
    let handover = Handover::parse(body.bytes.get(..len).ok_or_else(bad_len)?)?;
    // The router's view may be out of date, since this worker may have started at the address of another model's.
    if handover.model_digest.is_some_and(|digest| digest != server.model_digest) {
        return Err(ApiError::unavailable("The reply was begun by other weights, number formats or settings."));
    }
    let caller = Caller { seed: Some(handover.seed), tenant: caller.tenant.relaying_for(handover.tenant), ..caller };
    let origin = handover.into_origin(server.split.as_ref());
    let reply = route.start(Arc::clone(&server.service), Rest(body, len), caller, origin).await?;
    let frames = Body::from_stream(Relayed::resume(route, reply).await?.into_frames());
    Ok(([(RELAY_HEADER, server.model_digest.to_string())], [("x-accel-buffering", "no")], frames).into_response())
}

async fn prefill(server: Shared, headers: HeaderMap, body: Body) -> Result<Body, ApiError> {
    cluster::export(Arc::clone(&server.service), server.split.clone(), &server.bodies, &headers, body).await
}

async fn answer(
    route: TextRoute,
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    let body = server.bodies.read(body).await?;
    let (service, body_bytes) = (Arc::clone(&server.service), body.bytes.len());
    let work = move || Ok(Json(route(&service.model, &Fields::parse(&body.bytes)?)?).into_response());
    server.service.background.read(caller.client, body_bytes, work).await
}

async fn metrics(server: Shared) -> Result<Response, ApiError> {
    let text = server.service.metrics.render(server.service.engine.status()?.load);
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response())
}

fn card(server: &Server, name: &str) -> Value {
    let model = &server.service.model;
    json!({
        "id": name,
        "object": "model",
        "created": server.started,
        "owned_by": "flowrig",
        "root": model.root,
        "parent": null,
        "max_model_len": model.limits.max_model_len,
    })
}

async fn models(server: Shared) -> Json<Value> {
    let cards = server.service.model.names.iter().map(|name| card(&server, name));
    Json(json!({"object": "list", "data": Value::from_iter(cards)}))
}

async fn model(server: Shared, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    server.service.model.check_name(&name)?;
    Ok(Json(card(&server, &name)))
}
