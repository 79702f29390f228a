//! Writes the Lark grammar of a tool call's arguments in a format that has a pair of tags for each.

use std::rc::Rc;

use serde_json::{Value, json};

use super::lark::{LarkWriter, literal};
use super::schema::Notation;
use crate::formats::{Layout, Tags, is_bare_text};

/// The parser would not read a key with one of these as it is.
const NOT_IN_KEYS: [char; 5] = ['<', '>', '"', '\'', '\n'];
const MAX_KEY_BYTES: usize = 200;
const PLAIN_KEYWORDS: [&str; 9] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
    "$schema",
    "title",
    "description",
];

/// Returns the rule for the arguments: tags for each if the schema is a plain list, and else one JSON object.
pub(super) fn rule<'a>(
    writer: &mut LarkWriter<'a>,
    layout: &Layout,
    tags: &Tags,
    tool: &'a str,
    schema: Value,
) -> Result<String, String> {
    let after_json_key = tags.after_json_key.unwrap_or(tags.after_key);
    let [before_key, after_key, after_json_key, after_value] =
        [tags.before_key, tags.after_key, after_json_key, tags.after_value].map(|text| writer.marker(text));
    if schema == json!({"type": "object"}) {
        let value = bare_text(writer, layout, tags, &Value::Null);
        let key = format!(r#"/[^<>"\n]{{1,{MAX_KEY_BYTES}}}/"#);
        return Ok(format!("({before_key} {key} ({after_key} | {after_json_key}) {value})*"));
    }
    let schema = Rc::new(schema);
    let properties = || schema["properties"].as_object().into_iter().flatten();
    let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
    let is_key = |key: &str| !key.contains(NOT_IN_KEYS) && key == key.trim() && (1..MAX_KEY_BYTES).contains(&key.len());
    let is_plain = schema.as_object().into_iter().flatten().all(|(word, _)| PLAIN_KEYWORDS.contains(&word.as_str()))
        && (properties().next().is_some() || schema["additionalProperties"] == false)
        && properties().all(|(key, schema)| schema.is_object() && is_key(key))
        && required.iter().all(|name| name.as_str().is_some_and(|name| schema["properties"].get(name).is_some()));
    if !is_plain {
        let object = writer.json(Rc::unwrap_or_clone(schema), Notation::TemplateJson, Some(tool))?;
        return Ok(format!(r#"{object} "\n""#));
    }
    writer.count(schema.to_string().len())?;
    writer.charge_parameters(properties().count())?;
    // DeepSeek leaves an empty line where a call has no arguments.
    let has_empty_line = tags.after_json_key.is_some() && properties().next().is_none();
    let mut rule = String::from(if has_empty_line { r#""\n"?"# } else { "" });
    for (key, property) in properties() {
        let value = if is_bare_text(property) {
            format!("{after_key} {}", bare_text(writer, layout, tags, property))
        } else {
            // Qwen3.5's template and Nemotron's print these as Python does, and so do their models.
            let python = if is_any_boolean(property) { r#"| "True" | "False""# } else { "" };
            format!("{after_json_key} ({} {python}) {after_value}", writer.property(&schema, key, tool))
        };
        let optional = if required.iter().any(|name| name == key) { "" } else { "?" };
        rule += &format!("({before_key} {} {value}){optional} ", literal(key));
    }
    Ok(rule)
}

fn is_any_boolean(schema: &Value) -> bool {
    let mut keywords = schema.as_object().into_iter().flatten().map(|(keyword, _)| keyword.as_str());
    schema["type"] == "boolean"
        && keywords.all(|keyword| ["type", "title", "description", "default"].contains(&keyword))
}

/// Returns the expression for a string without quotes, and the tag after it.
fn bare_text(writer: &mut LarkWriter, layout: &Layout, tags: &Tags, schema: &Value) -> String {
    let text = if let Some(options) = schema["enum"].as_array() {
        let option = |text: &str| if text.is_empty() { r#""""#.into() } else { literal(text) };
        Vec::from_iter(options.iter().filter_map(Value::as_str).map(option)).join(" | ")
    } else {
        let [min, max] = ["minLength", "maxLength"].map(|bound| schema[bound].as_u64().map(|len| len.to_string()));
        let (min, max) = (min.unwrap_or("0".into()), max.unwrap_or_default());
        let ends = [tags.after_value, tags.before_key, layout.after_arguments];
        let ends =
            ends.map(|end| regex_syntax::escape(end.split_whitespace().next().unwrap_or(end)).replace('/', r"\/"));
        format!("/(?s:.{{{min},{max}}})/ & ~/(?s:.*)({})(?s:.*)/", ends.join("|"))
    };
    writer.ending_with(&format!("({text})"), tags.after_value)
}
