//! Checks the routes of pooling models against sentence-transformers' results, which lie beside each fixture.

mod elsewhere;
mod embeddings;
mod scores;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const EMBEDDINGS: &str = "/v1/embeddings";

fn model(name: &str) -> PathBuf {
    fixture("pooling").join(name)
}

/// Copies a fixture without its template and the files of sentence-transformers.
fn bare_copy(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(model(name).join(file), folder.path().join(file)).unwrap();
    }
    folder
}

fn serve(model: impl AsRef<Path>, flags: &[&str]) -> Server {
    Server::of(model, &[&["--served-model-name", "tiny", "--kv-cache-memory-bytes", "1M"], flags].concat())
}

fn expected(name: &str) -> Vec<Value> {
    serde_json::from_slice(&std::fs::read(model(name).join("expected.json")).unwrap()).unwrap()
}

/// Returns a list of numbers, or a single one, as floats.
fn floats(value: &Value) -> Vec<f32> {
    let numbers = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    numbers.iter().map(|number| number.as_f64().unwrap_or_else(|| panic!("{value}")) as f32).collect()
}

#[track_caller]
fn assert_close(found: &[f32], wanted: &[f32]) {
    let is_close = found.iter().zip(wanted).all(|(found, wanted)| (found - wanted).abs() < 2e-4);
    assert!(is_close && found.len() == wanted.len(), "{found:?} is not {wanted:?}");
}

fn embed(server: &Server, body: Value) -> Vec<f32> {
    floats(&server.post(EMBEDDINGS, &body)["data"][0]["embedding"])
}

#[track_caller]
fn refuses(server: &Server, route: &str, body: Value, words: &str) {
    assert_refused(server.send(route, body.to_string()), 400, words);
}

#[test]
fn a_classifier_gives_labels_and_says_what_it_cannot_serve() {
    let server = serve(model("modernbert-labels"), &[]);
    let cases = expected("modernbert-labels");
    let body = json!({"input": Value::from_iter(cases.iter().map(|case| case["input"].clone()))});
    let reply = server.post("/classify", &body);
    let logits = server.post("/classify", &with(&body, json!({"use_activation": false})));
    for (index, case) in cases.iter().enumerate() {
        let (item, wanted) = (&reply["data"][index], floats(&case["result"]));
        assert_close(&floats(&item["probs"]), &wanted);
        assert_close(&floats(&logits["data"][index]["probs"]), &floats(&case["raw"]));
        let likeliest = (0..3).max_by(|&one, &other| wanted[one].total_cmp(&wanted[other])).unwrap();
        assert!(item["label"] == ["calm", "breeze", "gale"][likeliest] && item["num_classes"] == 3, "{item}");
    }
    for route in [EMBEDDINGS, "/v2/embed", "/score", "/rerank", CHAT, COMPLETIONS, RESPONSES, MESSAGES] {
        refuses(&server, route, json!({}), "It classifies texts by 3 labels, at /classify.");
    }
    assert_eq!(server.get("/v1/models/tiny").json::<Value>().unwrap()["task"], "classify");

    let chat = flowrig("chat", model("modernbert-labels")).output().unwrap();
    assert!(String::from_utf8_lossy(&chat.stderr).contains("cannot serve a chat"), "{chat:?}");
}

#[test]
fn settings_that_do_not_fit_the_model_are_refused() {
    for (name, flags, words) in [
        ("bert", ["--runner", "generate"], "--runner"),
        ("bert", ["--pooler-config", r#"{"dimensions": 8}"#], "Matryoshka"),
        ("bert", ["--pooler-config", r#"{"logit_mean": 1}"#], "no logits"),
        ("bert", ["--tiktoken-vocabulary", env!("CARGO_MANIFEST_PATH")], "line 1 is not a token"),
    ] {
        let error = Server::start(flowrig("serve", model(name)).args(flags)).err().unwrap();
        assert!(error.contains(words), "{error}");
    }
    let ended = flowrig("serve", model("bert")).args(["--pooler-config", r#"{"step_tag_id": 1}"#]).output().unwrap();
    assert!(String::from_utf8_lossy(&ended.stderr).contains("`step_tag_id` is not supported"), "{ended:?}");
}
