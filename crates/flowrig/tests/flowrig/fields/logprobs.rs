//! Checks which alternatives a token's logprobs list, and how they are spelled.

use serde_json::{Value, json};

use super::{plain, refused};
use crate::support::*;

const VOCAB_SIZE: usize = 448;

fn keys(object: &Value) -> Vec<String> {
    object.as_object().unwrap().keys().cloned().collect()
}

fn spelled(id: &Value) -> String {
    format!("token_id:{id}")
}

#[test]
fn tokens_are_spelled_as_ids_if_the_request_or_else_the_server_says_so() {
    let body = with(&plain(), json!({"logprobs": 2, "return_token_ids": true}));
    let chat = with(&body, json!({"logprobs": true, "top_logprobs": 2}));
    for (flags, default) in [(&[][..], false), (&["--return-tokens-as-token-ids"], true)] {
        let server = Server::of(fixture("chat-bf16"), flags);
        for asked in [None, Some(true), Some(false)] {
            let changes = json!({"return_tokens_as_token_ids": asked});
            let as_ids = asked.unwrap_or(default);
            let choice = server.complete(&with(&body, changes.clone()));
            let expected = Value::from_iter(items(&choice["token_ids"]).iter().map(spelled));
            assert_eq!(choice["logprobs"]["tokens"] == expected, as_ids);
            assert!(keys(&choice["logprobs"]["top_logprobs"][0]).iter().all(|key| key.contains("token_id:") == as_ids));

            let choice = server.post(CHAT, &with(&chat, changes))["choices"][0].take();
            let first = &choice["logprobs"]["content"][0];
            assert_eq!(first["token"] == spelled(&choice["token_ids"][0]), as_ids);
            assert_eq!(joined([first], "/top_logprobs/1/token").starts_with("token_id:"), as_ids);
        }
    }
}

#[test]
fn max_logprobs_bounds_every_list_of_alternatives() {
    let server = Server::of(fixture("chat-bf16"), &["--max-logprobs", "30", "--return-tokens-as-token-ids"]);
    let choice = server.complete(&with(&plain(), json!({"logprobs": 30, "prompt_logprobs": 30, "temperature": 0})));
    assert_eq!(keys(&choice["logprobs"]["top_logprobs"][0]).len(), 30);
    for count in [31, -1] {
        for (route, field) in [(COMPLETIONS, "logprobs"), (COMPLETIONS, "prompt_logprobs"), (CHAT, "top_logprobs")] {
            refused(&server, route, json!({field: count}), &format!("`{field}` asks for"));
        }
    }
}

#[test]
fn named_tokens_get_the_logprobs_that_they_have_in_the_whole_vocabulary() {
    let server = Server::of(fixture("chat-bf16"), &["--max-logprobs", "-1", "--return-tokens-as-token-ids"]);
    let body = with(&plain(), json!({"logit_bias": {"300": 100}, "logprobs": -1}));
    let all = server.complete(&body)["logprobs"]["top_logprobs"].take();
    let naming = with(&body, json!({"logprobs": 2, "logprob_token_ids": [447, 7, 7]}));
    let named = server.complete(&naming)["logprobs"]["top_logprobs"].take();
    assert_eq!(items(&named).len(), 6);
    for (all, named) in items(&all).iter().zip(items(&named)) {
        let total: f64 = all.as_object().unwrap().values().map(|logprob| logprob.as_f64().unwrap().exp()).sum();
        assert!(keys(all).len() == VOCAB_SIZE && (total - 1.0).abs() < 1e-5);
        assert_eq!(keys(named), ["token_id:447", "token_id:7", "token_id:300"]);
        assert!(keys(named).iter().all(|key| named[key] == all[key]));
    }

    // A chunk with this many entries is written on another thread.
    let scoring = with(&body, json!({"prompt": [9, 10, 11, 12], "echo": true, "max_tokens": 1}));
    assert_eq!(server.stream(COMPLETIONS, &scoring)[0]["choices"][0], server.complete(&scoring));

    // The tokens of an echoed prompt keep their likeliest alternatives.
    let echoed = |body: &Value| {
        let changes = json!({"prompt": [9, 10], "echo": true, "logprobs": 2});
        server.complete(&with(body, changes))["logprobs"]["top_logprobs"][1].take()
    };
    assert_eq!(echoed(&naming), echoed(&body));

    let chat = server.post(CHAT, &with(&naming, json!({"logprobs": true, "logprob_token_ids": [7, 300]})));
    let alternatives = items(&chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]);
    assert_eq!(joined(alternatives, "/token"), "token_id:300token_id:7");

    for changes in [
        json!({"logprob_token_ids": [7]}),
        json!({"logprob_token_ids": [VOCAB_SIZE], "logprobs": 0}),
        json!({"logprob_token_ids": vec![7; 257], "logprobs": 0}),
        json!({"logprob_token_ids": [7], "logprobs": 0, "echo": true, "max_tokens": 0}),
    ] {
        refused(&server, COMPLETIONS, changes, "`logprob_token_ids`");
    }
}
