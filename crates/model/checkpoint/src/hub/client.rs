//! A client for the Hugging Face hub's HTTP API. Each function makes a single try, and `retry` decides on more.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use reqwest::blocking::Response;
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{Method, StatusCode, Url};
use serde_json::Value;

use super::retry::{Failure, NETWORK_REMEDY};
use super::{environment, is_commit};

const MAX_REDIRECTS: usize = 10;
const MAX_LISTING_BYTES: u64 = 64 << 20;

/// The commit that a revision stands for, and the names of its files.
pub(super) struct Listing {
    pub commit: String,
    pub files: BTreeSet<String>,
}

pub(super) struct FileMetadata {
    /// The hub gives a hash of the contents here. A mirror may give any text.
    pub etag: String,
    pub size: Option<u64>,
}

/// The part of a file that a response holds.
pub(super) struct Part {
    pub body: Response,
    pub start: u64,
    pub file_size: Option<u64>,
}

#[derive(Clone)]
pub(super) struct Client {
    http: reqwest::blocking::Client,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    id: String,
}

impl Client {
    pub fn new(id: &str, token: Option<String>) -> Result<Self, Failure> {
        let endpoint =
            Url::parse(&environment::endpoint()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint
            .ok_or_else(|| Failure::permanent("HF_ENDPOINT is not a URL", "begin it with https:// or http://"))?;
        let authorization = token.map(|token| HeaderValue::try_from(format!("Bearer {token}")));
        let authorization = authorization.transpose().map_err(|_| {
            Failure::permanent(
                "the hub's token has a character that HTTP does not allow",
                "correct HF_TOKEN or --hf-token",
            )
        })?;
        // A blocking client's timeout applies to each read, and not to the whole body. With HTTP/1, files that are
        // downloaded together each get a connection, and a new try never reuses one that has stalled.
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("flowrig/", env!("CARGO_PKG_VERSION")))
            .timeout(environment::silence_timeout())
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .build()
            .map_err(|error| {
                let problem = format!("no HTTP client could be set up ({})", root_cause(&error));
                Failure::permanent(problem, "check the system's certificates and proxy settings")
            })?;
        Ok(Self { http, endpoint, authorization, id: id.into() })
    }

    pub fn listing(&self, revision: &str) -> Result<Listing, Failure> {
        let url = self.url(["api", "models"].into_iter().chain(self.id.split('/')).chain(["revision", revision]));
        let response = self.accept(self.follow(Method::GET, url, HeaderMap::new(), |_| false)?)?;
        let mut body = Vec::new();
        response.take(MAX_LISTING_BYTES).read_to_end(&mut body).map_err(|error| broken_body(&error))?;
        let listing: Value = serde_json::from_slice(&body).unwrap_or_default();
        let commit = listing["sha"].as_str().filter(|commit| is_commit(commit));
        let commit = commit.ok_or_else(|| Failure::transient("the hub's answer names no commit"))?;
        let files = listing["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        Ok(Listing { commit: commit.into(), files: files.map(String::from).collect() })
    }

    pub fn metadata(&self, commit: &str, name: &str) -> Result<FileMetadata, Failure> {
        // The hub describes a large file in its redirect. The storage behind that has ETags of another kind.
        let (mut etag, mut size) = (None, None);
        let response = self.follow(Method::HEAD, self.file_url(commit, name), HeaderMap::new(), |response| {
            etag = etag.take().or_else(|| header_text(response, "x-linked-etag").map(String::from));
            size = size.or_else(|| header_number(response, "x-linked-size"));
            etag.is_some() && size.is_some()
        })?;
        let response = self.accept(response)?;
        let etag = etag.as_deref().or_else(|| header_text(&response, "etag"));
        let etag = etag.ok_or_else(|| Failure::permanent("the hub gave no ETag for it", NETWORK_REMEDY))?;
        Ok(FileMetadata {
            etag: etag.trim_start_matches("W/").trim_matches('"').into(),
            size: size.or_else(|| header_number(&response, "content-length")),
        })
    }

    /// Requests `range`, or the whole file. A server may send more. Returns `None` if the file ends before the range.
    pub fn part(&self, commit: &str, name: &str, range: Option<Range<u64>>) -> Result<Option<Part>, Failure> {
        let headers = HeaderMap::from_iter(range.as_ref().map(|range| {
            let last = if range.end == u64::MAX { String::new() } else { (range.end - 1).to_string() };
            (header::RANGE, format!("bytes={}-{last}", range.start).try_into().expect("digits are allowed"))
        }));
        // Each try starts at the hub again, because the storage's signed URLs expire.
        let response = self.follow(Method::GET, self.file_url(commit, name), headers, |_| false)?;
        if range.is_some() && response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(None);
        }
        let body = self.accept(response)?;
        let (start, file_size) = match body.status() {
            StatusCode::PARTIAL_CONTENT => {
                content_range(&body).ok_or_else(|| Failure::transient("the hub sent a part without saying which"))?
            }
            _ => (0, body.content_length()),
        };
        Ok(Some(Part { body, start, file_size }))
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    fn file_url(&self, commit: &str, name: &str) -> Url {
        self.url(self.id.split('/').chain(["resolve", commit]).chain(name.split('/')))
    }

    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    /// Follows redirects until a response `is_enough`. Only the hub itself gets the token.
    fn follow(
        &self,
        method: Method,
        mut url: Url,
        mut headers: HeaderMap,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> Result<Response, Failure> {
        // Sizes and ranges must count the file's own bytes.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        for _ in 0..=MAX_REDIRECTS {
            let mut headers = headers.clone();
            let authorization = self.authorization.clone().filter(|_| self.is_hub(&url));
            headers.extend(authorization.map(|value| (header::AUTHORIZATION, value)));
            let response = self.http.request(method.clone(), url.clone()).headers(headers).send();
            let response = response.map_err(|error| unanswered(&url, &error))?;
            if is_enough(&response) || !response.status().is_redirection() {
                return Ok(response);
            }
            let target = header_text(&response, "location").and_then(|target| url.join(target).ok());
            url = target.ok_or_else(|| self.refusal(&response))?;
        }
        Err(Failure::permanent(format!("the hub redirected more than {MAX_REDIRECTS} times"), NETWORK_REMEDY))
    }

    fn accept(&self, response: Response) -> Result<Response, Failure> {
        let status = response.status();
        if status.is_success() || status.is_redirection() { Ok(response) } else { Err(self.refusal(&response)) }
    }

    fn refusal(&self, response: &Response) -> Failure {
        let (status, is_hub) = (response.status(), self.is_hub(response.url()));
        let server = if is_hub { "the hub" } else { response.url().host_str().unwrap_or_default() };
        let mut problem = format!("{server} answered HTTP {status}");
        if let Some(message) = header_text(response, "x-error-message") {
            problem += &format!(" ({message:.300})");
        }
        let remedy = match (status.as_u16(), header_text(response, "x-error-code")) {
            (408 | 429 | 500 | 502.., _) => {
                return Failure { retry_after: Some(asked_wait(response)), ..Failure::transient(problem) };
            }
            (_, Some("RevisionNotFound")) => "check --revision",
            (_, Some("EntryNotFound")) => "use a model that has this file",
            // The hub does not tell a private model from one that does not exist.
            (401 | 403 | 404, _) if is_hub => "check the spelling, or for a gated or private model set HF_TOKEN",
            _ => NETWORK_REMEDY,
        };
        Failure::permanent(problem, remedy)
    }
}

fn header_text<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn header_number(response: &Response, name: &str) -> Option<u64> {
    header_text(response, name)?.parse().ok()
}

/// Returns the first byte and the file's size from a header such as `bytes 10-19/20`.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let (range, size) = header_text(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, size.parse().ok()))
}

/// Reads `Retry-After`, in seconds or as a date, or else the `t` in the hub's `RateLimit: "api";r=0;t=55`.
fn asked_wait(response: &Response) -> Duration {
    let seconds = |text: &str| text.parse().ok().map(Duration::from_secs);
    let until = |text| httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    let retry_after = header_text(response, "retry-after").and_then(|text| seconds(text).or_else(|| until(text)));
    let limit = header_text(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS);
    let reset = || limit?.split(';').find_map(|field| seconds(field.trim().strip_prefix("t=")?));
    retry_after.or_else(reset).unwrap_or_default()
}

/// Returns only the innermost error, since the outer ones print the URL, which may hold a password or a signature.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

fn unanswered(url: &Url, error: &reqwest::Error) -> Failure {
    let host = url.host_str().unwrap_or_default();
    if error.is_timeout() {
        timed_out()
    } else if error.is_builder() {
        Failure::permanent("the hub redirected to a URL that is not HTTP", NETWORK_REMEDY)
    } else {
        Failure::transient(format!("the hub could not be reached at {host} ({})", root_cause(error)))
    }
}

pub(super) fn broken_body(error: &io::Error) -> Failure {
    match error.get_ref().and_then(|inner| inner.downcast_ref::<reqwest::Error>()) {
        Some(inner) if inner.is_timeout() => timed_out(),
        _ => Failure::transient(format!("the connection was cut ({})", root_cause(error))),
    }
}

fn timed_out() -> Failure {
    let problem = format!("the connection timed out after {:?} of silence", environment::silence_timeout());
    Failure { remedy: "check the network, or raise HF_HUB_DOWNLOAD_TIMEOUT".into(), ..Failure::transient(problem) }
}
