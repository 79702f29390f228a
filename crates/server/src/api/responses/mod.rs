//! OpenAI's `/v1/responses`, without stored state.

mod reply;

use serde_json::{Value, json};

use super::{Reading, chat, invalid_at, settings, structured};
use crate::chat::text_of;
use crate::fields::Fields;
use crate::{ApiError, Job, ServedModel};

const STATEFUL: &[(&str, &[&str])] =
    &[("previous_response_id", &[]), ("conversation", &[]), ("prompt", &[]), ("background", &["false"])];

pub(super) fn read(model: &ServedModel, fields: &Fields) -> Result<Reading, ApiError> {
    fields.refuse(STATEFUL, "is not supported, since no response is stored; send the whole conversation in `input`")?;
    fields.refuse(&[("top_logprobs", &["0"]), ("n", &["1"])], "is supported only by the completions routes")?;
    if fields.list::<String>("include")?.iter().any(|item| item.ends_with("logprobs")) {
        return Err(ApiError::bad_field("include", "asks for logprobs, which only the completions routes give"));
    }
    let instructions: Option<String> = fields.get("instructions")?;
    let mut messages = Vec::from_iter(instructions.iter().map(|text| json!({"role": "system", "content": text})));
    match fields.value("input")? {
        Value::String(text) => messages.push(json!({"role": "user", "content": text})),
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                translate(item, &mut messages).map_err(invalid_at("input", index))?;
            }
        }
        _ => return Err(ApiError::bad_field("input", "must be a string or a list of at least one item")),
    }
    let mut chat = chat::read_options(model, fields, messages)?;
    chat.field = Some("input");
    let tools: Vec<Value> = fields.tree("tools")?.unwrap_or_default();
    chat.conversation.tools = tools.iter().map(function).collect();
    chat::read_tool_choice(fields, &mut chat)?;
    let (reasoning, text) = (fields.value("reasoning")?, fields.value("text")?);
    chat::set_effort(&mut chat, reasoning["effort"].as_str().map(String::from));
    let is_parallel = !chat.is_single_call;

    let max_tokens = fields.count("max_output_tokens", 1..=usize::MAX)?;
    let mut job = Job { max_tokens, ..chat.into_job(model)? };
    settings::read(model, fields, "stop", &mut job)?;
    job.constraint = structured::read(fields, ("text", &text["format"]))?;
    let or = |value: Value, default| if value.is_null() { default } else { value };
    let repeated = json!({
        "instructions": instructions,
        "max_output_tokens": max_tokens,
        "metadata": or(fields.value("metadata")?, json!({})),
        "parallel_tool_calls": is_parallel,
        "previous_response_id": null,
        "reasoning": reasoning,
        "store": false,
        "temperature": or(fields.value("temperature")?, json!(job.sampling.temperature)),
        "text": or(text, json!({"format": {"type": "text"}})),
        "tool_choice": or(fields.value("tool_choice")?, json!("auto")),
        "tools": tools,
        "top_p": or(fields.value("top_p")?, json!(job.sampling.top_p)),
        "truncation": "disabled",
    });
    Ok((job, Box::new(reply::Response::new(repeated))))
}

/// Here a function's fields stand beside its type.
fn function(tool: &Value) -> Value {
    let fields = tool.as_object().into_iter().flatten().filter(|&(name, value)| name != "type" && !value.is_null());
    json!({"type": tool["type"], "function": Value::from_iter(fields.map(|(name, value)| (name, value.clone())))})
}

/// The items of one reply, its thought, text and calls, become one message.
fn translate(item: &Value, messages: &mut Vec<Value>) -> Result<(), String> {
    match item["type"].as_str().unwrap_or("message") {
        "message" if item["role"] == "assistant" => {
            open_turn(messages, &["content"])["content"] = text_of(&item["content"])?.into();
        }
        "message" => {
            let role = item["role"].as_str().ok_or("a message needs a `role`")?;
            messages.push(json!({"role": role, "content": text_of(&item["content"])?}));
        }
        "reasoning" if item["content"].is_null() => {}
        "reasoning" => {
            open_turn(messages, &["reasoning", "content", "tool_calls"])["reasoning"] =
                text_of(&item["content"])?.into();
        }
        "function_call" => {
            let function = json!({"name": item["name"], "arguments": item["arguments"]});
            let call = json!({"id": item["call_id"], "type": "function", "function": function});
            match &mut open_turn(messages, &[])["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
        }
        "function_call_output" => {
            messages
                .push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": text_of(&item["output"])?}));
        }
        kind => return Err(format!("items of type `{kind}` are not supported")),
    }
    Ok(())
}

/// The assistant's last message if it has none of these fields yet, and else a new one.
fn open_turn<'a>(messages: &'a mut Vec<Value>, fields: &[&str]) -> &'a mut Value {
    if !messages
        .last()
        .is_some_and(|last| last["role"] == "assistant" && fields.iter().all(|&name| last[name].is_null()))
    {
        messages.push(json!({"role": "assistant"}));
    }
    messages.last_mut().expect("there is one by now")
}
