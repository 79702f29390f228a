//! Turns a conversation, as any of the chat APIs has read it, into a job.

use std::collections::HashSet;
use std::sync::Arc;

use flowrig_protocol::ApiError;
use flowrig_protocol::fields::{MAX_TREE_VALUES, count_values};
use flowrig_text::{Conversation, Syntax, Tool, message_text};
use serde_json::{Map, Value, json};

use crate::content::{normalise_part, text_of};
use crate::model::Encoding;
use crate::pictures::{GivenPictures, UnplacedPictures};
use crate::{Job, ServedModel};

pub(crate) const MAX_TOOLS: usize = 1024;
/// The arguments of earlier tool calls may hold this many JSON values. They arrive as strings, so the body's own limit
/// does not count them.
const MAX_ARGUMENT_VALUES: usize = MAX_TREE_VALUES / 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

/// A conversation with its tools. Both are in the form of OpenAI's chat API, whichever API they came from.
#[derive(Default)]
pub struct Chat {
    pub(crate) conversation: Conversation,
    /// Errors in the messages name this field, where the API does not call it `messages`.
    pub(crate) field: Option<&'static str>,
    pub(crate) tool_choice: ToolChoice,
    /// Only the tools with these names may be called. The prompt still shows all, so that it stays in the cache.
    pub(crate) allowed_tools: Option<Vec<String>>,
    /// These tools may be called, but are not in the prompt's list, because a message defines them.
    pub(crate) unlisted_tools: Vec<Value>,
    pub(crate) is_single_call: bool,
    pub(crate) encoding: Encoding,
    /// These are the request's `mm_processor_kwargs`.
    pub(crate) picture_settings: Option<Map<String, Value>>,
}

impl Chat {
    pub fn of(messages: Vec<Value>) -> Self {
        Self { conversation: Conversation { messages, ..Conversation::default() }, ..Self::default() }
    }

    /// Renders and tokenizes the conversation, which takes time in proportion to its length.
    pub fn into_job(self, model: &ServedModel) -> Result<Job, ApiError> {
        let Self {
            mut conversation,
            field,
            tool_choice,
            allowed_tools,
            unlisted_tools,
            is_single_call,
            encoding,
            picture_settings,
        } = self;
        let field = field.unwrap_or("messages");
        let dialect = model.dialect.as_ref().map_err(|reason| {
            ApiError::bad_request(format!("This model cannot chat: {reason}. Use /v1/completions instead."))
        })?;
        let urls = normalise(&mut conversation.messages).map_err(|problem| ApiError::bad_field(field, problem))?;
        let given = (!urls.is_empty()).then(|| GivenPictures::new(model, field, urls, picture_settings.as_ref()));
        let given = given.transpose()?;
        let tools = read_tools(&Vec::from_iter(conversation.tools.iter().chain(&unlisted_tools)));
        let tools = tools.map_err(|problem| ApiError::bad_field("tools", problem))?;
        let tool_count = tools.len();
        let tools = keep_allowed(tools, allowed_tools.as_deref()).and_then(|tools| callable_tools(tools, &tool_choice));
        let tools = tools.map_err(|problem| ApiError::bad_field("tool_choice", problem))?;
        if let Some(tool) = tools.iter().find(|tool| !dialect.tool_format.can_name(&tool.name)) {
            let problem = format!("has a name that this model cannot write: {:?}", tool.name);
            return Err(ApiError::bad_field("tools", problem));
        }
        if tool_choice == ToolChoice::None && !dialect.shows_tools() {
            conversation.tools.clear();
        }
        // A grammar forbids unwanted calls only where a reply is a series of messages, as gpt-oss's is. In other
        // formats such a call just stays text, but these put the tool's name in a header, which would be lost.
        let must_answer =
            tools.is_empty() && !conversation.tools.is_empty() && dialect.tool_format.own_reasoning().is_some();
        let last = conversation.messages.last().filter(|_| !conversation.continues);
        let quoted = last.map(message_text).unwrap_or_default().into_owned();
        let replies = conversation.replies_in_last_turn();
        let text = dialect.prompt(conversation, &model.template_variables).map_err(|problem| {
            ApiError::bad_field(field, format!("could not be rendered by the chat template: {problem}"))
        })?;
        let encoding = Encoding { bos: model.chat_bos, ..encoding };
        let pictures = given.map(|given| {
            Box::new(UnplacedPictures { given, text: text.clone(), encoding, quoted: quoted.clone(), replies })
        });
        let prompt = model.text_prompt(text, encoding, &mut model.tokenizer_budget())?;
        let is_named = matches!(tool_choice, ToolChoice::Named(_));
        let must_call = is_named || tool_choice == ToolChoice::Required;
        let has_forbidden_tools = tools.len() < tool_count;
        let syntax = Syntax {
            thought: dialect.thought(&model.tokenizer, &prompt.tokens, &quoted),
            format: dialect.tool_format,
            tools: tools.into_iter().map(|tool| Tool { is_strict: tool.is_strict || must_call, ..tool }).collect(),
            max_calls: if is_single_call || is_named { 1 } else { usize::MAX },
        };
        let turn_start = dialect.turn_start(&prompt.tokens, replies);
        let job = Job::new(model, vec![prompt]);
        Ok(Job { syntax: Arc::new(syntax), must_call, must_answer, has_forbidden_tools, turn_start, pictures, ..job })
    }
}

fn read_tools(tools: &[&Value]) -> Result<Vec<Tool>, String> {
    if tools.len() > MAX_TOOLS {
        return Err(format!("takes at most {MAX_TOOLS} tools"));
    }
    let read = |(index, tool): (usize, &Value)| {
        let function = &tool["function"];
        let invalid = |problem: &str| format!("is not valid at [{index}]: {problem}");
        if !tool["type"].is_null() && tool["type"] != "function" {
            return Err(invalid(&format!("tools of type {} are not supported; send only functions", tool["type"])));
        }
        let name = function["name"].as_str().ok_or_else(|| invalid("a function needs a `name`"))?;
        if !matches!(function["parameters"], Value::Null | Value::Object(_)) {
            return Err(invalid("its parameters must be a JSON schema"));
        }
        let is_strict = function["strict"] == true;
        Ok(Tool { name: name.into(), parameters: function["parameters"].clone(), is_strict })
    };
    tools.iter().copied().enumerate().map(read).collect()
}

fn keep_allowed(mut tools: Vec<Tool>, allowed: Option<&[String]>) -> Result<Vec<Tool>, String> {
    let Some(allowed) = allowed else { return Ok(tools) };
    let names = HashSet::<&String>::from_iter(tools.iter().map(|tool| &tool.name));
    if let Some(name) = allowed.iter().find(|name| !names.contains(name)) {
        return Err(format!("allows {name:?}, which is not in `tools`"));
    }
    let allowed = HashSet::<&String>::from_iter(allowed);
    tools.retain(|tool| allowed.contains(&tool.name));
    Ok(tools)
}

fn callable_tools(tools: Vec<Tool>, choice: &ToolChoice) -> Result<Vec<Tool>, String> {
    match choice {
        ToolChoice::None => Ok(Vec::new()),
        ToolChoice::Required if tools.is_empty() => Err("needs `tools`".into()),
        ToolChoice::Auto | ToolChoice::Required => Ok(tools),
        ToolChoice::Named(name) => {
            let tool = tools.into_iter().find(|tool| tool.name == *name);
            tool.map(|tool| vec![tool]).ok_or_else(|| format!("names {name:?}, which is not in `tools`"))
        }
    }
}

/// Brings the messages into the form that chat templates expect. Unknown fields stay, since a template may read them.
/// Returns the URLs of their pictures.
fn normalise(messages: &mut [Value]) -> Result<Vec<String>, String> {
    if messages.is_empty() {
        return Err("must be a list of at least one message".into());
    }
    let mut argument_values = 0;
    let mut urls = Vec::new();
    for (index, message) in messages.iter_mut().enumerate() {
        let message = message.as_object_mut().ok_or("a message must be an object".into());
        let normalised = message.and_then(|message| normalise_message(message, &mut argument_values, &mut urls));
        normalised.map_err(|problem| format!("is not valid at [{index}]: {problem}"))?;
    }
    Ok(urls)
}

fn normalise_message(
    message: &mut Map<String, Value>,
    argument_values: &mut usize,
    urls: &mut Vec<String>,
) -> Result<(), String> {
    // Clients send replies back with every absent field as null, and templates only ask whether a field is there.
    message
        .retain(|name, value| name == "content" || !(value.is_null() || name == "tool_calls" && *value == json!([])));
    let role = message.get("role").and_then(Value::as_str).filter(|role| !role.is_empty());
    let may_be_empty = ["assistant", "tool"].contains(&role.ok_or("`role` must be a name")?);
    match message.entry("content").or_insert(Value::Null) {
        Value::String(_) => {}
        Value::Array(parts) if !parts.is_empty() => parts.iter_mut().try_for_each(|part| normalise_part(part, urls))?,
        content => *content = if content.is_null() && may_be_empty { "".into() } else { text_of(content)?.into() },
    }
    if let Some(reasoning) = message.get("reasoning").or(message.get("reasoning_content")).cloned() {
        message.extend(["reasoning", "reasoning_content"].map(|name| (name.into(), reasoning.clone())));
    }
    let Some(calls) = message.get_mut("tool_calls") else { return Ok(()) };
    for call in calls.as_array_mut().ok_or("`tool_calls` must be a list")? {
        let function = call.get_mut("function").filter(|function| function["name"].is_string());
        let arguments = &mut function.ok_or("a call needs a `function` with a `name`")?["arguments"];
        let text = if arguments.is_null() { Some("") } else { arguments.as_str() };
        *argument_values += text.map_or(0, count_values);
        if *argument_values > MAX_ARGUMENT_VALUES {
            return Err(format!("the calls have more than {MAX_ARGUMENT_VALUES} JSON values"));
        }
        // What a model wrote that is not JSON stays as it is, so that the conversation can go on.
        if let Some(parsed) = text.and_then(|text| if text.trim().is_empty() { "{}" } else { text }.parse().ok()) {
            *arguments = parsed;
        }
    }
    Ok(())
}
