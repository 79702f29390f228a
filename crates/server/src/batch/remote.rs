//! Sends a batch's lines to a running server.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method, StatusCode, Url};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Error;
use super::result::Answer;
use crate::Route;
use crate::fields::Fields;

/// Added to each line's own, so that interactive requests go first.
const BACKGROUND_PRIORITY: i64 = 100;
/// A server that gives no result for this long, only failures that may pass, ends the job.
const PATIENCE: Duration = Duration::from_secs(600);
const MAX_PAUSE: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// An internal error may be the line's own doing.
const TRIES_AFTER_INTERNAL_ERROR: u32 = 3;

pub struct Remote {
    client: Client,
    url: Url,
    key: Option<String>,
    /// For lines that name none.
    model: String,
    last_result: Mutex<Instant>,
    last_warning: Mutex<Option<Instant>>,
}

impl Remote {
    /// Asks the server for its models, so that a wrong address, key or model fails at once.
    pub async fn connect(url: &str, key: Option<String>, model: Option<&str>) -> Result<Self, Error> {
        let parsed = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = parsed.ok_or_else(|| Error(format!("--url is {url:?}; give one such as http://localhost:8000")))?;
        let client =
            Client::builder().connect_timeout(CONNECT_TIMEOUT).redirect(reqwest::redirect::Policy::none()).build();
        let client = client.map_err(|error| Error(cause(&error)))?;
        let mut remote = Self {
            client,
            url,
            key,
            model: String::new(),
            last_result: Instant::now().into(),
            last_warning: None.into(),
        };

        let listing = remote.request(Method::GET, "/v1/models").timeout(CONNECT_TIMEOUT);
        let (status, body) = read(listing).await.map_err(|problem| remote.error(&format!("{problem}; check --url")))?;
        remote.check_key(status)?;
        let listing: Value = body.parse().unwrap_or_default();
        let names =
            Vec::from_iter(listing["data"].as_array().into_iter().flatten().filter_map(|card| card["id"].as_str()));
        remote.model = match (model, names.first()) {
            (Some(model), _) if names.is_empty() || names.contains(&model) => model.into(),
            (Some(model), _) => return Err(remote.error(&format!("it serves {names:?}, not {model:?}"))),
            (None, Some(first)) => first.to_string(),
            (None, None) => {
                return Err(remote.error(&format!("it lists no models ({status}); check --url, or pass --model")));
            }
        };
        Ok(remote)
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    fn error(&self, problem: &str) -> Error {
        Error(format!("{}: {problem}", self.url.origin().ascii_serialization()))
    }

    fn check_key(&self, status: StatusCode) -> Result<(), Error> {
        let is_refused = [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status);
        if is_refused { Err(self.error(&format!("it answers {status}; pass its key with --api-key"))) } else { Ok(()) }
    }

    fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        let mut url = self.url.clone();
        url.set_path(&format!("{}{path}", self.url.path().trim_end_matches('/').trim_end_matches("/v1")));
        self.key.iter().fold(self.client.request(method, url), |request, key| request.bearer_auth(key))
    }

    /// `seed` applies if the body has none.
    pub(super) async fn send(&self, route: Route, body: &str, seed: Option<u64>) -> Result<Answer, Error> {
        let body = match Fields::parse(body.as_bytes()).and_then(|fields| self.prepare(&fields, seed)) {
            Ok(body) => body,
            Err(error) => return Ok(error.into()),
        };
        let (mut first_failure, mut pause, mut internal_errors) = (None, Duration::from_millis(200), 0);
        loop {
            let request = self.request(Method::POST, route.path()).header(CONTENT_TYPE, "application/json");
            let problem = match read(request.body(body.clone())).await {
                Ok((status, text)) => {
                    self.check_key(status)?;
                    internal_errors += u32::from(status == StatusCode::INTERNAL_SERVER_ERROR);
                    let may_pass = matches!(status.as_u16(), 408 | 429 | 500 | 502..=504 | 529);
                    if !may_pass || internal_errors >= TRIES_AFTER_INTERNAL_ERROR {
                        *self.last_result.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
                        return Ok(answer(status, &text));
                    }
                    format!("it answers {status}")
                }
                Err(problem) => problem,
            };
            let last_result = *self.last_result.lock().unwrap_or_else(PoisonError::into_inner);
            if last_result.max(*first_failure.get_or_insert_with(Instant::now)).elapsed() > PATIENCE {
                return Err(self.error(&format!("{problem}; when it is back, run the same command again to resume")));
            }
            self.warn(&problem);
            // Without jitter, all the lines would come back at once.
            tokio::time::sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
            pause = MAX_PAUSE.min(2 * pause);
        }
    }

    fn prepare(&self, fields: &Fields, seed: Option<u64>) -> Result<String, crate::ApiError> {
        let priority = fields.get::<i64>("priority")?.unwrap_or(0).saturating_add(BACKGROUND_PRIORITY);
        let mut changes =
            vec![("priority", json!(priority)), ("stream", json!(false)), ("stream_options", Value::Null)];
        // Some servers take only signed seeds.
        let defaults = [("model", json!(self.model)), ("seed", json!(seed.map(u64::cast_signed)))];
        changes.extend(defaults.into_iter().filter(|(name, _)| fields.raw(name).is_none()));
        Ok(fields.to_json_with(&changes))
    }

    fn warn(&self, problem: &str) {
        let mut last = self.last_warning.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() > 6 * MAX_PAUSE) {
            *last = Some(Instant::now());
            tracing::warn!("{}; trying again", self.error(problem));
        }
    }
}

async fn read(request: reqwest::RequestBuilder) -> Result<(StatusCode, String), String> {
    let response = request.send().await.map_err(|error| cause(&error))?;
    Ok((response.status(), response.text().await.map_err(|error| cause(&error))?))
}

fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

fn answer(status: StatusCode, text: &str) -> Answer {
    if text.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok() {
        // In JSON, a line break can only be spacing.
        return Answer { status: status.as_u16(), body: text.replace(['\n', '\r'], "") };
    }
    let status = if status.is_success() { StatusCode::BAD_GATEWAY } else { status };
    crate::ApiError::new(status, format!("The server's reply is not a JSON object: {text}")).into()
}
