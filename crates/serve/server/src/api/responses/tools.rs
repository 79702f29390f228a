//! Offers the Responses API's kinds of tool to the model as plain functions, which is all that chat templates know. A
//! *custom* tool takes free text, a *hosted* tool runs on OpenAI's servers and is left out, and a *deferred* tool is
//! shown to the model only once a tool search has found it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use flowrig_protocol::ApiError;
use serde_json::{Value, json};

use super::custom::{self, INPUT};
use super::lark::Budget;
use crate::chat::{MAX_TOOLS, ToolChoice};
use crate::error::invalid_at;
use crate::{Chat, Job};

/// A client loads further tools by a tool of this type, whose function has the same name.
pub(super) const SEARCH: &str = "tool_search";
/// OpenAI runs the tools of these types, or only its models know them. A type may end with a version.
const HOSTED: [&str; 13] = [
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    SEARCH,
    "video_read",
    "web_search",
];
/// The name of a namespace is limited because each of its tools repeats it.
const MAX_NAMESPACE_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Function,
    Custom,
    Search,
}

/// A tool as the client knows it.
#[derive(PartialEq)]
pub(super) struct Target {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
}

/// Finds a tool by the name of the function that stands for it.
pub(super) type Targets = HashMap<String, Target>;

#[derive(Default)]
pub(super) struct Tools {
    /// The prompt lists these functions. They have the form of the chat API.
    listed: Vec<Value>,
    /// A tool search has found these functions. They are defined in its result and not in the prompt's list, so that
    /// the start of the prompt stays in the prefix cache.
    loaded: Vec<Value>,
    targets: Targets,
    /// This maps the function of each custom tool with a grammar to the regex that its input must match.
    patterns: HashMap<String, String>,
    budget: Budget,
    /// Whether the request has a tool search. Without one, deferred tools are offered at once.
    has_search: bool,
    left_out: BTreeSet<&'static str>,
}

/// Returns the name of the function for a tool, which is the same as in vLLM.
pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.filter(|namespace| !namespace.is_empty()).map_or(name.into(), |namespace| format!("{namespace}__{name}"))
}

fn is_search(tool: &Value) -> bool {
    tool["type"] == SEARCH && tool["execution"] == "client"
}

fn hosted_type(tool: &Value) -> Option<&'static str> {
    HOSTED.into_iter().find(|hosted| tool["type"].as_str().is_some_and(|kind| kind.starts_with(hosted)))
}

impl Tools {
    pub fn read(declared: &[Value]) -> Result<Self, ApiError> {
        let mut tools = Self { has_search: declared.iter().any(is_search), ..Self::default() };
        for (index, tool) in declared.iter().enumerate() {
            tools.add(tool, false).map_err(invalid_at("tools", index))?;
        }
        Ok(tools)
    }

    pub fn declare(&mut self, tools: &Value) -> Result<(), String> {
        self.add_all(tools, false).map(drop)
    }

    /// Adds the tools that a search has found, and returns the text that tells the model of them.
    pub fn load(&mut self, tools: &Value) -> Result<String, String> {
        let known = self.loaded.len();
        let names = self.add_all(tools, true)?;
        let definitions = Vec::from_iter(self.loaded[known..].iter().map(|tool| &tool["function"]));
        Ok(json!({"found": names, "definitions": definitions}).to_string())
    }

    /// Adds a list of tools, and returns the names of their functions.
    fn add_all(&mut self, tools: &Value, are_loaded: bool) -> Result<Vec<String>, String> {
        let tools = tools.as_array().ok_or("`tools` must be a list")?;
        self.has_search |= tools.iter().any(is_search);
        Ok(tools.iter().map(|tool| self.add(tool, are_loaded)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn add(&mut self, tool: &Value, is_loaded: bool) -> Result<Vec<String>, String> {
        if let Some(hosted) = hosted_type(tool).filter(|_| !is_search(tool)) {
            self.left_out.insert(hosted);
            return Ok(Vec::new());
        }
        let (namespace, mut preface, members) = if tool["type"] == "namespace" {
            let name = tool["name"].as_str().filter(|name| (1..=MAX_NAMESPACE_BYTES).contains(&name.len()));
            let name = name.ok_or(format!("a namespace needs a `name` of at most {MAX_NAMESPACE_BYTES} bytes"))?;
            let members = tool["tools"].as_array().ok_or("a namespace needs a list of `tools`")?;
            (Some(name), tool["description"].as_str().filter(|text| !text.is_empty()), members.as_slice())
        } else {
            (None, None, std::slice::from_ref(tool))
        };
        let hides_deferred = self.has_search && !is_loaded;
        let offered = members.iter().filter(|member| !(hides_deferred && member["defer_loading"] == true));
        // The model reads a namespace's description once, in that of its first tool.
        offered.map(|member| self.add_function(member, namespace, preface.take(), is_loaded)).collect()
    }

    fn add_function(
        &mut self,
        tool: &Value,
        namespace: Option<&str>,
        preface: Option<&str>,
        is_loaded: bool,
    ) -> Result<String, String> {
        let (kind, name) = match tool["type"].as_str() {
            None | Some("function") => (Kind::Function, tool["name"].as_str()),
            Some("custom") => (Kind::Custom, tool["name"].as_str()),
            _ if is_search(tool) => (Kind::Search, Some(SEARCH)),
            Some(kind) => return Err(format!("tools of type `{kind}` are not supported")),
        };
        let name = name.ok_or("a tool needs a `name`")?;
        let flat = flat_name(namespace, name);
        let target = Target { kind, namespace: namespace.map(String::from), name: name.into() };
        match self.targets.get(&flat) {
            Some(known) if *known == target => return Ok(flat),
            Some(_) => return Err(format!("the model would know two different tools as {flat:?}")),
            None if self.targets.len() == MAX_TOOLS => return Err(format!("there are more than {MAX_TOOLS} tools")),
            None => {}
        }
        let is_shown = |name: &str| ["name", "description", "parameters", "strict"].contains(&name);
        let fields = tool.as_object().into_iter().flatten().filter(|(name, value)| is_shown(name) && !value.is_null());
        let mut function = Value::from_iter(fields.map(|(name, value)| (name, value.clone())));
        function["name"] = flat.as_str().into();
        let mut format = None;
        match kind {
            Kind::Function if matches!(tool["parameters"], Value::Null | Value::Object(_)) => {}
            Kind::Function => return Err("its parameters must be a JSON schema".into()),
            Kind::Search if tool["parameters"].is_object() => {}
            Kind::Search => function["parameters"] = one_string("query"),
            Kind::Custom => {
                function["parameters"] = one_string(INPUT);
                format = custom::read_format(&tool["format"], &mut self.budget)?;
            }
        }
        let paragraphs = [preface, tool["description"].as_str(), format.as_ref().map(|format| format.hint.as_str())];
        if paragraphs.iter().any(Option::is_some) {
            function["description"] = Vec::from_iter(paragraphs.into_iter().flatten()).join("\n\n").into();
        }
        self.patterns.extend(format.map(|format| (flat.clone(), format.pattern)));
        let functions = if is_loaded { &mut self.loaded } else { &mut self.listed };
        functions.push(json!({"type": "function", "function": function}));
        self.targets.insert(flat.clone(), target);
        Ok(flat)
    }

    /// Gives `chat` the functions, and applies `choice`, which is the request's `tool_choice`.
    pub fn offer(&mut self, choice: &Value, chat: &mut Chat) -> Result<(), ApiError> {
        if !self.left_out.is_empty() {
            tracing::info!(types = ?self.left_out, "hosted tools were left out of a request, since nothing here runs them");
        }
        chat.conversation.tools = std::mem::take(&mut self.listed);
        chat.unlisted_tools = std::mem::take(&mut self.loaded);
        self.choose(choice, chat).map_err(|problem| ApiError::bad_field("tool_choice", problem))
    }

    fn choose(&self, choice: &Value, chat: &mut Chat) -> Result<(), String> {
        let mut mode = choice;
        if choice["type"] == "allowed_tools" {
            let allowed = choice["tools"].as_array().filter(|tools| tools.len() <= MAX_TOOLS);
            let mut names = BTreeSet::new();
            for tool in allowed.ok_or(format!("needs a list of at most {MAX_TOOLS} `tools`"))? {
                names.extend(self.named_by(tool)?);
            }
            chat.allowed_tools = Some(names.into_iter().map(String::from).collect());
            mode = &choice["mode"];
        }
        chat.tool_choice = match mode {
            Value::Null => ToolChoice::Auto,
            Value::String(mode) if mode == "auto" => ToolChoice::Auto,
            Value::String(mode) if mode == "none" => ToolChoice::None,
            Value::String(mode) if mode == "required" => ToolChoice::Required,
            Value::Object(_) => match self.named_by(mode)?[..] {
                [name] => ToolChoice::Named(name.into()),
                _ => return Err(format!("must name a function or a custom tool, not one of type {}", mode["type"])),
            },
            _ => return Err("must be `none`, `auto`, `required`, a named tool or `allowed_tools`".into()),
        };
        Ok(())
    }

    /// Returns the functions that an entry of `tool_choice` stands for. A hosted tool has none, and a namespace has
    /// several.
    fn named_by(&self, tool: &Value) -> Result<Vec<&str>, String> {
        let matching = |is_meant: &dyn Fn(&Target) -> bool| {
            Vec::from_iter(self.targets.iter().filter(|(_, target)| is_meant(target)).map(|(flat, _)| flat.as_str()))
        };
        if let Some(hosted) = hosted_type(tool) {
            return Ok(matching(&|target| hosted == SEARCH && target.kind == Kind::Search));
        }
        let name = tool.get("function").unwrap_or(tool)["name"].as_str().ok_or("has a tool without a `name`")?;
        let namespace = tool["namespace"].as_str();
        let is_namespace = tool["type"] == "namespace";
        let found = match self.targets.get_key_value(&flat_name(namespace, name)) {
            _ if is_namespace => matching(&|target| target.namespace.as_deref() == Some(name)),
            Some((flat, _)) => vec![flat.as_str()],
            None => matching(&|target| namespace.is_none() && target.name == name),
        };
        match found.len() {
            0 => Err(format!("names {name:?}, which is not in `tools`")),
            2.. if !is_namespace => Err(format!("names {name:?}, which several namespaces have; add its `namespace`")),
            _ => Ok(found),
        }
    }

    /// Holds the input of each custom tool to its grammar. The prompt has the grammar itself instead of this regex.
    pub fn enforce_formats(&mut self, job: &mut Job) {
        let syntax = Arc::get_mut(&mut job.syntax).expect("a new job's syntax is not shared");
        for tool in &mut syntax.tools {
            if let Some(pattern) = self.patterns.remove(&tool.name) {
                tool.parameters["properties"][INPUT]["pattern"] = pattern.into();
                tool.is_strict = true;
            }
        }
    }

    pub fn into_targets(self) -> Targets {
        self.targets
    }
}

/// Returns the parameters of a function that takes one string.
fn one_string(name: &str) -> Value {
    json!({"type": "object", "properties": {name: {"type": "string"}}, "required": [name], "additionalProperties": false})
}
