//! Checks the limits on what one request may cost the server before it runs or is refused.

use serde_json::{Value, json};

use super::{plain, refused};
use crate::support::*;

#[test]
fn input_that_would_take_much_time_or_memory_is_refused_by_name() {
    let model = long_model();
    let server = Server::of(&model, &[]);
    let half = || json!({"a": vec![0; 110_000]});
    refused(
        &server,
        CHAT,
        json!({"tool_choice": with(&half(), json!({"name": "f"})), "chat_template_kwargs": half()}),
        "200000 JSON values",
    );
    refused(&server, CHAT, Value::from_iter((0..1024).map(|index| (index.to_string(), 0))), "more than 1024 fields");
    refused(&server, CHAT, json!({"bad_words": vec!["a".repeat(1000); 70]}), "`bad_words`");
    refused(&server, MESSAGES, json!({"tools": [{"name": "f", "description": "a".repeat(4 << 20)}]}), "4 MiB");
    let bias = Value::from_iter((0..300).map(|id| (id.to_string(), 1)));
    refused(&server, CHAT, json!({"logit_bias": bias, "n": 1024}), "`logit_bias`");
    // Each of these tokens is `<|im_start|>`.
    refused(&server, COMPLETIONS, json!({"prompt": vec![1; 8000], "n": 1024, "echo": true}), "`echo`");
}

#[test]
#[cfg(target_os = "linux")]
fn the_bodies_that_grow_most_when_they_are_read_take_under_256_megabytes() {
    // Nested objects take the most memory for their count, and this character is six times as long in an error.
    let nested = Value::from(vec![(0..100).fold(json!(0), |inner, _| json!({"a": inner})); 650]);
    let quoted = "\x7f".repeat(15 << 20);
    let function = json!({"type": "function", "name": "f", "parameters": {"a": nested}});
    // Earlier calls may have half as many values as a body.
    let arguments = Value::from(&nested.as_array().unwrap()[..325]).to_string();
    let call = json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]});
    let model = long_model();
    for (route, changes, words) in [
        (CHAT, json!({"tools": [{"function": function}], "messages": [call]}), "context length"),
        (MESSAGES, json!({"tools": [{"name": "f", "input_schema": {"a": nested}}]}), "context length"),
        (RESPONSES, json!({"prompt": null, "input": "Hi", "tools": [function]}), "context length"),
        (CHAT, json!({"temperature": quoted}), "`temperature`"),
        (CHAT, json!({"logit_bias": {&quoted: 1}}), "`logit_bias`"),
        (CHAT, json!({"tool_choice": {"name": quoted}}), "`tool_choice`"),
    ] {
        let server = Server::of(&model, &[]);
        server.complete(&plain());
        let before = server.peak_memory();
        refused(&server, route, changes, words);
        let growth = server.peak_memory() - before;
        assert!(growth < 256_000_000, "{route} took {growth} bytes to refuse with {words}");
    }
}
