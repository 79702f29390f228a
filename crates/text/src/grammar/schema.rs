//! Prepares a JSON schema, so that a model cannot write on for ever where the schema's author meant nothing to be.

use serde_json::{Map, Value, json};

/// In levels of JSON.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum Spacing {
    /// A space, or a line break with its indentation, wherever JSON allows one.
    Free,
    /// As a chat template writes it, so that the next turn finds the call in the cache.
    AsInTemplates,
}

pub(super) fn prepare(schema: &Value, spacing: Spacing) -> Result<Value, String> {
    if depth(schema) > MAX_DEPTH {
        return Err(format!("the schema is nested more than {MAX_DEPTH} levels deep"));
    }
    let mut schema = match schema {
        Value::Bool(true) => json!({}),
        Value::Object(_) => schema.clone(),
        _ => return Err("a schema must be a JSON object".into()),
    };
    if !combines_objects(&schema) {
        close_objects(&mut schema);
    }
    schema["x-guidance"] = match spacing {
        Spacing::Free => json!({"whitespace_pattern": r"\x20|\n[\x20\t]{0,32}"}),
        Spacing::AsInTemplates => json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}),
    };
    Ok(schema)
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_object().into_iter().flat_map(Map::values).chain(value.as_array().into_iter().flatten())
}

fn depth(value: &Value) -> usize {
    children(value).map(|child| 1 + depth(child)).max().unwrap_or(0)
}

/// Whether an object may have to fit, or not fit, several lists of properties. Closing one would change the meaning.
fn combines_objects(schema: &Value) -> bool {
    let has = |keyword: &&str| schema.get(keyword).is_some();
    let combines =
        ["properties", "required", "minProperties"].iter().any(has) && ["anyOf", "allOf", "$ref"].iter().any(has);
    combines || has(&"oneOf") || schema["allOf"].get(1).is_some() || children(schema).any(combines_objects)
}

/// An object that lists its properties gets no others, unless it asks for them.
fn close_objects(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    let is_open =
        ["additionalProperties", "patternProperties", "minProperties"].iter().any(|&key| keywords.contains_key(key));
    if let Some(properties) = keywords.get("properties").and_then(Value::as_object).filter(|_| !is_open) {
        let required = keywords.get("required").and_then(Value::as_array).into_iter().flatten();
        if !properties.is_empty() && required.filter_map(Value::as_str).all(|name| properties.contains_key(name)) {
            keywords.insert("additionalProperties".into(), false.into());
        }
    }
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(schemas)) => {
                schemas.values_mut().for_each(close_objects);
            }
            ("anyOf" | "allOf" | "prefixItems" | "items", Value::Array(schemas)) => {
                schemas.iter_mut().for_each(close_objects);
            }
            ("items" | "additionalProperties", schema) => close_objects(schema),
            _ => {}
        }
    }
}
