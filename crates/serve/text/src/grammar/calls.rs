//! Writes the Lark grammar that forces tool calls.
//!
//! Calls are forced in the model's own format and notation, not as generic JSON. The same parser then reads forced and
//! free calls, and the next turn's template gives the same tokens, which are in the prefix cache.

use serde_json::{Value, json};

use super::lark::{ANY_TEXT, LarkWriter, lead, literal};
use super::schema::Notation;
use super::{Calls, tags};
use crate::formats::{ArgumentForm, GEMMA_QUOTE, Layout};
use crate::{Tool, ToolFormat};

/// A reply has at most this many calls, or a model that must call could repeat itself for ever.
const MAX_CALLS: usize = 32;

/// Returns the rule for a reply that may hold calls. `answer` is the rule for one without, if that is constrained too.
pub(super) fn rule<'a>(
    writer: &mut LarkWriter<'a>,
    format: ToolFormat,
    calls: Calls<'a>,
    answer: Option<String>,
) -> Result<String, String> {
    let Calls { tools, max_calls, are_required } = calls;
    let layout = format.layout();
    let call = |tool: &'a Tool| {
        let schema = arguments_schema(tool, are_required);
        match answer {
            // Both begin with a brace, and llguidance keeps both open only if both are JSON with the same spacing.
            Some(_) if format == ToolFormat::Llama3Json => {
                writer.json(llama_call_schema(&tool.name, schema), Notation::FreeJson, Some(&tool.name))
            }
            _ => call(writer, layout, &tool.name, schema),
        }
    };
    let options = tools.iter().map(call).collect::<Result<Vec<_>, _>>()?;
    let call = writer.define("call", "", &options.join(" | "));
    let [start, gap, end] = [layout.start, layout.gap, layout.end].map(|text| writer.marker(text));
    let space = if layout.start == "[" && layout.bare_start.is_none() { r#"" "?"# } else { "" };
    // Llama's template takes only one call in a turn.
    let max_calls = if format == ToolFormat::Llama3Json { 1 } else { max_calls };
    // Nemotron ends its last call with a line break too, which must not force it into another.
    let last_break = if matches!(format, ToolFormat::Qwen3Coder | ToolFormat::NemotronJson) { r#""\n"?"# } else { "" };
    let after_opener = format!("{space} {start} {} {end} {last_break}", repeated(&call, &gap, max_calls));
    let calls = match (layout.bare_start, writer.special_token(layout.openers[0])) {
        (Some(_), Some(opener)) => format!("<[{opener}]>? {after_opener}"),
        (Some(_), None) => after_opener.clone(),
        (None, _) => format!("{} {after_opener}", any_opener(layout, |opener| writer.marker(opener))),
    };
    Ok(match (answer, layout.bare_start) {
        _ if are_required => format!("{} {calls}", lead(layout)),
        (Some(answer), _) => format!("{calls} | {answer}"),
        (None, Some(start)) => format!(r"{calls} | /\s*[^\{start}\s](?s:.*)/"),
        (None, None) => {
            format!("{} {after_opener} | {ANY_TEXT}", any_opener(layout, |opener| writer.text_through(opener)))
        }
    })
}

/// Returns the expression for one to `max_calls` calls.
pub(super) fn repeated(call: &str, gap: &str, max_calls: usize) -> String {
    match max_calls.min(MAX_CALLS) - 1 {
        0 => call.into(),
        count => format!("{call} ({gap} {call}){{0,{count}}}"),
    }
}

fn any_opener(layout: &Layout, rule: impl FnMut(&str) -> String) -> String {
    format!("({})", Vec::from_iter(layout.openers.iter().copied().map(rule)).join(" | "))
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

fn llama_call_schema(name: &str, mut arguments: Value) -> Value {
    // The `$id` keeps the references in the arguments' schema relative to that schema.
    arguments["$id"] = "arguments".into();
    let properties = json!({"name": {"const": name}, "parameters": arguments});
    json!({"type": "object", "properties": properties, "required": ["name", "parameters"]})
}

/// Returns the expression for one call of a tool.
pub(super) fn call<'a>(
    writer: &mut LarkWriter<'a>,
    layout: &Layout,
    name: &'a str,
    schema: Value,
) -> Result<String, String> {
    let arguments = match layout.arguments {
        ArgumentForm::Json => writer.json(schema, Notation::TemplateJson, Some(name)),
        ArgumentForm::Tags(tags) => tags::rule(writer, layout, tags, name, schema),
        ArgumentForm::Gemma => {
            writer.json(schema, Notation::Gemma { quote: writer.special_token(GEMMA_QUOTE) }, Some(name))
        }
        ArgumentForm::Python => writer.json(schema, Notation::Python, Some(name)),
    }?;
    let id = layout.id.map(|id| format!("{} /{}/", writer.marker(id.marker), id.pattern)).unwrap_or_default();
    let [before, after, end] =
        [layout.before_name, layout.after_name, layout.after_arguments].map(|text| writer.marker(text));
    Ok(format!("{before} {} {id} {after} {arguments} {end}", literal(&layout.spell(name))))
}
