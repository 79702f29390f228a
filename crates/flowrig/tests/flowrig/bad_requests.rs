//! Checks that a malformed request gets an error that names the cause, and leaves the server working.

use serde_json::{Value, json};

use crate::support::*;

fn good() -> Value {
    json!({"prompt": "Hi", "input": "Hi", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "seed": 1})
}

#[test]
fn a_bad_value_gets_a_400_that_names_its_field() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let before = server.complete(&good());
    let common = json!({
        "temperature": [-1, "hot", 1e60], "top_p": [0, 1.5], "top_k": [-2, 1.5], "min_p": [2], "n": [0, 1025],
        "repetition_penalty": [0], "presence_penalty": [3], "frequency_penalty": [-3], "seed": [1.5, 1e30, "1"],
        "max_tokens": [0, -1, 2.5], "stop": ["", [1], vec!["a"; 65], "a".repeat(2000)], "stop_token_ids": [[448], [-1]],
        "stream": ["yes"], "stream_options": [1, {"include_usage": 1}], "model": [1], "cache_salt": [1],
        "logit_bias": [{"448": 5}, {"a": 5}, {"1": 101}, [1]], "tools": [[{}], [{"type": "web_search"}], 1],
        "response_format": [{"type": "xml"}, {"type": "json_schema"}, "json"], "min_tokens": [-1, 4], "priority": [0.5],
        "allowed_token_ids": [[], [400]], "bad_words": [[""], [1]], "truncate_prompt_tokens": [0, 513], "best_of": [2],
        "structured_outputs": [{"regex": "("}, {"choice": []}, {"json": "{"}, {"regex": "a", "grammar": "b"}, {"yaml": 1}],
        "guided_json": [{"type": "colour"}], "guided_grammar": ["start: missing"], "prompt_logprobs": [21],
    });
    let completion =
        json!({"prompt": [null, 1, [-1], [1, "a"], ["a", 1], {}, vec!["a"; 1025]], "logprobs": [21, -1, true]});
    let image = json!([{"role": "user", "content": [{"type": "image_url"}]}]);
    let chat = json!({"messages": [null, [], "Hi", [1], [{"content": "Hi"}], [{"role": "user"}], image], "top_logprobs": [2],
            "tool_choice": ["required", "any", {"function": {"name": "absent"}}], "documents": [[{"text": "a"}]]});
    let limits = json!({"temperature": [-1], "top_p": [2], "tools": [[{"type": "web_search"}]], "tool_choice": [1]});
    let message =
        with(&limits, json!({"messages": [[], [{"role": "tool"}], image], "max_tokens": [null, 0], "system": [1]}));
    let response = with(
        &limits,
        json!({"input": [null, [], [1], image], "previous_response_id": ["a"], "max_output_tokens": [0], "tools": [[{"type": "other"}]]}),
    );
    for (route, cases) in [
        (COMPLETIONS, with(&common, completion)),
        (CHAT, with(&common, chat)),
        (MESSAGES, message),
        (RESPONSES, response),
    ] {
        for (field, values) in cases.as_object().unwrap() {
            for value in values.as_array().unwrap() {
                assert_refused(
                    server.send(
                        route,
                        with(
                            &with(&good(), json!({"prompt": (route != RESPONSES).then_some("Hi")})),
                            json!({field: value}),
                        )
                        .to_string(),
                    ),
                    400,
                    &format!("`{field}`"),
                );
            }
        }
    }
    assert_eq!(server.complete(&good()), before);
}

#[test]
fn null_neutral_and_unknown_fields_change_nothing() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let extras =
        json!({"stop": null, "model": null, "top_p": 1, "logit_bias": {}, "best_of": 1, "colour": "red", "n": 1.0});
    assert_eq!(server.complete(&with(&good(), extras)), server.complete(&good()));
}

#[test]
fn extreme_settings_still_give_tokens() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    for (field, value) in [
        ("temperature", 1e-44),
        ("temperature", 3e38),
        ("repetition_penalty", 1e-44),
        ("repetition_penalty", 3e38),
        ("top_p", 1e-44),
        ("top_k", 1e300),
        ("min_p", 1.0),
    ] {
        let choice = server.complete(&with(&good(), json!({field: value, "ignore_eos": true})));
        assert_eq!(choice["finish_reason"], "length");
    }
}

#[test]
fn what_cannot_fit_is_refused_with_the_sizes() {
    let server = Server::of(fixture("chat-bf16"), &["--kv-cache-memory-bytes", "60K"]);
    for (changes, words) in [
        (json!({"prompt": vec![1; 600]}), "512 tokens, but the request has 600 prompt tokens"),
        (json!({"prompt": vec![1; 512], "max_tokens": null}), "maximum context length"),
        (json!({"max_tokens": u64::MAX}), "maximum context length"),
        (json!({"prompt": "word ".repeat(1_000_000)}), "has at least"),
        (json!({"prompt": vec![1; 200]}), "KV cache holds 160 tokens"),
        (json!({"prompt": [1, 448]}), "448 is out of range"),
        (json!({"prompt": ""}), "empty"),
        (json!({"prompt": [], "stream": true}), "empty"),
    ] {
        assert_refused(server.send(COMPLETIONS, with(&good(), changes).to_string()), 400, words);
    }
}

#[test]
fn one_request_cannot_ask_for_unbounded_memory() {
    let model = long_model();
    let server = Server::of(&model, &[]);
    for (changes, words) in [
        (json!({"prompt": vec![1; 9000]}), "`n`"),
        (json!({"max_tokens": 200, "logprobs": 20}), "`logprobs`"),
        (json!({"guided_choice": ["a".repeat(30_000)]}), "`n`"),
    ] {
        assert_refused(
            server.send(COMPLETIONS, with(&with(&good(), json!({"n": 1024})), changes).to_string()),
            400,
            words,
        );
    }
}

#[test]
fn a_wrong_body_route_or_model_gets_an_error_in_json() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    for body in [&b""[..], b"{", b"[]", b"{\"prompt\": \"\xFF\"}"] {
        assert_refused(server.send(COMPLETIONS, body), 400, "not a JSON object");
    }
    let deep = format!(r#"{{"messages": [{{"content": {}{}}}]}}"#, "[".repeat(100_000), "]".repeat(100_000));
    assert_refused(server.send(CHAT, deep), 400, "`messages`");
    assert_refused(server.send(COMPLETIONS, vec![b' '; (16 << 20) + 1]), 413, "16 MiB");
    assert_refused(server.send(CHAT, with(&good(), json!({"model": "other"})).to_string()), 404, "`other`");
    assert_refused(server.get("/v1/other"), 404, "/v1/other");
    assert_refused(server.send("/v1/embeddings", "{}"), 400, "This model generates text");
    let wide = json!({"messages": [{"role": "user", "content": "\"", "other": vec![0; 200_000]}]});
    assert_refused(server.send(CHAT, wide.to_string()), 400, "more than 200000 JSON values");
    assert_refused(server.get(CHAT), 405, "GET");
}
