//! What a worker and a router answer alike.

use std::sync::Arc;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::json;

use super::{Gate, guard, page};
use crate::ApiError;

pub(super) fn complete(routes: Router, gate: Arc<Gate>) -> Router {
    routes
        .route("/", get(async || page::page()))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/v1/load_lora_adapter", unsupported("LoRA adapters"))
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("There is no route {}.", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}.", uri.path()))
        })
        .layer(from_fn_with_state(gate, guard::guard))
}

pub(super) fn unsupported<S: Clone + Send + Sync + 'static>(what: &'static str) -> MethodRouter<S> {
    post(move || async move { ApiError::bad_request(format!("{what} are not supported.")) })
}

pub fn event_stream(events: Body) -> Response {
    let headers = [(CONTENT_TYPE, "text/event-stream; charset=utf-8"), (CACHE_CONTROL, "no-cache")];
    // Otherwise nginx holds the events back.
    (headers, [("x-accel-buffering", "no")], events).into_response()
}
