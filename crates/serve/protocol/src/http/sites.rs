//! Keeps web pages from using a server that their visitor can reach.
//!
//! A browser sends a simple POST to any site without asking it first, and only says in `Origin` which page it is from.
//! A page can also point its own DNS name at the loopback address, and then only `Host` gives it away.

use std::net::IpAddr;

use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use reqwest::Url;

use crate::ApiError;

/// The values of `Origin` and `Host` that a server accepts besides its own. A `*` in a list allows anything.
#[derive(Default)]
pub struct Sites {
    origins: Vec<String>,
    hosts: Vec<String>,
}

impl Sites {
    /// A host may be given with a port, which does not count.
    pub fn new(origins: &[String], hosts: &[String]) -> Result<Self, String> {
        let name = |host: &String| match host.as_str() {
            "*" => Ok(host.clone()),
            _ => host_name(host.as_bytes())
                .ok_or_else(|| format!("--allowed-hosts has {host:?}; give a name such as llm.example.com")),
        };
        Ok(Self {
            origins: origins.iter().map(|origin| origin.trim_end_matches('/').into()).collect(),
            hosts: hosts.iter().map(name).collect::<Result<_, _>>()?,
        })
    }

    /// Adds a name that the server has, or `*` where the name does not matter.
    pub fn allow_host(&mut self, name: &str) {
        self.hosts.push(name.to_ascii_lowercase());
    }

    pub(super) fn check_origin(&self, headers: &HeaderMap, has_tls: bool) -> Result<(), ApiError> {
        let is_listed = |origin: &HeaderValue| self.origins.iter().any(|listed| listed == "*" || origin == listed);
        // No page can set this header. It lets the server's own page work behind a proxy that rewrites `Host`.
        let is_vouched_for = headers.get("sec-fetch-site").is_some_and(|site| site == "same-origin");
        let is_allowed = |origin| is_vouched_for || is_listed(origin) || is_own(origin, headers, has_tls) == Some(true);
        match headers.get_all(ORIGIN).iter().find(|&origin| !is_allowed(origin)) {
            None => Ok(()),
            Some(origin) => Err(forbidden(format!(
                "Start the server with --allowed-origins to let pages of other sites call it. The Origin is {origin:?}."
            ))),
        }
    }

    pub(super) fn check_host(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let is_listed = |name: &str| self.hosts.iter().any(|listed| listed == name);
        let is_allowed = |host: &HeaderValue| {
            is_listed("*") || host_name(host.as_bytes()).is_some_and(|name| is_local(&name) || is_listed(&name))
        };
        match headers.get_all(HOST).iter().find(|host| !is_allowed(host)) {
            None => Ok(()),
            Some(host) => Err(forbidden(format!(
                "A server on loopback without an API key answers only to local names and to those in \
                 --allowed-hosts. The Host is {host:?}."
            ))),
        }
    }
}

fn forbidden(message: String) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, message)
}

/// Returns whether the origin has the host and port that the request was sent to. Without TLS here, its scheme is
/// taken on trust, since a proxy may have ended TLS.
fn is_own(origin: &HeaderValue, headers: &HeaderMap, has_tls: bool) -> Option<bool> {
    let origin = Url::parse(origin.to_str().ok()?).ok()?;
    let scheme = if has_tls { "https" } else { origin.scheme() };
    let own = Url::parse(&format!("{scheme}://{}", headers.get(HOST)?.to_str().ok()?)).ok()?;
    Some(origin.origin() == own.origin())
}

/// Returns the name in a `Host` header, in lower case and without its port or a final dot.
fn host_name(host: &[u8]) -> Option<String> {
    let authority = Authority::try_from(host).ok().filter(|_| !host.contains(&b'@'))?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}

/// Returns whether the name means this machine, whatever DNS says.
fn is_local(name: &str) -> bool {
    match name.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => name == "localhost" || name.ends_with(".localhost"),
    }
}
