//! Reads a request to OpenAI's `/v1/responses`. Any stored items that it refers to have been written into it by now.

mod custom;

mod input;
mod lark;
mod output;
mod reply;

mod tools;

use flowrig_protocol::{ApiError, Fields};
use input::NEEDS_STORE;
use serde_json::{Value, json};
use tools::Tools;

use super::{chat, settings, structured};
use crate::api::writer::ParsedRequest;
use crate::{Chat, Job, ServedModel};

/// These fields are refused because they would change the result, unless they have one of the values beside them.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("background", &["false"]),
    ("context_management", &["[]"]),
    ("conversation", &[]),
    ("enable_response_messages", &["false"]),
    ("previous_input_messages", &["[]"]),
    ("prompt", &[]),
];
/// These fields have no effect here, and a response only repeats them. `max_tool_calls` counts the calls of hosted
/// tools.
const REPEATED: [&str; 5] =
    ["max_tool_calls", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "user"];
/// A stream repeats these fields three times, so they may not be as large as a body.
const SHORT: [&str; 3] = ["metadata", "reasoning", "tool_choice"];
const MAX_SHORT_BYTES: usize = 128 << 10;

pub(super) fn read(model: &ServedModel, fields: &Fields) -> Result<ParsedRequest, ApiError> {
    refuse_unsupported(fields)?;
    let instructions: Option<String> = fields.get("instructions")?;
    let reasoning = fields.value("reasoning")?;
    let text = fields.value("text")?;
    let declared: Vec<Value> = fields.tree("tools")?.unwrap_or_default();
    let mut tools = Tools::read(&declared)?;
    let input = input::read(fields, &mut tools)?;
    let system = instructions.iter().map(|text| json!({"role": "system", "content": text}));
    let mut chat = chat::read_options(model, fields, system.chain(input.messages).collect())?;
    chat.field = Some("input");
    chat.conversation.continues = input.continues;
    chat.is_single_call = !fields.flag("parallel_tool_calls", true)?;
    tools.offer(&fields.value("tool_choice")?, &mut chat)?;
    read_reasoning(&reasoning, &mut chat)?;
    if let Some(verbosity) = text["verbosity"].as_str() {
        chat.conversation.variables.entry("verbosity").or_insert(verbosity.into());
    }
    let max_tokens = fields.count("max_output_tokens", 1..=usize::MAX)?;
    let is_mode = |mode: &String| ["auto", "disabled"].contains(&mode.as_str());
    let truncation = fields.checked("truncation", "`auto` or `disabled`", is_mode)?.unwrap_or("disabled".into());
    if truncation == "auto" {
        chat.encoding.truncate_to.get_or_insert(model.room_for_prompt(max_tokens));
    }
    let is_parallel = !chat.is_single_call;

    let mut job = Job { max_tokens, ..chat.into_job(model)? };
    tools.enforce_formats(&mut job);
    settings::read(model, fields, "stop", &mut job)?;
    job.constraint = structured::read(fields, ("text", &text["format"]))?;
    let or = |value: Value, default| if value.is_null() { default } else { value };
    let mut repeated = json!({
        "background": false,
        "instructions": instructions,
        "max_output_tokens": max_tokens,
        "metadata": or(fields.value("metadata")?, json!({})),
        "parallel_tool_calls": is_parallel,
        "reasoning": reasoning,
        "temperature": or(fields.value("temperature")?, json!(job.sampling.temperature)),
        "text": or(text, json!({"format": {"type": "text"}})),
        "tool_choice": or(fields.value("tool_choice")?, json!("auto")),
        "top_p": or(fields.value("top_p")?, json!(job.sampling.top_p)),
        "truncation": truncation,
    });
    repeated["tools"] = declared.into();
    for name in REPEATED {
        repeated[name] = fields.value(name)?;
    }
    let has_reasoning = fields.flag("include_reasoning", true)?;
    Ok((job, Box::new(reply::Response::new(repeated, tools.into_targets(), has_reasoning))))
}

fn refuse_unsupported(fields: &Fields) -> Result<(), ApiError> {
    let is_long = |name: &&str| fields.raw(name).is_some_and(|json| json.len() > MAX_SHORT_BYTES);
    if let Some(name) = SHORT.into_iter().chain(REPEATED).find(is_long) {
        return Err(ApiError::bad_field(name, format!("must have at most {} KiB", MAX_SHORT_BYTES >> 10)));
    }
    fields.refuse(UNSUPPORTED, "is not supported")?;
    fields.refuse(&[("previous_response_id", &[])], NEEDS_STORE)?;
    fields.refuse(&[("top_logprobs", &["0"]), ("n", &["1"])], "is supported only by the completions routes")?;
    if fields.list::<String>("include")?.iter().any(|item| item.ends_with("logprobs")) {
        return Err(ApiError::bad_field("include", "asks for logprobs, which only the completions routes give"));
    }
    if fields.value("prompt_cache_options")?["prewarm"] == true {
        return Err(ApiError::bad_field("prompt_cache_options", "has `prewarm`, which is not supported"));
    }
    Ok(())
}

/// Applies the `reasoning` field. Its `summary` needs nothing, since a response has the whole thought.
fn read_reasoning(reasoning: &Value, chat: &mut Chat) -> Result<(), ApiError> {
    let unsupported = |name| Err(ApiError::bad_field("reasoning", format!("has a `{name}` that is not supported")));
    if !reasoning["mode"].is_null() && reasoning["mode"] != "standard" {
        return unsupported("mode");
    }
    if !reasoning["experimental"]["persistent"].is_null() {
        return unsupported("experimental.persistent");
    }
    chat::set_effort(chat, reasoning["effort"].as_str().map(String::from));
    let conversation = &mut chat.conversation;
    match reasoning["context"].as_str().unwrap_or("auto") {
        "auto" => {}
        "all_turns" => _ = conversation.variables.entry("preserve_thinking").or_insert(true.into()),
        "current_turn" => {
            let earlier = conversation.messages.iter_mut().rev().skip_while(|message| message["role"] != "user");
            earlier.filter_map(Value::as_object_mut).for_each(|message| _ = message.shift_remove("reasoning"));
        }
        _ => return unsupported("context"),
    }
    Ok(())
}
