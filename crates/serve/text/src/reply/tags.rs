//! Parses the arguments of a tool call that has a pair of XML-like tags for each, and writes them as JSON.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::arguments::Arguments;
use super::calls::Progress;
use super::scan::{Scanned, Seeker};
use super::{Part, Parts, SPACES};
use crate::formats::{Layout, MAX_NAME_BYTES, Tags, escaped, is_bare_text, referred};

/// A schema is followed only this deep, because references may be circular.
const MAX_SCHEMA_DEPTH: usize = 4;
const STRING_ATTRIBUTE: &str = " string=";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Body,
    Key,
    /// A line break may follow, which is not part of the value.
    BeforeValue,
    Value,
    /// The call holds a JSON object instead of tags, which is how arguments without fixed keys are written.
    Json,
}

#[derive(Clone)]
pub(super) struct TaggedArguments {
    tags: &'static Tags,
    /// The marker that begins an argument, and then the two that end the call.
    markers: [&'static str; 3],
    place: Place,
    /// The text so far of the key or value that is being read.
    text: String,
    /// The key whose schema decides the type of the current value, once that has ended. Without one the value is bare
    /// text, which is streamed as a JSON string.
    typed_key: Option<String>,
    /// Whether a string may be written as JSON. Templates write it bare, so otherwise its quotes are part of it.
    may_quote_strings: bool,
    seeker: Seeker,
    json: Arguments,
    has_parameters: bool,
    is_closed: bool,
}

impl TaggedArguments {
    pub fn new(layout: &Layout, tags: &'static Tags, is_strict: bool) -> Self {
        let call_end = layout.after_arguments.lines().next().unwrap_or(layout.closer);
        Self {
            tags,
            markers: [tags.before_key.trim_end_matches('"'), call_end, layout.closer],
            place: Place::Body,
            text: String::new(),
            typed_key: None,
            may_quote_strings: is_strict || tags.after_json_key.is_some(),
            seeker: Seeker::default(),
            json: Arguments::default(),
            has_parameters: false,
            is_closed: false,
        }
    }

    /// `parameters` finds the tool's schema.
    pub fn push<'a>(&mut self, character: char, parameters: impl Fn() -> &'a Value, found: &mut Parts) -> Progress {
        match (self.place, character) {
            (Place::Body, '{') if !self.has_parameters && !self.is_closed => {
                (self.place, self.is_closed) = (Place::Json, true);
                return self.push(character, parameters, found);
            }
            (Place::Body, _) => {
                let marker = self.seeker.push(character, &self.markers, SPACES).1;
                return self.follow(marker.as_deref().unwrap_or_default(), found);
            }
            (Place::Key, _) => {
                self.text.push(character);
                let after_key = self.tags.after_key;
                if self.text.ends_with(after_key.rfind('<').map_or(">", |last_tag| &after_key[last_tag..])) {
                    self.begin_value(parameters(), found);
                } else if character == '\n' && !self.text.contains('<') || self.text.len() > MAX_NAME_BYTES {
                    self.close(found);
                    return Progress::Unexpected;
                }
            }
            (Place::BeforeValue, '\n') => self.place = Place::Value,
            (Place::BeforeValue | Place::Value, _) => {
                self.place = Place::Value;
                let is_text = character == '"' && self.text.trim_start().is_empty() && !self.may_quote_strings;
                if self.typed_key.take_if(|_| is_text).is_some() {
                    found.push(Part::Arguments(format!("\"{}", escaped(&std::mem::take(&mut self.text)))));
                }
                let (text, marker) = self.seeker.push(character, self.tags.value_ends, &[]);
                self.extend_value(&text, found);
                match marker {
                    Some(marker) if self.is_in_json_string(&marker) => self.text += &marker,
                    Some(marker) => {
                        self.end_value(parameters(), found);
                        return self.follow(&marker, found);
                    }
                    None => {}
                }
            }
            (Place::Json, _) => match self.json.push(character, found) {
                None => return Progress::Ended,
                Some(Scanned::Inside) => {}
                Some(Scanned::Last | Scanned::Past) => {
                    self.place = Place::Body;
                    self.seeker.push(character, &self.markers, SPACES);
                }
            },
        }
        Progress::More
    }

    /// Takes the key from the text of its tag, and the attribute that says whether the value is a string.
    fn begin_value(&mut self, parameters: &Value, found: &mut Parts) {
        let tag = std::mem::take(&mut self.text);
        let tag = tag.split(['<', '>']).next().unwrap_or_default();
        let stated = tag.split_once(STRING_ATTRIBUTE).filter(|_| self.tags.after_json_key.is_some());
        let key = stated.map_or(tag, |(key, _)| key).trim().trim_matches(['"', '\'']);
        let is_text = match stated {
            Some((_, is_string)) => is_string.contains("true"),
            None => is_bare_text(&parameters["properties"][key]),
        };
        self.typed_key = (!is_text).then(|| key.into());
        let before = if std::mem::replace(&mut self.has_parameters, true) { ", " } else { "{" };
        let quote = if is_text { "\"" } else { "" };
        found.push(Part::Arguments(format!("{before}{}: {quote}", Value::from(key))));
        self.place = if self.tags.after_key.ends_with('\n') { Place::BeforeValue } else { Place::Value };
    }

    /// Whether the value with the `marker` is the start of valid JSON, which then only quotes that marker.
    fn is_in_json_string(&self, marker: &str) -> bool {
        let parsed = || serde_json::from_str::<IgnoredAny>(&[&self.text, marker].concat());
        self.typed_key.is_some() && parsed().is_err_and(|error| error.is_eof())
    }

    fn follow(&mut self, marker: &str, found: &mut Parts) -> Progress {
        match self.markers.iter().position(|own| marker.ends_with(own)) {
            Some(0) if !self.is_closed => self.place = Place::Key,
            Some(1..) => {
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

    fn extend_value(&mut self, text: &str, found: &mut Parts) {
        if self.typed_key.is_none() {
            found.push(Part::Arguments(escaped(text)));
        } else {
            self.text += text;
        }
    }

    fn end_value(&mut self, parameters: &Value, found: &mut Parts) {
        let text = std::mem::take(&mut self.text);
        found.push(Part::Arguments(self.typed_key.take().map_or("\"".into(), |key| typed(&text, parameters, &key))));
        self.place = Place::Body;
    }

    pub fn finish(mut self, parameters: &Value, found: &mut Parts) {
        if matches!(self.place, Place::BeforeValue | Place::Value) {
            let held = std::mem::take(&mut self.seeker).into_held();
            self.extend_value(if held.starts_with(self.tags.after_value.trim()) { "" } else { &held }, found);
            self.end_value(parameters, found);
        }
        self.close(found);
    }
}

/// Returns a parameter's `text` as JSON: unchanged if that gives a type that the schema allows, and else as a string.
pub(super) fn typed(text: &str, parameters: &Value, key: &str) -> String {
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
