//! Helpers for the end-to-end tests: fixtures, commands, and a [`Server`] that runs as a child process.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";

pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is not a list"))
}

pub fn hello() -> Value {
    json!([{"role": "user", "content": "Hi"}])
}

#[track_caller]
pub fn wait_until(mut is_done: impl FnMut() -> bool) {
    let is_done = |_| {
        is_done() || {
            std::thread::sleep(Duration::from_millis(10));
            false
        }
    };
    assert!((0..12_000).any(is_done), "it did not happen in two minutes");
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

pub fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in files_of(name) {
        let copy = folder.path().join(&file);
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(fixture(name).join(file), copy).unwrap();
    }
    folder
}

/// Returns the names of a fixture's files, with those in its subfolders.
pub fn files_of(name: &str) -> Vec<String> {
    let names = |entry: std::fs::DirEntry| {
        let own = entry.file_name().into_string().unwrap();
        match entry.path().is_dir() {
            true => files_of(&format!("{name}/{own}")).iter().map(|inner| format!("{own}/{inner}")).collect(),
            false => vec![own],
        }
    };
    fixture(name).read_dir().unwrap().map(Result::unwrap).flat_map(names).collect()
}

/// Returns a copy of `object` with the fields of `changes` set.
pub fn with(object: &Value, changes: Value) -> Value {
    let fields = [object, &changes].map(|object| object.as_object().unwrap().clone());
    Value::Object(fields.into_iter().flatten().collect())
}

pub fn edit_json(path: &Path, changes: Value) {
    std::fs::write(path, with(&std::fs::read_to_string(path).unwrap().parse().unwrap(), changes).to_string()).unwrap();
}

/// Copies the chat model, with a context for long prompts and for replies that do not end within a test.
pub fn long_model() -> TempDir {
    let model = copy_of("chat-bf16");
    edit_json(&model.path().join("config.json"), json!({"max_position_embeddings": 100_000}));
    model
}

/// Returns a command that takes no settings from the environment, and has no way to the real hub.
pub fn flowrig(subcommand: &str, model: impl AsRef<Path>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
    command.env_clear().env("HF_HUB_OFFLINE", "1").arg(subcommand).arg(model.as_ref()).args(["--threads", "1"]);
    command
}

/// Returns the environment variables by which a GPU's driver is found, or `None` if the test has to be skipped.
pub fn gpu_variables() -> Option<Vec<(OsString, OsString)>> {
    let is_of_driver =
        |name: &OsString| ["VK_", "LD_", "HOME", "XDG_"].iter().any(|start| name.to_string_lossy().starts_with(start));
    (!flowrig_gpu::Adapter::for_tests().is_empty())
        .then(|| std::env::vars_os().filter(|(name, _)| is_of_driver(name)).collect())
}

pub struct Server {
    process: Child,
    /// The rest of the log. Nobody reads it while the server runs, which must not stall the server.
    later_log: BufReader<ChildStderr>,
    pub client: Client,
    pub url: String,
    /// The log up to the line that says that the server is ready.
    pub log: String,
}

impl Server {
    pub fn of(model: impl AsRef<Path>, flags: &[&str]) -> Self {
        Self::start(flowrig("serve", &model).args(flags)).unwrap()
    }

    /// Starts the server on a free port. On failure it returns the last line of the log.
    pub fn start(command: &mut Command) -> Result<Self, String> {
        Self::start_on("0", command)
    }

    pub fn start_on(port: &str, command: &mut Command) -> Result<Self, String> {
        let mut process = command.args(["--port", port]).stderr(Stdio::piped()).spawn().unwrap();
        let (mut log, mut later_log) = (String::new(), BufReader::new(process.stderr.take().unwrap()));
        while let Some(line) = later_log.by_ref().lines().next().map(Result::unwrap) {
            log += &format!("{line}\n");
            if let Some((_, url)) = line.split_once(" at ").filter(|_| line.contains("ready in")) {
                return Ok(Self {
                    process,
                    later_log,
                    client: Client::builder().no_proxy().timeout(Duration::from_secs(120)).build().unwrap(),
                    url: url.split('"').next().unwrap().into(),
                    log,
                });
            }
        }
        assert_eq!(process.wait().unwrap().code(), Some(1), "{log}");
        let last = log.lines().last().unwrap();
        assert!(last.starts_with("error: "), "{log}");
        Err(last.into())
    }

    pub fn request(&self, method: &str, route: &str) -> RequestBuilder {
        self.client.request(method.parse().unwrap(), format!("{}{route}", self.url))
    }

    pub fn get(&self, route: &str) -> Response {
        self.request("GET", route).send().unwrap()
    }

    pub fn send(&self, route: &str, body: impl Into<Vec<u8>>) -> Response {
        self.request("POST", route).body(body.into()).send().unwrap()
    }

    /// Returns the sum of the samples that have `label` and `name`, with or without `vllm:` before it.
    pub fn labelled_metric(&self, name: &str, label: &str) -> f64 {
        let text = self.get("/metrics").text().unwrap();
        let is_named = |line: &str| line.trim_start_matches("vllm:").split(['{', ' ']).next() == Some(name);
        let lines = text.lines().filter(|line| is_named(line) && line.contains(label));
        let values = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("{name} is not in {text}"))
    }

    pub fn metric(&self, name: &str) -> f64 {
        self.labelled_metric(name, if name.starts_with("flowrig_router_") { "" } else { "model_name=" })
    }

    /// Returns the most memory that it has held so far, in bytes.
    #[cfg(target_os = "linux")]
    pub fn peak_memory(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        kilobytes.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    }

    pub fn terminate(&self) {
        self.signal("TERM");
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Waits for it to exit with success, and returns the rest of its log.
    pub fn join(&mut self) -> String {
        let (is_success, log) = self.wait();
        assert!(is_success, "{log}");
        log
    }

    /// Waits for the server to exit, and returns whether it succeeded and the rest of its log.
    pub fn wait(&mut self) -> (bool, String) {
        let mut log = String::new();
        self.later_log.read_to_string(&mut log).unwrap();
        (self.process.wait().unwrap().success(), log)
    }

    pub fn tokenize(&self, text: &str) -> Value {
        self.post("/tokenize", &json!({"prompt": text, "add_special_tokens": false}))["tokens"].take()
    }

    pub fn post(&self, route: &str, body: &Value) -> Value {
        let response = self.send(route, body.to_string());
        assert_eq!(response.status(), 200, "{}", response.text().unwrap());
        response.json().unwrap()
    }

    /// Requests a completion, and returns its first choice.
    pub fn complete(&self, body: &Value) -> Value {
        self.post(COMPLETIONS, body)["choices"][0].take()
    }

    /// Requests a stream, and returns once the response's headers have come.
    pub fn open(&self, route: &str, body: &Value) -> Response {
        let response = self.send(route, with(body, json!({"stream": true})).to_string());
        assert_eq!(response.status(), 200, "{}", response.text().unwrap());
        assert!(response.headers()["content-type"].to_str().unwrap().starts_with("text/event-stream"));
        response
    }

    pub fn stream(&self, route: &str, body: &Value) -> Vec<Value> {
        events(self.open(route, body))
    }
}

/// Returns a stream's events. They must end with `[DONE]`, or else each be named after its type.
pub fn events(response: Response) -> Vec<Value> {
    let text = String::from_utf8(response.bytes().unwrap().into()).unwrap();
    let is_named = text.starts_with("event: ");
    let parse = |event: &str| {
        let (name, data) = event.split_once("data: ").unwrap();
        let data: Value = data.parse().unwrap();
        assert_eq!(name, if is_named { format!("event: {}\n", data["type"].as_str().unwrap()) } else { String::new() });
        data
    };
    text.strip_suffix(if is_named { "" } else { "data: [DONE]\n\n" })
        .unwrap()
        .split_terminator("\n\n")
        .map(parse)
        .collect()
}

/// Joins the strings at `pointer` in each of `values`.
pub fn joined<'a>(values: impl IntoIterator<Item = &'a Value>, pointer: &str) -> String {
    values.into_iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
}

#[track_caller]
pub fn assert_refused(response: Response, status: u16, words: &str) {
    let (code, body) = (response.status(), response.json::<Value>().unwrap());
    assert!(
        code == status && (body["error"]["code"] == status || body["type"] == "error"),
        "{code} for {words}: {body}"
    );
    assert!(body["error"]["message"].as_str().unwrap().contains(words), "{words} is not in {body}");
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
