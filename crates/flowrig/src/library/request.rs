//! The library's requests. They are built as the JSON bodies of the HTTP API, so both are checked by the same code.

use base64::prelude::{BASE64_STANDARD, Engine};
use flowrig_server::Route;
use serde_json::{Value, json};

/// One turn of a chat. It is made from a role (`system`, `user` or `assistant`) and a text, which may be empty.
#[derive(Clone, Debug)]
pub struct Message(Value);

impl<R: AsRef<str>, T: AsRef<str>> From<(R, T)> for Message {
    fn from(pair: (R, T)) -> Self {
        Self::from(&pair)
    }
}

impl<R: AsRef<str>, T: AsRef<str>> From<&(R, T)> for Message {
    fn from((role, text): &(R, T)) -> Self {
        Self(json!({"role": role.as_ref(), "content": text.as_ref()}))
    }
}

impl Message {
    /// Adds a picture after what the message has so far. `file` holds a PNG, JPEG, WebP or GIF.
    #[must_use]
    pub fn picture(self, file: impl AsRef<[u8]>) -> Self {
        self.picture_url(format!("data:image/*;base64,{}", BASE64_STANDARD.encode(file)))
    }

    /// Adds a picture by its URL. Any but a `data:` URL needs the flag `allowed-media-domains` or
    /// `allowed-local-media-path`.
    #[must_use]
    pub fn picture_url(self, url: impl Into<String>) -> Self {
        self.with_part(json!({"type": "image_url", "image_url": url.into()}))
    }

    /// Adds a text after what the message has so far, such as a question after a picture.
    #[must_use]
    pub fn text(self, text: impl Into<String>) -> Self {
        self.with_part(text.into().into())
    }

    fn with_part(mut self, part: Value) -> Self {
        match &mut self.0["content"] {
            Value::Array(parts) => parts.push(part),
            empty if *empty == "" => *empty = vec![part].into(),
            text => *text = vec![text.take(), part].into(),
        }
        self
    }
}

/// What to generate. Settings that are left out come from the model's `generation_config.json`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(super) route: Route,
    pub(super) body: Value,
}

impl Request {
    /// A reply to messages, such as `[("user", "Hi")]`.
    pub fn chat(messages: impl IntoIterator<Item = impl Into<Message>>) -> Self {
        let messages = messages.into_iter().map(|message| message.into().0);
        Self { route: Route::Chat, body: json!({"messages": Value::from_iter(messages)}) }
    }

    /// A continuation of a text, of 16 tokens unless [`max_tokens`](Self::max_tokens) says otherwise.
    pub fn completion(prompt: impl Into<String>) -> Self {
        Self { route: Route::Completions, body: json!({"prompt": prompt.into()}) }
    }

    fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.body[field] = value.into();
        self
    }

    /// The most tokens to generate.
    pub fn max_tokens(self, count: usize) -> Self {
        self.with("max_tokens", count)
    }

    /// Sets the sampling temperature. Zero always takes the likeliest token.
    pub fn temperature(self, temperature: f64) -> Self {
        self.with("temperature", number(temperature))
    }

    /// Samples only from the likeliest tokens that together have this probability.
    pub fn top_p(self, probability: f64) -> Self {
        self.with("top_p", number(probability))
    }

    /// Makes the output repeatable.
    pub fn seed(self, seed: u64) -> Self {
        self.with("seed", seed)
    }

    /// Ends the text before the first of these.
    pub fn stop(self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.with("stop", Value::from_iter(strings.into_iter().map(Into::into)))
    }

    /// Holds the text to a JSON schema, given as JSON.
    pub fn json_schema(self, schema: impl Into<String>) -> Self {
        self.with("structured_outputs", json!({"json": schema.into()}))
    }
}

/// Converts a float to JSON. NaN or infinity becomes a string, which is refused, since null would select the default.
fn number(value: f64) -> Value {
    if value.is_finite() { value.into() } else { value.to_string().into() }
}
