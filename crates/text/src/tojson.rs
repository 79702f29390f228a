//! The `tojson` filter of Transformers, which is Python's `json.dumps`. Models were trained on its exact bytes.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

const MAX_INDENT: usize = 64;

pub(crate) fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(Error::new(ErrorKind::InvalidOperation, "`separators` must be a pair")),
        None => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut value =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        value.sort_all_objects();
    }
    options.assert_all_used()?;
    let mut writer = Writer { text: String::new(), indent, comma, colon, ensure_ascii };
    writer.value(&value, 0);
    Ok(writer.text)
}

/// With the filter's defaults.
pub(crate) fn dumps(value: &Value) -> String {
    let mut writer = Writer { text: String::new(), indent: None, comma: ", ", colon: ": ", ensure_ascii: false };
    writer.value(value, 0);
    writer.text
}

struct Writer<'a> {
    text: String,
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    ensure_ascii: bool,
}

impl Writer<'_> {
    fn value(&mut self, value: &Value, depth: usize) {
        match value {
            Value::String(string) => self.string(string),
            Value::Array(items) => self.container(['[', ']'], items.iter().map(|item| (None, item)), depth),
            Value::Object(map) => self.container(['{', '}'], map.iter().map(|(key, item)| (Some(key), item)), depth),
            Value::Number(number) if number.is_f64() => self.text += &python_float(number.as_f64().unwrap_or_default()),
            _ => self.text += &value.to_string(),
        }
    }

    fn container<'v>(
        &mut self,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'v String>, &'v Value)>,
        depth: usize,
    ) {
        self.text.push(open);
        let len = items.len();
        for (index, (key, item)) in items.enumerate() {
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.text += self.colon;
            }
            self.value(item, depth + 1);
            if index + 1 < len { self.text += self.comma } else { self.new_line(depth) }
        }
        self.text.push(close);
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&mut self, string: &str) {
        for character in Value::from(string).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(self.text, "\\u{unit:04x}").expect("a string takes any text");
                }
            } else {
                self.text.push(character);
            }
        }
    }
}

/// Both languages switch to an exponent below 1e-4 and from 1e16, but Python signs it and pads it to two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
