//! Checks individual request fields, and the limits that an operator sets on them.

mod costs;
mod logprobs;
mod messages;
mod thinking;

use serde_json::{Value, json};

use crate::support::*;

/// Returns a body that is valid on every route.
fn plain() -> Value {
    json!({"prompt": "Hi", "messages": hello(), "max_tokens": 6, "ignore_eos": true, "seed": 1})
}

fn refused(server: &Server, route: &str, changes: Value, words: &str) {
    assert_refused(server.send(route, with(&plain(), changes).to_string()), 400, words);
}

#[test]
fn a_field_that_is_not_implemented_is_refused_by_name_unless_it_demands_nothing() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let expected = server.post(CHAT, &plain())["choices"].take();
    let demanding = json!({
        "kv_transfer_params": {"do_remote_decode": true}, "ec_transfer_params": {"a": 1}, "vllm_xargs": {"a": 1},
        "watermarking": true, "return_weight_versions": true, "use_beam_search": true, "web_search_options": {},
        "moderation": {"model": "m"}, "verbosity": "low",
    });
    for (field, value) in demanding.as_object().unwrap() {
        refused(&server, CHAT, json!({field: value}), &format!("`{field}` is not supported"));
    }
    let neutral = json!({
        "kv_transfer_params": {}, "vllm_xargs": {}, "watermarking": false, "return_weight_versions": false,
        "verbosity": "medium", "best_of": 1.0, "length_penalty": 1.0, "spaces_between_special_tokens": true,
        "thinking_token_budget": -1, "repetition_detection": {"max_pattern_size": 0}, "logprob_token_ids": [],
        "echo": false, "store": true, "metadata": {"a": "b"}, "user": "u", "service_tier": "auto", "session_id": "s",
        "prompt_cache_key": "k", "prediction": {"type": "content", "content": "a"}, "mm_payload": "tensors",
    });
    assert_eq!(server.post(CHAT, &with(&plain(), neutral))["choices"], expected);
}

#[test]
fn the_operators_max_new_tokens_is_a_cap_and_the_models_own_is_a_default() {
    let model = copy_of("chat-bf16");
    edit_json(&model.path().join("generation_config.json"), json!({"max_new_tokens": 4}));
    for (flags, most) in [
        (&[][..], 50),
        (&["--override-generation-config", r#"{"top_k": 5}"#], 50),
        (&["--override-generation-config", r#"{"max_new_tokens": 3}"#], 3),
        (&["--generation-config", model.path().to_str().unwrap()], 4),
    ] {
        let server = Server::of(&model, flags);
        let output = |route, changes| {
            let usage = server.post(route, &with(&plain(), changes))["usage"].take();
            usage["completion_tokens"].as_u64().or(usage["output_tokens"].as_u64()).unwrap()
        };
        for route in [COMPLETIONS, CHAT, MESSAGES] {
            assert_eq!([50, 2].map(|count| output(route, json!({"max_tokens": count}))), [most, 2]);
        }
        assert_eq!(output(RESPONSES, json!({"prompt": null, "input": "Hi", "max_output_tokens": 50})), most);
        assert_eq!(output(CHAT, json!({"max_tokens": null})), most.min(4));
        assert_eq!(output(COMPLETIONS, json!({"max_tokens": null})), most.min(16));
        if most < 50 {
            // The cap also decides whether the request fits the context.
            assert_eq!(output(CHAT, json!({"max_tokens": 100_000})), most);
            let body = json!({"prompt": [40, 41, 42], "max_tokens": 100_000, "truncate_prompt_tokens": -1});
            assert_eq!(server.post(COMPLETIONS, &body)["usage"]["prompt_tokens"], 3);
        }
    }
}

#[test]
fn every_reply_and_chunk_has_the_fingerprint_and_the_clients_own_id() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let body = with(&plain(), json!({"request_id": "mine", "stream_options": {"include_usage": true}}));
    let fingerprint = server.post(MESSAGES, &body)["system_fingerprint"].take();
    assert!(fingerprint.is_string());
    assert_eq!(server.stream(MESSAGES, &body)[0]["message"]["system_fingerprint"], fingerprint);
    for (route, id) in [(COMPLETIONS, "cmpl-mine"), (CHAT, "chatcmpl-mine")] {
        for reply in server.stream(route, &body).into_iter().chain([server.post(route, &body)]) {
            assert!(reply["system_fingerprint"] == fingerprint && reply["id"] == id, "{reply}");
        }
    }
}

#[test]
fn a_chat_can_echo_the_message_that_it_continues_and_return_its_prompt() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let messages = json!([hello()[0], {"role": "assistant", "content": "Well"}]);
    let body = with(&plain(), json!({"messages": messages, "continue_final_message": true}));
    let content = |body: &Value| joined([&server.post(CHAT, body)], "/choices/0/message/content");
    let echoing = with(&body, json!({"echo": true, "return_prompt_text": true}));
    assert_eq!(content(&echoing), format!("Well{}", content(&body)));
    assert_eq!(content(&with(&plain(), json!({"echo": true}))), content(&plain()));

    let prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nWell";
    assert_eq!(server.post(CHAT, &echoing)["prompt_text"], prompt);
    let events = server.stream(CHAT, &echoing);
    assert_eq!(joined(&events, "/choices/0/delta/content"), content(&echoing));
    assert_eq!(joined(&events, "/prompt_text"), prompt);
}

#[test]
fn a_stream_interval_joins_all_chunks_but_the_first() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let body = with(&plain(), json!({"max_tokens": 9, "n": 2, "stream_interval": 3, "return_token_ids": true}));
    let events = server.stream(COMPLETIONS, &body);
    for whole in items(&server.post(COMPLETIONS, &body)["choices"]) {
        let chunks = || events.iter().map(|event| &event["choices"][0]).filter(|own| own["index"] == whole["index"]);
        assert_eq!(Vec::from_iter(chunks().map(|chunk| items(&chunk["token_ids"]).len())), [1, 3, 3, 2]);
        assert_eq!(joined(chunks(), "/text"), whole["text"]);
    }
}

#[test]
fn repetition_detection_ends_a_reply_at_the_last_copy_of_its_pattern() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let rule = json!({"max_pattern_size": 3, "min_count": 4});
    let body = with(&plain(), json!({"max_tokens": 30, "allowed_token_ids": [40], "repetition_detection": rule}));
    for (min_tokens, count) in [(0, 4), (7, 7)] {
        let reply = server.post(COMPLETIONS, &with(&body, json!({"min_tokens": min_tokens})));
        let choice = &reply["choices"][0];
        assert_eq!([&choice["finish_reason"], &choice["stop_reason"]], ["repetition", "repetition_detected"]);
        assert_eq!(reply["usage"]["completion_tokens"], count);
    }
    refused(&server, CHAT, json!({"repetition_detection": {"max_pattern_size": 3}}), "`min_count`");
}

#[test]
fn only_allowed_tools_are_called_although_the_prompt_shows_all() {
    let model = long_model();
    let server = Server::of(&model, &[]);
    let function = |name: &str| json!({"type": "function", "function": {"name": name}});
    let allowing = |mode: &str, names: &[&str]| {
        let allowed = json!({"mode": mode, "tools": Value::from_iter(names.iter().map(|name| function(name)))});
        json!({"tools": [function("now"), function("tide")], "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}})
    };
    let prompt = |changes| server.post("/tokenize", &with(&plain(), changes))["tokens"].take();
    assert_eq!(prompt(allowing("auto", &["tide"])), prompt(json!({"tools": [function("now"), function("tide")]})));
    for seed in 0..4 {
        let body = json!({"messages": hello(), "max_tokens": 99, "seed": seed, "parallel_tool_calls": false});
        let reply = server.post(CHAT, &with(&body, allowing("required", &["tide"])));
        assert_eq!(reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"], "tide");
    }
    refused(&server, CHAT, allowing("auto", &["moon"]), "\"moon\", which is not in `tools`");
    refused(&server, CHAT, allowing("required", &[]), "`tool_choice`");
    refused(&server, CHAT, allowing("some", &["tide"]), "`mode`");

    // The bias makes the model begin a call of its own accord, which then only a grammar can keep to the allowed name.
    let path = model.path().join("tokenizer.json");
    let mut tokens = std::fs::read_to_string(&path).unwrap().parse::<Value>().unwrap()["added_tokens"].take();
    let opener = with(&tokens[0], json!({"id": 400, "content": "<tool_call>"}));
    tokens.as_array_mut().unwrap().push(opener);
    edit_json(&path, json!({"added_tokens": tokens}));
    let body = json!({"messages": hello(), "max_tokens": 40, "seed": 1, "logit_bias": {"400": 100}});
    let reply = Server::of(&model, &[]).post(CHAT, &with(&body, allowing("auto", &["tide"])));
    assert_eq!(reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"], "tide", "{reply}");
}
