use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use reqwest::blocking::{Client, Response};
use serde_json::Value;
use tempfile::TempDir;

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

pub fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in fixture(name).read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

/// `object`, with the fields of `changes` set.
pub fn with(object: &Value, changes: Value) -> Value {
    let fields = [object, &changes].map(|object| object.as_object().unwrap().clone());
    Value::Object(fields.into_iter().flatten().collect())
}

pub fn edit_json(path: &Path, changes: Value) {
    std::fs::write(path, with(&std::fs::read_to_string(path).unwrap().parse().unwrap(), changes).to_string()).unwrap();
}

/// With no settings from the environment, and no way to the real hub.
pub fn flowrig(subcommand: &str, model: impl AsRef<Path>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
    command.env_clear().env("HF_HUB_OFFLINE", "1").arg(subcommand).arg(model.as_ref()).args(["--threads", "1"]);
    command
}

pub struct Server {
    process: Child,
    client: Client,
    pub url: String,
    /// Up to the line that says that it is ready.
    pub log: String,
}

impl Server {
    pub fn of(model: impl AsRef<Path>, flags: &[&str]) -> Self {
        Self::start(flowrig("serve", model).args(flags)).unwrap()
    }

    /// The error is the last line of the log.
    pub fn start(command: &mut Command) -> Result<Self, String> {
        let mut process = command.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = String::new();
        for line in BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap) {
            log += &format!("{line}\n");
            if let Some((_, url)) = line.split_once(" at ").filter(|_| line.contains("ready in")) {
                return Ok(Self {
                    process,
                    client: Client::builder().no_proxy().build().unwrap(),
                    url: url.into(),
                    log,
                });
            }
        }
        assert_eq!(process.wait().unwrap().code(), Some(1), "{log}");
        let last = log.lines().last().unwrap();
        assert!(last.starts_with("error: "), "{log}");
        Err(last.into())
    }

    pub fn get(&self, route: &str) -> Response {
        self.client.get(format!("{}{route}", self.url)).send().unwrap()
    }

    pub fn send(&self, route: &str, body: impl Into<Vec<u8>>) -> Response {
        self.client.post(format!("{}{route}", self.url)).body(body.into()).send().unwrap()
    }

    pub fn post(&self, route: &str, body: &Value) -> Value {
        let response = self.send(route, body.to_string());
        assert_eq!(response.status(), 200, "{}", response.text().unwrap());
        response.json().unwrap()
    }

    /// The first choice of a completion.
    pub fn complete(&self, body: &Value) -> Value {
        self.post(COMPLETIONS, body)["choices"][0].take()
    }

    /// The events before `[DONE]`.
    pub fn stream(&self, route: &str, body: &Value) -> Vec<Value> {
        let response = self.send(route, with(body, serde_json::json!({"stream": true})).to_string());
        assert!(response.headers()["content-type"].to_str().unwrap().starts_with("text/event-stream"));
        let text = String::from_utf8(response.bytes().unwrap().into()).unwrap();
        let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| event.strip_prefix("data: ").unwrap().parse().unwrap()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
