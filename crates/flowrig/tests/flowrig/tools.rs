//! Checks tool calls and reasoning over HTTP. A `choice` of one text makes the model write exactly that.

use flowrig_text::ToolFormat;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn schema() -> Value {
    let properties = json!({"city": {"type": "string", "maxLength": 5}, "days": {"enum": [1, 2]}});
    json!({"type": "object", "properties": properties, "required": ["city", "days"]})
}

fn asking() -> Value {
    let functions = [json!({"name": "weather", "parameters": schema()}), json!({"name": "now"})];
    let tools = functions.map(|function| json!({"type": "function", "function": function}));
    json!({"messages": hello(), "tools": tools, "seed": 1})
}

fn saying(body: &Value, text: &str) -> Value {
    with(body, json!({"structured_outputs": {"choice": [text]}}))
}

/// Returns the one choice of a chat reply, after checking that its stream adds up to it.
fn chat(server: &Server, body: &Value) -> Value {
    let (choice, events) = (server.post(CHAT, body)["choices"][0].take(), server.stream(CHAT, body));
    let deltas = || events.iter().map(|event| &event["choices"][0]["delta"]);
    for field in ["/content", "/reasoning", "/reasoning_content"] {
        assert_eq!(joined(deltas(), field), joined([&choice["message"]], field));
    }
    let pieces = || deltas().filter_map(|delta| delta["tool_calls"].as_array()).flatten();
    let calls = choice["message"]["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
    assert_eq!(pieces().filter(|piece| piece["id"].is_string()).count(), calls.len());
    for (index, call) in calls.iter().enumerate() {
        for field in ["/function/name", "/function/arguments"] {
            assert_eq!(joined(pieces().filter(|piece| piece["index"] == index), field), joined([call], field));
        }
    }
    assert_eq!(events.last().unwrap()["choices"][0]["finish_reason"], choice["finish_reason"]);
    choice
}

fn calls(choice: &Value) -> Vec<(&str, Value)> {
    let functions = items(&choice["message"]["tool_calls"]).iter().map(|call| &call["function"]);
    functions
        .map(|call| (call["name"].as_str().unwrap(), call["arguments"].as_str().unwrap().parse().unwrap()))
        .collect()
}

#[test]
fn each_format_is_read_and_enforced() {
    let (model, oslo) = (long_model(), json!({"city": "Os\"é", "days": 2}));
    for (flag, format) in [
        ("hermes", ToolFormat::Hermes),
        ("llama3_json", ToolFormat::Llama3Json),
        ("mistral", ToolFormat::MistralList),
        ("granite", ToolFormat::Granite),
        ("qwen3_coder", ToolFormat::Qwen3Coder),
        ("gemma4", ToolFormat::Gemma4),
        ("deepseek_v32", ToolFormat::Dsml),
        ("lfm2", ToolFormat::Lfm2),
    ] {
        let server = Server::of(&model, &["--enable-auto-tool-choice", "--tool-call-parser", flag]);
        let body = saying(&asking(), &format.write(&[("weather", &oslo), ("now", &json!({}))]));
        let both = chat(&server, &body);
        assert_eq!(calls(&both), [("weather", oslo.clone()), ("now", json!({}))]);
        assert!(both["message"]["content"].is_null() && both["finish_reason"] == "tool_calls");
        assert_eq!(calls(&chat(&server, &with(&body, json!({"parallel_tool_calls": false})))).len(), 1);
        assert!(chat(&server, &with(&body, json!({"tool_choice": "none"})))["message"]["tool_calls"].is_null());

        let named = |name| with(&asking(), json!({"tool_choice": {"type": "function", "function": {"name": name}}}));
        assert_eq!(calls(&chat(&server, &named("now"))), [("now", json!({}))]);
        for body in [named("weather"), with(&asking(), json!({"tool_choice": "required"}))] {
            for (name, arguments) in calls(&chat(&server, &body)) {
                assert!(name == "now" || arguments["city"].is_string() && arguments["days"].is_u64(), "{arguments}");
            }
        }
    }
}

#[test]
fn a_call_cut_at_any_token_streams_what_it_gives_whole() {
    let model = long_model();
    let server = Server::of(&model, &[]);
    let body = saying(&asking(), r#"So <tool_call>{"name":"now","arguments":{"é":"\""}}"#);
    let is_cut = |count: &usize| chat(&server, &with(&body, json!({"max_tokens": count})))["finish_reason"] == "length";
    assert!((1..99).take_while(is_cut).count() > 25);
}

#[test]
fn a_stop_after_a_call_still_ends_with_the_call_and_broken_arguments_are_never_made_up() {
    let model = long_model();
    let server = Server::of(&model, &[]);
    let body = saying(&asking(), r#"<tool_call>{"name":"now","arguments":{'a':1}}</tool_call>"#);
    for (stops, reason) in [
        (json!({"stop": "</tool_call>"}), "tool_calls"),
        (json!({"stop_token_ids": [0, 2]}), "tool_calls"),
        (json!({"stop": "'"}), "stop"),
    ] {
        assert_eq!(chat(&server, &with(&body, stops))["finish_reason"], reason);
    }
    let reply = server.post(MESSAGES, &with(&body, json!({"max_tokens": 99, "tools": [{"name": "now"}]})));
    assert_eq!((&reply["content"][0]["text"], &reply["stop_reason"]), (&json!("now({'a':1})"), &json!("end_turn")));
}

#[test]
fn a_string_may_be_very_long() {
    let model = long_model();
    let server = Server::of(&model, &[]);
    let schema = json!({"properties": {"text": {"type": "string", "maxLength": 50_000}}, "required": ["text"]});
    let tools = json!([{"type": "function", "function": {"name": "write", "parameters": schema}}]);
    let body = json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false});
    assert!(calls(&chat(&server, &with(&asking(), body)))[0].1["text"].is_string());
}

#[test]
fn the_parser_starts_where_the_template_has_left_the_thought() {
    let template = "{{ messages[0].content }}<|im_start|>{% if enable_thinking %}<think>\n\
        {% elif enable_thinking is false %}<think></think>{% endif %}";
    let server = Server::of(fixture("chat-bf16"), &["--chat-template", template]);
    for (is_enabled, text, reasoning, content) in [
        (json!(true), "Hm</think>\nYes", json!("Hm"), "Yes"),
        (json!(null), "<think>Hm</think>Yes", json!("Hm"), "Yes"),
        (json!(null), "Hm</think>", json!(null), "Hm</think>"),
        (json!(false), "<think>Hm</think>", json!(null), "<think>Hm</think>"),
    ] {
        let body = json!({"messages": hello(), "chat_template_kwargs": {"enable_thinking": is_enabled}});
        let message = chat(&server, &saying(&body, text))["message"].take();
        assert_eq!((&message["reasoning"], &message["content"]), (&reasoning, &json!(content)));
    }
}

#[test]
fn the_other_apis_give_thoughts_and_calls_and_take_them_back_as_chat_does() {
    let template = "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.reasoning_content }} \
        {{ m.content }} {{ m.tool_calls | map(attribute='function') | list | tojson }} {{ m.tool_call_id }}{% endfor %}<|im_start|>";
    let model = long_model();
    let server = Server::of(&model, &["--chat-template", template, "--reasoning-parser", "qwen3"]);
    let text = r#"<think>Hm</think>So <tool_call>{"name": "now", "arguments": {"a": 1}}</tool_call>"#;
    let common = saying(&json!({"max_tokens": 200, "seed": 1}), text);
    let prompt_tokens = |id: &Value| {
        let call = json!({"id": id, "function": {"name": "now", "arguments": r#"{"a": 1}"#}});
        let turn = json!({"role": "assistant", "reasoning": "Hm", "content": "So", "tool_calls": [call]});
        let messages = json!([hello()[0], turn, {"role": "tool", "tool_call_id": id, "content": "Noon"}]);
        let tools = json!([{"type": "function", "function": {"name": "now", "parameters": {}}}]);
        server.post("/tokenize", &json!({"messages": messages, "tools": tools}))["count"].take()
    };

    let body = with(&common, json!({"messages": hello(), "tools": [{"name": "now", "input_schema": {}}]}));
    let (whole, events) = (server.post(MESSAGES, &body), server.stream(MESSAGES, &body));
    let [thought, said, call] = items(&whole["content"]) else { panic!("{whole}") };
    assert_eq!(
        json!([thought["thinking"], said["text"], call["input"], whole["stop_reason"]]),
        json!(["Hm", "So", {"a": 1}, "tool_use"])
    );
    assert_eq!(
        ["thinking", "text", "partial_json"].map(|field| joined(&events, &format!("/delta/{field}"))),
        ["Hm", "So", r#"{"a": 1}"#]
    );
    let result =
        json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": "Noon"}]});
    let next =
        with(&body, json!({"messages": [hello()[0], {"role": "assistant", "content": whole["content"]}, result]}));
    assert_eq!(server.post(MESSAGES, &next)["usage"]["input_tokens"], prompt_tokens(&call["id"]));

    let body = with(&common, json!({"input": "Hi", "tools": [{"type": "function", "name": "now", "parameters": {}}]}));
    let (whole, events) = (server.post(RESPONSES, &body), server.stream(RESPONSES, &body));
    let [thought, said, call] = items(&whole["output"]) else { panic!("{whole}") };
    assert_eq!(
        json!([thought["content"][0]["text"], said["content"][0]["text"], call["arguments"]]),
        json!(["Hm", "So", r#"{"a": 1}"#])
    );
    assert_eq!(joined(&events, "/delta"), r#"HmSo{"a": 1}"#);
    let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "Noon"});
    let next = with(&body, json!({"input": [hello()[0], thought, said, call, result]}));
    assert_eq!(server.post(RESPONSES, &next)["usage"]["input_tokens"], prompt_tokens(&call["call_id"]));
}

/// Copies the chat model, with harmony's markers as special tokens from id 400 on. None is among its end tokens.
pub fn harmony_model() -> TempDir {
    let model = long_model();
    let path = model.path().join("tokenizer.json");
    let mut tokens = std::fs::read_to_string(&path).unwrap().parse::<Value>().unwrap()["added_tokens"].take();
    for (id, name) in (400..).zip(["start", "channel", "message", "end", "call", "return", "constrain"]) {
        let token = with(&tokens[0], json!({"id": id, "content": format!("<|{name}|>")}));
        tokens.as_array_mut().unwrap().push(token);
    }
    edit_json(&path, json!({"added_tokens": tokens}));
    let template = "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}<|channel|>final<|message|>\
        {{ m.content }}{{ m.tool_calls }}<|end|>{% endfor %}\
        {% if add_generation_prompt %}<|start|>assistant{% endif %}";
    std::fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    model
}

/// Makes the model write the very tokens of `text`, special ones too. Its comment makes the grammar cover headers.
fn dictating(server: &Server, body: &Value, text: &str) -> Value {
    let tokens: String = items(&server.tokenize(text)).iter().map(|id| format!(" <[{id}]>")).collect();
    with(body, json!({"structured_outputs": {"grammar": format!("start:{tokens} // <|message|>")}}))
}

const ANALYSIS: &str = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant";

#[test]
fn harmony_channels_become_thoughts_text_and_calls_in_every_api() {
    let model = harmony_model();
    let server = Server::of(&model, &[]);
    let answer = dictating(&server, &asking(), &format!("{ANALYSIS}<|channel|>final<|message|>Yes"));
    for (stop, reasoning, content) in [("e", "Hm", "Y"), ("m", "H", ""), ("<|end|>", "Hm", "")] {
        let message = chat(&server, &with(&answer, json!({"stop": stop})))["message"].take();
        assert_eq!([joined([&message], "/reasoning"), joined([&message], "/content")], [reasoning, content]);
    }
    for body in [with(&answer, json!({"skip_special_tokens": false})), answer] {
        let choice = chat(&server, &body);
        let message = &choice["message"];
        assert_eq!([&message["reasoning"], &message["content"], &choice["finish_reason"]], ["Hm", "Yes", "stop"]);
    }

    let call = r#"<|channel|>commentary to=functions.now <|constrain|>json<|message|>{"a":1}"#;
    let text = format!("{ANALYSIS}<|channel|>commentary<|message|>So<|end|><|start|>assistant{call}");
    let body = dictating(&server, &asking(), &text);
    let choice = chat(&server, &body);
    assert_eq!(calls(&choice), [("now", json!({"a": 1}))]);
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], ["So", "tool_calls"]);
    for count in 1..items(&server.tokenize(&text)).len() {
        let cut = chat(&server, &with(&body, json!({"max_tokens": count})));
        assert!(cut["finish_reason"] == "length" && "So".starts_with(&joined([&cut], "/message/content")), "{cut}");
    }

    let blocks =
        server.post(MESSAGES, &with(&body, json!({"max_tokens": 200, "tools": [{"name": "now"}]})))["content"].take();
    assert_eq!(json!([blocks[0]["thinking"], blocks[1]["text"], blocks[2]["input"]]), json!(["Hm", "So", {"a": 1}]));
    let body = dictating(&server, &json!({"input": "Hi", "tools": [{"type": "function", "name": "now"}]}), &text);
    assert_eq!(joined(&server.stream(RESPONSES, &body), "/delta"), r#"HmSo{"a":1}"#);
}

#[test]
fn a_harmony_reply_ends_and_is_constrained_by_its_own_tokens() {
    let model = harmony_model();
    let server = Server::of(&model, &[]);
    for (id, reason) in [("403", "length"), ("404", "stop"), ("405", "stop")] {
        let choice = chat(&server, &json!({"messages": hello(), "max_tokens": 3, "logit_bias": {id: 100}}));
        assert_eq!([&choice["finish_reason"], &choice["message"]["content"]], [reason, ""]);
    }

    // The bias keeps thoughts and free text short.
    let body = with(&asking(), json!({"logit_bias": {"403": 100, "405": 100}, "max_tokens": 300}));
    for seed in 0..4 {
        let ask = |changes| chat(&server, &with(&with(&body, json!({"seed": seed})), changes));
        assert_eq!(calls(&ask(json!({"tool_choice": "required"}))).len(), 1);
        let named = ask(json!({"tool_choice": {"function": {"name": "weather"}}}));
        assert!(named["finish_reason"] == "tool_calls" && calls(&named)[0].1["days"].is_u64(), "{named}");
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema()}});
        let answer = ask(json!({"tool_choice": "none", "response_format": format}));
        assert!(joined([&answer], "/message/content").parse::<Value>().unwrap()["days"].is_u64());
        let free = ask(json!({"tool_choice": "none", "logprobs": true}));
        assert!(
            joined(items(&free["logprobs"]["content"]), "/token").contains("<|channel|>final<|message|>"),
            "{free}"
        );
    }
}

#[test]
fn one_flag_turns_harmony_on_or_off_for_both_calls_and_thoughts() {
    let (harmony, plain) = (harmony_model(), long_model());
    let text = format!("{ANALYSIS}<|channel|>final<|message|>Yes");
    for (model, flags, content) in [
        (&plain, &["--tool-call-parser", "openai"][..], "Yes"),
        (&plain, &["--reasoning-parser", "openai_gptoss"], "Yes"),
        (&plain, &[], &text),
        (&harmony, &["--reasoning-parser", "none"], "Hm\nYes"),
        (&harmony, &["--tool-call-parser", "hermes"], &text),
    ] {
        let choice = chat(&Server::of(model, flags), &saying(&json!({"messages": hello()}), &text));
        assert_eq!(choice["message"]["content"], content, "{flags:?}");
    }
    let mixed = ["--tool-call-parser", "hermes", "--reasoning-parser", "openai_gptoss"];
    assert!(Server::start(flowrig("serve", &harmony).args(mixed)).err().unwrap().contains("cannot be mixed"));
}
