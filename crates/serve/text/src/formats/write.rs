//! Writes tool calls as a model would, for templates that cannot and as an example in a prompt.

use serde_json::Value;

use super::{ArgumentForm, GEMMA_QUOTE, Layout, Tags, ToolFormat, escaped};
use crate::messages::{END_OF_MESSAGE, MESSAGE, START, TO};
use crate::tojson::dumps;

impl ToolFormat {
    /// Writes calls, each a name and its arguments.
    pub fn write(self, calls: &[(&str, &Value)]) -> String {
        if self != Self::Atem {
            return self.layout().write(calls);
        }
        let message = |call: &(&str, &Value)| format!(" {TO}{}{MESSAGE}{}", call.0, self.layout().write(&[*call]));
        join(calls.iter().map(message), &format!("{END_OF_MESSAGE}{START}assistant"))
    }
}

fn join(texts: impl Iterator<Item = String>, gap: &str) -> String {
    Vec::from_iter(texts).join(gap)
}

fn entries(arguments: &Value) -> impl Iterator<Item = (&String, &Value)> {
    arguments.as_object().into_iter().flatten()
}

impl Layout {
    /// Returns a name as it is written, which may be inside a JSON string.
    pub fn spell(&self, name: &str) -> String {
        if self.name_ends.is_empty() { escaped(name) } else { [self.namespace, name].concat() }
    }

    fn write(&self, calls: &[(&str, &Value)]) -> String {
        let Self { start, before_name, after_name, after_arguments, end, .. } = self;
        let call = |(index, &(name, arguments)): (usize, &(&str, &Value))| {
            let id = self.id.map(|id| format!("{}{index:0digits$}", id.marker, digits = id.min_digits));
            let arguments = match self.arguments {
                ArgumentForm::Json => dumps(arguments),
                ArgumentForm::Tags(tags) => entries(arguments).map(|(key, value)| tagged(tags, key, value)).collect(),
                ArgumentForm::Gemma => gemma(arguments),
                ArgumentForm::Python => {
                    format!(
                        "({})",
                        join(entries(arguments).map(|(key, value)| format!("{key}={}", python(value))), ", ")
                    )
                }
            };
            [before_name, &*self.spell(name), &id.unwrap_or_default(), after_name, &arguments, after_arguments].concat()
        };
        let opener = if self.bare_start.is_some() { "" } else { self.openers[0] };
        format!("{opener}{start}{}{end}", join(calls.iter().enumerate().map(call), self.gap))
    }
}

fn tagged(tags: &Tags, key: &str, value: &Value) -> String {
    let after_key = tags.after_json_key.filter(|_| !value.is_string()).unwrap_or(tags.after_key);
    let value = value.as_str().map_or_else(|| dumps(value), String::from);
    [tags.before_key, key, after_key, &value, tags.after_value].concat()
}

fn gemma(value: &Value) -> String {
    match value {
        Value::String(text) => [GEMMA_QUOTE, text, GEMMA_QUOTE].concat(),
        Value::Array(items) => format!("[{}]", join(items.iter().map(gemma), ",")),
        Value::Object(map) => {
            let mut entries = Vec::from_iter(map);
            entries.sort_by_cached_key(|(key, _)| key.to_lowercase());
            format!("{{{}}}", join(entries.into_iter().map(|(key, value)| format!("{key}:{}", gemma(value))), ","))
        }
        _ => dumps(value),
    }
}

fn python(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(is_true) => if *is_true { "True" } else { "False" }.into(),
        Value::Array(items) => format!("[{}]", join(items.iter().map(python), ", ")),
        Value::Object(_) => {
            let entry = |(key, value): (&String, _)| format!("\"{}\": {}", escaped(key), python(value));
            format!("{{{}}}", join(entries(value).map(entry), ", "))
        }
        _ => dumps(value),
    }
}
