//! Declares tools in TypeScript, as the Python code of Kimi K2.5's tokenizer does before it renders the template.
//!
//! That code gives up on a schema that it does not know, and so does this. The template then lists the tools as JSON.

use serde_json::{Map, Value};

use crate::template::MAX_PROMPT_BYTES;
use crate::tojson::dumps;

/// The template reads the declarations from this variable.
pub(super) const VARIABLE: &str = "tools_ts_str";
const INDENT: &str = "  ";

/// Sorts the keys of the tools, and adds their declarations to the variables.
pub(super) fn declare(tools: &mut [Value], variables: &mut Map<String, Value>) {
    tools.iter_mut().for_each(Value::sort_all_objects);
    // Indentation can make a description of many lines far longer than it was in the request.
    let mut room = MAX_PROMPT_BYTES;
    let mut declare = |tool: &Value| {
        let root = &tool["function"]["parameters"];
        Declaration { root, refers_to_itself: false, room: &mut room }.function(&tool["function"])
    };
    let functions: Option<String> = tools.iter().map(&mut declare).collect();
    if let Some(functions) = functions.filter(|functions| !functions.is_empty()) {
        let text = format!("# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n");
        variables.insert(VARIABLE.into(), text.into());
    }
}

struct Declaration<'a> {
    root: &'a Value,
    refers_to_itself: bool,
    /// How many more bytes of indented lines may be written.
    room: &'a mut usize,
}

/// Prints a value as Python's `str` does, which differs from JSON in these.
fn printed(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(is_true) => if *is_true { "True" } else { "False" }.into(),
        Value::String(text) => text.clone(),
        _ => dumps(value),
    }
}

fn union(types: impl Iterator<Item = Option<String>>) -> Option<String> {
    Some(types.collect::<Option<Vec<_>>>()?.join(" | "))
}

impl Declaration<'_> {
    fn function(&mut self, function: &Value) -> Option<String> {
        let root = self.root;
        let mut parameters = self.object(root, "")?;
        let mut text = String::new();
        if self.refers_to_itself {
            text += &format!("interface parameters {}\n", braced(self.fields(root, INDENT, |_| true)?, ""));
            parameters = "parameters".into();
        }
        for (name, schema) in root["$defs"].as_object().into_iter().flatten() {
            text += &format!("{}interface {name} {}\n", self.description(schema, "")?, self.type_of(schema, "")?);
        }
        let name = function["name"].as_str()?;
        Some(format!("{text}{}type {name} = (_: {parameters}) => any;\n", self.description(function, "")?))
    }

    fn line(&mut self, indent: &str, text: &str) -> Option<String> {
        *self.room = self.room.checked_sub(indent.len() + text.len())?;
        Some([indent, text].concat())
    }

    fn description(&mut self, schema: &Value, indent: &str) -> Option<String> {
        let lines = schema["description"].as_str().filter(|text| !text.is_empty()).map(|text| text.split('\n'));
        let comment =
            |line: &str| if line.is_empty() { Some("\n".into()) } else { self.line(indent, &format!("// {line}\n")) };
        lines.into_iter().flatten().map(comment).collect()
    }

    /// Returns the lines that describe a value and its bounds.
    fn comments(&mut self, schema: &Value, indent: &str) -> Option<String> {
        let bounds: &[&str] = match schema["type"].as_str() {
            _ if ["$ref", "anyOf", "enum"].iter().any(|keyword| schema.get(keyword).is_some()) => &[],
            Some("string") => &["maxLength", "minLength", "pattern"],
            Some("number" | "integer") => &["maximum", "minimum"],
            Some("array") => &["maxItems", "minItems"],
            _ => &[],
        };
        let bounds = bounds.iter().filter_map(|bound| Some(format!("{bound}: {}", printed(schema.get(bound)?))));
        let (text, bounds) = (self.description(schema, indent)?, Vec::from_iter(bounds).join(", "));
        Some(if bounds.is_empty() { text } else { text + &self.line(indent, &format!("// {bounds}\n"))? })
    }

    /// Lists the properties of an object that are `wanted`, which is told whether each is required.
    fn fields(&mut self, schema: &Value, indent: &str, is_wanted: fn(bool) -> bool) -> Option<Vec<String>> {
        let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let required = std::collections::HashSet::<_>::from_iter(required);
        let mut fields = Vec::new();
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            let is_required = required.contains(name.as_str());
            if !is_wanted(is_required) {
                continue;
            }
            let mut text = self.comments(property, indent)?;
            if let Some(default) = property.get("default").filter(|default| !default.is_null()) {
                let default = if default.is_string() { dumps(default) } else { printed(default) };
                text += &self.line(indent, &format!("// Default: {default}\n"))?;
            }
            text += &self.line(indent, &format!("{name}{}: ", if is_required { "" } else { "?" }))?;
            fields.push(text + &self.type_of(property, indent)?);
        }
        Some(fields)
    }

    fn object(&mut self, schema: &Value, indent: &str) -> Option<String> {
        let inner = [indent, INDENT].concat();
        let mut fields = self.fields(schema, &inner, |is_required| is_required)?;
        fields.extend(self.fields(schema, &inner, |is_required| !is_required)?);
        let others = match &schema["additionalProperties"] {
            Value::Null => None,
            Value::Bool(false) => Some("never".into()),
            others => Some(self.type_of(others, &inner)?),
        };
        fields.extend(others.map(|others| format!("{inner}[k: string]: {others}")));
        Some(braced(fields, indent))
    }

    fn array(&mut self, schema: &Value, indent: &str) -> Option<String> {
        let items =
            schema.get("items").filter(|items| !items.is_null() && **items != false).unwrap_or(&Value::Bool(true));
        let inner = [indent, INDENT].concat();
        Some(match self.comments(items, &inner)? {
            comments if comments.is_empty() => format!("Array<{}>", self.type_of(items, indent)?),
            comments => format!("Array<\n{comments}{inner}{}\n{indent}>", self.type_of(items, &inner)?),
        })
    }

    fn type_of(&mut self, schema: &Value, indent: &str) -> Option<String> {
        if let Some(reference) = schema.get("$ref") {
            if reference == "#" {
                self.refers_to_itself = true;
                return Some("parameters".into());
            }
            let name = reference.as_str()?.strip_prefix("#/$defs/")?;
            return self.root["$defs"].get(name).map(|_| name.into());
        }
        if let Some(options) = schema["anyOf"].as_array() {
            return union(options.iter().map(|option| self.type_of(option, indent)));
        }
        if let Some(members) = schema["enum"].as_array() {
            let member = |member: &Value| member.as_str().map_or_else(|| printed(member), |text| format!("\"{text}\""));
            return union(members.iter().map(member).map(Some));
        }
        let plain = |kind: &Value| match kind.as_str()? {
            "integer" => Some("number".to_owned()),
            "object" => Some("{}".into()),
            "array" => Some("Array<any>".into()),
            kind => Some(kind.into()),
        };
        match &schema["type"] {
            kind if kind == "object" => self.object(schema, indent),
            kind if kind == "array" => self.array(schema, indent),
            Value::Array(kinds) => union(kinds.iter().map(plain)),
            Value::Null if *schema == false => Some("null".into()),
            Value::Null if *schema == true || schema.as_object().is_some_and(Map::is_empty) => Some("any".into()),
            kind => plain(kind),
        }
    }
}

fn braced(fields: Vec<String>, indent: &str) -> String {
    if fields.is_empty() { "{}".into() } else { format!("{{\n{}\n{indent}}}", fields.join(",\n")) }
}
