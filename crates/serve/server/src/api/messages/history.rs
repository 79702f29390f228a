//! Translates Anthropic's messages and their content blocks into the messages of a chat.

use flowrig_protocol::fields::BILLING_LINE;
use flowrig_protocol::{ApiError, Fields};
use serde_json::{Value, json};

use super::reply::OMITTED_THOUGHT;
use super::tools::Tools;
use crate::content::{Content, text_of};
use crate::error::invalid_at;

#[derive(Default)]
pub(super) struct History {
    pub messages: Vec<Value>,
    /// This is set if the last message is the assistant's, which the reply then continues.
    pub continues: bool,
    /// A system message has set this reasoning effort for the present turn.
    pub effort: Option<String>,
}

impl History {
    /// Reads `system` and `messages`. Their references to tools change `tools`.
    pub fn read(fields: &Fields, tools: &mut Tools) -> Result<Self, ApiError> {
        let given: Vec<Value> = fields.tree("messages")?.unwrap_or_default();
        let last = given.last().ok_or_else(|| ApiError::bad_field("messages", "needs a message"))?;
        let mut history = Self { continues: last["role"] == "assistant", ..Self::default() };
        if let Some(system) = fields.tree("system")? {
            let invalid = |problem| ApiError::bad_field("system", format!("is not valid: {problem}"));
            history.add_system(system, tools).map_err(invalid)?;
        }
        let last_user = given.iter().rposition(|message| message["role"] == "user");
        for (index, message) in given.into_iter().enumerate() {
            history.add(message, Some(index) < last_user, tools).map_err(invalid_at("messages", index))?;
        }
        if let Some(turns) = read_kept_thoughts(fields)? {
            history.keep_thoughts(turns);
        }
        Ok(history)
    }

    /// Adds one of the request's messages. `is_past` says that a message from the user follows this one.
    fn add(&mut self, mut message: Value, is_past: bool, tools: &mut Tools) -> Result<(), String> {
        let content = take(&mut message, "content");
        match message["role"].as_str() {
            Some("system") if is_past && message["clear_at"] == "next_user_message" => Ok(()),
            Some("system") => {
                self.effort = message["output_config"]["effort"].as_str().map(String::from).or(self.effort.take());
                if content.is_null() { Ok(()) } else { self.add_system(content, tools) }
            }
            Some(role @ ("user" | "assistant")) => self.add_turn(role, content, tools),
            _ => Err("`role` must be `user`, `assistant` or `system`".into()),
        }
    }

    fn add_system(&mut self, mut content: Value, tools: &mut Tools) -> Result<(), String> {
        if let Some(blocks) = content.as_array_mut() {
            blocks.retain(|block| !block["text"].as_str().is_some_and(|text| text.starts_with(BILLING_LINE)));
        }
        let content = read_content(content, tools)?;
        self.messages.extend((content != "").then(|| json!({"role": "system", "content": content})));
        Ok(())
    }

    /// Adds a message of the user or the assistant. Each tool result in it becomes a message of its own.
    fn add_turn(&mut self, role: &str, content: Value, tools: &mut Tools) -> Result<(), String> {
        let Value::Array(blocks) = content else {
            self.messages.push(json!({"role": role, "content": text_of(&content)?}));
            return Ok(());
        };
        let start = self.messages.len();
        let mut thoughts = Vec::new();
        let mut content = Content::default();
        let mut calls = Vec::new();
        for mut block in blocks {
            match block["type"].as_str() {
                Some("thinking") => {
                    let omitted = block["signature"].as_str().and_then(|text| text.strip_prefix(OMITTED_THOUGHT));
                    thoughts.extend(omitted.or(block["thinking"].as_str()).map(String::from));
                }
                Some("tool_use") => {
                    let mut call = json!({"id": block["id"], "type": "function", "function": {"name": block["name"]}});
                    call["function"]["arguments"] = take(&mut block, "input");
                    calls.push(call);
                }
                Some("tool_result") => {
                    let content = take(&mut block, "content");
                    let result = if content.is_null() { "".into() } else { read_content(content, tools)? };
                    self.messages
                        .push(json!({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}));
                }
                // Anthropic's servers wrote these, and most of what they hold is encrypted.
                Some("redacted_thinking" | "server_tool_use") => {}
                Some(kind) if kind.ends_with("_tool_result") && kind != "mcp_tool_result" => {}
                _ => add_block(block, tools, &mut content)?,
            }
        }
        if !content.is_empty() || !calls.is_empty() || self.messages.len() == start {
            let mut turn = json!({"role": role});
            if !thoughts.is_empty() {
                turn["reasoning"] = thoughts.join("\n").into();
            }
            turn["content"] = content.into_value();
            turn["tool_calls"] = calls.into();
            self.messages.push(turn);
        }
        Ok(())
    }

    /// Drops the thoughts of all but the last `turns` turns that have any. A turn includes its calls and their results.
    fn keep_thoughts(&mut self, turns: usize) {
        let all = self.messages.rsplit_mut(|message| message["role"] == "user");
        let thoughtful = all.filter(|turn| turn.iter().any(|message| message["reasoning"].is_string()));
        for message in thoughtful.skip(turns).flatten() {
            take(message, "reasoning");
        }
    }
}

/// Reads `context_management`, and returns how many turns keep their thoughts, if not all.
fn read_kept_thoughts(fields: &Fields) -> Result<Option<usize>, ApiError> {
    let mut turns = None;
    for edit in fields.value("context_management")?["edits"].as_array().into_iter().flatten() {
        if !edit["type"].as_str().is_some_and(|kind| kind.starts_with("clear_thinking_")) {
            let problem = format!("has an edit of type {}, which is not supported", edit["type"]);
            return Err(ApiError::bad_field("context_management", problem));
        }
        let keep = &edit["keep"];
        turns = (keep != "all" && keep["type"] != "all").then(|| keep["value"].as_u64().unwrap_or(1) as usize);
    }
    Ok(turns)
}

fn take(object: &mut Value, name: &str) -> Value {
    object.get_mut(name).map(Value::take).unwrap_or_default()
}

/// Reads a string or a list of blocks as the content of a chat's message.
fn read_content(given: Value, tools: &mut Tools) -> Result<Value, String> {
    let Value::Array(blocks) = given else { return Ok(text_of(&given)?.into()) };
    let mut content = Content::default();
    blocks.into_iter().try_for_each(|block| add_block(block, tools, &mut content))?;
    Ok(content.into_value())
}

fn add_block(mut block: Value, tools: &mut Tools, content: &mut Content) -> Result<(), String> {
    let text = match block["type"].as_str() {
        Some("tool_reference") => tools.load(block["tool_name"].as_str().ok_or("a reference needs a `tool_name`")?),
        Some("tool_addition") => tools.add(take(&mut block, "tool"))?,
        Some("tool_removal") => tools.remove(&block["tool"])?,
        Some("compaction") => block["content"].as_str().unwrap_or_default().into(),
        Some("document" | "search_result") => return add_source(block, content),
        _ => return content.add_part(block),
    };
    content.add_text(text);
    Ok(())
}

/// Adds a document or a search result as its heading and its body.
fn add_source(mut block: Value, content: &mut Content) -> Result<(), String> {
    if block["citations"]["enabled"] == true {
        return Err("`citations` are not supported".into());
    }
    let heading = ["title", "source", "context"].into_iter().filter_map(|name| block[name].as_str());
    heading.for_each(|line| content.add_text(line.into()));
    let mut source = take(&mut block, "source");
    match source["type"].as_str() {
        None => content.add(take(&mut block, "content")),
        Some("text") => content.add(take(&mut source, "data")),
        Some("content") => content.add(take(&mut source, "content")),
        Some(kind) => {
            Err(format!("documents with a source of type `{kind}` are not supported; send only text and pictures"))
        }
    }
}
