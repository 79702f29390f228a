//! Fits tools, tool calls and results to a chat template. Whatever it cannot render is written into the messages' text.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value, json};

use super::content::{append, extend, prepend, text};
use super::probe::Accepts;
use super::turns::has_calls;
use crate::ToolFormat;
use crate::formats::{MAX_NAME_BYTES, MISTRAL_ID_CHARACTERS};
use crate::tojson::dumps;

fn calls_of(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
}

fn fill(object: &mut Value, field: &str, default: impl Into<Value>) {
    if object[field].is_null() {
        object[field] = default.into();
    }
}

/// Fills in a tool's missing fields, and makes an enum's default a string. Some templates concatenate these unchecked.
pub(super) fn fit_definition(tool: &mut Value, accepts: &Accepts) {
    if !accepts.tool_without_details && tool["function"].is_object() {
        fill(tool, "type", "function");
        fill(&mut tool["function"], "description", "");
        fill(&mut tool["function"], "parameters", json!({"type": "object", "properties": {}}));
    }
    let properties = tool.pointer_mut("/function/parameters/properties").and_then(Value::as_object_mut);
    for property in properties.filter(|_| !accepts.default_of_any_type).into_iter().flat_map(Map::values_mut) {
        let is_choice = ["enum", "oneOf"].iter().any(|keyword| property.get(keyword).is_some());
        if let Some(default) = property.get_mut("default").filter(|default| is_choice && !default.is_string()) {
            *default = dumps(default).into();
        }
    }
}

/// Wraps a call's arguments in an object, if they are none (such as truncated JSON) and the template needs one.
pub(super) fn wrap_arguments(message: &mut Value, accepts: &Accepts) {
    for arguments in calls_of(message).filter_map(|call| call.pointer_mut("/function/arguments")) {
        let is_accepted = if arguments.is_string() { accepts.string_arguments } else { accepts.list_arguments };
        if !arguments.is_object() && !is_accepted {
            *arguments = Value::from_iter([("arguments", arguments.take())]);
        }
    }
}

/// Gives each call a type and an id, and each result the id and the name of its call.
pub(super) fn complete_calls(messages: &mut [Value]) {
    let mut count = 0;
    let mut open_ids = VecDeque::new();
    let mut names = HashMap::new();
    for message in messages {
        if has_calls(message) {
            open_ids.clear();
        }
        for call in calls_of(message) {
            count += 1;
            fill(call, "type", "function");
            fill(call, "id", format!("{count:0MISTRAL_ID_CHARACTERS$}"));
            open_ids.push_back(call["id"].clone());
            // A longer name could fill the memory by being copied into many results.
            let name = call["function"]["name"].as_str().filter(|name| name.len() <= MAX_NAME_BYTES);
            names.insert(call["id"].to_string(), name.unwrap_or_default().to_owned());
        }
        if message["role"] == "tool" {
            let next_id = open_ids.pop_front().unwrap_or_else(|| "0".repeat(MISTRAL_ID_CHARACTERS).into());
            fill(message, "tool_call_id", next_id);
            let name = names.get(&message["tool_call_id"].to_string());
            fill(message, "name", name.map_or("unknown", String::as_str));
        }
    }
}

/// Keeps the last nine letters and digits of each id, since Mistral's templates refuse any other length.
pub(super) fn shorten_ids(message: &mut Value) {
    let shorten = |id: &mut Value| {
        let ending = id.as_str().unwrap_or_default().chars().rev().filter(char::is_ascii_alphanumeric);
        let reversed: Vec<char> = ending.chain(std::iter::repeat('0')).take(MISTRAL_ID_CHARACTERS).collect();
        *id = reversed.into_iter().rev().collect::<String>().into();
    };
    message.get_mut("tool_call_id").into_iter().for_each(shorten);
    calls_of(message).filter_map(|call| call.get_mut("id")).for_each(shorten);
}

/// Gives calls and their results the ids that Kimi writes, such as `functions.f:0`. It learns a call's name only from
/// its id, and after seeing other ids it writes calls without one.
pub(super) fn number_ids(messages: &mut [Value]) {
    complete_calls(messages);
    let (mut count, mut new_ids) = (0, HashMap::new());
    for message in messages {
        for call in calls_of(message) {
            let name = call["function"]["name"].as_str().filter(|name| name.len() <= MAX_NAME_BYTES);
            let id = Value::from(format!("functions.{}:{count}", name.unwrap_or_default()));
            new_ids.insert(std::mem::replace(&mut call["id"], id.clone()), id);
            count += 1;
        }
        if let Some(id) = new_ids.get(&message["tool_call_id"]) {
            message["tool_call_id"] = id.clone();
        }
    }
}

/// Writes the arguments of a message's calls as strings of JSON.
pub(super) fn stringify_arguments(message: &mut Value) {
    let arguments = calls_of(message).filter_map(|call| call.pointer_mut("/function/arguments"));
    arguments.filter(|arguments| !arguments.is_string()).for_each(|arguments| *arguments = dumps(arguments).into());
}

/// Copies an earlier reply's reasoning into `thinking`. Before a call, gpt-oss's template shows either that or the
/// content as the analysis, and refuses a message with both, so the content joins the reasoning.
pub(super) fn fit_thought(message: &mut Value, accepts: &Accepts) {
    let thought = message["thinking"].as_str().or(message["reasoning"].as_str()).unwrap_or_default();
    if thought.is_empty() {
        return;
    }
    let mut thought = Value::from(thought);
    if has_calls(message) && !accepts.thought_beside_text {
        extend(&mut thought, "\n", &text(message));
        message["content"] = "".into();
    }
    message["thinking"] = thought;
}

/// Moves a message's tool calls into its text, for a template that does not render them.
pub(super) fn write_calls(message: &mut Value, format: ToolFormat) {
    let Some(Value::Array(calls)) = message.as_object_mut().and_then(|fields| fields.remove("tool_calls")) else {
        return;
    };
    let functions = calls.iter().map(|call| &call["function"]);
    let calls: Vec<_> = functions.map(|call| (call["name"].as_str().unwrap_or_default(), &call["arguments"])).collect();
    append(message, "\n", &format.write(&calls));
}

/// Moves the text beside a message's calls into a message of its own. Gemma 4's template would put the text after their
/// results, and end the turn there without beginning another. The thought stays, since it is shown only with calls.
pub(super) fn text_before_calls(mut message: Value) -> Vec<Value> {
    if !has_calls(&message) || text(&message).is_empty() || !message["tool_responses"].is_null() {
        return vec![message];
    }
    let content = std::mem::replace(&mut message["content"], "".into());
    vec![json!({"role": "assistant", "content": content}), message]
}

/// Splits a message with several calls. Each is followed by its result, which a template may match to the latest call.
pub(super) fn one_call_a_message(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).filter(|calls| calls.len() > 1);
        let Some(calls) = calls.map(std::mem::take) else {
            turns.push(message);
            continue;
        };
        let mut places = HashMap::<Value, VecDeque<usize>>::new();
        for (index, call) in calls.iter().enumerate() {
            places.entry(call["id"].clone()).or_default().push_back(index);
        }
        let mut results = vec![Vec::new(); calls.len()];
        for (index, result) in std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool")).enumerate() {
            let place = places.get_mut(&result["tool_call_id"]).and_then(VecDeque::pop_front);
            results[place.unwrap_or(index.min(calls.len() - 1))].push(result);
        }
        for (call, results) in calls.into_iter().zip(results) {
            message["tool_calls"] = vec![call].into();
            turns.push(std::mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
            turns.extend(results);
        }
    }
    turns
}

/// Turns each result that the template cannot show into a user turn. The results and user turns after it join it.
pub(super) fn results_as_user_turns(messages: Vec<Value>, accepts: &Accepts) -> Vec<Value> {
    let mut turns = Vec::<Value>::new();
    let (mut follows_result, mut follows_call) = (false, false);
    for mut message in messages {
        if message["role"] == "assistant" {
            follows_call = has_calls(&message) || follows_call && accepts.two_assistants[1][0];
        }
        follows_call &= message["role"] != "user";
        let is_shown = accepts.results && (follows_call || accepts.result_without_call);
        let becomes_text = message["role"] == "tool" && !is_shown;
        if becomes_text {
            let content = format!("<tool_response>\n{}\n</tool_response>", text(&message));
            message = json!({"role": "user", "content": content});
        }
        follows_result &= message["role"] == "user";
        match turns.last_mut() {
            Some(last) if follows_result => append(last, "\n", &text(&message)),
            _ => turns.push(message),
        }
        follows_result |= becomes_text;
    }
    turns
}

/// Lists the tools in the first message. A new system message would displace the template's own, or be refused.
pub(super) fn describe(tools: &[Value], format: ToolFormat, first: &mut Value) {
    let list: String = tools.iter().map(|tool| dumps(&tool["function"]) + "\n").collect();
    let example = format.write(&[("function_name", &json!({"argument_name": "value"}))]);
    let text = format!("You can call these functions:\n{list}\nTo call one, reply in this form:\n{example}");
    if first["role"] == "user" { prepend(first, &text, "\n\n") } else { append(first, "\n\n", &text) }
}
