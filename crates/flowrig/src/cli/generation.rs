//! The flags for what a request gets where it is silent, and for the most that it may ask for.

use clap::Args;
use flowrig_server::GenerationDefaults;
use serde_json::{Map, Value};

use super::text::parse_object;

#[derive(Args)]
#[command(next_help_heading = "Generation")]
pub struct GenerationOptions {
    /// Where sampling defaults come from: auto (the model), vllm (none), or a folder with a generation_config.json
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    pub generation_config: String,
    /// Sampling defaults that replace those, such as {"temperature": 0.5}; its max_new_tokens caps every reply
    #[arg(long, value_name = "JSON", value_parser = parse_object)]
    pub override_generation_config: Option<Map<String, Value>>,
    /// The most alternatives that a request may ask for in its logprobs; -1 allows the whole vocabulary
    #[arg(long, value_name = "COUNT", default_value_t = GenerationDefaults::MAX_LOGPROBS as i64)]
    #[arg(allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    pub max_logprobs: i64,
    /// Spell the tokens in logprobs as token_id:N, unless a request says otherwise
    #[arg(long, overrides_with = "no_return_tokens_as_token_ids")]
    pub return_tokens_as_token_ids: bool,
    #[arg(long, hide = true, overrides_with = "return_tokens_as_token_ids")]
    no_return_tokens_as_token_ids: bool,
}
