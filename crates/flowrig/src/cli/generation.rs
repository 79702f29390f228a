//! The flags for what a request gets where it is silent, and for the most that it may ask for.

use clap::Args;
use serde_json::{Map, Value};

use super::text::parse_object;

#[derive(Args)]
#[command(next_help_heading = "Generation")]
pub struct GenerationOptions {
    /// Where sampling defaults come from: auto (the model), vllm (none), or a folder with a generation_config.json
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    pub generation_config: String,
    /// Sampling defaults that replace those, such as {"temperature": 0.5}
    #[arg(long, value_name = "JSON", value_parser = parse_object)]
    pub override_generation_config: Option<Map<String, Value>>,
}
