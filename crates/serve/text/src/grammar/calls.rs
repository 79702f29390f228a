//! The grammar of tool calls, in the format that the model was trained on.

use std::rc::Rc;

use serde_json::{Value, json};

use super::Calls;
use super::schema::Spacing;
use super::source::{ANY_TEXT, Source, literal};
use crate::formats::{ARGS, CALL_END, CALL_ID, FUNCTION, MISTRAL_ID_CHARACTERS, is_bare_text};
use crate::{Tool, ToolFormat};

/// A model that must call could otherwise repeat itself for ever.
const MAX_CALLS: usize = 32;
const OWN_GRAMMAR: &str = "harmony's calls are part of the grammar of its channels";

/// `answer` is the rule for a reply without calls, if that is constrained too.
pub(super) fn rule<'a>(
    source: &mut Source<'a>,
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
            Some(_) if is_bare => source.json(call_schema(format, &tool.name, schema), Spacing::Free, Some(&tool.name)),
            _ => call(source, format, &tool.name, schema),
        }
    };
    let options = tools.iter().map(call).collect::<Result<Vec<_>, _>>()?;
    let call = source.define("call", "", &options.join(" | "));
    let opener = any_opener(format, |opener| source.marker(opener));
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
    let calls = match source.special_token(format.openers()[0]) {
        Some(opener) if is_bare => format!("{opener}? {after_opener}"),
        None if is_bare => after_opener.clone(),
        _ => format!("{opener} {after_opener}"),
    };
    Ok(match answer {
        _ if are_required => calls,
        Some(answer) => format!("{calls} | {answer}"),
        None if is_bare => format!(r"{calls} | /\s*[^{{\s](?s:.*)/"),
        None => format!("{} {after_opener} | {ANY_TEXT}", any_opener(format, |opener| source.text_through(opener))),
    })
}

fn any_opener(format: ToolFormat, rule: impl FnMut(&str) -> String) -> String {
    format!("({})", Vec::from_iter(format.openers().iter().copied().map(rule)).join(" | "))
}

/// Arguments are an object, and a tool that declares none takes none.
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
    // Its references stay relative to itself.
    arguments["$id"] = "arguments".into();
    let key = format.arguments_key();
    json!({"type": "object", "properties": {"name": {"const": name}, key: arguments}, "required": ["name", key]})
}

fn call<'a>(source: &mut Source<'a>, format: ToolFormat, name: &'a str, schema: Value) -> Result<String, String> {
    let arguments = match format {
        ToolFormat::Qwen3Coder => tagged_arguments(source, name, schema)?,
        _ => source.json(schema, Spacing::AsInTemplates, Some(name))?,
    };
    let start = literal(&format!(r#"{{"name": {}, "{}": "#, Value::from(name), format.arguments_key()));
    let end = source.marker(CALL_END);
    Ok(match format {
        ToolFormat::Hermes => format!(r#""\n" {start} {arguments} "}}\n" {end}"#),
        ToolFormat::Llama3Json | ToolFormat::MistralList | ToolFormat::Granite => {
            format!(r#"{start} {arguments} "}}""#)
        }
        ToolFormat::MistralNamed => format!("{} {} {arguments}", literal(name), source.marker(ARGS)),
        ToolFormat::MistralWithId => {
            let id = format!("{} /[a-zA-Z0-9]{{{MISTRAL_ID_CHARACTERS}}}/", source.marker(CALL_ID));
            format!("{} {id} {} {arguments}", literal(name), source.marker(ARGS))
        }
        ToolFormat::Qwen3Coder => {
            format!(r#"{} {arguments} "</function>\n" {end}"#, literal(&format!("\n{FUNCTION}{name}>\n")))
        }
        ToolFormat::Harmony => unreachable!("{OWN_GRAMMAR}"),
    })
}

/// Parameter by parameter where the schema is a plain list of them, and else as one JSON object.
fn tagged_arguments<'a>(source: &mut Source<'a>, tool: &'a str, schema: Value) -> Result<String, String> {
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
            source.json(Rc::unwrap_or_clone(schema), Spacing::AsInTemplates, Some(tool))?
        ));
    }
    source.count(schema.to_string().len())?;
    source.charge_parameters(properties().count())?;
    let mut rule = String::new();
    for (key, property) in properties() {
        let value = if is_bare_text(property) {
            source.define("VALUE", "", &format!(r#"({}) "\n</parameter>\n""#, bare_text(property)))
        } else {
            format!(r#"{} "\n</parameter>\n""#, source.property(&schema, key, tool))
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
