//! Translates the items of `input` into chat messages.

use flowrig_protocol::{ApiError, Fields};
use serde_json::{Value, json};

use super::custom::INPUT;
use super::tools::{SEARCH, Tools, flat_name};
use crate::content::{Content, text_of};
use crate::error::invalid_at;

pub(super) const NEEDS_STORE: &str = "refers to a stored response, and only a server or router stores any";

pub(super) struct Input {
    pub messages: Vec<Value>,
    /// As in vLLM, the reply goes on from a last message of the assistant whose status says that it is unfinished.
    pub continues: bool,
}

/// Reads `input`. Items that declare or load tools add them to `tools`.
pub(super) fn read(fields: &Fields, tools: &mut Tools) -> Result<Input, ApiError> {
    let items = match fields.value("input")? {
        Value::String(text) => vec![json!({"role": "user", "content": text})],
        Value::Array(items) if !items.is_empty() => items,
        _ => return Err(ApiError::bad_field("input", "must be a string or a list of at least one item")),
    };
    let mut messages = Vec::new();
    for (index, item) in items.iter().enumerate() {
        translate(item, &mut messages, tools).map_err(invalid_at("input", index))?;
    }
    let is_unfinished = |item: &Value| matches!(item["status"].as_str(), Some("in_progress" | "incomplete"));
    let continues = items.last().is_some_and(|last| last["role"] == "assistant" && is_unfinished(last));
    Ok(Input { messages, continues })
}

/// Adds one item to `messages`. The items of one reply, which are its thought, text and calls, become one message.
fn translate(item: &Value, messages: &mut Vec<Value>, tools: &mut Tools) -> Result<(), String> {
    let name = || {
        let name = item["name"].as_str().ok_or("a call needs a `name`")?;
        Ok::<_, String>(flat_name(item["namespace"].as_str(), name))
    };
    match item["type"].as_str().unwrap_or("message") {
        "message" if item["role"] == "assistant" => {
            open_turn(messages, &["content"])["content"] = content(&item["content"])?;
        }
        "message" => {
            let role = item["role"].as_str().ok_or("a message needs a `role`")?;
            messages.push(json!({"role": role, "content": content(&item["content"])?}));
        }
        "agent_message" => messages.push(json!({"role": "user", "content": agent_content(&item["content"])?})),
        // Another provider's thought has only a summary or is encrypted.
        "reasoning" if item["content"].is_null() || item["content"] == json!([]) => {}
        "reasoning" => {
            open_turn(messages, &["reasoning", "content", "tool_calls"])["reasoning"] =
                text_of(&item["content"])?.into();
        }
        "function_call" => add_call(messages, item, &name()?, item["arguments"].clone()),
        "custom_tool_call" => {
            let input = item["input"].as_str().ok_or("a custom tool's call needs an `input` string")?;
            add_call(messages, item, &name()?, json!({INPUT: input}));
        }
        "function_call_output" | "custom_tool_call_output" => messages.push(result(item, content(&item["output"])?)),
        "additional_tools" => tools.declare(&item["tools"])?,
        "tool_search_call" => add_call(messages, item, SEARCH, item["arguments"].clone()),
        "tool_search_output" => messages.push(result(item, tools.load(&item["tools"])?.into())),
        // These only record what another provider's hosted tools did. The messages after them have what came of it.
        "web_search_call" | "file_search_call" | "mcp_list_tools" => {}
        "item_reference" => return Err(format!("an `item_reference` {NEEDS_STORE}")),
        kind => return Err(format!("items of type `{kind}` are not supported")),
    }
    Ok(())
}

fn content(given: &Value) -> Result<Value, String> {
    Content::of(given.clone()).map(Content::into_value)
}

/// Returns what another agent has written. For providers other than OpenAI, Codex puts plain text into
/// `encrypted_content`.
fn agent_content(given: &Value) -> Result<Value, String> {
    let Value::Array(parts) = given else { return content(given) };
    content(&parts.iter().map(|part| part.get("encrypted_content").unwrap_or(part).clone()).collect())
}

fn add_call(messages: &mut Vec<Value>, item: &Value, name: &str, arguments: Value) {
    let call = json!({"id": item["call_id"], "type": "function", "function": {"name": name, "arguments": arguments}});
    match &mut open_turn(messages, &[])["tool_calls"] {
        Value::Array(calls) => calls.push(call),
        none => *none = json!([call]),
    }
}

fn result(item: &Value, content: Value) -> Value {
    json!({"role": "tool", "tool_call_id": item["call_id"], "content": content})
}

/// Returns the assistant's last message if it has none of these fields yet, and else a new one.
fn open_turn<'a>(messages: &'a mut Vec<Value>, fields: &[&str]) -> &'a mut Value {
    let is_open = |last: &Value| last["role"] == "assistant" && fields.iter().all(|&name| last[name].is_null());
    if !messages.last().is_some_and(is_open) {
        messages.push(json!({"role": "assistant"}));
    }
    messages.last_mut().expect("there is one by now")
}
