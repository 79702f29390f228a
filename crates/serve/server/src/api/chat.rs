//! Reads and writes OpenAI's `/v1/chat/completions`.

use std::collections::BTreeMap;
use std::sync::Arc;

use flowrig_protocol::{ApiError, Fields};
use flowrig_scheduler::Token;
use flowrig_text::Part;
use serde::Serialize;
use serde_json::{Value, json};

use super::blocks::call_id;
use super::choices::{self, ChoiceFormat, Lazy};
use super::encoding::read_encoding;
use super::logprobs::{self, Spelling};
use super::writer::ParsedRequest;
use crate::chat::ToolChoice;
use crate::content::text_beside_pictures;
use crate::{Chat, Delta, Job, Output, ServedModel};

pub(super) fn read(model: &ServedModel, fields: &Fields) -> Result<ParsedRequest, ApiError> {
    let has_logprobs = fields.flag("logprobs", false)?;
    let top = logprobs::read_count(model, fields, "top_logprobs")?.unwrap_or(0);
    if top > 0 && !has_logprobs {
        return Err(ApiError::bad_field("top_logprobs", "needs `logprobs` to be true"));
    }
    let max_tokens =
        fields.count("max_completion_tokens", 1..=usize::MAX)?.or(fields.count("max_tokens", 1..=usize::MAX)?);
    let chat = read_chat(model, fields)?;
    let echoes = fields.flag("echo", false)?;
    let echoed = chat.conversation.messages.last().filter(|last| echoes && last["role"] == "assistant");
    let format = Message {
        calls: 0,
        has_reasoning: fields.flag("include_reasoning", true)?,
        echo: echoed.map(|message| text_beside_pictures(&message["content"])).unwrap_or_default().into(),
    };
    let job = Job { max_tokens, logprobs: has_logprobs.then_some(top), ..chat.into_job(model)? };
    choices::read(model, fields, job, format)
}

pub(super) fn read_chat(model: &ServedModel, fields: &Fields) -> Result<Chat, ApiError> {
    let mut chat = read_options(model, fields, fields.tree("messages")?.unwrap_or_default())?;
    read_tool_choice(fields, &mut chat)?;
    set_effort(&mut chat, fields.get("reasoning_effort")?);
    chat.conversation.tools = fields.tree("tools")?.unwrap_or_default();
    chat.conversation.continues = fields.flag("continue_final_message", false)?;
    if let Some(adds) = fields.get::<bool>("add_generation_prompt")? {
        if adds && chat.conversation.continues {
            return Err(ApiError::bad_field("continue_final_message", "needs `add_generation_prompt` to be false"));
        }
        chat.conversation.variables.insert("add_generation_prompt".into(), adds.into());
    }
    if let Some(documents) = fields.tree::<Vec<Value>>("documents")?.filter(|documents| !documents.is_empty()) {
        if !model.template_source.as_ref().is_some_and(|source| source.contains("documents")) {
            return Err(ApiError::bad_field("documents", "is not read by this model's chat template"));
        }
        chat.conversation.variables.insert("documents".into(), documents.into());
    }
    Ok(chat)
}

/// Reads vLLM's additions to the API, which every chat route takes.
pub(super) fn read_options(model: &ServedModel, fields: &Fields, messages: Vec<Value>) -> Result<Chat, ApiError> {
    let mut chat = Chat { encoding: read_encoding(model, fields, false)?, ..Chat::of(messages) };
    chat.conversation.variables = fields.tree("chat_template_kwargs")?.unwrap_or_default();
    chat.picture_settings = fields.tree("mm_processor_kwargs")?;
    Ok(chat)
}

fn read_tool_choice(fields: &Fields, chat: &mut Chat) -> Result<(), ApiError> {
    let choice = fields.value("tool_choice")?;
    let invalid = |problem| ApiError::bad_field("tool_choice", problem);
    chat.is_single_call = !fields.flag("parallel_tool_calls", true)?;
    chat.tool_choice = match (choice.as_str(), tool_name(&choice)) {
        _ if choice.is_null() => ToolChoice::Auto,
        _ if choice["type"] == "allowed_tools" => {
            let allowed = &choice["allowed_tools"];
            let names = allowed["tools"]
                .as_array()
                .and_then(|tools| tools.iter().map(|tool| tool_name(tool).map(String::from)).collect());
            chat.allowed_tools = Some(names.ok_or_else(|| invalid("needs `tools` to be a list of named functions"))?);
            match allowed["mode"].as_str() {
                None | Some("auto") => ToolChoice::Auto,
                Some("required") => ToolChoice::Required,
                Some(_) => return Err(invalid("needs the `mode` to be `auto` or `required`")),
            }
        }
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (None, Some(name)) => ToolChoice::Named(name.into()),
        _ => return Err(invalid("must be `none`, `auto`, `required`, a named function or `allowed_tools`")),
    };
    Ok(())
}

fn tool_name(tool: &Value) -> Option<&str> {
    tool.get("function").unwrap_or(tool)["name"].as_str()
}

/// Passes a reasoning effort to the chat template as both `reasoning_effort` and `enable_thinking`, since a template
/// reads only one of them.
pub(super) fn set_effort(chat: &mut Chat, effort: Option<String>) {
    if let Some(effort) = effort {
        chat.conversation.variables.entry("enable_thinking").or_insert((effort != "none").into());
        chat.conversation.variables.entry("reasoning_effort").or_insert(effort.into());
    }
}

#[derive(Clone)]
struct Message {
    /// This counts the choice's calls so far.
    calls: usize,
    has_reasoning: bool,
    /// The content begins with this text of the assistant's last message.
    echo: Arc<str>,
}

impl Message {
    fn calls(&mut self, output: &Output, delta: &Delta, is_streamed: bool) -> Vec<Value> {
        let mut calls = Vec::new();
        for part in &delta.parts.0 {
            match (part, calls.last_mut()) {
                (Part::Call(name), _) => {
                    let function = json!({"name": name, "arguments": ""});
                    let id = call_id(output, "call", delta.choice, self.calls);
                    calls.push(json!({"id": id, "type": "function", "function": function}));
                    self.calls += 1;
                }
                (Part::Arguments(json), Some(call)) => call["function"]["arguments"] = json.as_str().into(),
                (Part::Arguments(json), None) => calls.push(json!({"function": {"arguments": json}})),
                (Part::Text(_) | Part::Reasoning(_), _) => {}
            }
            if let Some(call) = calls.last_mut().filter(|_| is_streamed) {
                call["index"] = (self.calls - 1).into();
            }
        }
        calls
    }
}

impl ChoiceFormat for Message {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const STREAMED_OBJECT: &str = "chat.completion.chunk";
    const HAS_ONE_PROMPT: bool = true;

    fn text(&mut self, output: &Output, delta: &Delta, is_streamed: bool) -> (&'static str, Value) {
        let mut message = if delta.is_first { json!({"role": "assistant"}) } else { json!({}) };
        let text = [if delta.is_first { &self.echo } else { "" }, &delta.parts.text()].concat();
        let reasoning = delta.parts.reasoning();
        let calls = self.calls(output, delta, is_streamed);
        message["content"] = Some(text).filter(|text| !text.is_empty() || delta.parts.0.is_empty()).into();
        if self.has_reasoning && !reasoning.is_empty() {
            message["reasoning"] = reasoning.clone().into();
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        (if is_streamed { "delta" } else { "message" }, message)
    }

    fn skip(&mut self, _: &Output, delta: &Delta) {
        self.calls += delta.parts.0.iter().filter(|part| matches!(part, Part::Call(_))).count();
    }

    fn echo_bytes(&self, _: &ServedModel, _: &Job) -> usize {
        self.echo.len()
    }

    fn logprobs(&mut self, output: &Output, delta: &Delta, spelling: Spelling) -> impl Serialize {
        let entry = move |id, logprob: f32| {
            let bytes = output.model().tokenizer.bytes(id);
            json!({"token": spelling.of(output, id), "logprob": logprob, "bytes": bytes})
        };
        let with_alternatives = move |token: &Token| {
            let mut own = entry(token.id, token.logprobs.as_ref()?.own);
            own["top_logprobs"] =
                logprobs::alternatives(&output.job, token).map(|(id, logprob)| entry(id, logprob)).collect();
            Some(own)
        };
        BTreeMap::from([("content", Lazy(delta.tokens.iter().filter_map(with_alternatives)))])
    }
}
