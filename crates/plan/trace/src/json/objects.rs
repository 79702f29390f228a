//! Reads the objects of a JSON text one at a time. Values stay text, so that no number is rounded.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::error::{Fault, quote};
use crate::limits;
use crate::text::{LINE_ENDS, offset};

#[derive(Default)]
pub(super) struct Object<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'a> Object<'a> {
    pub fn nested(value: &'a str) -> Option<Self> {
        value.starts_with('{').then(|| serde_json::from_str(value).ok())?
    }

    pub fn entries(&self) -> impl Iterator<Item = (Cow<'a, str>, &'a str)> {
        self.0.iter().map(|(key, value)| (unquote(key.get()), value.get()))
    }

    pub fn find(&self, path: &[String]) -> Option<&'a str> {
        let (first, rest) = path.split_first()?;
        let exact = self.entries().find(|(key, _)| key == first);
        let (_, value) = exact.or_else(|| self.entries().find(|(key, _)| key.eq_ignore_ascii_case(first)))?;
        if rest.is_empty() { Some(value) } else { Self::nested(value)?.find(rest) }
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

/// Returns the trimmed contents of a JSON string, and any other value as it is.
pub(super) fn unquote(value: &str) -> Cow<'_, str> {
    match value.strip_prefix('"').and_then(|value| value.strip_suffix('"')) {
        Some(inner) if !inner.contains('\\') => inner.trim().into(),
        Some(_) => serde_json::from_str::<String>(value).map_or(value.into(), |inner| inner.trim().to_owned().into()),
        None => value.into(),
    }
}

/// Yields each object with its offset, whether they are in an array or not.
pub(super) struct Objects<'a> {
    text: &'a str,
    rest: &'a str,
    open_array: Option<usize>,
}

impl<'a> Objects<'a> {
    pub fn new(text: &'a str, start: usize) -> Self {
        Self { text, rest: &text[start..], open_array: None }
    }

    fn object(&mut self, at: usize) -> Result<(usize, Object<'a>), Fault> {
        let mut stream = serde_json::Deserializer::from_str(self.rest).into_iter();
        let object = stream.next().transpose().map_err(|error| self.syntax_fault(at, &error))?;
        limits::check_row(at, stream.byte_offset())?;
        self.rest = &self.rest[stream.byte_offset()..];
        Ok((at, object.unwrap_or_default()))
    }

    fn syntax_fault(&self, at: usize, error: &serde_json::Error) -> Fault {
        let lines: usize = self.rest.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
        let near = self.rest.floor_char_boundary((lines + error.column()).saturating_sub(1));
        let message = error.to_string();
        let cause = message.split(" at line ").next().unwrap_or_default();
        let place = if error.is_eof() { first_line(self.rest) } else { first_line(&self.rest[near..]) };
        Fault::at(at, format!("the object is not valid JSON ({cause}) at {}; correct or remove it", quote(place)))
    }
}

impl<'a> Iterator for Objects<'a> {
    type Item = Result<(usize, Object<'a>), Fault>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            self.rest = self.rest.trim_start_matches(|c: char| c.is_whitespace() || c == ',');
            let at = offset(self.text, self.rest);
            let skipped = match (self.rest.as_bytes(), self.open_array) {
                ([], _) => {
                    let open = self.open_array.take()?;
                    return Some(Err(Fault::at(open, "the array is never closed; export the whole of it again")));
                }
                ([b'{', ..], _) => return Some(self.object(at)),
                ([b'[', ..], None) | ([b']', ..], Some(_)) => {
                    self.open_array = self.open_array.xor(Some(at));
                    1
                }
                ([b'#', ..] | [b'/', b'/', ..] | [b'`', b'`', b'`', ..], _) => first_line(self.rest).len(),
                _ => {
                    let stray = quote(first_line(self.rest));
                    return Some(Err(Fault::at(at, format!("{stray} is not a JSON object; correct or remove it"))));
                }
            };
            self.rest = &self.rest[skipped..];
        }
    }
}

fn first_line(text: &str) -> &str {
    text.split(LINE_ENDS).next().unwrap_or_default()
}
