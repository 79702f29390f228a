//! A JSON value that knows its path, so that errors can name it.

use serde_json::{Map, Value};

use super::Error;

pub struct Field<'a> {
    pub path: String,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn invalid(&self, expected: impl Into<String>) -> Error {
        let value = match self.value {
            Value::Array(items) => format!("a list of {}", items.len()),
            Value::Object(entries) => format!("an object with {} keys", entries.len()),
            Value::String(_) => "a string".into(),
            value => value.to_string(),
        };
        Error::Invalid { field: self.path.clone(), value, expected: expected.into() }
    }

    pub fn object(&self) -> Result<&'a Map<String, Value>, Error> {
        self.value.as_object().ok_or_else(|| self.invalid("an object"))
    }

    pub fn get(&self, key: &str) -> Result<Self, Error> {
        // A GPU's name may hold a line break.
        let path = format!("{}{}{}", self.path, if self.path.is_empty() { "" } else { "." }, key.escape_debug());
        match self.object()?.get(key) {
            Some(value) => Ok(Self { path, value }),
            None => Err(Error::Missing { field: path }),
        }
    }

    /// Returns the items of a list, whose length must satisfy `fits`.
    pub fn items(&self, fits: impl Fn(usize) -> bool, expected: &str) -> Result<Vec<Self>, Error> {
        let items = self.value.as_array().filter(|items| fits(items.len())).ok_or_else(|| self.invalid(expected))?;
        Ok(items
            .iter()
            .enumerate()
            .map(|(index, value)| Self { path: format!("{}[{index}]", self.path), value })
            .collect())
    }

    pub fn number(&self, fits: impl Fn(f64) -> bool, expected: &str) -> Result<f64, Error> {
        self.value.as_f64().filter(|&number| fits(number)).ok_or_else(|| self.invalid(expected))
    }

    pub fn amount(&self) -> Result<f64, Error> {
        self.number(|number| number >= 0.0, "a number, 0 or more")
    }
}
