//! The flags for the chat template, and for the parsers of tool calls and thoughts.

use clap::{Args, ValueEnum};
use flowrig_runtime::settings::ChatSettings;
use flowrig_text::{ContentFormat, ReasoningFormat, ToolFormat};
use serde_json::{Map, Value};

use super::values::parse_object;

#[derive(Args)]
#[command(next_help_heading = "Chat")]
pub struct TextOptions {
    /// A Jinja file, or a template itself [default: the model's]
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<String>,
    /// Variables for the chat template, unless a request sets them
    #[arg(long, value_name = "JSON", value_parser = parse_object)]
    pub default_chat_template_kwargs: Option<Map<String, Value>>,
    /// Whether the chat template gets content as strings or as lists of parts
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    pub chat_template_content_format: ContentFormatName,
    /// Let the text of messages, tools and documents write control tokens, so that it can forge turns
    #[arg(long)]
    pub allow_control_tokens: bool,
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

impl TextOptions {
    pub fn settings(&self) -> ChatSettings {
        ChatSettings {
            template: self.chat_template.clone(),
            template_variables: self.default_chat_template_kwargs.clone().unwrap_or_default(),
            content_format: match self.chat_template_content_format {
                ContentFormatName::Auto => None,
                ContentFormatName::String => Some(ContentFormat::String),
                ContentFormatName::Openai => Some(ContentFormat::Parts),
            },
            allows_control_tokens: self.allow_control_tokens,
            tool_format: self.tool_call_parser.map(ToolParser::format),
            reasoning_format: self.reasoning_parser.map(ReasoningParser::format),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ContentFormatName {
    /// The form that the template reads
    Auto,
    String,
    /// Lists of parts, as in OpenAI's API
    Openai,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ToolParser {
    #[value(aliases = ["granite4", "qwen25", "qwen3_json"])]
    Hermes,
    #[value(alias = "llama4_json")]
    Llama3Json,
    Mistral,
    Granite,
    #[value(aliases = ["qwen3_xml", "qwen4", "step3p5", "step5", "granite_toolcall_parser"])]
    Qwen3Coder,
    /// The harmony format of gpt-oss
    Openai,
    Gemma4,
    DeepseekV3,
    DeepseekV31,
    DeepseekV32,
    KimiK2,
    Glm45,
    #[value(aliases = ["ling3", "poolside_v1"])]
    Glm47,
    MinimaxM2,
    #[value(aliases = ["muse", "musespark"])]
    MuseGlimmer,
    #[value(alias = "llama4_pythonic")]
    Pythonic,
    Lfm2,
    Phi4MiniJson,
    NemotronJson,
}

impl ToolParser {
    fn format(self) -> ToolFormat {
        match self {
            Self::Hermes => ToolFormat::Hermes,
            Self::Llama3Json => ToolFormat::Llama3Json,
            Self::Mistral => ToolFormat::MistralList,
            Self::Granite => ToolFormat::Granite,
            Self::Qwen3Coder => ToolFormat::Qwen3Coder,
            Self::Openai => ToolFormat::Harmony,
            Self::Gemma4 => ToolFormat::Gemma4,
            Self::DeepseekV3 => ToolFormat::DeepSeekV3,
            Self::DeepseekV31 => ToolFormat::DeepSeekV31,
            Self::DeepseekV32 => ToolFormat::Dsml,
            Self::KimiK2 => ToolFormat::KimiK2,
            Self::Glm45 => ToolFormat::Glm45,
            Self::Glm47 => ToolFormat::Glm47,
            Self::MinimaxM2 => ToolFormat::MiniMaxM2,
            Self::MuseGlimmer => ToolFormat::Atem,
            Self::Pythonic => ToolFormat::Pythonic,
            Self::Lfm2 => ToolFormat::Lfm2,
            Self::Phi4MiniJson => ToolFormat::Phi4Mini,
            Self::NemotronJson => ToolFormat::NemotronJson,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ReasoningParser {
    #[value(aliases = ["deepseek_v3", "glm45", "glm47", "kimi_k2", "minimax_m2", "olmo3"])]
    #[value(aliases = ["deepseek_v4", "deepseek_v41", "holo2", "ling3", "poolside_v1", "step3", "step5"])]
    DeepseekR1,
    #[value(aliases = ["qwen4", "nemotron_v3", "nano_v3", "super_v3", "granite_thinking_parser", "mimo", "step3p5"])]
    Qwen3,
    Mistral,
    Granite,
    SeedOss,
    /// The harmony format of gpt-oss
    OpenaiGptoss,
    Gemma4,
    #[value(aliases = ["muse", "musespark"])]
    MuseGlimmer,
    /// Leave thoughts in the text
    #[value(alias = "minimax_m2_append_think")]
    None,
}

impl ReasoningParser {
    fn format(self) -> Option<ReasoningFormat> {
        match self {
            Self::DeepseekR1 | Self::Qwen3 => Some(ReasoningFormat::THINK),
            Self::Mistral => Some(ReasoningFormat::MISTRAL),
            Self::Granite => Some(ReasoningFormat::GRANITE),
            Self::SeedOss => Some(ReasoningFormat::SEED),
            Self::OpenaiGptoss => Some(ReasoningFormat::HARMONY),
            Self::Gemma4 => Some(ReasoningFormat::GEMMA4),
            Self::MuseGlimmer => Some(ReasoningFormat::MUSE),
            Self::None => None,
        }
    }
}
