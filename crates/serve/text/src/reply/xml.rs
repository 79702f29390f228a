//! Parses a tool call in Qwen3-Coder's XML-like tags, from after `<function=`, and writes its arguments as JSON.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::arguments::Arguments;
use super::calls::Progress;
use super::scan::{JsonScanner, Scanned, Seeker};
use super::{Part, Parts, SPACES, Syntax};
use crate::formats::{CALL_END, MAX_NAME_BYTES, escaped, is_bare_text, referred};

const PARAMETER: &str = "<parameter=";
const FUNCTION_END: &str = "</function>";
const PARAMETER_END: &str = "</parameter>";
/// These end a value. The first two close one that the model left open, and the last two do not count in a string.
const VALUE_ENDS: [&str; 6] = [
    "\n<parameter=",
    "\n</function>",
    "\n</parameter>",
    "</parameter>\n",
    "</parameter><parameter=",
    "</parameter></function>",
];
/// A schema is followed only this deep, because references may be circular.
const MAX_SCHEMA_DEPTH: usize = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Name,
    Body,
    Key,
    BeforeValue,
    Value,
    /// The call holds a JSON object instead of parameters, which is how arguments without fixed keys are written.
    Json,
}

#[derive(Clone, Default)]
pub(super) struct XmlCall {
    place: Place,
    name: String,
    key: String,
    /// The text so far of the name, key or value that is being read.
    text: String,
    seeker: Seeker,
    scanner: JsonScanner,
    json: Arguments,
    /// Whether the current value is bare text, which is streamed as a JSON string.
    is_text: bool,
    has_parameters: bool,
    is_closed: bool,
}

impl XmlCall {
    pub fn push(&mut self, character: char, syntax: &Syntax, has_marker: bool, found: &mut Parts) -> Progress {
        match (self.place, character) {
            (Place::Name, '>') if self.text.is_empty() || !has_marker && syntax.tool(&self.text).is_none() => {
                return Progress::Unexpected;
            }
            (Place::Name, '>') => {
                (self.name, self.place) = (std::mem::take(&mut self.text), Place::Body);
                found.push(Part::Call(self.name.clone()));
            }
            (Place::Key, '>') => {
                (self.key, self.place) = (std::mem::take(&mut self.text), Place::BeforeValue);
                self.is_text = is_bare_text(&self.parameters(syntax)["properties"][&self.key]);
                let before = if std::mem::replace(&mut self.has_parameters, true) { ", " } else { "{" };
                let quote = if self.is_text { "\"" } else { "" };
                found.push(Part::Arguments(format!("{before}{}: {quote}", Value::from(self.key.as_str()))));
            }
            (Place::Name | Place::Key, _) if character == '\n' || self.text.len() >= MAX_NAME_BYTES => {
                return Progress::Unexpected;
            }
            (Place::Name | Place::Key, _) => self.text.push(character),
            (Place::Body, '{') if !self.has_parameters && !self.is_closed => {
                (self.place, self.is_closed) = (Place::Json, true);
                return self.push(character, syntax, has_marker, found);
            }
            (Place::Body, _) => {
                let marker = self.seeker.push(character, &[PARAMETER, FUNCTION_END, CALL_END], SPACES).1;
                return self.follow(marker.as_deref().unwrap_or_default(), found);
            }
            (Place::BeforeValue, '\n') => self.place = Place::Value,
            (Place::BeforeValue | Place::Value, _) => {
                self.place = Place::Value;
                self.scanner.push(character);
                let is_in_json_string = !self.is_text && self.scanner.in_string;
                let ends = &VALUE_ENDS[..VALUE_ENDS.len() - 2 * usize::from(is_in_json_string)];
                let (text, marker) = self.seeker.push(character, ends, &[]);
                self.extend_value(&text, found);
                if let Some(marker) = marker {
                    self.end_value(syntax, found);
                    return self.follow(&marker, found);
                }
            }
            (Place::Json, _) => match self.json.push(character, found) {
                None => return Progress::Ended,
                Some(Scanned::Inside) => {}
                Some(Scanned::Last | Scanned::Past) => {
                    self.place = Place::Body;
                    self.seeker.push(character, &[FUNCTION_END], SPACES);
                }
            },
        }
        Progress::More
    }

    fn follow(&mut self, marker: &str, found: &mut Parts) -> Progress {
        match marker.trim_start_matches(PARAMETER_END).trim_start() {
            PARAMETER if !self.is_closed => self.place = Place::Key,
            FUNCTION_END | CALL_END => {
                self.close(found);
                return Progress::Ended;
            }
            _ => {}
        }
        Progress::More
    }

    fn close(&mut self, found: &mut Parts) {
        if !self.is_closed {
            found.push(Part::Arguments(if self.has_parameters { "}" } else { "{}" }.into()));
        }
    }

    fn parameters<'a>(&self, syntax: &'a Syntax) -> &'a Value {
        syntax.tool(&self.name).map_or(&Value::Null, |tool| &tool.parameters)
    }

    fn extend_value(&mut self, text: &str, found: &mut Parts) {
        if self.is_text {
            found.push(Part::Arguments(escaped(text)));
        } else {
            self.text += text;
        }
    }

    fn end_value(&mut self, syntax: &Syntax, found: &mut Parts) {
        let text = std::mem::take(&mut self.text);
        let end = if self.is_text { "\"".into() } else { typed(&text, self.parameters(syntax), &self.key) };
        found.push(Part::Arguments(end));
        (self.place, self.scanner) = (Place::Body, JsonScanner::default());
    }

    pub fn finish(mut self, syntax: &Syntax, is_cut: bool, found: &mut Parts) {
        if is_cut {
            return;
        }
        if matches!(self.place, Place::BeforeValue | Place::Value) {
            let held = std::mem::take(&mut self.seeker).into_held();
            self.extend_value(if held.starts_with(PARAMETER_END) { "" } else { &held }, found);
            self.end_value(syntax, found);
        }
        self.close(found);
    }
}

/// Returns a parameter's `text` as JSON: unchanged if that gives a type that the schema allows, and else as a string.
fn typed(text: &str, parameters: &Value, key: &str) -> String {
    // The template prints these values as Python does, so the model writes them that way.
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        json => json,
    };
    let is_json = serde_json::from_str::<IgnoredAny>(json).is_ok();
    if is_json && allows(parameters, &parameters["properties"][key], json, 0) {
        json.into()
    } else {
        Value::from(text).to_string()
    }
}

fn allows(root: &Value, schema: &Value, json: &str, depth: usize) -> bool {
    let kinds: &[&str] = match json.as_bytes()[0] {
        b'n' => &["null"],
        b't' | b'f' => &["boolean"],
        b'"' => &["string"],
        b'[' => &["array"],
        b'{' => &["object"],
        _ => &["number", "integer"],
    };
    let is_of = |kind: &Value| kind == "any" || kinds.iter().any(|ours| kind == ours);
    let inner = |schema| depth >= MAX_SCHEMA_DEPTH || allows(root, schema, json, depth + 1);
    match (&schema["type"], schema["anyOf"].as_array().or(schema["oneOf"].as_array()), schema["enum"].as_array()) {
        (Value::Null, Some(options), _) => options.iter().any(inner),
        (Value::Null, None, Some(values)) => json.parse().is_ok_and(|value: Value| {
            // A grammar writes 1.0 as 1.
            values.iter().any(|member| *member == value || member.is_f64() && member.as_f64() == value.as_f64())
        }),
        (Value::Null, None, None) => referred(root, schema).is_none_or(inner),
        (Value::Array(kinds), ..) => kinds.iter().any(is_of),
        (kind, ..) => is_of(kind),
    }
}
