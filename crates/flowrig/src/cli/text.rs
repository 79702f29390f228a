//! The flags for prompts, defaults and parsers.

use clap::{Args, ValueEnum};
use flowrig_text::{ReasoningFormat, ToolFormat};
use serde_json::{Map, Value};

#[derive(Args)]
#[command(next_help_heading = "Chat")]
pub struct TextOptions {
    /// A Jinja file, or a template itself [default: the model's]
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<String>,
    /// Variables for the chat template, unless a request sets them
    #[arg(long, value_name = "JSON", value_parser = parse_object)]
    pub default_chat_template_kwargs: Option<Map<String, Value>>,
    /// Where sampling defaults come from: auto (the model), vllm (none), or a folder with a generation_config.json
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    pub generation_config: String,
    /// Sampling defaults that replace those, such as {"temperature": 0.5}
    #[arg(long, value_name = "JSON", value_parser = parse_object)]
    pub override_generation_config: Option<Map<String, Value>>,
    /// How the model writes tool calls [default: detected from the chat template]
    #[arg(long, value_name = "FORMAT")]
    pub tool_call_parser: Option<ToolParser>,
    /// How the model marks its thoughts [default: detected from the chat template]
    #[arg(long, value_name = "FORMAT")]
    pub reasoning_parser: Option<ReasoningParser>,
    /// Always on
    #[arg(long)]
    enable_auto_tool_choice: bool,
}

fn parse_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object ({error})"))
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ToolParser {
    #[value(aliases = ["granite4", "qwen25"])]
    Hermes,
    #[value(alias = "llama4_json")]
    Llama3Json,
    Mistral,
    Granite,
    #[value(alias = "qwen3_xml")]
    Qwen3Coder,
}

impl ToolParser {
    pub fn format(self, detected: ToolFormat) -> ToolFormat {
        match self {
            Self::Hermes => ToolFormat::Hermes,
            Self::Llama3Json => ToolFormat::Llama3Json,
            // One name covers both of Mistral's formats.
            Self::Mistral if detected.is_mistral() => detected,
            Self::Mistral => ToolFormat::MistralList,
            Self::Granite => ToolFormat::Granite,
            Self::Qwen3Coder => ToolFormat::Qwen3Coder,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ReasoningParser {
    #[value(aliases = ["deepseek_v3", "glm45", "olmo3"])]
    DeepseekR1,
    Qwen3,
    Mistral,
    Granite,
    SeedOss,
    /// Leave thoughts in the text
    None,
}

impl ReasoningParser {
    pub fn format(self) -> Option<ReasoningFormat> {
        match self {
            Self::DeepseekR1 | Self::Qwen3 => Some(ReasoningFormat::THINK),
            Self::Mistral => Some(ReasoningFormat::MISTRAL),
            Self::Granite => Some(ReasoningFormat::GRANITE),
            Self::SeedOss => Some(ReasoningFormat::SEED),
            Self::None => None,
        }
    }
}
