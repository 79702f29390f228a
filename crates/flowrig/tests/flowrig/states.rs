//! Checks that a model with recurrent states, LFM2, replies the same whichever features of the server touch its states.

use serde_json::{Value, json};

use crate::families::family;
use crate::support::*;

/// Returns requests whose prompts share a prefix, and whose replies are repetitive enough for n-gram drafts.
fn requests(tokens: &[Value]) -> Vec<Value> {
    let plain = json!({"max_tokens": 50, "ignore_eos": true, "seed": 5, "logprobs": 1, "return_token_ids": true});
    let schema = json!({"type": "array", "items": {"enum": ["ab", "cd"]}, "minItems": 8, "maxItems": 8});
    let changes = [
        json!({"prompt": tokens[..140], "temperature": 0, "allowed_token_ids": [40, 41]}),
        json!({"prompt": tokens[..75], "n": 3, "allowed_token_ids": [40, 41, 42]}),
        json!({"prompt": tokens[..64], "frequency_penalty": 0.3}),
        json!({"prompt": tokens[..100], "echo": true}),
        json!({"prompt": tokens[..1], "structured_outputs": {"json": schema}, "ignore_eos": false}),
        json!({"prompt": tokens[..90], "structured_outputs": {"regex": "(ab){9}c(ab){9}"}, "ignore_eos": false, "stop": "cabab"}),
    ];
    changes.into_iter().map(|changes| with(&plain, changes)).collect()
}

/// Sends all requests at once to a server with these flags, until its `metric` shows that the feature was at work.
fn check(flags: &[&str], metric: &str) {
    let (model, expected) = family("lfm2");
    let requests = requests(items(&expected["tokens"]));
    let plain = Server::of(&model, &["--no-enable-prefix-caching"]);
    let replies = Vec::from_iter(requests.iter().map(|request| plain.post(COMPLETIONS, request)));
    let server = &Server::of(&model, flags);
    wait_until(|| {
        std::thread::scope(|scope| {
            for (request, reply) in requests.iter().zip(&replies) {
                scope.spawn(move || assert_eq!(server.post(COMPLETIONS, request)["choices"], reply["choices"]));
            }
        });
        server.metric(metric) > 0.0
    });
}

#[test]
fn replies_are_the_same_with_prefix_hits_and_small_chunks() {
    check(&["--max-num-batched-tokens", "23"], "prefix_cache_hits_total");
}

#[test]
fn replies_are_the_same_after_a_preemption() {
    check(
        &["--kv-cache-memory-bytes", "64K", "--max-num-seqs", "4", "--max-model-len", "200"],
        "num_preemptions_total",
    );
}

#[test]
fn replies_are_the_same_with_drafts_from_the_prompt_or_from_a_model_with_states() {
    let (draft, _) = family("lfm2");
    for config in [json!({"method": "ngram"}), json!({"model": draft.path(), "quantization": "int8"})] {
        check(&["--speculative-config", &config.to_string()], "spec_decode_num_accepted_tokens_total");
    }
}

#[test]
fn a_second_turn_starts_from_a_snapshot_at_the_end_of_the_first() {
    let (model, expected) = family("lfm2");
    let server = Server::of(&model, &[]);
    let ask = |prompt: &[Value], salt: &str| {
        let body = json!({"max_tokens": 30, "ignore_eos": true, "seed": 1, "logprobs": 0, "return_token_ids": true});
        let reply = server.post(COMPLETIONS, &with(&body, json!({"prompt": prompt, "cache_salt": salt})));
        (reply["choices"][0].clone(), reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap())
    };
    let (question, follow_up) = items(&expected["tokens"]).split_at(60);
    let (answer, _) = ask(question, "chat");
    let conversation = [question, items(&answer["token_ids"]), &follow_up[..20]].concat();
    let (second, cached_tokens) = ask(&conversation, "chat");
    assert_eq!(cached_tokens, 80);
    assert_eq!(ask(&conversation, "fresh"), (second, 0));
    // A template may drop the answer's thoughts, and then only the question is the same.
    assert_eq!(ask(&[question, &follow_up[..20]].concat(), "chat").1, 48);
}
