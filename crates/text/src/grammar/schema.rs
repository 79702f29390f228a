//! Prepares a JSON schema, so that a model cannot write on for ever where the schema's author meant nothing to be.
//!
//! Every change keeps or narrows what the schema allows.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::formats::referred;

/// In levels of JSON.
const MAX_DEPTH: usize = 64;
/// Each pair of them has to be compared.
const MAX_PATTERNS: usize = 64;
/// The largest whole number that every JSON reader holds exactly.
const MAX_BOUND: f64 = 9_007_199_254_740_991.0;
/// Any other format is only a note, as it is for validators.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
const COMBINATORS: [&str; 3] = ["anyOf", "allOf", "oneOf"];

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
    let mut prepared = match schema {
        Value::Bool(true) => json!({}),
        Value::Object(_) => schema.clone(),
        _ => return Err("a schema must be a JSON object".into()),
    };
    rewrite(&mut prepared, schema, schema, &combined(schema))?;
    if !prepared.is_object() {
        return Err("the schema allows nothing".into());
    }
    prepared["x-guidance"] = match spacing {
        Spacing::Free => json!({"whitespace_pattern": r"\x20|\n[\x20\t]{0,32}"}),
        Spacing::AsInTemplates => json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}),
    };
    Ok(prepared)
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_object().into_iter().flat_map(Map::values).chain(value.as_array().into_iter().flatten())
}

fn depth(value: &Value) -> usize {
    children(value).map(|child| 1 + depth(child)).max().unwrap_or(0)
}

/// The schemas directly inside one, each with its JSON pointer.
fn subschemas(schema: &Value) -> Vec<(String, &Value)> {
    let mut all = Vec::new();
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        let step = |name: &str| format!("/{keyword}/{}", name.replace('~', "~0").replace('/', "~1"));
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(schemas)) => {
                all.extend(schemas.iter().map(|(name, schema)| (step(name), schema)));
            }
            ("anyOf" | "allOf" | "oneOf" | "prefixItems" | "items", Value::Array(schemas)) => {
                all.extend(schemas.iter().enumerate().map(|(index, schema)| (step(&index.to_string()), schema)));
            }
            ("items" | "additionalProperties", schema) => all.push((format!("/{keyword}"), schema)),
            _ => {}
        }
    }
    all
}

/// The schemas that a value may have to fit, or not fit, together with others. Closing one would change the meaning.
fn combined(root: &Value) -> HashSet<*const Value> {
    let (mut found, mut pending) = (HashSet::new(), vec![(root, false)]);
    while let Some((schema, is_within)) = pending.pop() {
        let has = |keyword: &&str| schema.get(keyword).is_some();
        let has_own_keys = ["properties", "required", "minProperties"].iter().any(has);
        let is_combined = is_within
            || has_own_keys && (COMBINATORS.iter().any(has) || has(&"$ref"))
            || schema["allOf"].get(1).is_some()
            || schema["oneOf"].as_array().is_some_and(|options| !are_distinct(root, options));
        if is_combined && !found.insert(std::ptr::from_ref(schema)) {
            continue;
        }
        pending.extend(referred(root, schema).filter(|_| is_combined).map(|target| (target, true)));
        pending.extend(subschemas(schema).into_iter().map(|(_, inner)| (inner, is_combined)));
    }
    found
}

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// An object that lists its properties gets no others, unless it asks for them.
fn is_closed(schema: &Value) -> bool {
    let is_open = ["additionalProperties", "patternProperties", "minProperties"]
        .iter()
        .any(|&key| schema.get(key).is_some_and(|value| value != false));
    let properties = &schema["properties"];
    !is_open && children(properties).next().is_some() && required(schema).all(|name| properties.get(name).is_some())
}

/// Whether an object with only one option's properties can never fit another option.
fn are_distinct(root: &Value, options: &[Value]) -> bool {
    fn constant(schema: &Value) -> Option<&Value> {
        schema.get("const").or(schema["enum"].get(0).filter(|_| schema["enum"].get(1).is_none()))
    }
    let objects = options.iter().map(|option| referred(root, option).unwrap_or(option));
    let objects = Vec::from_iter(
        objects.filter(|option| option["type"].is_null() || option["type"].to_string().contains("object")),
    );
    let excludes = |one: &Value, other: &Value| {
        required(other).any(|name| match (&one["properties"][name], constant(&other["properties"][name])) {
            (Value::Null, _) => is_closed(one),
            (ours, theirs) => constant(ours).zip(theirs).is_some_and(|(ours, theirs)| ours != theirs),
        })
    };
    let mut pairs = (0..objects.len()).flat_map(|one| (0..one).map(move |other| (one, other)));
    objects.len() <= 4 * MAX_PATTERNS
        && pairs.all(|(one, other)| excludes(objects[one], objects[other]) && excludes(objects[other], objects[one]))
}

/// `schema` is a copy of `original`.
fn rewrite(schema: &mut Value, original: &Value, root: &Value, combined: &HashSet<*const Value>) -> Result<(), String> {
    for (pointer, inner) in subschemas(original) {
        rewrite(schema.pointer_mut(&pointer).expect("a copy has the same parts"), inner, root, combined)?;
    }
    if original["not"] == json!({}) {
        *schema = false.into();
    }
    let Some(keywords) = schema.as_object_mut() else { return Ok(()) };
    if children(&original["patternProperties"]).count() > MAX_PATTERNS {
        return Err(format!("an object has more than {MAX_PATTERNS} `patternProperties`"));
    }
    let is_alone = |schema: &Value| !combined.contains(&std::ptr::from_ref(schema));
    // llguidance does not follow references to see that options are distinct.
    let options = || children(&original["oneOf"]).map(|option| referred(root, option).unwrap_or(option));
    let others = Vec::from_iter(options().filter(|option| option["type"] != "object").map(|option| &option["type"]));
    if is_alone(original)
        && options().all(is_alone)
        && (others.is_empty() || others == ["null"])
        && !keywords.contains_key("anyOf")
        && let Some(options) = keywords.remove("oneOf")
    {
        keywords.insert("anyOf".into(), options);
    }
    if is_closed(original) && is_alone(original) {
        keywords.insert("additionalProperties".into(), false.into());
    }
    if original["propertyNames"] == json!({"type": "string"}) {
        keywords.remove("propertyNames");
    }
    if let Some(format) = original["format"].as_str().filter(|format| !FORMATS.contains(format)) {
        keywords.remove("format");
        if let Some(version @ ("1" | "3" | "4" | "5" | "6" | "7" | "8")) = format.strip_prefix("uuid") {
            let pattern = format!("^H{{8}}-H{{4}}-{version}H{{3}}-[89ab]H{{3}}-H{{12}}$").replace('H', "[0-9a-f]");
            keywords.entry("pattern").or_insert(pattern.into());
        }
    }
    for (name, sign) in [("maximum", 1.0), ("exclusiveMaximum", 1.0), ("minimum", -1.0), ("exclusiveMinimum", -1.0)] {
        if original[name].as_f64().is_some_and(|bound| sign * bound > MAX_BOUND) {
            keywords[name] = ((sign * MAX_BOUND) as i64).into();
        }
    }
    Ok(())
}
