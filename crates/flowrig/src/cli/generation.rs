//! The flags that set a request's default sampling settings, and the limits on what it may ask for.

use clap::Args;
use flowrig_runtime::settings::{GenerationConfig, GenerationSettings};
use serde_json::{Map, Value};

use super::values::parse_object;

#[derive(Args)]
#[command(next_help_heading = "Generation")]
pub struct GenerationOptions {
    /// Where sampling defaults come from: auto (the model), vllm (none), or a folder with a generation_config.json
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    generation_config: String,
    /// Sampling defaults that replace those, such as {"temperature": 0.5}; its max_new_tokens caps every reply
    #[arg(long, value_name = "JSON", value_parser = parse_object)]
    pub override_generation_config: Option<Map<String, Value>>,
    /// The most alternatives that a request may ask for in its logprobs; -1 allows the whole vocabulary
    #[arg(long, value_name = "COUNT", default_value_t = GenerationSettings::default().max_logprobs as i64)]
    #[arg(allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    max_logprobs: i64,
    /// Spell the tokens in logprobs as token_id:N, unless a request says otherwise
    #[arg(long, overrides_with = "no_return_tokens_as_token_ids")]
    pub return_tokens_as_token_ids: bool,
    #[arg(long, hide = true, overrides_with = "return_tokens_as_token_ids")]
    no_return_tokens_as_token_ids: bool,
}

impl GenerationOptions {
    pub fn settings(&self) -> GenerationSettings {
        GenerationSettings {
            config: match self.generation_config.as_str() {
                "auto" => GenerationConfig::OfModel,
                "vllm" => GenerationConfig::Ignored,
                folder => GenerationConfig::InFolder(folder.into()),
            },
            overrides: self.override_generation_config.clone().unwrap_or_default(),
            max_logprobs: usize::try_from(self.max_logprobs).unwrap_or(usize::MAX),
            returns_tokens_as_ids: self.return_tokens_as_token_ids,
        }
    }
}
