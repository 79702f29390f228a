//! Checks how embedders, cross-encoders and classifiers are recognised and loaded, and what refuses them.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::ranks;
use crate::support::*;

const EMBEDDINGS: &str = "/v1/embeddings";
const MAX_ERROR: f64 = 1e-4;

fn model(name: &str) -> PathBuf {
    fixture(&format!("pooling/{name}"))
}

fn embed(server: &Server, text: &str) -> Value {
    server.post(EMBEDDINGS, &json!({"input": text}))["data"][0]["embedding"].take()
}

/// Sends each input of a fixture to the route for its kind, and compares with sentence-transformers' result.
pub fn assert_agrees(server: &Server, name: &str, max_error: f64) {
    let entries: Value = fs::read_to_string(model(name).join("expected.json")).unwrap().parse().unwrap();
    for entry in items(&entries) {
        let input = &entry["input"];
        let own = if input.is_array() {
            json!([server.post("/v1/score", &json!({"text_1": input[0], "text_2": input[1]}))["data"][0]["score"]])
        } else if name.ends_with("labels") {
            server.post("/classify", &json!({"input": input}))["data"][0]["probs"].take()
        } else {
            let body = json!({"input": input, "prompt_name": entry["prompt_name"]});
            server.post(EMBEDDINGS, &body)["data"][0]["embedding"].take()
        };
        let [own, expected] =
            [&own, &entry["result"]].map(|list| Vec::from_iter(items(list).iter().flat_map(Value::as_f64)));
        let is_close = |(own, expected): (&f64, &f64)| (own - expected).abs() <= max_error * expected.abs().max(1.0);
        let agrees = own.len() == expected.len() && own.iter().zip(&expected).all(is_close);
        assert!(agrees, "{name} gives {own:?} for {input}, and not {expected:?}");
    }
}

#[track_caller]
fn assert_fails(subcommand: &str, model: &Path, flags: &[&str], words: &str) {
    let output = flowrig(subcommand, model).args(flags).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && log.contains(words), "{words} is not in {log}");
}

#[test]
fn every_fixture_agrees_with_sentence_transformers_without_a_flag() {
    for entry in fixture("pooling").read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        // A bare encoder's vectors are normalised, as in vLLM, but not by sentence-transformers.
        let unnormalised = ["--pooler-config", r#"{"use_activation": false}"#];
        let server = Server::of(entry.path(), if name == "distilbert" { &unnormalised } else { &[] });
        assert_eq!(server.log.contains("KV cache"), name.starts_with("qwen3"), "{}", server.log);
        assert!(!server.log.contains("WARN"), "{}", server.log);
        assert_agrees(&server, &name, MAX_ERROR);
    }
}

#[test]
fn the_limit_comes_from_either_layout_and_a_step_holds_it() {
    let limit = |server: &Server| server.get("/v1/models").json::<Value>().unwrap()["data"][0]["max_model_len"].take();
    for (name, expected) in [("bert", 176), ("mpnet", 180), ("xlm-roberta-cross", 192)] {
        assert_eq!(limit(&Server::of(model(name), &[])), expected, "{name}");
    }
    let server = Server::of(model("mpnet"), &["--max-model-len", "200", "--max-num-batched-tokens", "32"]);
    assert_eq!(server.post(EMBEDDINGS, &json!({"input": "a".repeat(192)}))["usage"]["prompt_tokens"], 200);
    assert_fails("serve", &model("mpnet"), &["--max-model-len", "201"], "allow 200");
}

#[test]
fn the_files_may_cut_each_vector_and_choose_the_side_that_a_text_loses() {
    let folder = copy_of("pooling/modernbert");
    edit_json(&folder.path().join("config_sentence_transformers.json"), json!({"truncate_dim": 12}));
    edit_json(&folder.path().join("tokenizer_config.json"), json!({"truncation_side": "left"}));
    let server = Server::of(&folder, &[]);
    let wanted = embed(&server, "role");
    assert_eq!(items(&wanted).len(), 12);
    // This text is not taken for the key of a message.
    let named = json!({"input": [{"text": "role"}], "dimensions": 12});
    for body in [named, json!({"input": "a new role", "truncate_prompt_tokens": 6})] {
        assert_eq!(server.post(EMBEDDINGS, &body)["data"][0]["embedding"], wanted, "{body}");
    }
}

#[test]
fn overrides_make_a_reranker_of_a_model_that_generates() {
    let folder = copy_of("pooling/qwen3-rerank");
    fs::remove_file(folder.path().join("modules.json")).unwrap();
    let overrides = json!({
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": true,
    });
    assert_agrees(&Server::of(&folder, &["--hf-overrides", &overrides.to_string()]), "qwen3-rerank", MAX_ERROR);
    let unknown = with(&overrides, json!({"classifier_from_token": ["no", "perhaps"]})).to_string();
    assert_fails("serve", folder.path(), &["--hf-overrides", &unknown], "must be in the model's vocabulary");
    Server::of(model("qwen3-rerank"), &["--runner", "generate"]).complete(&json!({"prompt": "A", "max_tokens": 1}));
}

#[test]
fn a_chat_model_with_stray_modules_generates_unless_it_is_told_to_pool() {
    let body = json!({"prompt": "Hi", "seed": 1, "max_tokens": 4, "logprobs": 0});
    let reply = |folder: &Path| {
        let reply = Server::of(folder, &[]).post(COMPLETIONS, &body);
        [reply["choices"].clone(), reply["system_fingerprint"].clone()]
    };
    let expected = reply(&fixture("chat-bf16"));
    let folder = copy_of("chat-bf16");
    for modules in [fs::read_to_string(model("qwen3-embed").join("modules.json")).unwrap(), "damaged".into()] {
        fs::write(folder.path().join("modules.json"), modules).unwrap();
        assert_eq!(reply(folder.path()), expected);
    }
    // The last token's vector has the same bits from a prompt in chunks, and from the prefix cache.
    let text = "The river bends twice before the mill. ".repeat(4);
    let whole = embed(&Server::of(fixture("chat-bf16"), &["--runner", "pooling"]), &text);
    let chunked = Server::of(fixture("chat-bf16"), &["--runner", "pooling", "--max-num-batched-tokens", "16"]);
    assert_eq!([embed(&chunked, &text), embed(&chunked, &text)], [whole.clone(), whole]);
}

#[test]
fn what_would_change_the_vectors_is_refused_by_name() {
    let cases = [
        ("bert", "1_Pooling/config.json", json!({"pooling_mode_weightedmean_tokens": true}), "weightedmean"),
        ("bert", "1_Pooling/config.json", json!({"pooling_mode_cls_token": true}), "just one pooling"),
        ("mpnet", "1_Pooling/config.json", json!({"pooling_mode": ["cls", "mean"]}), "`pooling_mode`"),
        ("mpnet", "2_Dense/config.json", json!({"activation_function": "torch.nn.ReLU"}), "`activation_function`"),
        ("mpnet", "3_Dense/config.json", json!({"in_features": 32}), "must be 40"),
        ("mpnet", "config_sentence_transformers.json", json!({"default_prompt_name": "x"}), "`default_prompt_name`"),
        ("bert", "sentence_bert_config.json", json!({"config_args": {"num_hidden_layers": 1}}), "`config_args`"),
        ("bert", "config.json", json!({"position_embedding_type": "alibi"}), "absolute positions"),
        ("bert", "config.json", json!({"architectures": ["BertForTokenClassification"]}), "`architectures`"),
        ("xlm-roberta-cross", "config.json", json!({"pad_token_id": 201}), "`max_position_embeddings`"),
    ];
    for (name, file, changes, words) in cases {
        let folder = copy_of(&format!("pooling/{name}"));
        edit_json(&folder.path().join(file), changes);
        assert_fails("serve", folder.path(), &[], words);
    }
    let folder = copy_of("pooling/bert");
    fs::remove_file(folder.path().join("2_Dense/model.safetensors")).unwrap();
    assert_fails("serve", folder.path(), &[], "Dense module has no model.safetensors");
    let modules = folder.path().join("modules.json");
    fs::write(&modules, fs::read_to_string(&modules).unwrap().replace("models.Dense", "models.LSTM")).unwrap();
    assert_fails("serve", folder.path(), &[], "its modules are Transformer, Pooling, LSTM, Normalize");
}

#[test]
fn what_needs_logits_refuses_a_model_that_pools() {
    let bert = model("bert");
    let output = tempfile::tempdir().unwrap();
    let output = output.path().join("int8").display().to_string();
    let text = fixture("../LICENSE").display().to_string();
    assert_fails("quantize", &bert, &["-q", "int8", "-o", &output], "`flowrig quantize` is for models that generate");
    assert_fails("perplexity", &bert, &["--text", &text], "`flowrig perplexity` is for models that generate");
    assert_fails("bench", &bert, &[], "`flowrig bench` is for models that generate");
    let ngram = r#"{"method": "ngram", "num_speculative_tokens": 2}"#;
    assert_fails("serve", &bert, &["--speculative-config", ngram], "this model pools");
    let draft = json!({"model": bert, "num_speculative_tokens": 2}).to_string();
    assert_fails("serve", &fixture("chat-bf16"), &["--speculative-config", &draft], "which a text encoder lacks");
    assert_fails("serve", &fixture("gguf/gemma2.gguf"), &["--runner", "pooling"], "not supported from a GGUF file");
}

#[test]
fn dummy_weights_need_no_file_of_weights() {
    for name in ["mpnet", "modernbert-labels", "qwen3-rerank"] {
        let folder = copy_of(&format!("pooling/{name}"));
        let weights = files_of(&format!("pooling/{name}")).into_iter().filter(|file| file.ends_with(".safetensors"));
        weights.for_each(|file| fs::remove_file(folder.path().join(file)).unwrap());
        assert_agrees(&Server::of(&folder, &["--load-format", "dummy"]), name, 100.0);
    }
}

#[test]
fn ranks_share_out_heads_and_a_decoders_layers() {
    let Some(mpiexec) = ranks::mpiexec() else { return };
    for (name, flags) in [("mpnet", "-tp 2"), ("bert-cross", "-tp 2"), ("qwen3-embed", "-pp 2")] {
        let folder = copy_of(&format!("pooling/{name}"));
        assert_agrees(&ranks::serve(&mpiexec, "-n 2", &folder, &format!("{flags} --threads 1")), name, MAX_ERROR);
    }
}
