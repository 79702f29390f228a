//! Which path leads where.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use prometheus_client::encoding::prometheus_text;
use serde_json::{Value, json};

use super::{Server, body, guard, page};
use crate::api::{off_thread, tokenize};
use crate::fields::Fields;
use crate::{ApiError, Caller, Route, ServedModel};

type Shared = State<Arc<Server>>;
type TextRoute = fn(&ServedModel, &Fields) -> Result<Value, ApiError>;

pub(super) fn router(server: Arc<Server>) -> Router {
    let health = async |server: Shared| server.service.health();
    let text = |route: TextRoute| post(move |server, body| answer(route, server, body));
    let unsupported =
        |what: &'static str| post(move || async move { ApiError::bad_request(format!("{what} are not supported.")) });
    let mut router = Router::new()
        .route("/", get(async || page::page()))
        .route("/health", get(health))
        .route("/ping", get(health).post(health))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", text(tokenize::tokenize))
        .route("/detokenize", text(tokenize::detokenize))
        .route("/v1/messages/count_tokens", text(tokenize::count_tokens))
        .route("/tokenizer_info", get(async |server: Shared| Json(tokenize::info(&server.service.model))))
        .route("/v1/embeddings", unsupported("Embeddings"))
        .route("/v1/load_lora_adapter", unsupported("LoRA adapters"));
    for route in Route::ALL {
        router = router.route(route.path(), post(move |server, caller, body| generate(route, server, caller, body)));
    }
    router
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("There is no route {}.", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}.", uri.path()))
        })
        .layer(from_fn_with_state(Arc::clone(&server), guard::guard))
        .with_state(server)
}

/// When the client leaves, this future or the body is dropped, and the job with it.
async fn generate(
    route: Route,
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, ApiError> {
    let body = body::read(body, &server.body_bytes).await?;
    server.service.admission.check(caller.client)?;
    let reply = route.start(Arc::clone(&server.service), body, caller).await?;
    Ok(if reply.wants_stream {
        let headers = [(CONTENT_TYPE, "text/event-stream; charset=utf-8"), (CACHE_CONTROL, "no-cache")];
        // Otherwise nginx holds the events back.
        (headers, [("x-accel-buffering", "no")], Body::from_stream(reply.into_events())).into_response()
    } else {
        ([(CONTENT_TYPE, "application/json")], reply.into_json().await?).into_response()
    })
}

async fn answer(route: TextRoute, State(server): Shared, body: Body) -> Result<Response, ApiError> {
    let body = body::read(body, &server.body_bytes).await?;
    off_thread(move || Ok(Json(route(&server.service.model, &Fields::parse(&body.bytes)?)?).into_response())).await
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
