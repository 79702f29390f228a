//! The formats in which models write tool calls and reasoning (a *thought*), and how to detect them from a template.

use serde_json::{Value, json};

use crate::harmony::{self, CALL, CHANNEL, CONSTRAIN, FUNCTIONS, MESSAGE, START, TO};
use crate::tojson::dumps;

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Whether even a call that the model chooses to make is held to the schema.
    pub is_strict: bool,
}

/// The counterpart of vLLM's `--tool-call-parser`. Each variant shows a call of the tool `f`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`
    Hermes,
    /// `{"name": "f", "parameters": {}}` as the whole reply
    Llama3Json,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]`
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{}`
    MistralNamed,
    /// `[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}`
    MistralWithId,
    /// `<|tool_call|>[{"name": "f", "arguments": {}}]`
    Granite,
    /// `<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`
    Qwen3Coder,
    /// `<|channel|>commentary to=functions.f<|message|>{}`. It frames the thought and the text too.
    Harmony,
}

pub(crate) const MAX_NAME_BYTES: usize = 256;
pub(crate) const CALL_END: &str = "</tool_call>";
pub(crate) const FUNCTION: &str = "<function=";
pub(crate) const ARGS: &str = "[ARGS]";
pub(crate) const CALL_ID: &str = "[CALL_ID]";
/// Mistral's models know only call ids of this many letters and digits.
pub(crate) const MISTRAL_ID_CHARACTERS: usize = 9;

impl ToolFormat {
    pub const ALL: [Self; 8] = [
        Self::Hermes,
        Self::Llama3Json,
        Self::MistralList,
        Self::MistralNamed,
        Self::MistralWithId,
        Self::Granite,
        Self::Qwen3Coder,
        Self::Harmony,
    ];

    /// Detects the format from a template's source. The default is Hermes', which models learn best from a prompt.
    pub fn detect(template: &str) -> Self {
        let has = |words: &[&str]| words.iter().all(|word| template.contains(word));
        let signs: [(&[&str], _); 9] = [
            (&[CHANNEL, MESSAGE], Self::Harmony),
            (&[FUNCTION, "<parameter="], Self::Qwen3Coder),
            (&["[TOOL_CALLS]", CALL_ID, ARGS], Self::MistralWithId),
            (&["[TOOL_CALLS]", ARGS], Self::MistralNamed),
            (&["[TOOL_CALLS]"], Self::MistralList),
            (&["<|tool_call|>"], Self::Granite),
            (&["<tool_call>"], Self::Hermes),
            (&["<|python_tag|>"], Self::Llama3Json),
            (&["<|start_header_id|>", "ipython"], Self::Llama3Json),
        ];
        signs.into_iter().find(|(words, _)| has(words)).map_or(Self::Hermes, |(_, format)| format)
    }

    pub fn is_mistral(self) -> bool {
        matches!(self, Self::MistralList | Self::MistralNamed | Self::MistralWithId)
    }

    /// Whether a call with this name can be told from the text around it.
    pub fn can_name(self, name: &str) -> bool {
        let separators: &[char] = match self {
            Self::MistralNamed | Self::MistralWithId => &[' ', '\t', '\r', '\n', '[', '{'],
            Self::Qwen3Coder => &['\n', '>'],
            Self::Harmony => &[' ', '\t', '\r', '\n', '<', '>'],
            _ => &[],
        };
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(separators)
    }

    /// Returns the markers that may announce a call or a list of calls. The first is the one to write.
    pub(crate) fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Qwen3Coder => &["<tool_call>"],
            Self::Llama3Json => &["<|python_tag|>"],
            Self::MistralList | Self::MistralNamed | Self::MistralWithId => &["[TOOL_CALLS]"],
            // Granite 3.1 writes the second, although its template asks for the first.
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
            Self::Harmony => &[CHANNEL],
        }
    }

    pub(crate) fn arguments_key(self) -> &'static str {
        if self == Self::Llama3Json { "parameters" } else { "arguments" }
    }

    /// Writes calls, each a name and its arguments, as a model in this format would.
    pub fn write(self, calls: &[(&str, &Value)]) -> String {
        let object =
            |&(name, arguments): &(&str, &Value)| dumps(&json!({"name": name, self.arguments_key(): arguments}));
        let join =
            |write: &dyn Fn(&(&str, &Value)) -> String, gap: &str| Vec::from_iter(calls.iter().map(write)).join(gap);
        let opener = self.openers()[0];
        match self {
            Self::Hermes => join(&|call| format!("{opener}\n{}\n{CALL_END}", object(call)), "\n"),
            Self::Llama3Json => join(&object, "; "),
            Self::MistralList | Self::Granite => format!("{opener}[{}]", join(&object, ", ")),
            Self::MistralNamed => join(&|(name, arguments)| format!("{opener}{name}{ARGS}{}", dumps(arguments)), ""),
            Self::MistralWithId => {
                let call = |(id, (name, arguments)): (usize, &(&str, &Value))| {
                    format!("{opener}{name}{CALL_ID}{id:0MISTRAL_ID_CHARACTERS$}{ARGS}{}", dumps(arguments))
                };
                calls.iter().enumerate().map(call).collect()
            }
            Self::Qwen3Coder => {
                let parameter = |(key, value): (&String, &Value)| {
                    let value = value.as_str().map_or_else(|| dumps(value), String::from);
                    format!("<parameter={key}>\n{value}\n</parameter>\n")
                };
                let call = |&(name, arguments): &(&str, &Value)| {
                    let parameters: String = arguments.as_object().into_iter().flatten().map(parameter).collect();
                    format!("{opener}\n{FUNCTION}{name}>\n{parameters}</function>\n{CALL_END}")
                };
                join(&call, "\n")
            }
            Self::Harmony => {
                let call = |&(name, arguments): &(&str, &Value)| {
                    format!("{opener}commentary {TO}{FUNCTIONS}{name} {CONSTRAIN}json{MESSAGE}{}", dumps(arguments))
                };
                join(&call, &format!("{CALL}{START}assistant"))
            }
        }
    }
}

/// The markers around a thought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningFormat {
    pub open: &'static str,
    pub close: &'static str,
}

/// The state of the model's reasoning at the end of the prompt, where the reply begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thought {
    /// The model may open a thought.
    Possible(ReasoningFormat),
    /// The prompt has opened a thought, so the reply starts inside it.
    Open(ReasoningFormat),
    /// The prompt has written the header of the answer, in a format that has headers.
    Answering,
    None,
}

impl ReasoningFormat {
    pub const THINK: Self = Self { open: "<think>", close: "</think>" };
    pub const MISTRAL: Self = Self { open: "[THINK]", close: "[/THINK]" };
    pub const SEED: Self = Self { open: "<seed:think>", close: "</seed:think>" };
    pub const GRANITE: Self = Self { open: "Here is my thought process:", close: "Here is my response:" };
    /// This format is used only together with [`ToolFormat::Harmony`].
    pub const HARMONY: Self = Self { open: "<|channel|>analysis", close: harmony::END };

    pub fn detect(template: &str) -> Option<Self> {
        let mut formats = [Self::THINK, Self::MISTRAL, Self::SEED, Self::GRANITE].into_iter();
        formats.find(|format| template.contains(format.open) || template.contains(format.close))
    }

    /// Returns the state of reasoning after `start`, the part of the reply that the prompt has already written.
    pub(crate) fn after(self, start: &str) -> Thought {
        match (start.rfind(self.open), start.rfind(self.close)) {
            (None, None) => Thought::Possible(self),
            (open, close) if open > close => Thought::Open(self),
            _ => Thought::None,
        }
    }
}

impl Thought {
    pub fn format(self) -> Option<ReasoningFormat> {
        match self {
            Self::Possible(format) | Self::Open(format) => Some(format),
            Self::Answering | Self::None => None,
        }
    }
}

/// Whether Qwen3-Coder's format writes a parameter of this schema as bare text. Any other is written as JSON.
pub(crate) fn is_bare_text(schema: &Value) -> bool {
    const KNOWN: [&str; 8] = ["type", "enum", "minLength", "maxLength", "description", "title", "default", "examples"];
    let is_plain = schema.as_object().is_some_and(|keywords| keywords.keys().all(|key| KNOWN.contains(&key.as_str())));
    let bound = |keyword, default| schema.get(keyword).map_or(Some(default), Value::as_u64);
    let (Some(min), Some(max)) = (bound("minLength", 0), bound("maxLength", u32::MAX.into())) else { return false };
    let fits = |text: &str| (min..=max).contains(&(text.chars().count() as u64)) && !text.contains("</parameter>");
    let members = || schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let members_fit = schema.get("enum").is_none() || members().next().is_some() && members().all(fits);
    is_plain && schema["type"] == "string" && min <= max && members_fit
}

/// Returns what a schema's `$ref` points to, if that is within `root`.
pub(crate) fn referred<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// Returns `text` as it is written inside a JSON string, without the quotes.
pub(crate) fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
