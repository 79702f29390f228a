//! Translates Anthropic's tools into a chat's functions, and tracks which of them the model has been shown.
//!
//! A deferred tool is left out of the prompt's list of tools. Its definition is written where the conversation first
//! refers to it, so that loading a tool leaves all the turns before that in the prefix cache.

use std::collections::{BTreeSet, HashMap};

use flowrig_protocol::{ApiError, Fields};
use serde_json::{Value, json};

use crate::Chat;
use crate::chat::ToolChoice;
use crate::error::invalid_at;

const TOOL_SEARCH: &str = "tool_search_tool_";
/// The types of the tools that Anthropic's own servers run begin with these.
const HOSTED: [&str; 6] = ["advisor_", "code_execution_", TOOL_SEARCH, "wait_", "web_fetch_", "web_search_"];

#[derive(Clone, Copy, PartialEq)]
enum Visibility {
    /// The tool is in the prompt's list of tools.
    Listed,
    Deferred,
    /// The tool's definition stands in a message.
    Loaded,
}

struct Tool {
    name: String,
    function: Value,
    visibility: Visibility,
    is_removed: bool,
}

#[derive(Default)]
pub(super) struct Tools {
    all: Vec<Tool>,
    indices: HashMap<String, usize>,
    /// The request has tools of these entries of [`HOSTED`].
    hosted_kinds: BTreeSet<&'static str>,
    hosted_names: Vec<String>,
}

impl Tools {
    pub fn read(fields: &Fields) -> Result<Self, ApiError> {
        let mut tools = Self::default();
        for (index, tool) in fields.tree::<Vec<Value>>("tools")?.into_iter().flatten().enumerate() {
            let visibility = if tool["defer_loading"] == true { Visibility::Deferred } else { Visibility::Listed };
            tools.declare(tool, visibility).map_err(invalid_at("tools", index))?;
        }
        // Nothing would ever load the deferred tools if the request relies on Anthropic's own tool search, which cannot
        // run here, or if it lists no tool to search with. In those cases all tools are listed.
        if tools.hosted_kinds.contains(TOOL_SEARCH)
            || tools.all.iter().all(|tool| tool.visibility != Visibility::Listed)
        {
            tools.all.iter_mut().for_each(|tool| tool.visibility = Visibility::Listed);
        }
        Ok(tools)
    }

    /// Takes in a definition, unless it is of a tool that only Anthropic's servers could run or call.
    fn declare(&mut self, tool: Value, visibility: Visibility) -> Result<(), String> {
        let kind = if tool["type"].is_null() { Some("custom") } else { tool["type"].as_str() };
        if let Some(hosted) = HOSTED.into_iter().find(|start| kind.is_some_and(|kind| kind.starts_with(start))) {
            self.hosted_kinds.insert(hosted);
            self.hosted_names.extend(tool["name"].as_str().map(String::from));
            return Ok(());
        }
        if kind != Some("custom") {
            return Err(format!("tools of type {} are not supported; send one with an `input_schema`", tool["type"]));
        }
        let name = tool["name"].as_str().ok_or("a tool needs a `name`")?.to_owned();
        if !matches!(tool["input_schema"], Value::Null | Value::Object(_)) {
            return Err("its `input_schema` must be a JSON schema".into());
        }
        if tool["allowed_callers"].as_array().is_none_or(|callers| callers.contains(&"direct".into())) {
            self.indices.insert(name.clone(), self.all.len());
            self.all.push(Tool { name, function: function(tool), visibility, is_removed: false });
        }
        Ok(())
    }

    fn find(&mut self, name: &str) -> Option<&mut Tool> {
        self.indices.get(name).map(|&index| &mut self.all[index])
    }

    /// Makes a tool callable, and returns the text that stands for the reference to it.
    pub fn load(&mut self, name: &str) -> String {
        let Some(tool) = self.find(name) else { return format!("The tool `{name}` is not available.") };
        tool.is_removed = false;
        if tool.visibility != Visibility::Deferred {
            return format!("The tool `{name}` is available.");
        }
        tool.visibility = Visibility::Loaded;
        format!("The tool `{name}` is available: {}", tool.function)
    }

    /// Applies the `tool` of a `tool_addition` block, and returns the text that stands for the block.
    pub fn add(&mut self, mut change: Value) -> Result<String, String> {
        let Some(definition) = change.get_mut("definition").map(Value::take) else {
            return Ok(self.load(referred_name(&change)?));
        };
        let name = definition["name"].as_str().unwrap_or_default().to_owned();
        // An earlier tool of this name stays where the prompt shows it, but calls follow the new definition.
        self.find(&name).into_iter().for_each(|earlier| earlier.is_removed = true);
        self.declare(definition, Visibility::Deferred)?;
        Ok(self.load(&name))
    }

    /// Applies the `tool` of a `tool_removal` block, and returns the text that stands for the block.
    pub fn remove(&mut self, change: &Value) -> Result<String, String> {
        let name = referred_name(change)?;
        self.find(name).into_iter().for_each(|tool| tool.is_removed = true);
        Ok(format!("The tool `{name}` is no longer available."))
    }

    /// Gives the tools to a chat that already has its `tool_choice`.
    pub fn offer(mut self, chat: &mut Chat) -> Result<(), ApiError> {
        if let ToolChoice::Named(name) = &chat.tool_choice {
            if self.hosted_names.contains(name) {
                let problem = format_args!("names {name:?}, a hosted tool that this server cannot run");
                return Err(ApiError::bad_field("tool_choice", problem));
            }
            if let Some(tool) = self.find(name).filter(|tool| tool.visibility == Visibility::Deferred) {
                tool.visibility = Visibility::Listed;
            }
        }
        if !self.hosted_kinds.is_empty() {
            let kinds = Vec::from_iter(self.hosted_kinds.iter().map(|kind| kind.trim_end_matches('_')));
            tracing::info!("hosted tools are left out, since this server cannot run them: {}", kinds.join(", "));
        }
        self.all.retain(|tool| tool.visibility != Visibility::Deferred);
        if self.all.iter().any(|tool| tool.is_removed) {
            let kept = self.all.iter().filter(|tool| !tool.is_removed);
            chat.allowed_tools = Some(kept.map(|tool| tool.name.clone()).collect());
        }
        for Tool { function, visibility, is_removed, .. } in self.all {
            let mut tool = json!({"type": "function"});
            tool["function"] = function;
            match visibility {
                Visibility::Listed => chat.conversation.tools.push(tool),
                _ if is_removed => {}
                _ => chat.unlisted_tools.push(tool),
            }
        }
        Ok(())
    }
}

fn referred_name(change: &Value) -> Result<&str, String> {
    let name = change["name"].as_str().filter(|_| change["type"] == "tool_reference");
    name.ok_or_else(|| "a change of tools needs a `tool_reference` with a `name`, or a `tool_definition`".into())
}

/// Returns a tool as a chat's function. Chat templates know no `input_examples`, so those go into the description.
fn function(mut tool: Value) -> Value {
    if tool["input_examples"].as_array().is_some_and(|examples| !examples.is_empty()) {
        let description = tool["description"].as_str().unwrap_or_default();
        tool["description"] =
            format!("{description}\n\nExample inputs: {}", tool["input_examples"]).trim_start().into();
    }
    let names =
        [("name", "name"), ("description", "description"), ("parameters", "input_schema"), ("strict", "strict")];
    Value::from_iter(names.into_iter().filter_map(|(ours, theirs)| Some((ours, tool.get_mut(theirs)?.take()))))
}
