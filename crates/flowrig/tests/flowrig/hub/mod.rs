//! Checks downloads from a mock of the Hugging Face hub on loopback.

mod faults;
mod mock;
mod sharing;
mod sources;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use mock::{COMMIT, ID, MockHub, TOKEN};
use serde_json::{Value, json};

use crate::support::*;

const FIRST_SHARD: &str = "model-00001-of-00002.safetensors";
const LAST_SHARD: &str = "model-00002-of-00002.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A hub, and an empty cache for what comes from it.
struct Setup {
    hub: MockHub,
    home: tempfile::TempDir,
}

impl Setup {
    fn new() -> Self {
        Self::with_fixture("base-f16")
    }

    fn with_fixture(name: &str) -> Self {
        Self { hub: MockHub::start(name), home: tempfile::tempdir().unwrap() }
    }

    /// The timeouts are long, so that a busy machine does not look like a failing hub.
    fn connect<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env_clear().env("HF_ENDPOINT", &self.hub.url).env("HF_HOME", self.home.path()).env("HF_TOKEN", TOKEN);
        command.env("HF_HUB_ETAG_TIMEOUT", "120").env("HF_HUB_DOWNLOAD_TIMEOUT", "120")
    }

    fn command(&self, id: &str) -> Command {
        let mut command = flowrig("serve", id);
        self.connect(&mut command);
        command
    }

    fn offline(&self) -> Command {
        let mut command = self.command(ID);
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny").join(path)
    }

    fn in_snapshot(&self, name: &str) -> PathBuf {
        self.cached(&format!("snapshots/{COMMIT}/{name}"))
    }

    fn blob(&self, name: &str, suffix: &str) -> PathBuf {
        self.cached(&format!("blobs/{}{suffix}", self.hub.state().etag(name)))
    }

    /// Starts a server, and checks that the cache then holds the hub's bytes.
    fn download(&self, command: &mut Command) -> Server {
        let server = Server::start(command).unwrap();
        for name in ["config.json", "tokenizer.json", FIRST_SHARD, LAST_SHARD] {
            assert!(fs::read(self.in_snapshot(name)).unwrap() == self.hub.state().files[name], "{name} differs");
        }
        server
    }

    /// Returns the first byte that each request for a file asked for.
    fn starts(&self, name: &str) -> Vec<usize> {
        self.hub.requests("GET", name).iter().map(|request| request.start).collect()
    }
}

#[track_caller]
fn assert_fails(command: &mut Command, words: &[&str]) {
    let error = Server::start(command).err().expect("the start fails");
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

fn sample(server: &Server) -> Value {
    server.complete(&json!({"prompt": "Hi", "seed": 1, "logprobs": 0}))
}

#[test]
fn a_model_is_downloaded_once_into_the_standard_cache_and_then_needs_no_hub() {
    let (setup, expected) = (Setup::new(), sample(&Server::of(fixture("base-f16"), &[])));
    assert_eq!(sample(&setup.download(&mut setup.command(ID))), expected);
    let downloads = setup.hub.take_downloads();
    assert!(downloads.contains(&LAST_SHARD.into()) && !downloads.contains(&"expected.json".into()));
    for name in ["config.json", LAST_SHARD] {
        let target = format!("../../blobs/{}", setup.hub.state().etag(name));
        assert_eq!(setup.in_snapshot(name).read_link().unwrap(), PathBuf::from(target));
    }
    assert_eq!(fs::read_to_string(setup.cached("refs/main")).unwrap(), COMMIT);

    setup.download(&mut setup.command(ID));
    assert!(setup.hub.take_downloads().is_empty());
    setup.hub.state().is_down = true;
    for command in [&mut setup.command(ID), &mut setup.offline(), setup.offline().args(["--revision", COMMIT])] {
        assert_eq!(sample(&Server::start(command).unwrap()), expected);
    }
}

#[test]
fn a_tokenizer_and_a_template_in_other_files_are_downloaded_and_survive_quantizing() {
    let setup = Setup::with_fixture("chat-bf16");
    let mut state = setup.hub.state();
    let tokenizer: Value = serde_json::from_slice(&state.files.remove("tokenizer.json").unwrap()).unwrap();
    let template = String::from_utf8(state.files.remove("chat_template.jinja").unwrap()).unwrap();
    let merge = |pair: &Value| format!("{} {}\n", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
    let added =
        Value::from_iter(items(&tokenizer["added_tokens"]).iter().map(|own| (own["id"].to_string(), own.clone())));
    for (name, text) in [
        ("vocab.json", tokenizer["model"]["vocab"].to_string()),
        ("merges.txt", items(&tokenizer["model"]["merges"]).iter().map(merge).collect()),
        (
            "tokenizer_config.json",
            json!({"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}).to_string(),
        ),
        ("chat_template.json", json!({"chat_template": template}).to_string()),
    ] {
        state.files.insert(name.into(), text.into_bytes());
    }
    drop(state);
    let request = json!({"messages": [{"role": "user", "content": "the Work"}]});
    let tokens = |server: Server| server.post("/tokenize", &request)["tokens"].clone();
    let expected = tokens(Server::of(fixture("chat-bf16"), &[]));
    let output = tempfile::tempdir().unwrap();
    let quantized = output.path().join("int8");
    let mut quantize = flowrig("quantize", ID);
    let quantizing = setup.connect(quantize.args(["-q", "int8", "-o"]).arg(&quantized)).output().unwrap();
    assert!(quantizing.status.success(), "{}", String::from_utf8_lossy(&quantizing.stderr));
    assert_eq!(tokens(Server::start(&mut setup.offline()).unwrap()), expected);
    assert_eq!(tokens(Server::of(quantized, &[])), expected);
}

#[test]
fn a_deleted_blob_is_downloaded_again() {
    let setup = Setup::new();
    setup.download(&mut setup.command(ID));
    setup.hub.take_downloads();
    fs::remove_file(setup.blob(LAST_SHARD, "")).unwrap();
    setup.download(&mut setup.command(ID));
    assert_eq!(setup.hub.take_downloads(), [LAST_SHARD]);
}

#[test]
fn a_quantization_after_a_colon_downloads_only_that_gguf_files_parts() {
    let setup = Setup::with_fixture("gguf");
    let in_folder = |(name, bytes)| (format!("folder/{name}"), bytes);
    let files = std::mem::take(&mut setup.hub.state().files);
    setup.hub.state().files = files.into_iter().map(in_folder).collect();
    assert_fails(&mut setup.command(ID), &[":Q4_K_M"]);
    assert_fails(&mut setup.command(&format!("{ID}:Q2_K")), &["mixtral-quantized"]);
    let id = format!("{ID}:MIXTRAL-QUANTIZED");
    Server::start(&mut setup.command(&id)).unwrap();
    assert_eq!(setup.hub.take_downloads(), crate::gguf::PARTS.map(|name| format!("folder/{name}")));
    Server::start(setup.command(&id).env("HF_HUB_OFFLINE", "1")).unwrap();
}

#[test]
fn a_simulation_downloads_only_the_config_and_then_needs_no_hub() {
    let setup = Setup::new();
    for (is_down, downloads) in [(false, &["config.json"][..]), (true, &[])] {
        setup.hub.state().is_down = is_down;
        let output = setup
            .connect(&mut Command::new(env!("CARGO_BIN_EXE_flowrig")))
            .args(["simulate", ID, "--gpu=L4", "--input-len=9", "--output-len=9", "--concurrency=1"])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(setup.hub.take_downloads(), downloads);
    }
}

#[test]
fn a_simulation_also_downloads_the_config_of_modelopt() {
    let setup = Setup::new();
    let quantization = json!({"quantization": {"quant_algo": "FP8"}});
    setup.hub.state().files.insert("hf_quant_config.json".into(), quantization.to_string().into());
    let output = setup
        .connect(&mut Command::new(env!("CARGO_BIN_EXE_flowrig")))
        .args(["simulate", ID, "--gpu=L4", "--input-len=9", "--output-len=9", "--concurrency=1"])
        .output()
        .unwrap();
    assert!(output.stdout.starts_with(b"1 L4 GPU, as 1 replica of L4 fp8"), "{output:?}");
}

#[test]
fn an_unknown_or_gated_model_gets_the_status_and_a_remedy() {
    let setup = Setup::new();
    assert_fails(&mut setup.command("owner/other"), &["owner/other", "HTTP 401", "Invalid username", "HF_TOKEN"]);
    assert_fails(setup.command(ID).env_remove("HF_TOKEN"), &[ID, "HTTP 401", "HF_TOKEN"]);
    assert_fails(setup.command(ID).args(["--revision", "other"]), &["HTTP 404", "--revision"]);
    setup.hub.state().files.remove(LAST_SHARD);
    assert_fails(&mut setup.command(ID), &[LAST_SHARD, "HTTP 404"]);
}

#[test]
fn a_stored_token_goes_to_the_hub_and_never_to_the_storage() {
    let setup = Setup::new();
    fs::write(setup.home.path().join("token"), format!("{TOKEN}\n")).unwrap();
    setup.download(setup.command(ID).env("HF_TOKEN", ""));
    let requests = &setup.hub.state().requests;
    assert!(requests.iter().any(|request| request.is_to_storage));
    assert!(requests.iter().all(|request| request.has_token != request.is_to_storage));
}

#[test]
fn the_cache_can_be_apart_from_the_home_and_the_endpoint_can_have_a_path() {
    let (setup, cache) = (Setup::new(), tempfile::tempdir().unwrap());
    let endpoint = format!("{}/mirror/", setup.hub.url);
    Server::start(setup.command(ID).env("HF_HUB_CACHE", cache.path()).env("HF_ENDPOINT", endpoint)).unwrap();
    assert!(cache.path().join("models--owner--tiny/refs/main").exists() && !setup.cached("").exists());
}

#[test]
fn nothing_that_the_hub_names_leads_out_of_the_cache() {
    let setup = Setup::new();
    setup.hub.state().etags.extend([("config.json", "../../../escaped"), (LAST_SHARD, "../../../escaped-too")]);
    setup.download(&mut setup.command(ID));
    assert_eq!(setup.home.path().read_dir().unwrap().count(), 1);

    let setup = Setup::new();
    let index = json!({"weight_map": {"a": "../../../../escaped.safetensors"}});
    setup.hub.state().files.insert(INDEX.into(), index.to_string().into());
    assert_fails(&mut setup.command(ID), &["`weight_map`"]);
    assert_eq!(setup.home.path().read_dir().unwrap().count(), 1);
}

#[test]
fn an_embedder_comes_with_the_files_of_its_modules() {
    let setup = Setup::with_fixture("pooling/bert");
    for mut command in [setup.command(ID), setup.offline()] {
        crate::pooling_models::assert_agrees(&Server::start(&mut command).unwrap(), "bert", 1e-4);
    }
}
