//! The middleware and routes for stored responses. They wrap `/v1/responses` in a worker and in a router alike.

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::{Path, Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use crate::admission::{Admission, Usage};
use crate::body::Bodies;
use crate::cluster::RELAY_HEADER;
use crate::events::is_event_stream;
use crate::responses::history::{Turn, not_stored};
use crate::responses::store::Store;
use crate::{ApiError, Caller, Route, off_thread};

/// The conversations of requests in progress may take this much memory. API keys share it by the rule of [`Admission`].
const MAX_PENDING_BYTES: usize = 1 << 30;

struct Responses {
    store: Store,
    bodies: Bodies,
    pending: Arc<Admission>,
}

type Shared = State<Arc<Responses>>;

pub(super) fn with_store(routes: Router, max_bytes: usize) -> Router {
    let responses = Arc::new(Responses {
        store: Store::new(max_bytes),
        bodies: Bodies::default(),
        pending: Admission::new(Usage { choices: usize::MAX, bytes: MAX_PENDING_BYTES }),
    });
    routes
        .route_layer(from_fn_with_state(Arc::clone(&responses), create))
        .route("/v1/responses/{id}", get(retrieve).delete(delete).with_state(responses))
}

async fn create(
    State(responses): Shared,
    Extension(Caller { client, .. }): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    // A request with this header comes from a router, which has its own store and has already expanded the request.
    let is_relayed = request.headers().contains_key(RELAY_HEADER);
    if request.uri().path() != Route::Responses.path() || request.method() != Method::POST || is_relayed {
        return Ok(next.run(request).await);
    }
    let (mut head, body) = request.into_parts();
    let body = responses.bodies.read(body).await?;
    responses.pending.check(client)?;
    let shared = Arc::clone(&responses);
    let (mut turn, body, permit) = off_thread(move || {
        let (turn, expanded) = Turn::begin(&shared.store, client, &body.bytes)?;
        let body = expanded.map_or_else(|| body.into_bytes(), String::into_bytes);
        let permit = shared.pending.admit(client, Usage { choices: 1, bytes: turn.bytes() })?;
        Ok((turn, body, permit))
    })
    .await?;
    head.headers.remove(CONTENT_LENGTH);
    head.extensions.insert(turn.lineage.clone());
    let response = next.run(Request::from_parts(head, body.into())).await;
    if !turn.lineage.store || response.status() != StatusCode::OK {
        return Ok(response);
    }
    // The response is stored before the client has its end, so the next turn always finds it.
    let (head, body) = response.into_parts();
    if is_event_stream(&head.headers) {
        let events = body.into_data_stream().inspect_ok(move |events| {
            let _held_until_the_end = &permit;
            turn.watch_stream(&responses.store, events);
        });
        return Ok(Response::from_parts(head, Body::from_stream(events)));
    }
    let body = to_bytes(body, usize::MAX).await.map_err(ApiError::internal)?;
    turn.finish(&responses.store, &body);
    Ok(Response::from_parts(head, body.into()))
}

fn not_found(id: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("The response is {}.", not_stored(id)))
}

async fn retrieve(
    responses: Shared,
    caller: Extension<Caller>,
    Path(id): Path<String>,
    uri: Uri,
) -> Result<Response, ApiError> {
    if uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(ApiError::bad_field("stream", "is not supported for a stored response"));
    }
    let body = responses.store.body(caller.client, &id).ok_or_else(|| not_found(&id))?;
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

async fn delete(responses: Shared, caller: Extension<Caller>, Path(id): Path<String>) -> Result<Json<Value>, ApiError> {
    if !responses.store.remove(caller.client, &id) {
        return Err(not_found(&id));
    }
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}
