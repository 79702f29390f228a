//! Checks what the fields, tools and content blocks of Anthropic's Messages API put into the prompt.

use serde_json::{Value, json};

use super::{plain, refused};
use crate::support::*;

const TEMPLATE: &str = "{{ reasoning_effort }},{{ enable_thinking }},{{ tools | tojson if tools }}\
    {% for m in messages %}[{{ m.role }}]{{ m.reasoning }}{{ m.content }}\
    {{ m.tool_calls | map(attribute='function.name') | join }}{% endfor %}<|im_start|>";

struct Fixture {
    server: Server,
    _model: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let model = long_model();
        Self {
            server: Server::of(&model, &["--chat-template", TEMPLATE, "--reasoning-parser", "qwen3"]),
            _model: model,
        }
    }

    /// Checks that a Messages request gets the same prompt as a chat request. Each is given as changes to a default.
    #[track_caller]
    fn assert_prompt(&self, anthropic: Value, chat: Value) {
        let salt = json!({"cache_salt": anthropic.to_string().len().to_string(), "temperature": 0});
        let mut reply = self.server.post(MESSAGES, &with(&with(&plain(), salt.clone()), anthropic));
        let expected = self.server.post(CHAT, &with(&with(&plain(), salt), chat));
        let count = expected["usage"]["prompt_tokens"].as_u64().unwrap();
        assert_eq!(reply["usage"]["input_tokens"].take(), count);
        // Only equal tokens are found in the cache, which holds whole blocks of 16.
        assert_eq!(expected["usage"]["prompt_tokens_details"]["cached_tokens"], (count - 1) / 16 * 16);
    }

    /// Returns the tool that the model calls when it must call one.
    fn called(&self, changes: &Value, seed: u64) -> String {
        let choice = json!({"type": "any", "disable_parallel_tool_use": true});
        let body = json!({"max_tokens": 200, "seed": seed, "tool_choice": choice, "thinking": {"type": "enabled", "budget_tokens": 0}});
        joined(items(&self.server.post(MESSAGES, &with(&body, changes.clone()))["content"]), "/name")
    }
}

fn tool(name: &str) -> Value {
    json!({"name": name, "input_schema": {}})
}

fn deferred(name: &str) -> Value {
    with(&tool(name), json!({"defer_loading": true}))
}

fn function(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": {}}})
}

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

#[test]
fn an_effort_reaches_the_template_unless_thinking_is_disabled() {
    let fixture = Fixture::new();
    let low = json!({"output_config": {"effort": "low", "format": null}});
    fixture.assert_prompt(low.clone(), json!({"reasoning_effort": "low"}));
    fixture.assert_prompt(
        with(&low, json!({"thinking": {"type": "disabled"}})),
        json!({"chat_template_kwargs": {"enable_thinking": false}}),
    );
    let turn = json!({"role": "system", "output_config": {"effort": "high"}});
    fixture.assert_prompt(with(&low, json!({"messages": [hello()[0], turn]})), json!({"reasoning_effort": "high"}));
    for (field, value) in [
        ("output_config", json!({"effort": 1})),
        ("output_config", json!({"task_budget": {"type": "tokens", "total": 9}})),
        ("thinking", json!({"type": "deep"})),
        ("thread", json!({"type": "create"})),
        ("compaction", json!({"type": "summarize"})),
        ("context_management", json!({"edits": [{"type": "clear_tool_uses_20250919"}]})),
    ] {
        refused(&fixture.server, MESSAGES, json!({field: value}), &format!("`{field}`"));
    }
}

#[test]
fn a_deferred_tool_is_shown_and_callable_from_its_first_reference_on() {
    let fixture = Fixture::new();
    let tools = json!([tool("find"), deferred("tide"), deferred("moon")]);
    fixture.assert_prompt(json!({"tools": tools}), json!({"tools": [function("find")]}));

    let reference = json!({"type": "tool_reference", "tool_name": "tide"});
    let result = json!([{"type": "tool_result", "tool_use_id": "t", "content": [reference, reference]}]);
    let call = json!([{"type": "tool_use", "id": "t", "name": "find", "input": {}}]);
    let body = json!({"tools": tools, "messages": [hello()[0], said("assistant", call), said("user", result)]});
    let text = "The tool `tide` is available: {\"name\":\"tide\",\"parameters\":{}}\nThe tool `tide` is available.";
    let turn = json!({"role": "assistant", "tool_calls": [{"id": "t", "function": {"name": "find"}}]});
    let messages = json!([hello()[0], turn, {"role": "tool", "tool_call_id": "t", "content": text}]);
    fixture.assert_prompt(body.clone(), json!({"tools": [function("find")], "messages": messages}));
    let called = std::collections::BTreeSet::from_iter((0..24).map(|seed| fixture.called(&body, seed)));
    assert_eq!(Vec::from_iter(called), ["find", "tide"]);

    let named = json!({"tools": tools, "messages": hello(), "tool_choice": {"type": "tool", "name": "moon"}});
    assert_eq!(fixture.called(&named, 0), "moon");
}

#[test]
fn tools_are_added_and_removed_in_the_middle_of_a_conversation() {
    let changes = json!([
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("tide")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "find"}},
    ]);
    let body = json!({"tools": [tool("find")], "messages": [hello()[0], said("system", changes)]});
    let fixture = Fixture::new();
    assert!((0..6).all(|seed| fixture.called(&body, seed) == "tide"));
}

#[test]
fn hosted_tools_are_left_out_with_a_line_in_the_log() {
    let mut fixture = Fixture::new();
    let search = json!({"type": "web_search_20250305", "name": "web_search"});
    let finder = json!({"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"});
    fixture.assert_prompt(
        json!({"tools": [search, finder, tool("find"), deferred("tide")]}),
        json!({"tools": [function("find"), function("tide")]}),
    );
    let forced = json!({"tools": [search], "tool_choice": {"type": "tool", "name": "web_search"}});
    refused(&fixture.server, MESSAGES, forced, "a hosted tool");
    refused(&fixture.server, MESSAGES, json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), "bash_20250124");
    fixture.server.terminate();
    assert!(fixture.server.join().contains("cannot run them: tool_search_tool, web_search"));
}

#[test]
fn documents_are_text_and_old_thoughts_and_reminders_are_cleared_as_asked() {
    let fixture = Fixture::new();
    let document = json!({"type": "document", "title": "Tides", "source": {"type": "text", "data": "High at noon."}});
    let found =
        json!({"type": "search_result", "source": "a.txt", "title": "A", "content": [{"type": "text", "text": "B"}]});
    fixture.assert_prompt(
        json!({"messages": [said("user", json!([document, found]))]}),
        json!({"messages": [said("user", "Tides\nHigh at noon.\nA\na.txt\nB")]}),
    );

    let thinking = |text: &str| said("assistant", json!([{"type": "thinking", "thinking": text}]));
    let reminder = with(&said("system", "Be brief."), json!({"clear_at": "next_user_message"}));
    let user = &hello()[0];
    let messages = json!([user, reminder, thinking("First"), user, thinking("Second"), user]);
    let thought = |text: Option<&str>| json!({"role": "assistant", "reasoning": text});
    for (keep, first) in [(json!("all"), Some("First")), (json!({"type": "thinking_turns", "value": 1}), None)] {
        let edits = json!([{"type": "clear_thinking_20251015", "keep": keep}]);
        fixture.assert_prompt(
            json!({"messages": messages, "context_management": {"edits": edits}}),
            json!({"messages": [user, thought(first), user, thought(Some("Second")), user]}),
        );
    }
}

#[test]
fn an_omitted_thought_is_not_shown_but_comes_back_in_the_next_prompt() {
    let fixture = Fixture::new();
    let body = json!({
        "messages": hello(), "max_tokens": 50, "thinking": {"type": "adaptive", "display": "omitted"},
        "structured_outputs": {"choice": ["<think>Hm</think>Yes"]},
    });
    let blocks = fixture.server.post(MESSAGES, &body)["content"].take();
    assert_eq!([&blocks[0]["thinking"], &blocks[1]["text"]], ["", "Yes"]);
    let events = fixture.server.stream(MESSAGES, &body);
    assert_eq!(joined(&events, "/delta/thinking"), "");
    assert_eq!(joined(&events, "/delta/signature"), blocks[0]["signature"]);
    let turn = json!({"role": "assistant", "reasoning": "Hm", "content": "Yes"});
    fixture.assert_prompt(
        json!({"messages": [hello()[0], said("assistant", blocks), hello()[0]]}),
        json!({"messages": [hello()[0], turn, hello()[0]]}),
    );
}
