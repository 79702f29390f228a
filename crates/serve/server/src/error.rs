//! What a client is told when its request fails.

use std::fmt::{self, Display, Write};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use flowrig_engine::{Failure, Stopped};
use flowrig_scheduler::Refusal;
use serde_json::{Value, json};

/// Messages may quote the request, which may be huge.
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
    pub(crate) field: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: clipped(message), field: None }
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// `problem` continues a sentence that begins with the field's name.
    pub fn bad_field(field: &'static str, problem: impl Display) -> Self {
        Self { field: Some(field), ..Self::bad_request(format_args!("`{field}` {problem}.")) }
    }

    pub(crate) fn bad_marks() -> Self {
        Self::bad_request("The reply to be continued does not fit this request.")
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// The same request may succeed later, or at another server.
    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub(crate) fn body(&self) -> Value {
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

    pub(crate) fn anthropic_body(&self) -> Value {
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

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let field = matches!(refusal, Refusal::EmptyPrompt | Refusal::UnknownToken { .. }).then_some("prompt");
        Self { field, ..Self::bad_request(refusal) }
    }
}

impl From<Stopped> for ApiError {
    fn from(stopped: Stopped) -> Self {
        Self::unavailable(stopped)
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Stopped(stopped) => stopped.into(),
            Failure::Guide(reason) => {
                Self::bad_request(format!("The output's grammar could not be followed: {reason}."))
            }
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        // The error itself goes along for the log, and for APIs that write it differently.
        (self.status, Extension(self.clone()), Json(self.body())).into_response()
    }
}
