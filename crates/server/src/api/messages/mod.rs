//! Anthropic's `/v1/messages`

mod reply;

use serde_json::{Value, json};

use super::{Reading, chat, invalid_at, settings, structured};
use crate::chat::{ToolChoice, text_of};
use crate::fields::Fields;
use crate::{ApiError, Chat, Job, ServedModel};

pub(super) fn read(model: &ServedModel, fields: &Fields) -> Result<Reading, ApiError> {
    fields.refuse(&[("container", &[]), ("mcp_servers", &["[]"]), ("n", &["1"])], "is not supported")?;
    let max_tokens = fields.count("max_tokens", 1..=usize::MAX)?;
    let max_tokens = Some(max_tokens.ok_or_else(|| ApiError::bad_field("max_tokens", "is required"))?);
    let mut job = Job { max_tokens, ..read_chat(model, fields)?.into_job(model)? };
    settings::read(model, fields, "stop_sequences", &mut job)?;
    job.constraint = match fields.value("output_config")?.get("format") {
        Some(format) => structured::read(fields, ("output_config", format))?,
        None => structured::read(fields, ("output_format", &fields.value("output_format")?))?,
    };
    let is_marked = |name| fields.raw(name).is_some_and(|json| json.contains(r#""cache_control":"#));
    let asks_for_caching =
        fields.raw("cache_control").is_some() || ["system", "messages", "tools"].into_iter().any(is_marked);
    Ok((job, Box::new(reply::Message::new(asks_for_caching))))
}

pub(super) fn read_chat(model: &ServedModel, fields: &Fields) -> Result<Chat, ApiError> {
    let given: Vec<Value> = fields.tree("messages")?.unwrap_or_default();
    let continues =
        given.last().ok_or_else(|| ApiError::bad_field("messages", "needs a message"))?["role"] == "assistant";
    let mut messages = Vec::from_iter(read_system(fields)?);
    for (index, message) in given.iter().enumerate() {
        translate(message, &mut messages).map_err(invalid_at("messages", index))?;
    }
    let mut chat = chat::read_options(model, fields, messages)?;
    chat.conversation.continues = continues;
    chat.conversation.tools = fields.tree::<Vec<Value>>("tools")?.iter().flatten().map(function).collect();
    let choice = fields.value("tool_choice")?;
    chat.is_single_call = choice["disable_parallel_tool_use"] == true;
    chat.tool_choice = match (choice["type"].as_str(), choice["name"].as_str()) {
        _ if choice.is_null() => ToolChoice::Auto,
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("any"), _) => ToolChoice::Required,
        (Some("tool"), Some(name)) => ToolChoice::Named(name.into()),
        _ => return Err(ApiError::bad_field("tool_choice", "must be `auto`, `any`, `none`, or `tool` with a `name`")),
    };
    if let Some(kind) = fields.value("thinking")?["type"].as_str() {
        chat.conversation.variables.entry("enable_thinking").or_insert((kind != "disabled").into());
    }
    Ok(chat)
}

fn read_system(fields: &Fields) -> Result<Option<Value>, ApiError> {
    let Some(mut system) = fields.tree::<Value>("system")? else { return Ok(None) };
    // Claude Code opens with a line that changes with every request, which would defeat the prefix cache.
    if let Some(blocks) = system.as_array_mut() {
        blocks
            .retain(|block| !block["text"].as_str().is_some_and(|text| text.starts_with("x-anthropic-billing-header")));
    }
    let text = text_of(&system).map_err(|problem| ApiError::bad_field("system", format!("is not valid: {problem}")))?;
    Ok((!text.is_empty()).then(|| json!({"role": "system", "content": text})))
}

fn function(tool: &Value) -> Value {
    let names =
        [("name", "name"), ("description", "description"), ("parameters", "input_schema"), ("strict", "strict")];
    let function =
        Value::from_iter(names.into_iter().filter_map(|(ours, theirs)| Some((ours, tool.get(theirs)?.clone()))));
    let is_function = tool["type"].is_null() || tool["type"] == "custom";
    json!({"type": if is_function { "function".into() } else { tool["type"].clone() }, "function": function})
}

/// Each result of a tool becomes a message of its own.
fn translate(message: &Value, messages: &mut Vec<Value>) -> Result<(), String> {
    let role = message["role"].as_str().filter(|role| ["user", "assistant", "system"].contains(role));
    let mut turn = json!({"role": role.ok_or("`role` must be `user` or `assistant`")?});
    let Some(blocks) = message["content"].as_array() else {
        turn["content"] = text_of(&message["content"])?.into();
        messages.push(turn);
        return Ok(());
    };
    let (mut texts, mut calls, start) = (Vec::new(), Vec::new(), messages.len());
    for block in blocks {
        match block["type"].as_str() {
            Some("thinking") => turn["reasoning"] = block["thinking"].clone(),
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                let function = json!({"name": block["name"], "arguments": block["input"]});
                calls.push(json!({"id": block["id"], "type": "function", "function": function}));
            }
            Some("tool_result") => {
                let content = if block["content"].is_null() { String::new() } else { text_of(&block["content"])? };
                messages.push(json!({"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}));
            }
            _ => texts.push(block.clone()),
        }
    }
    if !texts.is_empty() || !calls.is_empty() || messages.len() == start {
        (turn["content"], turn["tool_calls"]) = (text_of(&texts.into())?.into(), calls.into());
        messages.push(turn);
    }
    Ok(())
}
