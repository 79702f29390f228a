//! Checks structured output over HTTP. A model with random weights fits a constraint only if it is held to it.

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

#[test]
fn ids_that_only_the_tokenizer_or_only_the_model_has_are_refused_or_never_drawn() {
    // The first model has 400 ids and gets a 401st token, as Gemma 3 has. The second has 448 ids for its 400 tokens.
    let larger = copy_of("base-f16");
    let path = larger.path().join("tokenizer.json");
    let mut tokens = std::fs::read_to_string(&path).unwrap().parse::<Value>().unwrap()["added_tokens"].take();
    let image = with(&tokens[0], json!({"id": 400, "content": "<image>", "special": false}));
    tokens.as_array_mut().unwrap().push(image);
    edit_json(&path, json!({"added_tokens": tokens}));
    let (larger, smaller) = (Server::of(&larger, &[]), Server::of(fixture("chat-bf16"), &[]));

    let body = json!({"prompt": "Hi", "max_tokens": 20, "seed": 1, "logprobs": 5});
    let choice = with(&body, json!({"structured_outputs": {"choice": ["<image>"]}, "bad_words": ["<image>"]}));
    assert_eq!(larger.complete(&choice)["text"], "<image>");
    assert_eq!(
        smaller.complete(&with(&choice, json!({"logit_bias": {"447": 100}, "bad_words": []})))["text"],
        "<image>"
    );
    for (server, changes, words) in [
        (&larger, json!({"prompt": "<image>"}), "400 is out of range"),
        (&larger, json!({"logit_bias": {"400": 1}}), "below 400"),
        (&larger, json!({"structured_outputs": {"grammar": "start: <[400]>"}}), "cannot be enforced"),
        (&smaller, json!({"structured_outputs": {"grammar": "start: <[400]>"}}), "cannot be enforced"),
    ] {
        assert_refused(server.send(COMPLETIONS, with(&body, changes).to_string()), 400, words);
    }
}

#[test]
fn a_turn_ends_at_any_token_that_the_generation_config_lists_and_it_is_not_shown() {
    let model = copy_of("chat-bf16");
    let path = model.path().join("tokenizer.json");
    let mut tokens = std::fs::read_to_string(&path).unwrap().parse::<Value>().unwrap()["added_tokens"].take();
    for (id, content, is_special) in [(400, "<end_of_turn>", false), (401, "<|end|>", true)] {
        let token = with(&tokens[0], json!({"id": id, "content": content, "special": is_special}));
        tokens.as_array_mut().unwrap().push(token);
    }
    edit_json(&path, json!({"added_tokens": tokens}));
    edit_json(&model.path().join("generation_config.json"), json!({"eos_token_id": [2, 400, 401]}));
    let server = Server::of(&model, &[]);
    for id in ["400", "401"] {
        for (regex, text) in [(None, ""), (Some("a.*"), "a")] {
            let body = json!({"messages": hello(), "temperature": 0, "logit_bias": {id: 100}, "guided_regex": regex});
            let choice = server.post(CHAT, &body)["choices"][0].take();
            let content = choice["message"]["content"].as_str().unwrap();
            assert!(
                choice["finish_reason"] == "stop" && content.starts_with(text) && !content.contains('<'),
                "{choice}"
            );
        }
    }
}
