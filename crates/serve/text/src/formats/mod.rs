//! The formats in which models write tool calls and reasoning, and how to detect them from a template.

mod layout;
mod table;
mod thoughts;
mod write;

pub(crate) use layout::*;
use serde_json::Value;
pub use thoughts::{ReasoningFormat, Thought};

use crate::messages::{CHANNEL, HARMONY, MESSAGE, MUSE, Protocol};

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Whether a grammar holds its calls to the schema, even those that the model chooses to make.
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
    /// `<|tool_call>call:f{key:<|"|>value<|"|>}<tool_call|>`
    Gemma4,
    /// `<｜tool▁call▁begin｜>function<｜tool▁sep｜>f`, and then the arguments in a block of code
    DeepSeekV3,
    /// `<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>`
    DeepSeekV31,
    /// `<｜DSML｜invoke name="f"><｜DSML｜parameter name="key" string="true">value</｜DSML｜parameter></｜DSML｜invoke>`
    Dsml,
    /// `<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}<|tool_call_end|>`
    KimiK2,
    /// As `Glm47`, with line breaks between the tags
    Glm45,
    /// `<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`
    Glm47,
    /// `<minimax:tool_call><invoke name="f"><parameter name="key">value</parameter></invoke></minimax:tool_call>`
    MiniMaxM2,
    /// `to=f<|message|><atem:function_calls><atem:invoke name="f">...`. It frames the thought and the text too.
    Atem,
    /// `[f(key="value")]` as the whole reply
    Pythonic,
    /// `<|tool_call_start|>[f(key="value")]<|tool_call_end|>`
    Lfm2,
    /// `functools[{"name": "f", "arguments": {}}]`
    Phi4Mini,
    /// `<TOOLCALL>[{"name": "f", "arguments": {}}]</TOOLCALL>`
    NemotronJson,
}

pub(crate) const MAX_NAME_BYTES: usize = 256;

/// A template has the first format whose texts are all in its source.
const SIGNS: [(&[&str], ToolFormat); 25] = [
    (&["<atem:invoke", MESSAGE], ToolFormat::Atem),
    (&[CHANNEL, MESSAGE], ToolFormat::Harmony),
    (&["<function=", "<parameter="], ToolFormat::Qwen3Coder),
    (&["<|tool_call>"], ToolFormat::Gemma4),
    (&["｜DSML｜", "function_calls"], ToolFormat::Dsml),
    (&["<｜tool▁calls▁begin｜>", "```json"], ToolFormat::DeepSeekV3),
    (&["<｜tool▁calls▁begin｜>"], ToolFormat::DeepSeekV31),
    (&["<|tool_calls_section_begin|>"], ToolFormat::KimiK2),
    (&["<tool_call>", "</arg_key><arg_value>"], ToolFormat::Glm47),
    (&["<tool_call>", "<arg_key>"], ToolFormat::Glm45),
    (&["<minimax:tool_call>"], ToolFormat::MiniMaxM2),
    (&["<|tool_call_start|>"], ToolFormat::Lfm2),
    // LFM2's earlier templates write no calls.
    (&["<|im_start|>", "List of tools: "], ToolFormat::Lfm2),
    (&["<TOOLCALL>"], ToolFormat::NemotronJson),
    (&["functools["], ToolFormat::Phi4Mini),
    (&["<|tool|>", "<|/tool|>"], ToolFormat::Phi4Mini),
    // Llama's prompt for such calls shows this one.
    (&["[func_name1("], ToolFormat::Pythonic),
    (&["[TOOL_CALLS]", CALL_ID, ARGS], ToolFormat::MistralWithId),
    (&["[TOOL_CALLS]", ARGS], ToolFormat::MistralNamed),
    (&["[TOOL_CALLS]"], ToolFormat::MistralList),
    (&["<|tool_call|>"], ToolFormat::Granite),
    (&["<tool_call>"], ToolFormat::Hermes),
    (&["<|python_tag|>"], ToolFormat::Llama3Json),
    (&["<|start_header_id|>", "ipython"], ToolFormat::Llama3Json),
    // Models learn this format best from a prompt.
    (&[], ToolFormat::Hermes),
];

impl ToolFormat {
    pub const ALL: [Self; 21] = [
        Self::Hermes,
        Self::Llama3Json,
        Self::MistralList,
        Self::MistralNamed,
        Self::MistralWithId,
        Self::Granite,
        Self::Qwen3Coder,
        Self::Harmony,
        Self::Gemma4,
        Self::DeepSeekV3,
        Self::DeepSeekV31,
        Self::Dsml,
        Self::KimiK2,
        Self::Glm45,
        Self::Glm47,
        Self::MiniMaxM2,
        Self::Atem,
        Self::Pythonic,
        Self::Lfm2,
        Self::Phi4Mini,
        Self::NemotronJson,
    ];

    /// Detects the format from a template's source.
    pub fn detect(template: &str) -> Self {
        let found = SIGNS.into_iter().find(|(signs, _)| signs.iter().all(|sign| template.contains(sign)));
        found.expect("the last row has no signs").1
    }

    pub fn is_mistral(self) -> bool {
        self.layout().head == Head::Mistral
    }

    /// Whether vLLM reads both formats with one parser, so that its name does not tell them apart.
    pub fn shares_parser_with(self, other: Self) -> bool {
        let is_glm = |format| matches!(format, Self::Glm45 | Self::Glm47);
        self.is_mistral() && other.is_mistral() || is_glm(self) && is_glm(other)
    }

    /// Whether a call with this name can be told from the text around it.
    pub fn can_name(self, name: &str) -> bool {
        let is_recipient = self == Self::Atem && ["self", "user"].contains(&name);
        let has_end = name.contains(|character| self.layout().name_ends.contains(character));
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !has_end && !is_recipient
    }

    /// Returns the protocol of a format in which the whole reply is a series of messages.
    pub(crate) fn protocol(self) -> Option<&'static Protocol> {
        match self {
            Self::Harmony => Some(&HARMONY),
            Self::Atem => Some(&MUSE),
            _ => None,
        }
    }

    /// Returns the format of thoughts that comes with this one, if it frames the whole reply.
    pub fn own_reasoning(self) -> Option<ReasoningFormat> {
        self.protocol().map(|protocol| protocol.thought)
    }
}

/// Whether a format with tags writes a parameter of this schema as bare text. Any other is written as JSON.
pub(crate) fn is_bare_text(schema: &Value) -> bool {
    const KNOWN: [&str; 8] = ["type", "enum", "minLength", "maxLength", "description", "title", "default", "examples"];
    let is_plain = schema.as_object().is_some_and(|keywords| keywords.keys().all(|key| KNOWN.contains(&key.as_str())));
    let bound = |keyword, default| schema.get(keyword).map_or(Some(default), Value::as_u64);
    let (Some(min), Some(max)) = (bound("minLength", 0), bound("maxLength", u32::MAX.into())) else { return false };
    let has_tag = |text: &str| text.contains("</") || text.contains("<parameter=");
    let fits = |text: &str| (min..=max).contains(&(text.chars().count() as u64)) && !has_tag(text);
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
