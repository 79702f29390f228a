//! The routes that generate text, and how each API reports an error.

use serde_json::{Value, json};

use crate::ApiError;
use crate::events::{DONE, event, named_event};

/// `Messages` is Anthropic's API, and the others are OpenAI's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Completions,
    Chat,
    Responses,
    Messages,
}

impl Route {
    pub const ALL: [Self; 4] = [Self::Completions, Self::Chat, Self::Responses, Self::Messages];

    pub fn path(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
        }
    }

    pub fn from_path(path: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|route| route.path() == path)
    }

    pub fn error_body(self, error: &ApiError) -> Value {
        if self == Self::Messages { error.anthropic_body() } else { error.openai_body() }
    }

    /// Returns the events that end a stream with `error`. They need none of the reply's state, which a router lacks.
    pub fn error_event(self, error: &ApiError) -> String {
        match self {
            Self::Completions | Self::Chat => event(&error.openai_body()) + DONE,
            Self::Messages => named_event(&error.anthropic_body()),
            Self::Responses => named_event(
                &json!({"type": "error", "code": "server_error", "message": error.to_string(), "param": null}),
            ),
        }
    }
}
