//! Downloads, from a mock of the hub on loopback.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};

use serde_json::json;

use crate::support::*;

const ID: &str = "owner/tiny";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const LAST_SHARD: &str = "model-00002-of-00002.safetensors";

/// What goes wrong with the last shard.
#[derive(Clone, Default)]
enum Fault {
    #[default]
    None,
    Disconnect,
    ErrorPage,
    /// Tells the test when half has been sent, and then waits for the client to go.
    Stall(mpsc::Sender<()>),
}

#[derive(Default)]
struct State {
    fault: Fault,
    is_down: bool,
    has_gguf: bool,
    downloads: Vec<String>,
}

struct Hub {
    url: String,
    state: Arc<Mutex<State>>,
    home: tempfile::TempDir,
}

impl Hub {
    fn start() -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<State>>::default());
        let (url, shared) = (format!("http://{}", listener.local_addr().unwrap()), Arc::clone(&state));
        std::thread::spawn(move || {
            listener.incoming().for_each(|connection| drop(answer(&connection.unwrap(), &shared)))
        });
        Self { url, state, home: tempfile::tempdir().unwrap() }
    }

    fn command(&self, id: &str) -> Command {
        let mut command = flowrig("serve", id);
        command
            .env_remove("HF_HUB_OFFLINE")
            .env("HF_ENDPOINT", &self.url)
            .env("HF_HOME", self.home.path())
            .env("HF_TOKEN", "secret");
        command
    }

    /// Starts a server, checks its output, and returns the files that it downloaded.
    fn serve(&self, command: &mut Command) -> Vec<String> {
        self.state.lock().unwrap().downloads.clear();
        let body = json!({"prompt": "Hi", "seed": 1, "logprobs": 0});
        assert_eq!(
            Server::start(command).unwrap().complete(&body),
            Server::of(fixture("base-f16"), &[]).complete(&body)
        );
        self.state.lock().unwrap().downloads.clone()
    }
}

fn answer(mut connection: &TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let mut lines = BufReader::new(connection).lines().map_while(Result::ok);
    let head: Vec<String> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
    let [method, path, ..] = head.first().map_or(Vec::new(), |line| line.split(' ').collect())[..] else {
        return Ok(());
    };
    let is_allowed = path.contains(ID) && head.iter().any(|line| line.ends_with("Bearer secret"));
    let (mut state, name) = (state.lock().unwrap(), path.rsplit('/').next().unwrap());
    let folder = fixture(if state.has_gguf { "gguf" } else { "base-f16" });
    let (mut status, mut body) = match path {
        _ if state.is_down => return Ok(()),
        _ if !is_allowed => (401, Vec::new()),
        _ if path.starts_with("/api/") => {
            let files = folder.read_dir()?.map(|file| json!({"rfilename": file.unwrap().file_name().to_str()}));
            (200, json!({"id": ID, "sha": COMMIT, "siblings": files.collect::<Vec<_>>()}).to_string().into())
        }
        _ => (200, std::fs::read(folder.join(name))?),
    };
    let is_download = method == "GET" && path.contains("/resolve/");
    let fault = if is_download && name == LAST_SHARD { state.fault.clone() } else { Fault::None };
    state.downloads.extend(is_download.then(|| name.into()));
    if matches!(fault, Fault::ErrorPage) {
        (status, body) = (403, b"<html>Blocked</html>".into());
    }
    let mut etag = DefaultHasher::new();
    body.hash(&mut etag);
    let (len, etag) = (body.len(), etag.finish());
    write!(connection, "HTTP/1.1 {status} Mock\r\nconnection: close\r\ncontent-length: {len}\r\n")?;
    write!(connection, "etag: \"{etag:x}\"\r\nx-repo-commit: {COMMIT}\r\n\r\n")?;
    let is_cut = matches!(fault, Fault::Disconnect | Fault::Stall(_));
    connection.write_all(
        &body[..if method == "HEAD" {
            0
        } else if is_cut {
            len / 2
        } else {
            len
        }],
    )?;
    if let Fault::Stall(halfway) = fault {
        halfway.send(()).unwrap();
        lines.next();
    }
    Ok(())
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache_and_then_needs_no_hub() {
    let hub = Hub::start();
    let downloads = hub.serve(&mut hub.command(ID));
    assert!(downloads.contains(&LAST_SHARD.into()) && !downloads.contains(&"expected.json".into()));
    let snapshot = Path::new("hub/models--owner--tiny/snapshots").join(COMMIT);
    assert!(hub.home.path().join(snapshot).join(LAST_SHARD).exists());

    assert!(hub.serve(&mut hub.command(ID)).is_empty());
    hub.state.lock().unwrap().is_down = true;
    hub.serve(&mut hub.command(ID));
    hub.serve(hub.command(ID).env("HF_HUB_OFFLINE", "1"));
}

#[test]
fn a_quantization_after_a_colon_downloads_only_that_gguf_files_parts() {
    let hub = Hub::start();
    hub.state.lock().unwrap().has_gguf = true;
    for (id, words) in [(ID.into(), ":Q4_K_M"), (format!("{ID}:Q2_K"), "mixtral-quantized")] {
        let error = Server::start(&mut hub.command(&id)).err().unwrap();
        assert!(error.contains(words), "{error}");
    }
    let id = format!("{ID}:QUANTIZED");
    Server::start(&mut hub.command(&id)).unwrap();
    assert_eq!(hub.state.lock().unwrap().downloads, crate::gguf::PARTS);
    Server::start(hub.command(&id).env("HF_HUB_OFFLINE", "1")).unwrap();
}

#[test]
fn a_failed_download_is_an_error_and_the_next_start_completes_it() {
    for fault in [Fault::Disconnect, Fault::ErrorPage] {
        let hub = Hub::start();
        hub.state.lock().unwrap().fault = fault;
        let error = Server::start(&mut hub.command(ID)).err().unwrap();
        assert!(error.contains(LAST_SHARD), "{error}");
        let error = Server::start(hub.command(ID).env("HF_HUB_OFFLINE", "1")).err().unwrap();
        assert!(error.contains("no whole copy"), "{error}");

        hub.state.lock().unwrap().fault = Fault::None;
        assert_eq!(hub.serve(&mut hub.command(ID)), [LAST_SHARD]);
    }
}

#[test]
fn a_killed_download_is_completed_by_the_next_start() {
    let (hub, (halfway, is_halfway)) = (Hub::start(), mpsc::channel());
    hub.state.lock().unwrap().fault = Fault::Stall(halfway);
    let mut process = hub.command(ID).args(["--port", "0"]).stderr(Stdio::null()).spawn().unwrap();
    let reached = is_halfway.recv_timeout(std::time::Duration::from_secs(60));
    process.kill().unwrap();
    process.wait().unwrap();
    reached.unwrap();

    hub.state.lock().unwrap().fault = Fault::None;
    assert_eq!(hub.serve(&mut hub.command(ID)), [LAST_SHARD]);
}

#[test]
fn an_unknown_or_gated_model_gets_a_remedy() {
    let hub = Hub::start();
    for command in [&mut hub.command("owner/other"), hub.command(ID).env_remove("HF_TOKEN")] {
        let error = Server::start(command).err().unwrap();
        assert!(error.contains("owner/") && error.contains("HF_TOKEN"), "{error}");
    }
}

#[test]
fn a_simulation_downloads_only_the_config_and_then_needs_no_hub() {
    let hub = Hub::start();
    for is_down in [false, true] {
        hub.state.lock().unwrap().is_down = is_down;
        let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
        command.env_clear().env("HF_ENDPOINT", &hub.url).env("HF_HOME", hub.home.path()).env("HF_TOKEN", "secret");
        let output = command
            .args(["simulate", ID, "--gpu=L4", "--input-len=9", "--output-len=9", "--concurrency=1"])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(hub.state.lock().unwrap().downloads, ["config.json"]);
    }
}
