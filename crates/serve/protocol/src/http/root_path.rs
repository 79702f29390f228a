//! The prefix under which a proxy publishes the server. As in vLLM, a request may come with it or without it.

use std::str::FromStr;

use axum::Router;
use axum::extract::Request;
use axum::http::Uri;
use axum::response::{IntoResponse, Redirect, Response};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

/// This has a slash at its start and none at its end, or else it is empty.
#[derive(Clone, Default)]
pub struct RootPath(String);

impl FromStr for RootPath {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let path = text.trim_end_matches('/');
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-_.~%:@+=,".contains(&byte);
        let is_path = path.starts_with('/') && !path.contains("//") && path.bytes().all(is_plain);
        if is_path || path.is_empty() { Ok(Self(path.into())) } else { Err("expected a path such as /llm") }
    }
}

impl RootPath {
    /// Hands the request to `routes` without the prefix, so that their access checks see the route itself.
    pub(super) async fn route(&self, routes: Router, mut request: Request) -> Response {
        // The page calls the API by relative URLs, which stay under the prefix only if the page's own ends in a slash.
        if !self.0.is_empty() && request.uri().path() == self.0 {
            return Redirect::temporary(&format!("{}/", self.0)).into_response();
        }
        if let Some(uri) = self.strip(request.uri()) {
            *request.uri_mut() = uri;
        }
        TowerToHyperService::new(routes).call(request).await.into_response()
    }

    fn strip(&self, uri: &Uri) -> Option<Uri> {
        let rest = uri.path_and_query()?.as_str().strip_prefix(&self.0).filter(|rest| rest.starts_with('/'))?;
        rest.parse().ok()
    }
}
