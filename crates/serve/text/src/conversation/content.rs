//! Reads and edits a chat message's content, which is either a string or a list of text parts.

use std::borrow::Cow;

use serde_json::{Value, json};

/// The forms in which a template reads content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContentFormat {
    String,
    Parts,
    /// The template reads only the first part of a list.
    OnePart,
    /// The template reads both strings and lists, so each message keeps the form that the caller chose.
    Either,
}

impl ContentFormat {
    pub(super) fn apply(self, message: &mut Value) {
        if matches!(self, Self::String | Self::OnePart) && !message["content"].is_string() {
            message["content"] = text(message).into();
        }
        if matches!(self, Self::Parts | Self::OnePart) && message["content"].is_string() {
            let mut part = json!({"type": "text"});
            part["text"] = message["content"].take();
            message["content"] = vec![part].into();
        }
    }
}

/// Returns the text of a message, with a line break between its parts.
pub fn text(message: &Value) -> Cow<'_, str> {
    match &message["content"] {
        Value::Array(parts) => Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str())).join("\n").into(),
        content => content.as_str().unwrap_or_default().into(),
    }
}

/// Appends `gap` and `more` to a message's last part, so that the tokens of the text before it stay as they were.
pub(super) fn append(message: &mut Value, gap: &str, more: &str) {
    match &mut message["content"] {
        Value::Array(parts) if !parts.is_empty() => {
            extend(&mut parts.last_mut().expect("it has one")["text"], gap, more)
        }
        content => extend(content, gap, more),
    }
}

pub(super) fn prepend(message: &mut Value, start: &str, gap: &str) {
    let first = match &mut message["content"] {
        Value::Array(parts) if !parts.is_empty() => &mut parts[0]["text"],
        content => content,
    };
    let rest = std::mem::replace(first, start.into());
    extend(first, gap, rest.as_str().unwrap_or_default());
}

/// Appends `gap` and `more` to a string. The gap is left out beside an empty text, and a non-string counts as empty.
pub(super) fn extend(value: &mut Value, gap: &str, more: &str) {
    match value {
        Value::String(_) if more.is_empty() => {}
        Value::String(text) if !text.is_empty() => text.extend([gap, more]),
        _ => *value = more.into(),
    }
}
