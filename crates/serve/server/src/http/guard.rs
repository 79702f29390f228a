//! What every request passes through: its site and key are checked on the way in, and a refusal is logged on the way out.

use std::sync::Arc;

use axum::Json;
use axum::extract::{MatchedPath, Request, State};
use axum::http::header::{AUTHORIZATION, CONNECTION, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::{Gate, body, page};
use crate::cluster::PREFILL_ROUTE;
use crate::{ApiError, Caller, REQUEST_LOG, Route, Tenant};

/// The last needs the cluster's secret instead of a key.
const OPEN_ROUTES: [&str; 4] = ["/health", "/ping", "/metrics", PREFILL_ROUTE];
/// Load balancers probe these under any name, and they tell nothing of the model or its users.
const PROBE_ROUTES: [&str; 2] = ["/health", "/ping"];

/// Only hashes are compared, each in constant time, so not even a key's length shows.
pub struct Keys {
    hashes: Vec<blake3::Hash>,
    share_prefix_cache: bool,
}

impl Keys {
    /// Without any, every request is let in.
    pub fn new(keys: &[String], share_prefix_cache: bool) -> Self {
        Self { hashes: keys.iter().map(|key| blake3::hash(key.as_bytes())).collect(), share_prefix_cache }
    }

    fn caller(&self, client: Option<u32>) -> Caller {
        let key = client.and_then(|index| self.hashes.get(index as usize)).filter(|_| !self.share_prefix_cache);
        let tenant = key.map(|key| Tenant::of_key(key.as_bytes())).unwrap_or_default();
        Caller { client: client.unwrap_or(0), tenant, ..Caller::now() }
    }

    /// The index of the key that `headers` present.
    fn find(&self, headers: &HeaderMap) -> Option<u32> {
        let bearer = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("bearer ".len()));
        let bearer =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key.trim_ascii());
        let mut found = self.hashes.is_empty().then_some(0);
        for presented in bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes)).map(blake3::hash)
        {
            for (index, key) in (0..).zip(&self.hashes) {
                found = if *key == presented { Some(index) } else { found };
            }
        }
        found
    }
}

pub(super) async fn guard(State(gate): State<Arc<Gate>>, mut request: Request, next: Next) -> Response {
    // Not the path itself, which is the client's text.
    let route = request.extensions().get::<MatchedPath>().cloned();
    let route = route.as_ref().map_or("unknown", MatchedPath::as_str);
    let (client, is_draining) = (gate.keys.find(request.headers()), *gate.is_draining.borrow());
    let site = match gate.sites.check_origin(request.headers()) {
        Ok(()) if !PROBE_ROUTES.contains(&route) => gate.sites.check_host(request.headers()),
        checked => checked,
    };
    let is_page = route == "/" && request.method() == Method::GET && site.is_ok();
    let refusal = if let Err(error) = site {
        Some(error)
    } else if client.is_none() && !OPEN_ROUTES.contains(&route) {
        let message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.";
        Some(ApiError::new(StatusCode::UNAUTHORIZED, message))
    } else if is_draining && route != "/metrics" {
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
        // Not the message, which may quote the prompt.
        let (status, field) = (error.status.as_u16(), error.field);
        tracing::info!(target: REQUEST_LOG, route, key = client, status, field, "refused");
        if route.starts_with(Route::Messages.path()) {
            response = (error.status, Json(error.anthropic_body())).into_response();
        }
    }
    let header = match response.status() {
        _ if is_draining => Some((CONNECTION, "close")),
        StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
        StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
        // A request that may be killing workers. The clients of OpenAI and Anthropic heed this.
        StatusCode::BAD_GATEWAY => Some((HeaderName::from_static("x-should-retry"), "false")),
        _ => None,
    };
    response.headers_mut().extend(header.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
