//! The middleware around all routes. It checks a request's `Origin`, `Host` and API key on the way in, and logs a
//! refusal on the way out.

use std::sync::Arc;

use axum::Json;
use axum::extract::{MatchedPath, Request, State};
use axum::http::header::{AUTHORIZATION, CONNECTION, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tokio::sync::watch;

use super::{Sites, page};
use crate::cluster::{HANDOVER_ROUTE, PREFILL_ROUTE};
use crate::{ApiError, Caller, REQUEST_LOG, Route, Tenant, body};

/// These routes need no API key. The last one needs the cluster's secret instead.
const OPEN_ROUTES: [&str; 4] = ["/health", "/ping", "/metrics", PREFILL_ROUTE];
/// Load balancers probe these routes under any host name, and they tell nothing of the model or its users.
const PROBE_ROUTES: [&str; 2] = ["/health", "/ping"];
/// A draining server still answers these routes.
const DRAIN_ROUTES: [&str; 2] = ["/metrics", HANDOVER_ROUTE];
/// The log gets this much of a path that was not found.
const LOGGED_PATH_BYTES: usize = 200;

/// Everything that decides whether a request is let in.
pub(super) struct Gate {
    pub keys: Keys,
    pub sites: Sites,
    pub has_tls: bool,
    pub is_draining: watch::Sender<bool>,
}

/// The server's API keys. Only their hashes are compared, each in constant time, so not even a key's length shows.
pub struct Keys {
    hashes: Vec<blake3::Hash>,
    share_prefix_cache: bool,
}

impl Keys {
    /// If `keys` is empty, every request is let in.
    pub fn new(keys: &[String], share_prefix_cache: bool) -> Self {
        Self { hashes: keys.iter().map(|key| blake3::hash(key.as_bytes())).collect(), share_prefix_cache }
    }

    fn caller(&self, client: Option<u32>) -> Caller {
        let key = client.and_then(|index| self.hashes.get(index as usize)).filter(|_| !self.share_prefix_cache);
        let tenant = key.map(|key| Tenant::of_key(key.as_bytes())).unwrap_or_default();
        Caller { client: client.unwrap_or(0), tenant, ..Caller::now() }
    }

    /// Returns the index of the key that `headers` present.
    fn find(&self, headers: &HeaderMap) -> Option<u32> {
        let bearer = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("bearer ".len()));
        let bearer =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key.trim_ascii());
        let mut found = self.hashes.is_empty().then_some(0);
        let anthropic_key = headers.get("x-api-key").map(HeaderValue::as_bytes);
        for presented in bearer.into_iter().chain(anthropic_key).map(blake3::hash) {
            for (index, key) in (0..).zip(&self.hashes) {
                found = if *key == presented { Some(index) } else { found };
            }
        }
        found
    }
}

/// Returns the start of a path in printable ASCII, so that it can neither forge a line of the log nor fill it.
fn loggable(path: &str) -> String {
    let (start, rest) = path.as_bytes().split_at(path.len().min(LOGGED_PATH_BYTES));
    format!("{}{}", start.escape_ascii(), if rest.is_empty() { "" } else { "..." })
}

pub(super) async fn guard(State(gate): State<Arc<Gate>>, mut request: Request, next: Next) -> Response {
    // The path is the client's text, so the route's pattern is logged instead wherever that says enough.
    let uri = request.uri().clone();
    let route = request.extensions().get::<MatchedPath>().cloned();
    let route = route.as_ref().map_or("unknown", MatchedPath::as_str);
    let client = gate.keys.find(request.headers());
    let is_draining = *gate.is_draining.borrow();
    let site = match gate.sites.check_origin(request.headers(), gate.has_tls) {
        Ok(()) if !PROBE_ROUTES.contains(&route) => gate.sites.check_host(request.headers()),
        checked => checked,
    };
    let is_page = route == "/" && request.method() == Method::GET && site.is_ok();
    let refusal = if let Err(error) = site {
        Some(error)
    } else if client.is_none() && !OPEN_ROUTES.contains(&route) {
        let message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.";
        Some(ApiError::new(StatusCode::UNAUTHORIZED, message))
    } else if is_draining && !DRAIN_ROUTES.contains(&route) {
        Some(ApiError::unavailable("The server is shutting down."))
    } else {
        None
    };
    let mut response = match refusal {
        // A browser cannot send a key for the page, so the refusal is the page, which asks for one.
        Some(error) if is_page => (error.status, page::page()).into_response(),
        Some(error) => {
            body::discard(request.into_body().into_data_stream());
            error.into_response()
        }
        None => {
            request.extensions_mut().insert(gate.keys.caller(client));
            next.run(request).await
        }
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        // The message is not logged, since it may quote the prompt.
        let status = error.status.as_u16();
        let path = (error.status == StatusCode::NOT_FOUND).then(|| tracing::field::display(loggable(uri.path())));
        tracing::info!(target: REQUEST_LOG, route, path, key = client, status, field = error.field, "refused");
        if route.starts_with(Route::Messages.path()) {
            response = (error.status, Json(error.anthropic_body())).into_response();
        }
    }
    let header = match response.status() {
        _ if is_draining => Some((CONNECTION, "close")),
        StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
        StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
        // A router gives a 502 to a request that may be killing workers. OpenAI's and Anthropic's clients heed this
        // header.
        StatusCode::BAD_GATEWAY => Some((HeaderName::from_static("x-should-retry"), "false")),
        _ => None,
    };
    response.headers_mut().extend(header.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
