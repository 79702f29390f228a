//! The error that a client gets when its request fails, in the JSON of OpenAI's and Anthropic's APIs.

use std::fmt::{self, Display, Write};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

/// Error messages are cut to this length, since they may quote a huge request.
const MAX_MESSAGE_BYTES: usize = 1000;

/// Returns the start of `message`, and never formats the rest. An escaped quotation can be six times the body's size.
pub(crate) fn clipped(message: impl Display) -> String {
    struct Start(String);

    impl Write for Start {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let end = text.floor_char_boundary(MAX_MESSAGE_BYTES - self.0.len());
            self.0 += &text[..end];
            if end < text.len() { Err(fmt::Error) } else { Ok(()) }
        }
    }

    let mut start = Start(String::new());
    if write!(start, "{message}").is_err() { start.0 + "…" } else { start.0 }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: StatusCode,
    message: String,
    /// This names the field of the request that is at fault. OpenAI's API calls it `param`.
    pub field: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: clipped(message), field: None }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// Returns a 400 about one field. `problem` continues a sentence that begins with the field's name.
    pub fn bad_field(field: &'static str, problem: impl Display) -> Self {
        Self { field: Some(field), ..Self::bad_request(format_args!("`{field}` {problem}.")) }
    }

    pub fn panicked() -> Self {
        Self::internal("The request ran into an internal error.")
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// Returns a 503, which says that the same request may succeed later, or at another server.
    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn openai_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "AuthenticationError",
            StatusCode::FORBIDDEN => "PermissionDeniedError",
            StatusCode::NOT_FOUND => "NotFoundError",
            StatusCode::SERVICE_UNAVAILABLE => "ServiceUnavailableError",
            status if status.is_client_error() => "BadRequestError",
            _ => "InternalServerError",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.field, "code": self.status.as_u16()}})
    }

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "api_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
    }
}

/// Runs `work` on a thread where it does not hold up the streams of other requests. A panic becomes a 500.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await.map_err(|_| ApiError::panicked())?
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        // The error itself goes along for the log, and for APIs that write it differently.
        (self.status, Extension(self.clone()), Json(self.openai_body())).into_response()
    }
}
