//! A model with random weights fits a constraint only if it is held to it.

use serde_json::{Value, json};

use crate::support::*;

fn schema() -> Value {
    let properties =
        json!({"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer"}, "ok": {"type": "boolean"}});
    json!({"type": "object", "properties": properties, "required": ["name", "age", "ok"]})
}

#[track_caller]
fn assert_fits(text: &Value) {
    let person: Value = text.as_str().unwrap().parse().unwrap_or_else(|_| panic!("{text}"));
    assert!(person["name"].is_string() && person["age"].is_number() && person["ok"].is_boolean(), "{text}");
}

#[test]
fn every_api_holds_its_text_to_a_schema() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let format = json!({"type": "json_schema", "name": "person", "schema": schema()});
    for (route, changes, text) in [
        (
            CHAT,
            json!({"response_format": {"type": "json_schema", "json_schema": format}}),
            "/choices/0/message/content",
        ),
        (COMPLETIONS, json!({"prompt": "a", "structured_outputs": {"json": schema()}}), "/choices/0/text"),
        (
            COMPLETIONS,
            json!({"prompt": "a", "guided_json": schema().to_string(), "ignore_eos": true}),
            "/choices/0/text",
        ),
        (RESPONSES, json!({"input": "Hi", "text": {"format": format}}), "/output/0/content/0/text"),
        (MESSAGES, json!({"output_config": {"format": format}}), "/content/0/text"),
    ] {
        let body = with(&json!({"messages": hello(), "max_tokens": 400, "seed": 1}), changes);
        assert_fits(server.post(route, &body).pointer(text).unwrap());
    }
}

#[test]
fn regexes_choices_and_grammars_end_by_themselves() {
    let server = Server::of(fixture("base-f16"), &[]);
    for (kind, value) in [
        ("regex", json!("(é|no){2}")),
        ("choice", json!(["éé", "éno", "noé", "nono"])),
        ("grammar", json!("root ::= word word\nword ::= \"é\" | \"no\"")),
    ] {
        for changes in
            [json!({"structured_outputs": {kind: value}}), json!({format!("guided_{kind}"): value, "min_tokens": 9})]
        {
            for choice in items(&server.post(COMPLETIONS, &with(&json!({"prompt": "a", "n": 4}), changes))["choices"]) {
                assert!(["éé", "éno", "noé", "nono"].contains(&choice["text"].as_str().unwrap()), "{choice}");
                assert_eq!(choice["finish_reason"], "stop");
            }
        }
    }
}

#[test]
fn a_model_that_prefers_white_space_still_closes_its_object() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let mut biases = json!({server.tokenize("}")[0].to_string(): 30});
    [" ", "\n", "\t"].iter().for_each(|space| biases[server.tokenize(space)[0].to_string()] = 100.into());
    let body =
        json!({"prompt": "a", "max_tokens": 99, "logit_bias": biases, "response_format": {"type": "json_object"}});
    assert_eq!(server.complete(&body)["text"].as_str().unwrap().parse::<Value>().unwrap(), json!({}));
}

#[test]
fn constrained_requests_get_the_same_bits_in_a_crowd_and_after_preemption() {
    let body =
        |seed: usize| json!({"prompt": "a", "seed": seed, "max_tokens": 150, "logprobs": 1, "guided_json": schema()});
    let alone = Server::of(fixture("chat-bf16"), &[]);
    let crowded = &Server::of(fixture("chat-bf16"), &["--threads", "2", "--kv-cache-memory-bytes", "60K"]);
    std::thread::scope(|scope| {
        let clients: Vec<_> = (0..10).map(|seed| scope.spawn(move || crowded.complete(&body(seed)))).collect();
        for (seed, client) in clients.into_iter().enumerate() {
            assert_eq!(client.join().unwrap(), alone.complete(&body(seed)));
        }
    });
}
