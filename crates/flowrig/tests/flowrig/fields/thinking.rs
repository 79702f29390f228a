//! Checks the thinking budget. The tiny model never ends its reasoning by itself, so only the budget can.

use flowrig_text::ReasoningFormat;
use serde_json::{Value, json};

use super::{plain, refused};
use crate::support::*;
use crate::tools::harmony_model;

/// This template writes a request's variable `start` as the beginning of its reply.
const TEMPLATE: &str = "{{ messages[0].content }}<|im_start|>{{ start }}";

fn server(parser: &str) -> Server {
    Server::of(fixture("chat-bf16"), &["--chat-template", TEMPLATE, "--reasoning-parser", parser])
}

/// The bias makes the model write token 40, a letter, wherever it is free.
fn starting(start: &str) -> Value {
    let changes = json!({"max_tokens": 60, "logit_bias": {"40": 100}, "return_token_ids": true});
    with(&with(&plain(), changes), json!({"chat_template_kwargs": {"start": start}}))
}

fn letter(server: &Server) -> String {
    joined([&server.post("/detokenize", &json!({"tokens": [40]}))], "/prompt")
}

fn with_budget(body: &Value, tokens: usize) -> Value {
    with(body, json!({"thinking_token_budget": tokens}))
}

#[test]
fn a_thought_in_any_format_is_closed_exactly_at_its_budget() {
    for (parser, format) in [
        ("qwen3", ReasoningFormat::THINK),
        ("mistral", ReasoningFormat::MISTRAL),
        ("seed_oss", ReasoningFormat::SEED),
        ("granite", ReasoningFormat::GRANITE),
    ] {
        let server = server(parser);
        let (letter, closing) = (letter(&server), server.tokenize(format.close));
        let closing = items(&closing);
        for budget in [0, 1, 7] {
            let reply = server.post(CHAT, &with_budget(&starting(format.open), budget));
            let choice = &reply["choices"][0];
            assert_eq!(&items(&choice["token_ids"])[budget..][..closing.len()], closing, "{parser}");
            assert_eq!(joined([choice], "/message/reasoning"), letter.repeat(budget));
            assert_eq!(choice["message"]["content"], letter.repeat(60 - budget - closing.len()));
            assert_eq!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], budget + closing.len());
        }
    }
}

#[test]
fn a_budget_changes_nothing_where_there_is_no_thought_or_enough_room() {
    let server = server("qwen3");
    let random = |start| with(&starting(start), json!({"logit_bias": null, "logprobs": true}));
    for (body, budget) in [(random(""), 2), (random("<think></think>"), 2), (random("<think>"), 60)] {
        assert_eq!(server.post(CHAT, &with_budget(&body, budget))["choices"], server.post(CHAT, &body)["choices"]);
    }
    let first = |body: &Value| items(&server.post(CHAT, body)["choices"][0]["logprobs"]["content"])[..9].to_vec();
    assert_eq!(first(&with_budget(&random("<think>"), 9)), first(&random("<think>")));
}

#[test]
fn every_route_has_a_budget() {
    let server = server("qwen3");
    let thought = letter(&server).repeat(3);
    let body = with_budget(&starting("<think>"), 3);
    let text = joined([&server.complete(&with(&body, json!({"prompt": "Hi <think>"})))], "/text");
    assert!(text.starts_with(&format!("{thought}</think>")), "{text}");
    let response =
        server.post(RESPONSES, &with(&body, json!({"prompt": null, "input": "Hi", "max_output_tokens": 30})));
    assert_eq!(response["output"][0]["content"][0]["text"], thought);
    let anthropic = with(&starting("<think>"), json!({"thinking": {"type": "enabled", "budget_tokens": 3}}));
    let blocks = server.post(MESSAGES, &anthropic)["content"].take();
    assert!(blocks[0]["thinking"] == thought && blocks[1]["type"] == "text", "{blocks}");

    refused(&server, COMPLETIONS, with(&body, json!({"prompt": ["<think>", "Hi"]})), "end alike");
    refused(&server, CHAT, with(&body, json!({"allowed_token_ids": [40]})), "`allowed_token_ids` lacks");
    refused(&server, CHAT, json!({"thinking_token_budget": -2}), "`thinking_token_budget`");
}

#[test]
fn a_grammar_holds_after_the_budget_also_if_the_model_has_opened_the_thought() {
    let server = server("qwen3");
    let letter = letter(&server);
    let answering = with(&starting("<think>"), json!({"structured_outputs": {"choice": ["yes"]}}));
    let opening = with(&starting(""), json!({"structured_outputs": {"regex": format!("<think>{letter}*</think>yes")}}));
    for body in [answering, opening] {
        let choice = server.post(CHAT, &with_budget(&body, 5))["choices"][0].take();
        assert_eq!([&choice["message"]["reasoning"], &choice["message"]["content"]], [&letter.repeat(5), "yes"]);
    }
}

#[test]
fn after_its_budget_a_harmony_reply_goes_on_to_the_answer_or_a_call() {
    let model = harmony_model();
    let server =
        Server::of(&model, &["--chat-template", "{{ start }}<|start|>assistant<|channel|>analysis<|message|>"]);
    let (letter, body) = (letter(&server), with_budget(&starting(""), 4));
    let ask = |changes| server.post(CHAT, &with(&body, changes))["choices"][0]["message"].take();
    let free = ask(json!({}));
    assert_eq!(free["reasoning"], letter.repeat(4));
    assert!(joined([&free], "/content").starts_with(&letter.repeat(9)), "{free}");
    let constrained = ask(json!({"structured_outputs": {"choice": ["yes"]}}));
    assert_eq!([&constrained["reasoning"], &constrained["content"]], [&letter.repeat(4), "yes"]);
    let tools = json!([{"type": "function", "function": {"name": "now"}}]);
    let calling = ask(json!({"tools": tools, "tool_choice": "required", "max_tokens": 200}));
    assert_eq!([&calling["reasoning"], &calling["tool_calls"][0]["function"]["name"]], [&letter.repeat(4), "now"]);
}
