//! Sends a batch's lines to a running server.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use flowrig_protocol::client::cause;
use flowrig_protocol::{ApiError, Fields, Route};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::result::Answer;
use super::{Endpoint, Error};
use crate::upstream::{Upstream, read};

/// This is added to each line's own priority, so that interactive requests go first.
const BACKGROUND_PRIORITY: i64 = 100;
/// The batch ends if the server is down or busy, and gives no result, for this long.
const MAX_OUTAGE: Duration = Duration::from_secs(600);
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// A line that fails while its server is up is tried this many times.
const MAX_TRIES: u32 = 5;

pub struct Remote {
    server: Upstream,
    timeout: Duration,
    last_result: Mutex<Instant>,
    last_warning: Mutex<Option<Instant>>,
}

impl Remote {
    pub fn new(server: Upstream, timeout: Duration) -> Self {
        Self { server, timeout, last_result: Instant::now().into(), last_warning: None.into() }
    }

    /// Returns the model for the lines that name none.
    pub fn model(&self) -> &str {
        self.server.model()
    }

    fn error(&self, problem: &str) -> Error {
        Error(self.server.describe(problem))
    }

    /// Sends one line, and retries for as long as the failure may be temporary. `seed` applies if the body has none.
    pub(super) async fn send(&self, route: Endpoint, body: &str, seed: Option<u64>) -> Result<Answer, Error> {
        let body = match Fields::parse(body.as_bytes()).and_then(|fields| self.prepare(route, &fields, seed)) {
            Ok(body) => body,
            Err(error) => return Ok(error.into()),
        };
        let mut first_failure = None;
        let mut pause = Duration::from_millis(200);
        let mut tries = 0;
        loop {
            let request = self.server.request(Method::POST, route.path()).header(CONTENT_TYPE, "application/json");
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
                    // A failure counts as a try only if the server is up.
                    tries += u32::from(self.server.check().await.map_err(|found| problem = found).is_ok());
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
            if is_down && last_result.max(*first_failure.get_or_insert_with(Instant::now)).elapsed() > MAX_OUTAGE {
                return Err(self.error(&format!("{problem}; when it is back, run the same command again to resume")));
            }
            self.warn(&problem);
            // Without jitter, all the lines would come back at once.
            tokio::time::sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
            pause = MAX_PAUSE.min(2 * pause);
        }
    }

    fn prepare(&self, route: Endpoint, fields: &Fields, seed: Option<u64>) -> Result<String, ApiError> {
        let priority = fields.get::<i64>("priority")?.unwrap_or(0).saturating_add(BACKGROUND_PRIORITY);
        let mut changes =
            vec![("priority", json!(priority)), ("stream", json!(false)), ("stream_options", Value::Null)];
        // Some servers take only signed seeds.
        let mut defaults = vec![("model", json!(self.model())), ("seed", json!(seed.map(u64::cast_signed)))];
        // A batch would push the conversations of the same key out of the server's store.
        defaults.extend((route == Endpoint::Generating(Route::Responses)).then_some(("store", json!(false))));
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
