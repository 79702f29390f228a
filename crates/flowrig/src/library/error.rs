//! The library's one error type.

use std::fmt;

use flowrig_server::ApiError;

/// Says what is wrong, and what to do about it.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model or a flag is wrong, or the machine cannot run it.
    Load,
    /// The request is wrong or too long. Others are not affected.
    Request,
    /// The engine has failed, or the model's output is not finite.
    Engine,
}

impl Error {
    /// Returns the kind of error. Match on this and not on the message, which may change between releases.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(super) fn loading(cause: impl fmt::Display) -> Self {
        Self { kind: ErrorKind::Load, message: format!("{cause:#}") }
    }

    pub(super) fn generating(cause: ApiError) -> Self {
        let kind = if cause.status.is_client_error() { ErrorKind::Request } else { ErrorKind::Engine };
        Self { kind, message: cause.to_string() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
