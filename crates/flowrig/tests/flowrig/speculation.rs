//! Checks that speculation changes no reply. Whether a server drafts depends on timing, so requests repeat until it
//! has.

use serde_json::{Value, json};

use crate::support::*;

fn requests() -> Vec<Value> {
    let plain = json!({"prompt": "one two one two one two one", "max_tokens": 60, "ignore_eos": true, "seed": 5});
    let few = json!([40, 41, 42]);
    let changes = [
        json!({"temperature": 0, "logprobs": 2}),
        json!({"temperature": 0.7, "allowed_token_ids": few, "n": 2}),
        json!({"temperature": 0, "allowed_token_ids": few, "frequency_penalty": 0.2, "repetition_penalty": 1.1}),
        json!({"structured_outputs": {"regex": "(ab ){6}[0-9]{3}(cd ){6}"}, "ignore_eos": false}),
        json!({"structured_outputs": {"regex": "(ab ){9}c(ab ){9}"}, "ignore_eos": false, "stop": "cab ab a"}),
        json!({"temperature": 0, "logit_bias": {"40": 100}, "stop_token_ids": [40], "min_tokens": 21}),
        json!({"prompt": "<think>one", "temperature": 0, "logit_bias": {"40": 100}, "thinking_token_budget": 20}),
    ];
    changes.into_iter().map(|changes| with(&plain, changes)).collect()
}

fn reply(server: &Server, request: &Value) -> [Value; 2] {
    let mut reply = server.post(COMPLETIONS, request);
    [reply["choices"].take(), reply["usage"]["completion_tokens"].take()]
}

/// Compares replies until the server counts some draft tokens of this `kind`.
fn check(config: Value, flags: &[&str], kind: &str) {
    let thinking = ["--reasoning-parser", "qwen3"];
    let plain = Server::of(fixture("chat-bf16"), &thinking);
    let expected = Vec::from_iter(requests().iter().map(|request| reply(&plain, request)));
    let server = Server::of(
        fixture("chat-bf16"),
        &[&["--speculative-config", &config.to_string()], &thinking[..], flags].concat(),
    );
    wait_until(|| {
        requests().iter().zip(&expected).for_each(|(request, expected)| assert_eq!(&reply(&server, request), expected));
        server.metric(&format!("spec_decode_num_{kind}_tokens_total")) > 0.0
    });
    std::thread::scope(|scope| {
        for (request, expected) in requests().into_iter().zip(&expected) {
            let server = &server;
            scope.spawn(move || assert_eq!(&reply(server, &request), expected));
        }
    });
    assert!(server.metric("spec_decode_num_draft_tokens_total") >= server.metric("spec_decode_num_drafts_total"));
}

#[test]
fn replies_are_the_same_with_prompt_lookup() {
    check(json!({"method": "ngram", "num_speculative_tokens": 5}), &["--target-tpot-ms", "500"], "accepted");
}

#[test]
fn replies_are_the_same_with_a_draft_model_whose_context_and_cache_are_small() {
    let draft = copy_of("chat-bf16");
    edit_json(&draft.path().join("config.json"), json!({"max_position_embeddings": 50}));
    check(json!({"model": draft.path(), "quantization": "int8"}), &["--kv-cache-memory-bytes", "150K"], "accepted");
}

/// The head's weights are random, so hardly any of its tokens are accepted.
#[test]
fn replies_are_the_same_with_a_learned_drafter() {
    check(json!({"method": "eagle3", "model": fixture("drafters/eagle3-specforge")}), &[], "draft");
}

#[test]
fn a_config_that_cannot_work_is_refused_and_one_of_another_method_is_named() {
    for (config, words) in [
        ("ngram", "JSON"),
        (r#"{"method": "ngram", "num_speculative_tokens": 0}"#, "`num_speculative_tokens` must be"),
        (r#"{"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}"#, "must not be above"),
        (r#"{"method": "draft_model"}"#, "`model` must name"),
        (r#"{"method": "eagle3"}"#, "`model` must name the EAGLE-3 head"),
        (r#"{"model": "/absent/draft"}"#, "the draft model of --speculative-config"),
        (&json!({"model": fixture("base-f16")}).to_string(), "use a draft model with the same tokenizer"),
    ] {
        let output = flowrig("serve", fixture("chat-bf16"))
            .args(["--port", "0", "--speculative-config", config])
            .output()
            .unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
    let server = Server::of(fixture("chat-bf16"), &["--speculative-config", r#"{"model": "org/EAGLE-head"}"#]);
    assert!(server.log.contains(r#"the method "eagle" is not supported"#), "{}", server.log);
}
