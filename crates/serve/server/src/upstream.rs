//! A client for another OpenAI-compatible server, which `run-batch --url` and `bench` send their requests to.

use std::time::Duration;

use flowrig_protocol::client::cause;
use reqwest::{Client, Method, RequestBuilder, StatusCode, Url};
use serde_json::Value;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Upstream {
    client: Client,
    url: Url,
    key: Option<String>,
    model: String,
    max_model_len: Option<usize>,
}

impl Upstream {
    /// Asks the server for its models, so that a wrong address, key or model fails at once.
    pub async fn connect(url: &str, key: Option<&str>, model: Option<&str>) -> Result<Self, String> {
        let parsed = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = parsed.ok_or_else(|| format!("--url is {url:?}; give one such as http://localhost:8000"))?;
        let mut client = Client::builder().connect_timeout(CONNECT_TIMEOUT).redirect(reqwest::redirect::Policy::none());
        // A proxy would see the key and the prompts, and could not reach this machine's server anyway.
        if matches!(url.host_str(), Some("127.0.0.1" | "localhost" | "[::1]")) {
            client = client.no_proxy();
        }
        let client = client.build().map_err(|error| cause(&error))?;
        let key = key.filter(|key| !key.is_empty());
        let mut server = Self { client, url, key: key.map(String::from), model: String::new(), max_model_len: None };

        let models = server.models().await.map_err(|problem| server.describe(&problem))?;
        let names = names(&models);
        server.model = match (model, names.first()) {
            (Some(model), _) if names.is_empty() || names.contains(&model) => model.into(),
            (Some(model), _) => return Err(server.describe(&format!("it serves {names:?}, not {model:?}"))),
            (None, Some(&first)) => first.into(),
            (None, None) => return Err(server.describe("it lists no models; check --url, or pass --model")),
        };
        let entry = models.iter().find(|entry| entry["id"] == *server.model);
        server.max_model_len = entry.and_then(|entry| Some(entry["max_model_len"].as_u64()? as usize));
        Ok(server)
    }

    /// Returns the entries of `/v1/models`, or none if the server has no such list.
    async fn models(&self) -> Result<Vec<Value>, String> {
        let listing = read(self.request(Method::GET, "/v1/models").timeout(CONNECT_TIMEOUT)).await;
        match listing.map_err(|error| format!("{}; check --url", cause(&error)))? {
            (status, _) if matches!(status.as_u16(), 401 | 403) => {
                Err(format!("it answers {status}; pass its key with --api-key"))
            }
            (status, _) if status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED => {
                Err(format!("it answers {status}"))
            }
            (_, body) => Ok(body.parse::<Value>().unwrap_or_default()["data"].as_array().cloned().unwrap_or_default()),
        }
    }

    /// Fails if the server is down or no longer has the model. This tells a failure of the server from one of a
    /// request.
    pub async fn check(&self) -> Result<(), String> {
        let models = self.models().await?;
        match names(&models) {
            names if names.is_empty() || names.contains(&&*self.model) => Ok(()),
            names => Err(format!("it now serves only {names:?}")),
        }
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    /// Returns the model's context length, or `None` if the server does not list it.
    pub fn max_model_len(&self) -> Option<usize> {
        self.max_model_len
    }

    /// Puts the server's name before `problem`, without the secrets that its URL may hold.
    pub fn describe(&self, problem: &str) -> String {
        format!("{}: {problem}", self.url.origin().ascii_serialization())
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut url = self.url.clone();
        url.set_path(&format!("{}{path}", self.url.path().trim_end_matches('/').trim_end_matches("/v1")));
        self.key.iter().fold(self.client.request(method, url), |request, key| request.bearer_auth(key))
    }
}

fn names(models: &[Value]) -> Vec<&str> {
    models.iter().filter_map(|entry| entry["id"].as_str()).collect()
}

pub(crate) async fn read(request: RequestBuilder) -> reqwest::Result<(StatusCode, String)> {
    let response = request.send().await?;
    Ok((response.status(), response.text().await?))
}
