//! Checks that a damaged or unsupported model folder is refused with an error that names the cause.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::support::*;

#[track_caller]
fn assert_fails(model: &Path, flags: &[&str], words: &[&str]) {
    let error = Server::start(flowrig("serve", model).args(flags)).err().expect("the start fails");
    assert!(words.iter().all(|word| error.contains(word)) && error.contains("; "), "{words:?} and a remedy: {error}");
}

#[test]
fn a_missing_or_cut_file_is_named() {
    for file in ["config.json", "tokenizer.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors"] {
        let model = copy_of("base-f16");
        let (path, bytes) = (model.path().join(file), fs::read(model.path().join(file)).unwrap());
        for len in [0, 5, bytes.len() / 2, bytes.len() - 3] {
            fs::write(&path, &bytes[..len]).unwrap();
            assert_fails(model.path(), &[], &[file]);
        }
        fs::write(&path, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n").unwrap();
        assert_fails(model.path(), &[], &[file, "git lfs pull"]);
        fs::remove_file(&path).unwrap();
        assert_fails(model.path(), &[], &[file]);
    }
    assert_fails(Path::new("./no/such/folder"), &[], &["./no/such/folder"]);
}

#[test]
fn an_unsupported_or_wrong_field_is_named() {
    for (file, changes, words) in [
        ("config.json", json!({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}), "gpt2"),
        ("config.json", json!({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}), "spiral"),
        ("config.json", json!({"hidden_size": "big"}), "hidden_size"),
        ("config.json", json!({"num_key_value_heads": 4}), "num_key_value_heads"),
        ("config.json", json!({"intermediate_size": 8}), "gate_proj.weight"),
        ("config.json", json!({"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}}), "short_factor"),
        ("config.json", json!({"tie_word_embeddings": false}), "lm_head.weight"),
        ("generation_config.json", json!({"top_p": 7}), "generation_config.json: `top_p`"),
    ] {
        let model = copy_of("chat-bf16");
        edit_json(&model.path().join(file), changes);
        assert_fails(model.path(), &[], &[words]);
    }
}

#[test]
fn two_tables_that_differ_are_both_used_although_the_config_ties_them() {
    let model = copy_of("base-f16");
    edit_json(&model.path().join("config.json"), json!({"tie_word_embeddings": true}));
    let body = json!({"prompt": "Hi", "seed": 1, "logprobs": 0});
    assert_eq!(Server::of(&model, &[]).complete(&body), Server::of(fixture("base-f16"), &[]).complete(&body));
}

#[test]
fn a_flag_that_the_model_or_machine_cannot_meet_is_named() {
    for flags in [
        ["--max-model-len", "513"],
        ["--kv-cache-memory-bytes", "100"],
        ["--kv-cache-memory-bytes", "999999G"],
        ["--host", "192.0.2.1"],
    ] {
        assert_fails(&fixture("chat-bf16"), &flags, &[flags[0]]);
    }
}

#[test]
fn weights_with_nan_give_an_error_and_no_token() {
    let model = copy_of("base-f32");
    let (path, mut bytes) =
        (model.path().join("model.safetensors"), fs::read(fixture("base-f32/model.safetensors")).unwrap());
    bytes.last_chunk_mut::<4>().unwrap().copy_from_slice(&f32::NAN.to_le_bytes());
    fs::write(path, bytes).unwrap();
    for flags in [&[][..], &["-q", "int8"]] {
        let (server, body) = (Server::of(&model, flags), json!({"prompt": "Hi"}));
        assert_eq!(server.send(COMPLETIONS, body.to_string()).status(), 500);
        assert!(server.stream(COMPLETIONS, &body)[0]["error"]["message"].as_str().unwrap().contains("not finite"));
        assert_eq!(server.get("/health").status(), 200);
    }
}
