//! Sends a batch's lines to a running server.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method, StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Error;
use super::result::Answer;
use crate::fields::Fields;
use crate::{ApiError, Route};

/// Added to each line's own, so that interactive requests go first.
const BACKGROUND_PRIORITY: i64 = 100;
/// A server that gives no result for this long, only failures that may pass, ends the job.
const PATIENCE: Duration = Duration::from_secs(600);
const MAX_PAUSE: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// Of a line that fails while its server is up.
const MAX_TRIES: u32 = 5;

pub struct Remote {
    client: Client,
    url: Url,
    key: Option<String>,
    /// For lines that name none.
    model: String,
    timeout: Duration,
    last_result: Mutex<Instant>,
    last_warning: Mutex<Option<Instant>>,
}

impl Remote {
    /// Asks the server for its models, so that a wrong address, key or model fails at once.
    pub async fn connect(
        url: &str,
        key: Option<String>,
        model: Option<&str>,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let parsed = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = parsed.ok_or_else(|| Error(format!("--url is {url:?}; give one such as http://localhost:8000")))?;
        let client =
            Client::builder().connect_timeout(CONNECT_TIMEOUT).redirect(reqwest::redirect::Policy::none()).build();
        let client = client.map_err(|error| Error(cause(&error)))?;
        let mut remote = Self {
            client,
            url,
            key,
            timeout,
            model: String::new(),
            last_result: Instant::now().into(),
            last_warning: None.into(),
        };

        let names = remote.models().await.map_err(|problem| remote.error(&problem))?;
        remote.model = match (model, names.first()) {
            (Some(model), _) if names.is_empty() || names.iter().any(|name| name == model) => model.into(),
            (Some(model), _) => return Err(remote.error(&format!("it serves {names:?}, not {model:?}"))),
            (None, Some(first)) => first.clone(),
            (None, None) => return Err(remote.error("it lists no models; check --url, or pass --model")),
        };
        Ok(remote)
    }

    /// Empty for a server that has no such list.
    async fn models(&self) -> Result<Vec<String>, String> {
        let listing = read(self.request(Method::GET, "/v1/models").timeout(CONNECT_TIMEOUT)).await;
        match listing.map_err(|error| format!("{}; check --url", cause(&error)))? {
            (status, _) if matches!(status.as_u16(), 401 | 403) => {
                Err(format!("it answers {status}; pass its key with --api-key"))
            }
            (status, _) if status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED => {
                Err(format!("it answers {status}"))
            }
            (_, body) => {
                let listing: Value = body.parse().unwrap_or_default();
                Ok(listing["data"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|card| Some(card["id"].as_str()?.into()))
                    .collect())
            }
        }
    }

    /// Tells a failure of the server from one of a line.
    async fn check_server(&self) -> Result<(), String> {
        let names = self.models().await?;
        if names.is_empty() || names.contains(&self.model) {
            Ok(())
        } else {
            Err(format!("it now serves only {names:?}"))
        }
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    fn error(&self, problem: &str) -> Error {
        Error(format!("{}: {problem}", self.url.origin().ascii_serialization()))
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
        let (mut first_failure, mut pause, mut tries) = (None, Duration::from_millis(200), 0);
        loop {
            let request = self.request(Method::POST, route.path()).header(CONTENT_TYPE, "application/json");
            let answer = match read(request.timeout(self.timeout).body(body.clone())).await {
                Ok((status, text)) => answer(status, &text),
                Err(error) if error.is_timeout() => {
                    ApiError::new(StatusCode::GATEWAY_TIMEOUT, "No reply came within --request-timeout.").into()
                }
                Err(error) => {
                    ApiError::new(StatusCode::BAD_GATEWAY, format!("The connection failed: {}.", cause(&error))).into()
                }
            };
            let mut problem = format!("a request got status {}", answer.status);
            let tries_before = tries;
            let is_final = match answer.status {
                429 | 503 | 529 => false,
                401 | 403 | 404 | 408 | 500.. => {
                    tries += u32::from(self.check_server().await.map_err(|found| problem = found).is_ok());
                    tries >= if answer.status < 408 { 2 } else { MAX_TRIES }
                }
                _ => true,
            };
            if is_final {
                *self.last_result.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
                return Ok(answer);
            }
            let is_down = tries == tries_before;
            let last_result = *self.last_result.lock().unwrap_or_else(PoisonError::into_inner);
            if is_down && last_result.max(*first_failure.get_or_insert_with(Instant::now)).elapsed() > PATIENCE {
                return Err(self.error(&format!("{problem}; when it is back, run the same command again to resume")));
            }
            self.warn(&problem);
            // Without jitter, all the lines would come back at once.
            tokio::time::sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
            pause = MAX_PAUSE.min(2 * pause);
        }
    }

    fn prepare(&self, fields: &Fields, seed: Option<u64>) -> Result<String, ApiError> {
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

async fn read(request: reqwest::RequestBuilder) -> reqwest::Result<(StatusCode, String)> {
    let response = request.send().await?;
    Ok((response.status(), response.text().await?))
}

fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

fn answer(status: StatusCode, text: &str) -> Answer {
    #[derive(Deserialize)]
    struct Reply {
        error: Option<Value>,
    }
    let failure = if status.is_success() { StatusCode::BAD_GATEWAY } else { status };
    match serde_json::from_str::<Reply>(text).ok().filter(|_| text.trim_start().starts_with('{')) {
        // In JSON, a line break can only be spacing.
        Some(Reply { error }) => Answer {
            status: if error.is_some() { failure } else { status }.as_u16(),
            body: text.replace(['\n', '\r'], ""),
        },
        None => ApiError::new(failure, format!("The server's reply is not a JSON object: {text}")).into(),
    }
}
