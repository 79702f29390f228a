//! The chat template of DeepSeek-V3.2, which is published with an encoder in Python instead.

use serde_json::json;

use crate::Tokenizer;

/// What the encoder's text about tools is written with, and what each stands for.
const SPELLINGS: [(&str, &str); 4] = [
    ("\\\"", "\""),
    ("{dsml_token}", "｜DSML｜"),
    ("{thinking_start_token}", "<think>"),
    ("{thinking_end_token}", "</think>"),
];

/// Returns the template if `tokenizer` is that model's. The text that the model was trained to read about its tools
/// comes from the source of its `encoder`, which is never run. Without that text the template leaves tools out, so they
/// are described as for any such template.
pub fn built_in_template(tokenizer: &Tokenizer, encoder: Option<&str>) -> Option<String> {
    let is_deepseek = ["｜DSML｜", "<｜User｜>"].iter().all(|token| tokenizer.id(token).is_some());
    let around_tools = encoder.and_then(text_around_tools).unwrap_or_default();
    is_deepseek.then(|| {
        format!("{{%- set around_tools = {} -%}}\n{}", json!(around_tools), include_str!("deepseek_v32.jinja"))
    })
}

fn text_around_tools(encoder: &str) -> Option<Vec<String>> {
    let (literal, _) = encoder.split_once("TOOLS_SYSTEM_TEMPLATE = \"\"\"")?.1.split_once("\"\"\"")?;
    // Python reads any line ending as a line feed.
    let text = SPELLINGS.iter().fold(literal.replace("\r\n", "\n"), |text, (from, to)| text.replace(from, to));
    text.split_once("{tool_schemas}").map(|(before, after)| vec![before.into(), after.into()])
}
