//! The routes, and the listener.

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use tokio::net::TcpListener;

use crate::openai::{self, Chat, Completions};
use crate::{ApiError, ServedModel};

/// Room for a million token ids, or several million words.
pub(crate) const MAX_BODY_BYTES: usize = 16 << 20;

pub async fn serve(listener: TcpListener, model: Arc<ServedModel>) -> std::io::Result<()> {
    let routes = Router::new()
        .route("/v1/completions", post(openai::generate::<Completions>))
        .route("/v1/chat/completions", post(openai::generate::<Chat>))
        .route("/v1/models", get(openai::models))
        .route("/v1/embeddings", post(async || ApiError::bad_request("Embeddings are not supported.")))
        .route("/health", get(health))
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("There is no route {}.", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}.", uri.path()))
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(model);
    // Each token is a small write that should leave at once.
    axum::serve(listener.tap_io(|connection| drop(connection.set_nodelay(true))), routes).await
}

async fn health(State(model): State<Arc<ServedModel>>) -> Result<(), ApiError> {
    model.engine.load()?;
    Ok(())
}
