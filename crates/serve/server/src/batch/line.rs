//! One line of a batch file, and the request that it holds.

use axum::http::StatusCode;
use flowrig_protocol::body::MAX_BODY_BYTES;
use flowrig_protocol::fields::PROMPT_FIELDS;
use flowrig_protocol::{ApiError, Fields, PoolingRoute, Route};
use serde_json::value::RawValue;

/// Lines are grouped by at most this much of their prompts. Longer shared prefixes are too rare to be worth the memory.
const MAX_KEY_BYTES: usize = 64 << 10;

#[derive(Debug, PartialEq, Eq)]
pub struct Line {
    /// This is the line number that an editor shows.
    pub number: u64,
    /// This counts only the lines that are not blank, from 1.
    pub ordinal: u64,
    pub bytes: Vec<u8>,
}

/// What a line's `url` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Generating(Route),
    Pooling(PoolingRoute),
}

impl Endpoint {
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Generating(route) => route.path(),
            Self::Pooling(route) => route.path(),
        }
    }
}

pub struct Entry<'a> {
    /// This is the id as JSON. It is read even from a line that is otherwise bad.
    pub custom_id: &'a RawValue,
    /// This is the route and the body, or what is wrong with the line.
    pub request: Result<(Endpoint, &'a str), ApiError>,
}

impl Line {
    pub fn entry(&self) -> Entry<'_> {
        let fields = match std::str::from_utf8(&self.bytes) {
            _ if self.bytes.len() > MAX_BODY_BYTES => {
                let message = format!("It is longer than the limit of {} MiB.", MAX_BODY_BYTES >> 20);
                Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
            }
            Err(error) => {
                Err(ApiError::bad_request(format!("It is not UTF-8 from byte {} on.", error.valid_up_to() + 1)))
            }
            Ok(_) => Fields::try_parse(&self.bytes).map_err(|error| {
                let problem = error.to_string().replace(" line 1 ", " ");
                ApiError::bad_request(format!("It is not a JSON object: {problem}."))
            }),
        };
        let custom_id = fields.as_ref().ok().and_then(|fields| serde_json::from_str(fields.raw("custom_id")?).ok());
        Entry { custom_id: custom_id.unwrap_or(RawValue::NULL), request: fields.and_then(|fields| request(&fields)) }
    }

    /// Counts the texts or pairs of a line that pools. Any other line counts as one.
    pub(super) fn input_count(&self) -> usize {
        let Ok((Endpoint::Pooling(_), body)) = self.entry().request else { return 1 };
        Fields::try_parse(body.as_bytes()).map_or(1, |fields| PoolingRoute::count_inputs(&fields))
    }

    /// Returns a key by which to sort lines, such that keys which begin alike belong to prompts which begin alike.
    pub(super) fn prefix_key(&self) -> Vec<u8> {
        let Ok(Ok(body)) = self.entry().request.map(|(_, body)| Fields::try_parse(body.as_bytes())) else {
            return Vec::new();
        };
        let names = ["cache_salt"].into_iter().chain(PROMPT_FIELDS);
        names.filter_map(|name| body.raw(name)).flat_map(str::bytes).take(MAX_KEY_BYTES).collect()
    }
}

fn request<'a>(fields: &Fields<'a>) -> Result<(Endpoint, &'a str), ApiError> {
    if fields.raw("custom_id").is_none() {
        return Err(ApiError::bad_field("custom_id", "is required"));
    }
    fields.checked("method", "POST", |method: &String| method.eq_ignore_ascii_case("POST"))?;
    let url: String = fields.required("url")?;
    let route = Route::from_path(&url).map(Endpoint::Generating);
    let route = route.or(PoolingRoute::from_path(&url).map(Endpoint::Pooling)).ok_or_else(|| {
        let paths = [&Route::ALL.map(Route::path)[..], &PoolingRoute::PATHS.map(|(path, _)| path)].concat();
        ApiError::bad_field("url", format!("must be one of {}, not {url:?}", paths.join(", ")))
    })?;
    let body = fields.raw("body").filter(|body| body.starts_with('{'));
    Ok((route, body.ok_or_else(|| ApiError::bad_field("body", "must be a JSON object"))?))
}
