//! Fits a conversation to gpt-oss's template, which refuses or silently drops much that the APIs allow.

use serde_json::{Map, Value, json};

use super::{Conversation, content, joined};
use crate::tojson::dumps;

pub(super) fn fit(conversation: &mut Conversation) {
    let Conversation { messages, tools, variables, .. } = conversation;
    *messages = instructions_first(std::mem::take(messages));
    join_to_calls(messages);
    messages.iter_mut().for_each(fit_thought);
    tools.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()).for_each(fit_function);
    fit_effort(variables);
}

/// The template forgets a call at the next assistant message, and then refuses its result.
fn join_to_calls(messages: &mut Vec<Value>) {
    let has_calls = |message: &Value| message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty());
    messages.dedup_by(|later, earlier| {
        let joins = has_calls(earlier) && later["role"] == "assistant" && !has_calls(later);
        if joins {
            earlier["content"] = joined(content(earlier), "\n", content(later));
        }
        joins
    });
}

fn fit_thought(message: &mut Value) {
    let thought = message["thinking"].as_str().or(message["reasoning"].as_str()).unwrap_or_default().to_owned();
    if thought.is_empty() {
        return;
    }
    // Before a call, the template shows either of the two as the analysis, and refuses both.
    if message["tool_calls"].is_array() && !content(message).is_empty() {
        (message["thinking"], message["content"]) = (joined(&thought, "\n", content(message)), "".into());
    } else {
        message["thinking"] = thought.into();
    }
}

/// The template reads instructions only from the first message.
fn instructions_first(messages: Vec<Value>) -> Vec<Value> {
    let (instructions, turns): (Vec<_>, Vec<_>) =
        messages.into_iter().partition(|message| message["role"] == "system" || message["role"] == "developer");
    let text = Vec::from_iter(instructions.iter().map(content)).join("\n\n");
    instructions.first().map(|first| json!({"role": first["role"], "content": text})).into_iter().chain(turns).collect()
}

/// The template adds a description, and the default of a choice, to a string without converting it.
fn fit_function(function: &mut Map<String, Value>) {
    if function.get("description").is_none_or(Value::is_null) {
        function.insert("description".into(), "".into());
    }
    let properties = function.get_mut("parameters").and_then(|schema| schema.get_mut("properties")?.as_object_mut());
    for property in properties.into_iter().flat_map(Map::values_mut) {
        let is_choice = ["enum", "oneOf"].iter().any(|keyword| property.get(keyword).is_some());
        if let Some(default) = property.get_mut("default").filter(|default| is_choice && !default.is_string()) {
            *default = dumps(default).into();
        }
    }
}

/// The model knows `low`, `medium` and `high`, and always thinks.
fn fit_effort(variables: &mut Map<String, Value>) {
    let effort = match variables.get("reasoning_effort").and_then(Value::as_str) {
        Some("none" | "minimal") => "low",
        Some("xhigh" | "max") => "high",
        None if variables.get("enable_thinking") == Some(&false.into()) => "low",
        _ => return,
    };
    variables.insert("reasoning_effort".into(), effort.into());
}
