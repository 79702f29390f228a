//! Typed access to a GGUF file's keys under `tokenizer.ggml`, with errors that name them.

use serde_json::{Map, Value};

pub(super) const PREFIX: &str = "tokenizer.ggml.";
/// The converter copies this key from the `Metaspace` pre-tokenizer of a `tokenizer.json`.
pub(super) const PREPEND_SCHEME: &str = "metaspace.prepend_scheme";

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("`{PREFIX}{key}` must be {expected}; download or convert the file again")]
    Invalid { key: String, expected: &'static str },
    #[error("`{PREFIX}{key}` is {value:.80}, which is not supported; use a model with {supported}")]
    Unsupported { key: String, value: String, supported: String },
}

pub(super) fn invalid(key: &str, expected: &'static str) -> KeyError {
    KeyError::Invalid { key: key.into(), expected }
}

#[derive(Clone, Copy)]
pub(super) struct Keys<'a>(pub &'a Map<String, Value>);

impl<'a> Keys<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(&format!("{PREFIX}{key}"))
    }

    pub fn is_gemma4(self) -> bool {
        ["model", "pre"].iter().any(|key| self.get(key).is_some_and(|name| name == "gemma4"))
    }

    pub fn unsupported(self, key: &str, supported: impl Into<String>) -> KeyError {
        let value = self.get(key).map_or_else(|| "missing".into(), Value::to_string);
        KeyError::Unsupported { key: key.into(), value, supported: supported.into() }
    }

    pub fn flag(self, key: &str, default: bool) -> Result<bool, KeyError> {
        self.get(key).map_or(Some(default), Value::as_bool).ok_or_else(|| invalid(key, "true or false"))
    }

    pub fn list<T>(
        self,
        key: &str,
        expected: &'static str,
        cast: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Vec<T>, KeyError> {
        let list = self.get(key).and_then(Value::as_array);
        list.and_then(|list| list.iter().map(cast).collect()).ok_or_else(|| invalid(key, expected))
    }
}
