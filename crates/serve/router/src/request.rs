//! The little that a router reads of a request. The worker checks the rest.

use std::fmt;

use axum::http::{HeaderMap, Method};
use bytes::Bytes;
use flowrig_protocol::fields::{BILLING_LINE, MAX_CHOICES, PROMPT_FIELDS};
use flowrig_protocol::{ApiError, Fields, Lineage, PoolingRoute, Route, Tenant};
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::routing::{Prompt, PromptHasher};

/// These JSON keys are left out of a prompt's hash, since clients change them from turn to turn and no model sees them.
const UNSEEN_KEYS: [&str; 2] = ["type", "cache_control"];

/// No other header of a client reaches a worker.
const FORWARDED_HEADERS: [&str; 5] =
    ["anthropic-beta", "anthropic-version", "traceparent", "tracestate", "x-request-id"];

pub(crate) struct Request {
    pub method: Method,
    pub path: &'static str,
    /// This is `None` for a request that generates nothing, such as `/tokenize` or `/v1/embeddings`.
    pub route: Option<Route>,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub model: Option<String>,
    pub wants_stream: bool,
    pub choices: usize,
    pub prompt: Prompt,
    pub has_pictures: bool,
    pub tenant: Tenant,
    pub lineage: Lineage,
    /// This is the client's `cache_salt`, combined with the [`Tenant`] that keeps its API key's prefix cache apart.
    salt: String,
}

impl Request {
    /// Reads the fields that routing needs and hashes the prompt, which takes time in proportion to the body.
    pub fn read(
        method: Method,
        path: &'static str,
        given: &HeaderMap,
        body: Bytes,
        tenant: Tenant,
    ) -> Result<Self, ApiError> {
        let route = Route::from_path(path);
        let fields = Fields::parse(if method == Method::POST { &body } else { b"{}" })?;
        let cache_salt = if runs_model(path) { fields.get::<String>("cache_salt")? } else { None };
        let salt = tenant.salt(&cache_salt.unwrap_or_default());
        let mut hasher = PromptHasher::new(&salt);
        for json in PROMPT_FIELDS.into_iter().filter_map(|name| fields.raw(name)).filter(|_| route.is_some()) {
            if json.contains('"') {
                // A field that cannot be read only makes the routing worse. The worker will refuse it.
                TextHasher(&mut hasher, Place::Text).deserialize(&mut serde_json::Deserializer::from_str(json)).ok();
            } else {
                hasher.push_json_tokens(json);
            }
        }
        let headers = given.iter().filter(|(name, _)| FORWARDED_HEADERS.contains(&name.as_str()));
        Ok(Self {
            headers: headers.map(|(name, value)| (name.clone(), value.clone())).collect(),
            model: fields.get::<String>("model")?.filter(|name| !name.is_empty()),
            wants_stream: route.is_some() && fields.flag("stream", false).unwrap_or(false),
            choices: match PoolingRoute::from_path(path) {
                Some(_) => PoolingRoute::count_inputs(&fields),
                None => fields.count("n", 1..=MAX_CHOICES).ok().flatten().unwrap_or(1),
            },
            has_pictures: hasher.has_pictures(),
            prompt: hasher.finish(),
            method,
            path,
            route,
            body,
            tenant,
            lineage: Lineage::default(),
            salt,
        })
    }

    /// Returns the body for a worker that does not speak flowrig's relay protocol, such as vLLM, and for any worker
    /// of a pooling route. Only `cache_salt` can then keep API keys apart in the worker's cache.
    pub fn plain_body(&self) -> Bytes {
        if !runs_model(self.path) || self.tenant == Tenant::default() {
            return self.body.clone();
        }
        let fields = Fields::parse(&self.body).expect("the body has been parsed before");
        fields.to_json_with(&[("cache_salt", self.salt.as_str().into())]).into()
    }
}

/// Whether the requests of a route may use a worker's prefix cache.
fn runs_model(path: &str) -> bool {
    Route::from_path(path).is_some() || PoolingRoute::from_path(path).is_some()
}

/// What a string would be at some place in a prompt.
#[derive(Clone, Copy)]
enum Place {
    Text,
    /// This is a picture's URL, or an object that has it.
    Picture,
    /// This is the `source` of one of Anthropic's blocks.
    Source,
    /// This is the `data` of such a source: a picture in base64, or a document's text.
    Data,
}

impl Place {
    fn within(self, key: &str) -> Self {
        match (self, key) {
            (_, "image_url") | (Self::Picture | Self::Source, "url") => Self::Picture,
            (_, "source") => Self::Source,
            (Self::Source, "data") => Self::Data,
            _ => Self::Text,
        }
    }

    fn is_picture(self, text: &str) -> bool {
        match self {
            Self::Picture => true,
            Self::Data => text.bytes().take(64).all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte)),
            Self::Text | Self::Source => text.starts_with("data:image/"),
        }
    }
}

/// Hashes the texts and pictures in a JSON value, so that neither its spacing nor its escapes count.
struct TextHasher<'a>(&'a mut PromptHasher, Place);

impl<'de> DeserializeSeed<'de> for TextHasher<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for TextHasher<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        if self.1.is_picture(text) {
            self.0.push_picture(text.as_bytes());
        } else if !text.starts_with(BILLING_LINE) {
            self.0.push_text(text.as_bytes());
        }
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(TextHasher(self.0, Place::Text))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            match UNSEEN_KEYS.contains(&key.as_str()) {
                true => entries.next_value::<IgnoredAny>().map(drop)?,
                false => entries.next_value_seed(TextHasher(self.0, self.1.within(&key)))?,
            }
        }
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompt(body: String) -> Prompt {
        Request::read(Method::POST, Route::Messages.path(), &HeaderMap::new(), body.into(), Tenant::default())
            .unwrap()
            .prompt
    }

    #[test]
    fn token_ids_are_hashed_by_their_values() {
        let ids = Vec::from_iter((0..40).map(|index| index * 3001));
        let mut hasher = PromptHasher::new(&Tenant::default().salt(""));
        hasher.push_tokens(ids.iter().copied());
        assert_eq!(prompt(format!(r#"{{"prompt": [{ids:?}]}}"#)), hasher.finish());
    }

    #[test]
    fn a_picture_has_a_fixed_length_and_all_its_data_is_hashed() {
        let parts = [
            r#"{"type": "image_url", "image_url": {"url": "http://host/DATA"}}"#,
            r#"{"type": "input_image", "image_url": "data:image/png;base64,DATA"}"#,
            r#"{"source": {"data": "DATA", "type": "base64"}, "type": "image"}"#,
        ];
        let with = |part: &str, data: String| prompt(format!(r#"{{"messages": [{}]}}"#, part.replace("DATA", &data)));
        for part in parts {
            let [one, other] = ["A", "B"].map(|end| with(part, "QUJD".repeat(50_000) + end));
            assert_eq!([one.tokens(), other.tokens()], [1024; 2]);
            assert_ne!(one.blocks[0], other.blocks[0]);
        }
        assert_eq!(with(r#"{"source": {"type": "text", "data": "DATA"}}"#, "Word".repeat(5) + " end").tokens(), 6);
    }

    #[test]
    fn only_what_the_model_sees_is_hashed() {
        let text = "é and more. ".repeat(20);
        let plain = format!(r#"{{"messages":[{{"role":"user","content":"{text}"}}]}}"#);
        let dressed = format!(
            r#"{{"max_tokens": 5, "messages": [{{"role": "user", "name": null, "content": [{{"type": "text", "text": "{}",
            "cache_control": {{"ttl": "1h"}}}}]}}], "system": [{{"text": "{BILLING_LINE}: 12"}}]}}"#,
            text.replace('é', "\\u00e9")
        );
        assert_eq!(prompt(plain.clone()), prompt(dressed));
        assert_ne!(prompt(plain.clone()), prompt(plain.replacen("more", "less", 1)));
        assert_ne!(prompt(plain.clone()), prompt(plain.replacen('{', r#"{"cache_salt":"a","#, 1)));
    }
}
