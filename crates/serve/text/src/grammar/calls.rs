//! Writes the Lark grammar that forces tool calls.
//!
//! Calls are forced in the model's own format and spacing, not as generic JSON. The same parser then reads forced and
//! free calls, and the next turn's template gives the same tokens, which are in the prefix cache.

use std::rc::Rc;

use serde_json::{Value, json};

use super::Calls;
use super::lark::{ANY_TEXT, LarkWriter, literal};
use super::schema::Spacing;
use crate::formats::{ARGS, CALL_END, CALL_ID, FUNCTION, MISTRAL_ID_CHARACTERS, is_bare_text};
use crate::{Tool, ToolFormat};

/// A reply has at most this many calls, or a model that must call could repeat itself for ever.
const MAX_CALLS: usize = 32;
const OWN_GRAMMAR: &str = "harmony's calls are part of the grammar of its channels";

/// Returns the rule for a reply that may hold calls. `answer` is the rule for one without, if that is constrained too.
pub(super) fn rule<'a>(
    writer: &mut LarkWriter<'a>,
    format: ToolFormat,
    calls: Calls<'a>,
    answer: Option<String>,
) -> Result<String, String> {
    let Calls { tools, max_calls, are_required } = calls;
    let is_bare = format == ToolFormat::Llama3Json;
    let call = |tool: &'a Tool| {
        let schema = arguments_schema(tool, are_required);
        match answer {
            // Both begin with a brace, and llguidance keeps both open only if both are JSON with the same spacing.
            Some(_) if is_bare => writer.json(call_schema(format, &tool.name, schema), Spacing::Free, Some(&tool.name)),
            _ => call(writer, format, &tool.name, schema),
        }
    };
    let options = tools.iter().map(call).collect::<Result<Vec<_>, _>>()?;
    let call = writer.define("call", "", &options.join(" | "));
    let opener = any_opener(format, |opener| writer.marker(opener));
    let more = |gap: &str| match max_calls.min(MAX_CALLS) - 1 {
        0 => String::new(),
        count => format!("({gap} {call}){{0,{count}}}"),
    };
    let after_opener = match format {
        // Its template takes only one call in a turn.
        ToolFormat::Llama3Json => call.clone(),
        ToolFormat::Harmony => unreachable!("{OWN_GRAMMAR}"),
        ToolFormat::Hermes | ToolFormat::Qwen3Coder => format!("{call} {}", more(&format!(r#""\n" {opener}"#))),
        ToolFormat::MistralNamed | ToolFormat::MistralWithId => format!("{call} {}", more(&opener)),
        ToolFormat::MistralList | ToolFormat::Granite => format!(r#"" "? "[" {call} {} "]""#, more(r#"", ""#)),
    };
    let calls = match writer.special_token(format.openers()[0]) {
        Some(opener) if is_bare => format!("{opener}? {after_opener}"),
        None if is_bare => after_opener.clone(),
        _ => format!("{opener} {after_opener}"),
    };
    Ok(match answer {
        _ if are_required => calls,
        Some(answer) => format!("{calls} | {answer}"),
        None if is_bare => format!(r"{calls} | /\s*[^{{\s](?s:.*)/"),
        None => format!("{} {after_opener} | {ANY_TEXT}", any_opener(format, |opener| writer.text_through(opener))),
    })
}

fn any_opener(format: ToolFormat, rule: impl FnMut(&str) -> String) -> String {
    format!("({})", Vec::from_iter(format.openers().iter().copied().map(rule)).join(" | "))
}

/// Returns the schema that a tool's arguments are held to. They are an object, which is empty if it declares none.
pub(super) fn arguments_schema(tool: &Tool, is_required: bool) -> Value {
    if !is_required && !tool.is_strict {
        return json!({"type": "object"});
    }
    let mut schema = if tool.parameters.is_object() { tool.parameters.clone() } else { json!({}) };
    schema["type"] = "object".into();
    let is_neutral = |(keyword, value): (&String, &Value)| {
        ["type", "title", "description", "$schema"].contains(&keyword.as_str())
            || *value == json!({}) && keyword == "properties"
            || *value == json!([])
    };
    if schema.as_object().into_iter().flatten().all(is_neutral) {
        schema["additionalProperties"] = false.into();
    }
    schema
}

fn call_schema(format: ToolFormat, name: &str, mut arguments: Value) -> Value {
    // The `$id` keeps the references in the arguments' schema relative to that schema.
    arguments["$id"] = "arguments".into();
    let key = format.arguments_key();
    json!({"type": "object", "properties": {"name": {"const": name}, key: arguments}, "required": ["name", key]})
}

fn call<'a>(writer: &mut LarkWriter<'a>, format: ToolFormat, name: &'a str, schema: Value) -> Result<String, String> {
    let arguments = match format {
        ToolFormat::Qwen3Coder => tagged_arguments(writer, name, schema)?,
        _ => writer.json(schema, Spacing::AsInTemplates, Some(name))?,
    };
    let start = literal(&format!(r#"{{"name": {}, "{}": "#, Value::from(name), format.arguments_key()));
    let end = writer.marker(CALL_END);
    Ok(match format {
        ToolFormat::Hermes => format!(r#""\n" {start} {arguments} "}}\n" {end}"#),
        ToolFormat::Llama3Json | ToolFormat::MistralList | ToolFormat::Granite => {
            format!(r#"{start} {arguments} "}}""#)
        }
        ToolFormat::MistralNamed => format!("{} {} {arguments}", literal(name), writer.marker(ARGS)),
        ToolFormat::MistralWithId => {
            let id = format!("{} /[a-zA-Z0-9]{{{MISTRAL_ID_CHARACTERS}}}/", writer.marker(CALL_ID));
            format!("{} {id} {} {arguments}", literal(name), writer.marker(ARGS))
        }
        ToolFormat::Qwen3Coder => {
            format!(r#"{} {arguments} "</function>\n" {end}"#, literal(&format!("\n{FUNCTION}{name}>\n")))
        }
        ToolFormat::Harmony => unreachable!("{OWN_GRAMMAR}"),
    })
}

/// Returns the rule for Qwen3-Coder's arguments: a tag for each if the schema is a plain list, else one JSON object.
fn tagged_arguments<'a>(writer: &mut LarkWriter<'a>, tool: &'a str, schema: Value) -> Result<String, String> {
    const PLAIN: [&str; 9] = [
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
    let schema = Rc::new(schema);
    let properties = || schema["properties"].as_object().into_iter().flatten();
    let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
    let is_plain = schema.as_object().into_iter().flatten().all(|(keyword, _)| PLAIN.contains(&keyword.as_str()))
        && (properties().next().is_some() || schema["additionalProperties"] == false)
        && properties().all(|(key, schema)| schema.is_object() && !key.contains(['>', '\n']) && key.len() < 200)
        && required.iter().all(|name| name.as_str().is_some_and(|name| schema["properties"].get(name).is_some()));
    if !is_plain {
        return Ok(format!(
            r#"{} "\n""#,
            writer.json(Rc::unwrap_or_clone(schema), Spacing::AsInTemplates, Some(tool))?
        ));
    }
    writer.count(schema.to_string().len())?;
    writer.charge_parameters(properties().count())?;
    let mut rule = String::new();
    for (key, property) in properties() {
        let value = if is_bare_text(property) {
            writer.define("VALUE", "", &format!(r#"({}) "\n</parameter>\n""#, bare_text(property)))
        } else {
            format!(r#"{} "\n</parameter>\n""#, writer.property(&schema, key, tool))
        };
        let optional = if required.iter().any(|name| name == key) { "" } else { "?" };
        rule += &format!("({} {value}){optional} ", literal(&format!("<parameter={key}>\n")));
    }
    Ok(rule)
}

fn bare_text(schema: &Value) -> String {
    if let Some(options) = schema["enum"].as_array() {
        return Vec::from_iter(options.iter().filter_map(Value::as_str).map(literal)).join(" | ");
    }
    let [min, max] = ["minLength", "maxLength"].map(|bound| schema[bound].as_u64().map(|length| length.to_string()));
    let (min, max) = (min.unwrap_or("0".into()), max.unwrap_or_default());
    format!(r"/(?s:.{{{min},{max}}})/ & ~/(?s:.*)(<\/parameter>|<parameter=|<\/function>)(?s:.*)/")
}
