//! Reads a request to Anthropic's `/v1/messages`.

mod history;
mod reply;
mod tools;

use std::sync::Arc;

use flowrig_protocol::{ApiError, Fields};
use history::History;
use serde::Deserialize;
use tools::Tools;

use super::{chat, settings, structured};
use crate::api::writer::ParsedRequest;
use crate::chat::ToolChoice;
use crate::thinking::Budget;
use crate::{Chat, Job, ServedModel};

/// These fields are refused because they would change the result, unless they have one of the values beside them.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("compaction", &[]),
    ("container", &[]),
    ("mcp_servers", &["[]"]),
    ("n", &["1"]),
    ("resumption", &[r#"{"type":"disabled"}"#]),
    ("thread", &[]),
];

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Thinking {
    #[serde(rename = "type")]
    mode: ThinkingMode,
    budget_tokens: Option<usize>,
    display: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    Enabled,
    Adaptive,
    Disabled,
    /// No template has such a mode, so it counts as disabled, as in vLLM.
    BetweenTools,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<String>,
}

pub(super) fn read(model: &ServedModel, fields: &Fields) -> Result<ParsedRequest, ApiError> {
    fields.refuse(UNSUPPORTED, "is not supported")?;
    let config = fields.value("output_config")?;
    if !config["task_budget"].is_null() {
        return Err(ApiError::bad_field("output_config", "has a `task_budget`, which is not supported"));
    }
    let max_tokens = fields.count("max_tokens", 1..=usize::MAX)?;
    let max_tokens = Some(max_tokens.ok_or_else(|| ApiError::bad_field("max_tokens", "is required"))?);
    let mut job = Job { max_tokens, ..read_chat(model, fields)?.into_job(model)? };
    settings::read(model, fields, "stop_sequences", &mut job)?;
    job.constraint = match config.get("format").filter(|format| !format.is_null()) {
        Some(format) => structured::read(fields, ("output_config", format))?,
        None => structured::read(fields, ("output_format", &fields.value("output_format")?))?,
    };
    let thinking: Option<Thinking> = fields.get("thinking")?;
    if let Some(tokens) = thinking.as_ref().and_then(|thinking| thinking.budget_tokens) {
        job.thinking_budget = Some(Budget { field: "thinking", tokens, syntax: Arc::clone(&job.syntax) });
    }
    let omits_thoughts = thinking.is_some_and(|thinking| thinking.display.as_deref() == Some("omitted"));
    let is_marked = |name| fields.raw(name).is_some_and(|json| json.contains(r#""cache_control":"#));
    let asks_for_caching =
        fields.raw("cache_control").is_some() || ["system", "messages", "tools"].into_iter().any(is_marked);
    Ok((job, Box::new(reply::Message::new(asks_for_caching, omits_thoughts))))
}

pub(super) fn read_chat(model: &ServedModel, fields: &Fields) -> Result<Chat, ApiError> {
    let mut tools = Tools::read(fields)?;
    let History { messages, continues, effort } = History::read(fields, &mut tools)?;
    let mut chat = chat::read_options(model, fields, messages)?;
    chat.conversation.continues = continues;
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
    tools.offer(&mut chat)?;

    let thinks = fields
        .get::<Thinking>("thinking")?
        .map(|thinking| matches!(thinking.mode, ThinkingMode::Enabled | ThinkingMode::Adaptive));
    if let Some(thinks) = thinks {
        chat.conversation.variables.entry("enable_thinking").or_insert(thinks.into());
    }
    let effort = effort.or(fields.get::<OutputConfig>("output_config")?.and_then(|config| config.effort));
    // Templates read an effort as a request to think, so it is not passed on if thinking is disabled.
    chat::set_effort(&mut chat, effort.filter(|_| thinks != Some(false)));
    Ok(chat)
}
