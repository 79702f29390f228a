//! A worker's HTTP routes.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use flowrig_engine::Stopped;
use flowrig_protocol::body::{Bodies, MAX_BODY_BYTES};
use flowrig_protocol::cluster::{
    CARD_HEADER, HANDOVER_ROUTE, Handover, PICTURES_HEADER, PREFILL_ROUTE, RECEIPT_HEADER, RELAY_HEADER,
};
use flowrig_protocol::events::{UNBUFFERED, event_stream};
use flowrig_protocol::http::{Options, REQUEST_ID, Work, listen};
use flowrig_protocol::{ApiError, Caller, Fields, Lineage, PoolingRoute, Route, unix_time};
use futures_util::Stream;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::api::relayed::RelayedReply;
use crate::api::reply::Reply;
use crate::api::tokenize;
use crate::card::card;
use crate::job::Origin;
use crate::receipts::Receipts;
use crate::split::export::export;
use crate::split::import::PrefillPeer;
use crate::{ServedModel, Service, Split, pooling};

type Shared = State<Arc<Server>>;
type TokenizerRoute = fn(&ServedModel, &Fields) -> tokenize::Answer;

struct Server {
    service: Arc<Service>,
    split: Option<Arc<Split>>,
    bodies: Bodies,
    receipts: Receipts,
    started: u64,
    /// This is the worker's card as JSON.
    card: HeaderValue,
    model_digest: u64,
}

impl Work for Service {
    type Failure = Stopped;

    fn failure(&self) -> impl Future<Output = Stopped> {
        self.engine.stopped()
    }

    fn stop(&self) {
        self.engine.stop();
    }
}

/// Serves the model until its engine fails or `signals` yields, and then lets the requests in progress end.
pub async fn serve(
    listener: TcpListener,
    service: Arc<Service>,
    split: Option<Split>,
    options: Options,
    signals: impl Stream<Item = ()> + Unpin,
) -> Result<(), Stopped> {
    let card = card(&service.model, split.as_ref());
    let server = Server {
        service: Arc::clone(&service),
        split: split.map(Arc::new),
        bodies: Bodies::default(),
        receipts: Receipts::default(),
        started: unix_time(),
        card: json!(card).to_string().try_into().expect("it is plain text"),
        model_digest: card.model_digest,
    };
    listen(listener, router(Arc::new(server)), &*service, options, signals).await
}

fn router(server: Arc<Server>) -> Router {
    let health = async |server: Shared| server.service.health().map(|()| [(CARD_HEADER, server.card.clone())]);
    let tokenizer_route =
        |route: TokenizerRoute| post(move |server, caller, body| answer_from_tokenizer(route, server, caller, body));
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/ping", get(health).post(health))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", tokenizer_route(tokenize::tokenize))
        .route("/detokenize", tokenizer_route(tokenize::detokenize))
        .route("/v1/messages/count_tokens", tokenizer_route(tokenize::count_tokens))
        .route("/tokenizer_info", get(async |server: Shared| Json(tokenize::info(&server.service.model))))
        .route(HANDOVER_ROUTE, post(handed_over))
        .route(PREFILL_ROUTE, post(prefill));
    for route in Route::ALL {
        let handler =
            move |server, caller, lineage, headers, body| generate(route, server, caller, lineage, headers, body);
        router = router.route(route.path(), post(handler));
    }
    for (path, route) in PoolingRoute::PATHS {
        router = router.route(path, post(move |server, caller, body| pool(route, server, caller, body)));
    }
    router.with_state(server)
}

async fn pool(
    route: PoolingRoute,
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    let body = server.bodies.read(body).await?;
    server.service.admission.check(caller.client)?;
    let reply = pooling::answer(route, Arc::clone(&server.service), body, caller).await?;
    Ok(([(CONTENT_TYPE, "application/json")], reply).into_response())
}

/// Answers a route that generates. When the client leaves, this future or the response's body is dropped, which cancels
/// the job.
async fn generate(
    route: Route,
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    lineage: Option<Extension<Lineage>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    if let Some(len) = headers.get(RELAY_HEADER) {
        return relay(route, &server, caller, len, &headers[REQUEST_ID], body).await;
    }
    let body = server.bodies.read(body).await?;
    server.service.admission.check(caller.client)?;
    let origin = Origin { lineage: lineage.unwrap_or_default().0, ..Origin::default() };
    let reply = Reply::start(route, Arc::clone(&server.service), body, caller, origin).await?;
    Ok(if reply.wants_stream {
        event_stream(Body::from_stream(reply.into_events()))
    } else {
        ([(CONTENT_TYPE, "application/json")], reply.into_json().await?).into_response()
    })
}

/// Answers a request from a router in frames. The first `len` bytes of the body are the router's [`Handover`].
async fn relay(
    route: Route,
    server: &Server,
    caller: Caller,
    len: &HeaderValue,
    request_id: &HeaderValue,
    body: Body,
) -> Result<Response, ApiError> {
    let bad_len = || ApiError::bad_request(format!("`{RELAY_HEADER}` must be the length of the body's first part."));
    let len =
        len.to_str().ok().and_then(|len| len.parse().ok()).filter(|&len| len <= MAX_BODY_BYTES).ok_or_else(bad_len)?;
    let mut body = server.bodies.read_at_most(body, len + MAX_BODY_BYTES).await?;
    server.service.admission.check(caller.client)?;
    let handover = Handover::parse(body.bytes.get(..len).ok_or_else(bad_len)?)?;
    // The router's view may be out of date, since this worker may have started at the address of another model's.
    if handover.model_digest.is_some_and(|digest| digest != server.model_digest) {
        return Err(ApiError::unavailable("The reply was begun by other weights, number formats or settings."));
    }
    let caller = Caller { seed: Some(handover.seed), tenant: caller.tenant.relaying_for(handover.tenant), ..caller };
    let origin = Origin {
        id_and_created: Some((handover.id, handover.created)),
        marks: handover.marks,
        pictures_digest: handover.pictures_digest,
        prefill_peer: handover
            .prefill
            .and_then(|referral| PrefillPeer::verify(referral, server.split.as_ref()?, request_id)),
        lineage: handover.lineage,
    };
    body.skip(len);
    let mut reply = Reply::start(route, Arc::clone(&server.service), body, caller, origin).await?;
    let pictures = reply.output.job.origin.pictures_digest.map(|digest| [(PICTURES_HEADER, digest.to_string())]);
    let receipt = reply.output.receipt.insert(server.receipts.issue()).number;
    let headers = [(RELAY_HEADER, server.model_digest.to_string()), (RECEIPT_HEADER, format!("{receipt:039}"))];
    let frames = Body::from_stream(RelayedReply::resume(route, reply).await?.into_frames());
    Ok((headers, pictures, UNBUFFERED, frames).into_response())
}

async fn handed_over(server: Shared, headers: HeaderMap) -> Result<(), ApiError> {
    let number = headers.get(RECEIPT_HEADER).and_then(|number| number.to_str().ok()?.parse().ok());
    let missing = || ApiError::bad_request(format!("`{RECEIPT_HEADER}` must be the receipt of a relayed reply."));
    server.receipts.redeem(number.ok_or_else(missing)?);
    Ok(())
}

async fn prefill(server: Shared, headers: HeaderMap, body: Body) -> Result<Body, ApiError> {
    export(Arc::clone(&server.service), server.split.clone(), &server.bodies, &headers, body).await
}

async fn answer_from_tokenizer(
    route: TokenizerRoute,
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    let body = server.bodies.read(body).await?;
    let service = Arc::clone(&server.service);
    let body_bytes = body.bytes.len();
    let work = move || route(&service.model, &Fields::parse(&body.bytes)?);
    let tokenizing = server.service.background.read(caller.client, body_bytes, work).await?;
    let json = Box::<str>::from(tokenizing.finish(&server.service, caller.client).await?);
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}

async fn metrics(server: Shared) -> Result<Response, ApiError> {
    Ok(server.service.metrics.render(server.service.engine.status().map_err(ApiError::unavailable)?))
}

/// Describes the model under one of its names, as `/v1/models` lists it.
fn listing(server: &Server, name: &str) -> Value {
    let model = &server.service.model;
    let mut listing = json!({
        "id": name,
        "object": "model",
        "created": server.started,
        "owned_by": "flowrig",
        "root": model.root,
        "parent": null,
        "max_model_len": model.limits.max_model_len,
        "input_modalities": if model.pictures.is_ok() { &["text", "image"][..] } else { &["text"] },
    });
    if let Some(pooler) = &model.pooler {
        listing["task"] = if pooler.embeds() { "embed" } else { "classify" }.into();
    }
    if let Some(sampling) = model.chat_sampling {
        listing["chat_sampling"] = json!(sampling);
    }
    listing
}

async fn models(server: Shared) -> Json<Value> {
    let listings = server.service.model.names.iter().map(|name| listing(&server, name));
    Json(json!({"object": "list", "data": Value::from_iter(listings)}))
}

async fn model(server: Shared, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    server.service.model.check_name(&name)?;
    Ok(Json(listing(&server, &name)))
}
