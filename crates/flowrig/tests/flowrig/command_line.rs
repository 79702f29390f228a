//! Checks how a command line is read: vLLM's spellings, a file of flags, and the report of mistakes.

use std::path::Path;

use flowrig::Model;
use serde_json::{Value, json};

use crate::support::*;

/// Returns the exit status and the log of a server whose model does not exist.
fn without_model(flags: &str) -> (Option<i32>, String) {
    let ended = flowrig("serve", "./absent").args(["--port", "0"]).args(flags.split(' ')).output().unwrap();
    (ended.status.code(), String::from_utf8(ended.stderr).unwrap())
}

fn write(folder: &Path, name: &str, text: &str) -> String {
    std::fs::write(folder.join(name), text).unwrap();
    folder.join(name).to_str().unwrap().into()
}

#[test]
fn the_manuals_examples_have_the_verdicts_that_it_gives() {
    let manual = include_str!("../../../../docs/flags.md");
    let examples = |verdict: &str| -> Vec<&str> {
        let rows = manual.lines().filter(|row| row.starts_with(verdict));
        rows.flat_map(|row| row.split('`').skip(1).step_by(2)).collect()
    };
    let logged = examples("| Logged |");
    let (status, log) = without_model(&logged.join(" "));
    assert!(status == Some(1) && log.matches("has no effect").count() == logged.len(), "{log}");
    let refused = examples("| Refused |");
    let (status, log) = without_model(&refused.join(" "));
    assert!(status == Some(2) && log.contains(&format!("{} flags cannot be used", refused.len())), "{log}");
    assert!(!log.contains("no such flag"), "{log}");
}

#[test]
fn all_mistakes_come_at_once_and_only_a_misspelling_gets_a_suggestion() {
    let flags = "--max-modle-len 8 --enable-telepathy --port x --hf-token secret --seed.a 1 --enforce-eager=1 \
        --tool-call-parser hermez -nope --enable-lora --swap-space";
    let (status, log) = without_model(flags);
    assert!(status == Some(2) && !log.contains("secret") && !log.contains("similar"), "{log}");
    for words in [
        "9 flags cannot be used",
        "--enable-lora: LoRA",
        "--max-modle-len: there is no such flag; did you mean --max-model-len?",
        "--enable-telepathy: there is no such flag\n",
        "-nope: there is no such flag\n",
        "invalid value 'x' for '--port",
        "--seed.a: only a flag that takes JSON",
        "--enforce-eager: it takes no value",
        "no other format of calls",
        "--swap-space: it needs a value",
    ] {
        assert!(log.contains(words), "{words} is not in {log}");
    }
}

#[test]
fn the_command_line_replaces_a_files_flags_and_dotted_flags_make_one_object() {
    let folder = tempfile::tempdir().unwrap();
    let text = "model: ./absent\nserved_model_name: [a, b]\nmax-model-len: 200\nenable-prefix-caching: false\n\
        seed: -1\nrevision: null\nenable-lora: true\nchat-template: '{{ a | tojson }}'\n\
        default-chat-template-kwargs: {a: {lost: 1}}\n";
    let mut command = flowrig("serve", fixture("chat-bf16"));
    command.args(["--served-model-name", "c", "--disable-lora", "--config", &write(folder.path(), "a.yaml", text)]);
    command.args(["--default-chat-template-kwargs", r#"{"a": {"size": 1, "word": true}}"#]);
    for field in ["list+=x,y", "list+=z", "size=2k", "text=a.b"] {
        command.arg(format!("--default_chat_template_kwargs.a.{field}"));
    }
    let server = Server::start(&mut command).unwrap();
    let models = server.get("/v1/models").json::<Value>().unwrap();
    assert!(items(&models["data"]).len() == 1 && models["data"][0]["id"] == "c", "{models}");
    assert_eq!(models["data"][0]["max_model_len"], 200);
    let prompt = server.tokenize(r#"{"list": ["x", "y", "z"], "size": 2000, "text": "a.b", "word": true}"#);
    assert_eq!(server.post("/tokenize", &json!({"messages": hello()}))["tokens"], prompt);
    for _ in 0..2 {
        let reply = server.post(COMPLETIONS, &json!({"prompt": vec![7; 99], "max_tokens": 1}));
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    }
}

#[test]
fn a_bad_file_of_flags_is_refused_by_its_cause_and_the_library_reads_files_too() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text, words) in [
        ("a.json", "{}", ".yaml or .yml"),
        ("b.yml", "- seed", "must map the names"),
        ("c.yml", "api-key: secret\nseed: [", "not valid YAML"),
        ("blank.yml", "api-key:", "--api-key: it must be text"),
        ("empty.yml", "api-key: []", "--api-key: it must be text"),
        ("number.yml", "api-key: [secret, 0x1F]", "--api-key: it must be text"),
        ("d.yml", "config: d.yml", "cannot name another"),
        ("e.yml", "threds: 1", "did you mean --threads?"),
        ("f.yml", "ssl-ciphers: RC4", "--ssl-ciphers: the cipher suites"),
    ] {
        let (_, error) = without_model(&format!("--config {}", write(folder.path(), name, text)));
        assert!(error.contains(words) && !error.contains("secret"), "{error}");
    }
    let loader = Model::loader("./absent").flag("config", write(folder.path(), "g.yml", "threds: 1"));
    assert!(loader.load().err().unwrap().to_string().contains("did you mean --threads?"));
    let (status, log) = without_model("--api-key good -Xsecret");
    assert!(status == Some(2) && log.contains("--api-key=VALUE") && !log.contains("secret"), "{log}");
}
