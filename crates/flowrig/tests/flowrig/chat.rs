//! Checks `flowrig chat`, the conversation in a terminal.

use std::collections::HashSet;
use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn the_terminal_chat_keeps_a_conversation_until_it_is_cleared() {
    let model = copy_of("chat-bf16");
    edit_json(&model.path().join("generation_config.json"), json!({"top_k": 1, "max_new_tokens": 12}));
    let mut chat =
        flowrig("chat", &model).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"Hello\n\nAgain\n/clear\nHello\n").unwrap();
    let output = chat.wait_with_output().unwrap();
    assert!(output.status.success());

    let server = Server::of(&model, &[]);
    let reply = |messages| server.post(CHAT, &json!({"messages": messages}))["choices"][0]["message"].take();
    let hello = json!({"role": "user", "content": "Hello"});
    let first = reply(json!([hello]));
    let second = reply(json!([hello, first, {"role": "user", "content": "Again"}]));
    let mut expected =
        [&first, &second, &first].map(|reply| format!("{}\n\n", reply["content"].as_str().unwrap())).concat();
    expected.retain(|character| !character.is_control() || "\n\t".contains(character));
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
}

#[test]
fn the_terminal_chat_attaches_a_picture_to_the_next_message() {
    let model = copy_of("pictures/qwen3_vl");
    std::fs::write(model.path().join("generation_config.json"), r#"{"top_k": 1, "max_new_tokens": 12}"#).unwrap();
    let expected: Value = serde_json::from_slice(&std::fs::read(model.path().join("expected.json")).unwrap()).unwrap();
    let mut parts =
        expected["messages"].as_array().unwrap().iter().filter_map(|turn| turn["content"].as_array()).flatten();
    let image = parts.find(|part| part["type"] == "image_url").unwrap();
    let file = model.path().join("a picture");
    std::fs::write(&file, flowrig_media::read_data_url(image["image_url"]["url"].as_str().unwrap()).unwrap()).unwrap();
    let mut command = flowrig("chat", &model);
    let mut chat = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    writeln!(chat.stdin.take().unwrap(), "/image '{}'\nHello\n/image missing.png", file.display()).unwrap();
    let output = chat.wait_with_output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("cannot attach missing.png"));

    let messages = json!([{"role": "user", "content": [image, {"type": "text", "text": "Hello"}]}]);
    let reply = Server::of(&model, &[]).post(CHAT, &json!({"messages": messages}));
    let mut reply = format!("{}\n\n", reply["choices"][0]["message"]["content"].as_str().unwrap());
    reply.retain(|character| !character.is_control() || "\n\t".contains(character));
    assert_eq!(String::from_utf8(output.stdout).unwrap(), reply);
}

#[test]
fn the_terminal_chat_narrows_its_sampling_unless_the_model_names_its_own() {
    let distinct_first_tokens = |config: Value| {
        let model = copy_of("chat-bf16");
        edit_json(&model.path().join("generation_config.json"), with(&config, json!({"max_new_tokens": 1})));
        let mut command = flowrig("chat", &model);
        let mut chat = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        chat.stdin.take().unwrap().write_all("Hi\n/clear\n".repeat(200).as_bytes()).unwrap();
        let output = String::from_utf8(chat.wait_with_output().unwrap().stdout).unwrap();
        output.lines().filter(|line| !line.is_empty()).collect::<HashSet<_>>().len()
    };
    assert!((1..=20).contains(&distinct_first_tokens(json!({}))));
    assert!(distinct_first_tokens(json!({"temperature": 100})) > 20);
}

#[test]
fn the_listing_has_chat_sampling_unless_the_operator_has_chosen() {
    let listed = |flags: &[&str]| {
        let mut models: Value = Server::of(fixture("chat-bf16"), flags).get("/v1/models").json().unwrap();
        models["data"][0]["chat_sampling"].take()
    };
    assert_eq!(listed(&[]), json!({"temperature": 0.6, "top_p": 0.9, "top_k": 20}));
    assert_eq!(listed(&["--override-generation-config", r#"{"temperature": 1}"#]), Value::Null);
    assert_eq!(listed(&["--generation-config", "vllm"]), Value::Null);
}

#[test]
fn a_model_without_a_template_cannot_chat() {
    let output = flowrig("chat", fixture("base-f16")).output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("no chat template"));
}
