//! The CORS headers, which let the pages of other sites read the server's answers.

use std::fmt::Display;
use std::str::FromStr;

use axum::http::{HeaderName, HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

pub struct Cors(pub(super) CorsLayer);

impl Cors {
    /// Builds the headers from the allowed origins, methods and request headers. A `*` in a list allows anything.
    pub fn new(origins: &[String], methods: &[String], headers: &[String], credentials: bool) -> Result<Self, String> {
        let origins = match parse::<HeaderValue>("--allowed-origins", origins)? {
            None if credentials => return Err("--allow-credentials needs --allowed-origins to name each origin".into()),
            None => AllowOrigin::any(),
            Some(origins) => AllowOrigin::list(origins),
        };
        // For `*`, the request's own list is mirrored, since browsers do not let a literal `*` cover `Authorization`.
        let methods =
            parse::<Method>("--allowed-methods", methods)?.map_or(AllowMethods::mirror_request(), AllowMethods::list);
        let headers = parse::<HeaderName>("--allowed-headers", headers)?
            .map_or(AllowHeaders::mirror_request(), AllowHeaders::list);
        let layer = CorsLayer::new().allow_origin(origins).allow_methods(methods).allow_headers(headers);
        Ok(Self(layer.expose_headers([super::REQUEST_ID]).allow_credentials(credentials)))
    }
}

/// Parses the items of a flag, or returns `None` if one of them is `*`.
fn parse<T: FromStr<Err: Display>>(flag: &str, items: &[String]) -> Result<Option<Vec<T>>, String> {
    let parse =
        |item: &String| item.trim_end_matches('/').parse().map_err(|error| format!("{flag} has {item:?}: {error}"));
    items.iter().all(|item| item != "*").then(|| items.iter().map(parse).collect()).transpose()
}
