//! Reads a JSON object field by field, so that every error names its field.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::ApiError;
use crate::error::clipped;

/// These fields make up a prompt, whichever the API. They are in the order in which chat templates write them.
pub const PROMPT_FIELDS: [&str; 6] = ["tools", "system", "instructions", "messages", "input", "prompt"];
/// Claude Code sends a line that begins like this and changes with every request. It is left out of the prompt.
pub const BILLING_LINE: &str = "x-anthropic-billing-header";
/// A request may have this many choices, which is `n` times its number of prompts.
pub const MAX_CHOICES: usize = 1024;
/// An object may have this many fields. No API has a tenth as many fields. A map of the millions that fit in a body
/// would take hundreds of megabytes.
const MAX_FIELDS: usize = 1024;
/// The fields that [`Fields::tree`] parses may hold this many JSON values in all, since a parsed value takes about a
/// hundred times the bytes of its text.
pub const MAX_TREE_VALUES: usize = 200_000;
/// A JSON value takes about this much memory once it is parsed.
pub const PARSED_VALUE_BYTES: usize = 200;

/// A JSON object whose fields are parsed only when they are asked for. A `null` counts as absent.
pub struct Fields<'a>(HashMap<String, Field<'a>>);

struct Field<'a> {
    json: &'a str,
    /// This counts the JSON values in the field, once [`Fields::tree`] has read it.
    values: OnceLock<usize>,
}

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(HashMap::new()))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        for _ in 0..=MAX_FIELDS {
            let Some((name, json)) = entries.next_entry::<String, &RawValue>()? else { return Ok(self) };
            self.0.insert(name, Field { json: json.get(), values: OnceLock::new() });
        }
        Err(A::Error::custom(format_args!("it has more than {MAX_FIELDS} fields")))
    }
}

impl<'a> Fields<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self, ApiError> {
        Self::try_parse(json).map_err(|error| ApiError::bad_request(format!("The body is not a JSON object: {error}.")))
    }

    pub fn try_parse(json: &'a [u8]) -> serde_json::Result<Self> {
        // A body may be a posted file, so a byte order mark is skipped. It must be UTF-8, since the fields borrow from
        // it.
        match flowrig_textfile::decode(json) {
            Ok(Cow::Borrowed(text)) => serde_json::from_str(text),
            _ => serde_json::from_slice(json),
        }
    }

    /// Returns a field's JSON text.
    pub fn raw(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).map(|field| field.json).filter(|&value| value != "null")
    }

    pub fn get<T: DeserializeOwned>(&self, name: &'static str) -> Result<Option<T>, ApiError> {
        let Some(raw) = self.raw(name) else { return Ok(None) };
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(raw)).map_err(|error| {
            let place = if error.path().iter().len() > 0 { format!(" at {}", error.path()) } else { String::new() };
            // The line and column would count from the start of this field.
            let problem = clipped(error.inner());
            let problem = problem.rsplit_once(" at line ").map_or(problem.as_str(), |(problem, _)| problem);
            let plain = [("expected f32", "a number"), ("expected f64", "a number"), ("expected u32", "a token id")];
            let problem = plain
                .iter()
                .fold(problem.to_owned(), |text, (rust, words)| text.replace(rust, &format!("expected {words}")));
            ApiError::bad_field(name, format!("is not valid{place}: {problem}"))
        })
    }

    /// Reads a field as `get` does, for types that can hold any amount of JSON. It counts towards [`MAX_TREE_VALUES`].
    pub fn tree<T: DeserializeOwned>(&self, name: &'static str) -> Result<Option<T>, ApiError> {
        let Some(field) = self.0.get(name) else { return Ok(None) };
        field.values.get_or_init(|| count_values(field.json));
        if self.0.values().filter_map(|field| field.values.get()).sum::<usize>() > MAX_TREE_VALUES {
            let problem = format!("brings the body to more than {MAX_TREE_VALUES} JSON values");
            return Err(ApiError::bad_field(name, problem));
        }
        self.get(name)
    }

    pub fn value(&self, name: &'static str) -> Result<Value, ApiError> {
        Ok(self.tree(name)?.unwrap_or_default())
    }

    /// Refuses fields that would change the result and are not implemented. Each is listed with its harmless values.
    pub fn refuse(&self, unsupported: &[(&'static str, &[&str])], problem: &str) -> Result<(), ApiError> {
        for &(name, neutral) in unsupported {
            // Some clients write every number with a fraction.
            let is_neutral = |value: Value| neutral.contains(&value.to_string().trim_end_matches(".0"));
            if !self.tree(name)?.is_none_or(is_neutral) {
                return Err(ApiError::bad_field(name, problem));
            }
        }
        Ok(())
    }

    /// Estimates the memory that all fields except `names` take once they are parsed.
    pub fn parsed_bytes_without(&self, names: &[&str]) -> usize {
        let others = self.0.iter().filter(|(name, _)| !names.contains(&name.as_str())).map(|(_, field)| field.json);
        others.map(|json| json.len() + PARSED_VALUE_BYTES * count_values(json).min(MAX_TREE_VALUES)).sum()
    }

    /// Writes the object again with `changes` made. A null removes its field.
    pub fn to_json_with(&self, changes: &[(&str, Value)]) -> String {
        let kept = self.0.iter().filter(|(name, _)| changes.iter().all(|(changed, _)| changed != name));
        let kept = kept.map(|(name, field)| format!("{}:{}", Value::from(name.as_str()), field.json));
        let changed = changes
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| format!("{}:{value}", Value::from(*name)));
        format!("{{{}}}", Vec::from_iter(kept.chain(changed)).join(","))
    }

    pub fn required<T: DeserializeOwned>(&self, name: &'static str) -> Result<T, ApiError> {
        self.get(name)?.ok_or_else(|| ApiError::bad_field(name, "is required"))
    }

    pub fn flag(&self, name: &'static str, default: bool) -> Result<bool, ApiError> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    /// Reads a field that must pass `is_valid`. In the error, `rule` follows the words "must be".
    pub fn checked<T: DeserializeOwned + Display>(
        &self,
        name: &'static str,
        rule: impl Display,
        is_valid: impl Fn(&T) -> bool,
    ) -> Result<Option<T>, ApiError> {
        match self.get(name)? {
            Some(value) if !is_valid(&value) => {
                Err(ApiError::bad_field(name, format_args!("must be {rule}, not {value}")))
            }
            value => Ok(value),
        }
    }

    pub fn within(&self, name: &'static str, range: RangeInclusive<f32>) -> Result<Option<f32>, ApiError> {
        self.checked(name, format_args!("from {} to {}", range.start(), range.end()), |value| range.contains(value))
    }

    /// Reads a whole number, which some clients write as `5.0`.
    pub fn count(&self, name: &'static str, range: RangeInclusive<usize>) -> Result<Option<usize>, ApiError> {
        let (min, max) = range.into_inner();
        let rule = match max {
            usize::MAX => format!("a whole number of at least {min}"),
            _ => format!("a whole number from {min} to {max}"),
        };
        let is_valid = |value: &f64| value.fract() == 0.0 && *value >= min as f64 && *value as usize <= max;
        Ok(self.checked(name, rule, is_valid)?.map(|value| value as usize))
    }

    /// Reads a list. A single value counts as a list of one.
    pub fn list<T: DeserializeOwned>(&self, name: &'static str) -> Result<Vec<T>, ApiError> {
        if self.raw(name).is_some_and(|raw| raw.starts_with('[')) {
            Ok(self.tree(name)?.unwrap_or_default())
        } else {
            Ok(Vec::from_iter(self.get(name)?))
        }
    }
}

/// Returns about how many values a JSON text holds. An inner list counts twice and an object three times, since even
/// the smallest take that much more memory when they are parsed.
pub fn count_values(json: &str) -> usize {
    let mut values = 0_usize;
    let mut in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b',' => values += 1,
            b'[' => values += 2,
            b'{' => values += 3,
            _ => {}
        }
    }
    values.saturating_sub(1)
}
