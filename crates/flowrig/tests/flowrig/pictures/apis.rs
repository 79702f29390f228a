//! Checks that every way to send a picture gives the prompt and the reply that Transformers gives.

use flowrig::{Message, Model, Request};

use super::*;

const EXACT: [&str; 4] = ["--dtype", "float32", "--kv-cache-dtype", "float32"];

#[test]
fn each_family_has_the_ids_and_logprobs_of_transformers() {
    for model in fixture("pictures").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let (server, expected) = (Server::of(&model, &EXACT), expected(&model));
        let messages = json!({"messages": expected["messages"]});
        assert_eq!(server.post("/tokenize", &messages)["tokens"], expected["tokens"], "{model:?}");
        let settings = json!({"max_tokens": 1, "n": 2, "prompt_logprobs": 0, "return_token_ids": true});
        let reply = server.post(CHAT, &with(&messages, settings));
        assert_eq!(reply["prompt_token_ids"], expected["tokens"]);
        assert_eq!(reply["choices"][0]["prompt_logprobs"], reply["choices"][1]["prompt_logprobs"]);
        let scored = items(&reply["prompt_logprobs"]).iter().zip(items(&expected["tokens"])).skip(1);
        let served = scored.map(|(entry, id)| entry[id.to_string()]["logprob"].as_f64().unwrap());
        let wanted = items(&expected["logprobs"]);
        let sum: f64 = served.zip(wanted).map(|(served, wanted)| (served - wanted.as_f64().unwrap()).abs()).sum();
        assert!(sum / (wanted.len() as f64) < 0.001, "{model:?} is off by {sum} over {} tokens", wanted.len());
    }
}

#[test]
fn all_apis_batch_files_and_the_library_give_one_reply() {
    let (server, host, [url, other]) = (Server::of(model(), &ALLOW_HOST), Host::start(), data_urls());
    host.files().next = vec![file_of(&url)];
    let ask = |body: &Value| server.post(CHAT, &with(body, json!({"logprobs": true})));
    let (first, body) = (ask(&question(&url)), question(&url));
    let (text, count) = (&first["choices"][0]["message"]["content"], &first["usage"]["prompt_tokens"]);
    assert_ne!(ask(&question(&other))["choices"], first["choices"]);
    for part in [
        picture(&host.url),
        json!({"image_url": url}),
        json!({"type": "image_url", "image_url": url, "uuid": "a"}),
        json!({"type": "input_image", "image_url": url, "detail": "auto"}),
    ] {
        let again = ask(&with(&body, json!({"messages": [user(json!([part, "What?"]))]})));
        assert_eq!(again["choices"], first["choices"]);
        assert!(again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(0));
    }
    let data = json!({"type": "base64", "media_type": "image/png", "data": base64_of(&url)});
    for source in [data, json!({"type": "url", "url": host.url})] {
        let blocks = json!([{"type": "image", "source": source}, {"type": "text", "text": "What?"}]);
        let body = with(&body, json!({"messages": [user(blocks)]}));
        assert_eq!(server.post(MESSAGES, &body)["content"][0]["text"], *text);
        assert_eq!(server.post("/v1/messages/count_tokens", &body)["input_tokens"], *count);
    }
    let parts = json!([{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]);
    let response = server.post(RESPONSES, &with(&body, json!({"input": [user(parts)], "max_output_tokens": 8})));
    assert_eq!(response["output"][0]["content"][0]["text"], *text);
    let next = json!({"input": "Why?", "previous_response_id": response["id"], "max_output_tokens": 1});
    let history = json!([body["messages"][0], {"role": "assistant", "content": text}, user("Why?".into())]);
    let whole = server.post("/tokenize", &json!({"messages": history}));
    assert_eq!(server.post(RESPONSES, &next)["usage"]["input_tokens"], whole["count"]);

    let library = Model::loader(model()).flag("threads", 1).flag(ALLOW_HOST[0], ALLOW_HOST[1]).load().unwrap();
    let empty = Message::from(("user", ""));
    for message in [empty.clone().picture(file_of(&url)), empty.picture_url(&host.url)] {
        let request = Request::chat([message.text("What?")]).seed(1).max_tokens(8);
        assert_eq!(library.generate(&request).unwrap().map(|chunk| chunk.unwrap().text).collect::<String>(), *text);
    }
    let folder = tempfile::tempdir().unwrap();
    let input = folder.path().join("in.jsonl");
    std::fs::write(&input, json!({"custom_id": "1", "url": CHAT, "body": question(&host.url)}).to_string()).unwrap();
    let run = flowrig("run-batch", model()).args(ALLOW_HOST).args(["-o", "-", "-i"]).arg(&input).output().unwrap();
    let line: Value = serde_json::from_slice(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
    assert_eq!(line["response"]["body"]["choices"][0]["message"]["content"], *text);
}

#[test]
fn a_tools_picture_is_seen_in_each_api() {
    let (server, [url, other]) = (Server::of(model(), &[]), data_urls());
    let settings = json!({"max_tokens": 8, "max_output_tokens": 8, "ignore_eos": true, "seed": 1});
    let ask = |route, field: &str, items: Value| server.post(route, &with(&settings, json!({field: items})));
    let look = user("Look".into());
    let chat = |url| {
        let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
        let result = json!({"role": "tool", "tool_call_id": "1", "content": ["A", picture(url)]});
        ask(CHAT, "messages", json!([look, {"role": "assistant", "tool_calls": [call]}, result]))
    };
    let (first, second) = (chat(&url), chat(&other));
    assert_ne!(first["choices"], second["choices"]);
    let (text, count) = (&first["choices"][0]["message"]["content"], &first["usage"]["prompt_tokens"]);

    let call = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]});
    let blocks = json!([{"type": "text", "text": "A"}, {"type": "image", "source": {"type": "url", "url": url}}]);
    let result = user(json!([{"type": "tool_result", "tool_use_id": "1", "content": blocks}]));
    let message = ask(MESSAGES, "messages", json!([look, call, result]));
    assert_eq!((&message["content"][0]["text"], &message["usage"]["input_tokens"]), (text, count));

    let call = json!({"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"});
    let parts = json!([{"type": "input_text", "text": "A"}, {"type": "input_image", "image_url": url}]);
    let response =
        ask(RESPONSES, "input", json!([look, call, {"type": "function_call_output", "call_id": "1", "output": parts}]));
    assert_eq!((&response["output"][0]["content"][0]["text"], &response["usage"]["input_tokens"]), (text, count));
}
