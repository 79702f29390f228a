//! Checks the flags that say where a model's files come from, and `serve --dry-run`.

use std::path::Path;

use super::*;

fn without(fixture: &str, name: &str) -> tempfile::TempDir {
    let folder = copy_of(fixture);
    fs::remove_file(folder.path().join(name)).unwrap();
    folder
}

fn with_tokenizer(model: impl AsRef<Path>, tokenizer: impl AsRef<Path>) -> Command {
    let mut command = flowrig("serve", model);
    command.arg("--tokenizer").arg(tokenizer.as_ref());
    command
}

/// Writes a tokenizer of `count` made-up words.
fn write_words(folder: &Path, count: usize) {
    let vocabulary = Value::from_iter((0..count).map(|id| (format!("w{id}"), id)));
    let tokenizer = json!({"model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
}

fn fingerprint(server: &Server) -> Value {
    server.post(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 1}))["system_fingerprint"].take()
}

/// Returns whether a command succeeds, and all that it prints.
fn run(command: &mut Command) -> (bool, String) {
    let ended = command.output().unwrap();
    (ended.status.success(), String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap())
}

#[test]
fn the_download_folder_and_the_token_replace_those_of_the_environment() {
    let (setup, folder) = (Setup::new(), tempfile::tempdir().unwrap());
    let mut command = setup.command(ID);
    command.env("HF_TOKEN", "stale").args(["--hf-token", TOKEN, "--download-dir"]).arg(folder.path());
    assert!(!Server::start(&mut command).unwrap().log.contains(TOKEN));
    assert!(setup.hub.requests("GET", LAST_SHARD)[0].has_token);
    assert!(folder.path().join("models--owner--tiny/refs/main").exists() && !setup.cached("").exists());

    setup.hub.take_downloads();
    let mut command = setup.command(ID);
    Server::start(command.env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").arg("--hf-token")).unwrap();
    assert!(setup.hub.requests("GET", LAST_SHARD)[0].has_token);
}

#[test]
fn a_tokenizer_from_the_hub_comes_without_weights_and_then_needs_no_hub() {
    let (setup, model) = (Setup::new(), without("base-f16", "tokenizer.json"));
    let expected = sample(&Server::of(fixture("base-f16"), &[]));
    let mut command = with_tokenizer(model.path(), ID);
    setup.connect(&mut command);
    assert_eq!(sample(&Server::start(&mut command).unwrap()), expected);
    let downloads = setup.hub.take_downloads();
    assert!(downloads.iter().all(|name| name.contains("token")), "{downloads:?}");
    let mut command = with_tokenizer(model.path(), ID);
    setup.connect(&mut command).env("HF_HUB_OFFLINE", "1");
    assert_eq!(sample(&Server::start(command.args(["--tokenizer-revision", COMMIT])).unwrap()), expected);
}

#[test]
fn another_tokenizer_brings_its_template_and_changes_the_fingerprint_and_a_batchs_settings() {
    let (model, other) = (fixture("chat-bf16"), copy_of("chat-bf16"));
    fs::write(other.path().join("chat_template.jinja"), "other").unwrap();
    let server = Server::start(&mut with_tokenizer(&model, other.path())).unwrap();
    assert_eq!(server.post("/tokenize", &json!({"messages": hello()}))["tokens"], server.tokenize("other"));
    let own = fingerprint(&Server::of(&model, &[]));
    assert!(own.is_string() && fingerprint(&server) != own);
    assert_eq!(fingerprint(&Server::start(&mut with_tokenizer(&model, &model)).unwrap()), own);

    let (input, output) = (other.path().join("in.jsonl"), other.path().join("out.jsonl"));
    let line = json!({"custom_id": "a", "method": "POST", "url": COMPLETIONS, "body": {"prompt": "Hi"}});
    fs::write(&input, format!("{line}\n")).unwrap();
    let mut batch = flowrig("run-batch", &model);
    assert!(run(batch.arg("-i").arg(input).arg("-o").arg(output)).0);
    let (is_success, log) = run(batch.arg("--tokenizer").arg(other.path()));
    assert!(!is_success && log.contains("tokenizer"), "{log}");
}

#[test]
fn a_tokenizer_that_does_not_fit_and_a_config_in_mistrals_format_are_refused() {
    let (model, other) = (fixture("base-f16"), copy_of("base-f16"));
    let with_words = |count: usize| {
        write_words(other.path(), count);
        with_tokenizer(&model, other.path())
    };
    assert_fails(&mut with_words(400), &["--tokenizer differs from the model's own"]);
    assert_fails(&mut with_words(500), &["--tokenizer has 500 tokens", "`vocab_size` is 400"]);
    assert_fails(&mut with_tokenizer(&model, "./absent"), &["--tokenizer", "not a folder"]);
    assert_fails(&mut with_tokenizer(&model, without("base-f16", "tokenizer.json").path()), &["has no tokenizer"]);
    fs::rename(other.path().join("config.json"), other.path().join("params.json")).unwrap();
    assert_fails(&mut flowrig("serve", other.path()), &["--config-format mistral"]);
}

#[test]
fn a_gguf_file_without_a_tokenizer_is_served_with_another() {
    let (model, other) = (fixture("gguf/qwen3.gguf"), tempfile::tempdir().unwrap());
    assert_fails(&mut flowrig("serve", &model), &["tokenizer.ggml.model"]);
    let file = flowrig_checkpoint::Folder::locate(model.to_str().unwrap(), None).unwrap();
    let vocab_size = flowrig_weights::read_spec(&file).unwrap().vocab_size;
    write_words(other.path(), vocab_size);
    let server = Server::start(&mut with_tokenizer(&model, other.path())).unwrap();
    assert_eq!(server.tokenize("w7"), json!([7]));
    assert!(server.complete(&json!({"prompt": "w7", "max_tokens": 2}))["text"].as_str().unwrap().contains('w'));
}

#[test]
fn a_dry_run_downloads_no_weights_and_binds_no_port() {
    let setup = Setup::new();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let check = || {
        let (is_success, log) = run(setup.command(ID).args(["--dry-run", "--port", &port, "-dp", "2"]));
        assert!(is_success && log.contains("of weights") && !log.contains("is process"), "{log}");
        let downloads = setup.hub.take_downloads();
        assert!(!downloads.iter().any(|name| name.ends_with(".safetensors")), "{downloads:?}");
        log
    };
    assert!(check().contains("sizes come from the config"));
    setup.download(&mut setup.command(ID));
    setup.hub.take_downloads();
    assert!(!check().contains("sizes come from the config"));
    // A real start would now update its copy.
    setup.hub.state().commit = "f".repeat(40);
    assert!(check().contains("sizes come from the config"));
}

#[test]
fn a_dry_run_fails_where_the_start_would() {
    let dry_run = |model: &Path, flags: &str| run(flowrig("serve", model).arg("--dry-run").args(flags.split(' ')));
    for (flags, words) in [
        ("--kv-cache-memory-bytes 100000G", "the weights leave only"),
        ("--max-model-len 1000000", "--max-model-len"),
        ("--allowed-origins * --allow-credentials", "--allow-credentials"),
        ("--quantization awq", "is in floats"),
        (r#"--speculative-config {"model":"./absent"}"#, "the draft model"),
    ] {
        let (is_success, log) = dry_run(&fixture("chat-bf16"), flags);
        assert!(!is_success && log.contains(words), "{log}");
    }
    let (is_success, log) = dry_run(without("base-f16", LAST_SHARD).path(), "--port 0");
    assert!(!is_success && log.contains(LAST_SHARD), "{log}");
}
