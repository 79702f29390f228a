//! Checks the Responses API as coding agents and SDKs use it. A `choice` of one text makes the model write just that.

use serde_json::{Value, json};

use crate::support::*;

fn saying(body: &Value, text: &str) -> Value {
    with(body, json!({"structured_outputs": {"choice": [text]}}))
}

fn call(name: &str, arguments: Value) -> String {
    format!("<tool_call>{}</tool_call>", json!({"name": name, "arguments": arguments}))
}

/// Returns a stand-in for a request's prompt: its seeded reply, whose tokens depend on all of the prompt.
fn prompt_of(server: &Server, body: &Value) -> Value {
    let settings = json!({"max_output_tokens": 12, "seed": 1, "ignore_eos": true, "structured_outputs": null});
    let reply = server.post(RESPONSES, &with(body, settings));
    json!([reply["usage"]["input_tokens"], reply["output"][0]["content"]])
}

/// Returns the output of a stream, after checking that its events announce each item, add up to it and repeat it.
fn streamed_output(server: &Server, body: &Value) -> Vec<Value> {
    let events = server.stream(RESPONSES, body);
    let output = items(&events.last().unwrap()["response"]["output"]);
    for (index, item) in output.iter().enumerate() {
        let own = Vec::from_iter(events.iter().filter(|event| event["output_index"] == index));
        assert_eq!([&own[0]["type"], &own[0]["item"]["type"]], [&json!("response.output_item.added"), &item["type"]]);
        assert_eq!(own.last().unwrap()["item"], *item);
        let whole = ["/input", "/arguments", "/content/0/text"].map(|pointer| joined([item], pointer)).concat();
        assert_eq!(joined(own, "/delta"), whole);
    }
    output.to_vec()
}

fn one_string(name: &str) -> Value {
    json!({"type": "object", "properties": {name: {"type": "string"}}, "required": [name], "additionalProperties": false})
}

#[test]
fn namespaced_and_custom_tools_are_functions_to_the_model_and_come_back_as_themselves() {
    let model = long_model();
    let mut server = Server::of(&model, &[]);
    let tide = json!({"type": "function", "name": "tide", "description": "Tides", "parameters": {}});
    let note = json!({"type": "custom", "name": "note"});
    let sea = json!({"type": "namespace", "name": "sea", "description": "Sea tools", "tools": [tide, note]});
    let body = json!({"input": "Hi", "tools": [sea, {"type": "web_search_preview"}, tide]});
    let text = "a \"b\"\né";
    let calls =
        [call("sea__tide", json!({"a": 1})), call("sea__note", json!({"input": text})), call("tide", json!({}))];
    let output = streamed_output(&server, &saying(&body, &calls.concat()));
    assert_eq!(
        Value::from_iter(output.iter().map(|item| json!([
            item["type"],
            item["namespace"],
            item["name"],
            item["input"]
        ]))),
        json!([
            ["function_call", "sea", "tide", null],
            ["custom_tool_call", "sea", "note", text],
            ["function_call", null, "tide", null],
        ])
    );

    let results = json!([
        {"type": "function_call_output", "call_id": output[0]["call_id"], "output": "High"},
        {"type": "custom_tool_call_output", "call_id": output[1]["call_id"], "output": [{"type": "input_text", "text": "Ok"}]},
    ]);
    let next = with(&body, json!({"input": [hello()[0], output[0], output[1], results[0], results[1]]}));
    let as_functions = json!({
        "tools": [
            with(&tide, json!({"name": "sea__tide", "description": "Sea tools\n\nTides"})),
            {"type": "function", "name": "sea__note", "parameters": one_string("input")},
            tide,
        ],
        "input": [
            hello()[0],
            {"type": "function_call", "name": "sea__tide", "arguments": r#"{"a":1}"#},
            {"type": "function_call", "name": "sea__note", "arguments": json!({"input": text}).to_string()},
            {"type": "function_call_output", "output": "High"},
            {"type": "function_call_output", "output": "Ok"},
        ],
    });
    assert_eq!(prompt_of(&server, &next), prompt_of(&server, &as_functions));
    server.terminate();
    assert!(server.join().lines().any(|line| line.contains("left out") && line.contains("web_search")));
}

#[test]
fn the_input_of_a_custom_tool_follows_its_grammar() {
    let model = long_model();
    let lark = "start: \"go \" way (\", \" way)? LF\nway: \"\\\"up\\\"\" | DOWN\nDOWN: /d[o0]wn/\n%import common.LF";
    let ways = ["\"up\"", "down", "d0wn"];
    for parser in ["hermes", "qwen3_coder"] {
        let server = Server::of(&model, &["--tool-call-parser", parser]);
        let input = |syntax: &str, definition: &str, seed: u64| {
            let format = json!({"type": "grammar", "syntax": syntax, "definition": definition});
            let tool = json!({"type": "custom", "name": "move", "format": format});
            let body = json!({"input": "Hi", "tools": [tool], "tool_choice": {"type": "custom", "name": "move"}, "seed": seed});
            joined(&streamed_output(&server, &body), "/input")
        };
        for seed in 0..3 {
            let text = input("lark", lark, seed);
            let list = text.strip_prefix("go ").and_then(|rest| rest.strip_suffix('\n'));
            assert!(list.is_some_and(|list| list.split(", ").all(|way| ways.contains(&way))), "{text:?}");
            let text = input("regex", r"^[1-9]\d{2}$", seed);
            assert!(text.parse().is_ok_and(|number| (100..1000).contains(&number)), "{text:?}");
        }
    }
}

#[test]
fn only_allowed_tools_are_called_and_the_prompt_still_has_all() {
    let model = long_model();
    let server = Server::of(&model, &[]);
    let function = |name| json!({"type": "function", "name": name});
    let inner = json!({"type": "namespace", "name": "space", "tools": [function("c")]});
    let body = json!({"input": "Hi", "tools": [function("a"), function("b"), inner, {"type": "web_search"}]});
    let all = server.post(RESPONSES, &with(&body, json!({"max_output_tokens": 1})));
    for (allowed, name) in
        [(function("b"), "b"), (function("c"), "c"), (json!({"type": "namespace", "name": "space"}), "c")]
    {
        let choice = json!({"type": "allowed_tools", "mode": "required", "tools": [allowed, {"type": "web_search"}]});
        let reply = server.post(RESPONSES, &with(&body, json!({"tool_choice": choice, "parallel_tool_calls": false})));
        assert_eq!(reply["output"][0]["name"], name);
        assert_eq!(reply["usage"]["input_tokens"], all["usage"]["input_tokens"]);
    }
}

#[test]
fn a_clients_search_loads_deferred_tools() {
    let model = long_model();
    let server = Server::of(&model, &[]);
    let (search, late) =
        (json!({"type": "tool_search", "execution": "client"}), json!({"type": "function", "name": "late"}));
    let declared = json!({"type": "additional_tools", "tools": [search, with(&late, json!({"defer_loading": true}))]});
    let body = json!({"input": [declared, hello()[0]]});
    let only_search = json!({"input": "Hi", "tools": [{"type": "function", "name": "tool_search", "parameters": one_string("query")}]});
    assert_eq!(prompt_of(&server, &body), prompt_of(&server, &only_search));

    let first = server.post(RESPONSES, &saying(&body, &call("tool_search", json!({"query": "a"}))));
    let asked = &first["output"][0];
    assert_eq!(json!([asked["type"], asked["arguments"]]), json!(["tool_search_call", {"query": "a"}]));
    let found = json!({"type": "tool_search_output", "call_id": asked["call_id"], "tools": [late]});
    let next = json!({"previous_response_id": first["id"], "input": [found], "tool_choice": late});
    let second = server.post(RESPONSES, &next);
    assert_eq!(second["output"][0]["name"], "late");
    let earlier = first["usage"]["input_tokens"].as_u64().unwrap();
    assert!(second["usage"]["input_tokens_details"]["cached_tokens"].as_u64().unwrap() >= earlier / 16 * 16);
}

/// Each way to refer to an earlier reply must give the prompt of the conversation written out.
pub fn check_stored_conversation(server: &Server) {
    let user = |text| json!({"role": "user", "content": text});
    let assistant = |text| json!({"role": "assistant", "content": text});
    let first = server.post(RESPONSES, &saying(&json!({"instructions": "Not kept", "input": "Hi"}), "Yes"));
    let second = saying(&json!({"previous_response_id": first["id"], "input": [user("So?")]}), "No");
    let second = server.stream(RESPONSES, &second).pop().unwrap()["response"].take();
    assert_eq!([&second["previous_response_id"], &second["store"]], [&first["id"], &json!(true)]);

    let written = json!({"input": [user("Hi"), assistant("Yes"), user("So?"), assistant("No"), user("Why?")]});
    let references =
        [json!({"type": "item_reference", "id": first["output"][0]["id"]}), json!({"id": second["output"][0]["id"]})];
    for body in [
        json!({"previous_response_id": second["id"], "input": "Why?"}),
        json!({"input": [user("Hi"), references[0], user("So?"), references[1], user("Why?")]}),
    ] {
        assert_eq!(prompt_of(server, &body), prompt_of(server, &written));
    }
    for response in [first, second] {
        let path = format!("{RESPONSES}/{}", joined([&response], "/id"));
        assert_eq!(server.get(&path).json::<Value>().unwrap(), response);
        assert_eq!(server.request("DELETE", &path).send().unwrap().json::<Value>().unwrap()["deleted"], true);
        assert_unknown(server, "", &response);
    }
}

#[track_caller]
fn assert_unknown(server: &Server, key: &str, response: &Value) {
    let send = |method, path: &str, body| server.request(method, path).bearer_auth(key).json(&body).send().unwrap();
    let chained = json!({"previous_response_id": response["id"], "input": "Hi"});
    assert_refused(send("POST", RESPONSES, chained), 400, "not stored");
    assert_refused(send("POST", RESPONSES, json!({"input": [{"id": response["output"][0]["id"]}]})), 404, "not stored");
    for method in ["GET", "DELETE"] {
        assert_refused(
            send(method, &format!("{RESPONSES}/{}", joined([response], "/id")), json!({})),
            404,
            "not stored",
        );
    }
}

/// Checks that one API key cannot reach the other's stored responses. The server must have the keys `a` and `b`.
pub fn check_keys_apart(server: &Server) {
    let create = |body: Value| server.request("POST", RESPONSES).bearer_auth("a").json(&body).send().unwrap();
    let response: Value = create(json!({"input": "Hi", "max_output_tokens": 1})).json().unwrap();
    assert_unknown(server, "b", &response);
    assert_eq!(
        create(json!({"previous_response_id": response["id"], "input": "So", "max_output_tokens": 1})).status(),
        200
    );
}

#[test]
fn a_stored_response_continues_a_conversation_for_its_own_key_alone() {
    check_stored_conversation(&Server::of(fixture("chat-bf16"), &[]));
    check_keys_apart(&Server::of(fixture("chat-bf16"), &["--api-key", "a", "b", "--share-prefix-cache"]));
}

#[test]
fn the_store_is_bounded_and_holds_nothing_unwanted() {
    let short = json!({"input": "Hi", "max_output_tokens": 1});
    let small = Server::of(fixture("chat-bf16"), &["--response-store-bytes", "8K"]);
    let responses = [(); 10].map(|()| small.post(RESPONSES, &short));
    assert_unknown(&small, "", &responses[0]);
    small.post(RESPONSES, &with(&short, json!({"previous_response_id": responses[9]["id"]})));
    let off = Server::of(fixture("chat-bf16"), &["--response-store-bytes", "0"]);
    for (server, store) in [(&small, false), (&off, true)] {
        let response = server.post(RESPONSES, &with(&short, json!({"store": store})));
        assert_eq!(response["store"], false);
        assert_unknown(server, "", &response);
    }

    let server = Server::of(fixture("chat-bf16"), &[]);
    let item = server.post(RESPONSES, &saying(&json!({"input": "Hi"}), &"a".repeat(400)))["output"][0].take();
    let body = json!({"input": vec![json!({"id": item["id"]}); 40_000]});
    assert_refused(server.send(RESPONSES, body.to_string()), 400, "16 MiB");
}

#[test]
fn an_unfinished_message_is_continued_and_a_long_input_is_cut_on_request() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let start = json!({"role": "assistant", "content": "The", "status": "incomplete"});
    let chat = json!({"messages": [hello()[0], start], "continue_final_message": true});
    assert_eq!(prompt_of(&server, &json!({"input": chat["messages"]}))[0], server.post("/tokenize", &chat)["count"]);

    let long = json!({"input": "a b ".repeat(600)});
    assert_eq!(server.send(RESPONSES, long.to_string()).status(), 400);
    assert_eq!(prompt_of(&server, &with(&long, json!({"truncation": "auto"})))[0], 512 - 12);
}

#[test]
fn thoughts_are_left_out_on_request() {
    let template = "{% for m in messages %}{{ m.reasoning }}{{ m.content }}{% endfor %}";
    let server = Server::of(fixture("chat-bf16"), &["--chat-template", template, "--reasoning-parser", "qwen3"]);
    let body = saying(&json!({"input": "Hi"}), "<think>Hm</think>So");
    let [thought, said] = &streamed_output(&server, &body)[..] else { panic!("there should be two items") };
    let hidden = streamed_output(&server, &with(&body, json!({"include_reasoning": false})));
    assert_eq!(joined(&hidden, "/content/0/text"), "So");

    let whole = json!({"input": [hello()[0], thought, said, hello()[0]]});
    let without = prompt_of(&server, &json!({"input": [hello()[0], said, hello()[0]]}));
    assert_ne!(prompt_of(&server, &whole), without);
    assert_eq!(prompt_of(&server, &with(&whole, json!({"reasoning": {"context": "current_turn"}}))), without);
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let recursive = json!({"type": "grammar", "syntax": "lark", "definition": r#"start: "(" start? ")""#});
    let nested = json!({"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]});
    for (changes, words) in [
        (json!({"background": true}), "`background`"),
        (json!({"conversation": "c"}), "`conversation`"),
        (json!({"context_management": [{"type": "compaction"}]}), "`context_management`"),
        (json!({"moderation": {"model": "m"}}), "`moderation`"),
        (json!({"prompt_cache_options": {"prewarm": true}}), "`prewarm`"),
        (json!({"reasoning": {"mode": "pro"}}), "`mode`"),
        (json!({"metadata": {"a": "b".repeat(200_000)}}), "`metadata`"),
        (json!({"truncation": "left"}), "`truncation`"),
        (json!({"input": [{"type": "compaction"}]}), "`compaction`"),
        (json!({"tools": [{"type": "fuction", "name": "a"}]}), "`fuction`"),
        (json!({"tools": [nested, {"type": "custom", "name": "a__b"}]}), "two different tools"),
        (json!({"tools": [{"type": "custom", "name": "a", "format": recursive}]}), "`start` is recursive"),
        (json!({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}), "web_search"),
        (json!({"tools": [nested], "tool_choice": {"type": "allowed_tools", "tools": [{"name": "c"}]}}), "\"c\""),
    ] {
        assert_refused(server.send(RESPONSES, with(&json!({"input": "Hi"}), changes).to_string()), 400, words);
    }
}
