//! Reads the fields that ask for structured output.

use flowrig_protocol::fields::{MAX_TREE_VALUES, count_values};
use flowrig_protocol::{ApiError, Fields};
use flowrig_text::Constraint;
use serde_json::{Map, Value, from_value, json};

/// Returns the one constraint that a request asks for, with the name of its field. `format` is the name and value of
/// the API's own field for this, which comes beside vLLM's.
pub(super) fn read(
    fields: &Fields,
    format: (&'static str, &Value),
) -> Result<Option<(&'static str, Constraint)>, ApiError> {
    let mut asked = vec![(format.0, from_format(format.1))];
    for (kind, value) in fields.tree::<Map<String, Value>>("structured_outputs")?.unwrap_or_default() {
        asked.push(("structured_outputs", from_kind(&kind, value)));
    }
    for name in ["guided_json", "guided_regex", "guided_choice", "guided_grammar"] {
        asked.push((name, from_kind(name.trim_start_matches("guided_"), fields.value(name)?)));
    }
    let mut found = None;
    for (field, constraint) in asked {
        if let Some(constraint) = constraint.map_err(|problem| ApiError::bad_field(field, problem))?
            && let Some((other, _)) = found.replace((field, constraint))
        {
            return Err(ApiError::bad_field(field, format!("is a second constraint beside the one in `{other}`")));
        }
    }
    Ok(found)
}

fn from_format(format: &Value) -> Result<Option<Constraint>, String> {
    match format["type"].as_str() {
        _ if format.is_null() => Ok(None),
        Some("text") => Ok(None),
        // llama.cpp's clients and others put a schema beside this type.
        Some("json_object") => {
            match [&format["schema"], &format["json_schema"]["schema"]].into_iter().find(|schema| !schema.is_null()) {
                Some(schema) => from_kind("json", schema.clone()),
                None => from_kind("json_object", true.into()),
            }
        }
        Some("json_schema") => {
            let schema = format.get("json_schema").unwrap_or(format)["schema"].clone();
            from_kind("json", schema)?.map(Some).ok_or("needs a `schema`".into())
        }
        _ => Err(format!("must have the type `text`, `json_object` or `json_schema`, not {}", format["type"])),
    }
}

fn from_kind(kind: &str, value: Value) -> Result<Option<Constraint>, String> {
    Ok(Some(match (kind, value) {
        ("json", Value::Bool(false)) => Constraint::Json(false.into()),
        (_, Value::Null | Value::Bool(false)) | ("disable_fallback", _) => return Ok(None),
        ("json_object", Value::Bool(true)) => Constraint::Json(json!({"type": "object"})),
        ("json", Value::String(text)) if count_values(&text) > MAX_TREE_VALUES => {
            return Err(format!("has more than {MAX_TREE_VALUES} JSON values"));
        }
        ("json", Value::String(text)) => {
            Constraint::Json(text.parse().map_err(|error| format!("has a schema that is not JSON: {error}"))?)
        }
        ("json", schema) => Constraint::Json(schema),
        ("regex", Value::String(regex)) => Constraint::Regex(regex),
        ("grammar", Value::String(grammar)) => Constraint::Grammar(grammar),
        ("regex" | "grammar", _) => return Err(format!("takes a {kind} as a string")),
        ("choice", list) => {
            let texts = from_value(list).ok().filter(|texts: &Vec<String>| !texts.is_empty());
            Constraint::Choice(texts.ok_or("takes a choice as a list of at least one string")?)
        }
        _ => return Err(format!("takes `json`, `json_object`, `regex`, `choice` or `grammar`, not `{kind}`")),
    }))
}
