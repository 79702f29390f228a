//! Reads the fields of a JSON config as typed values. Each error names the field, its value and a remedy.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

/// This is above any real model's sizes, and small enough that a product of two cannot overflow.
const MAX_SIZE: u64 = 1 << 24;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("it must hold a JSON object; copy it from the model's source again")]
    NotAnObject,
    #[error("`{field}` is missing; add it, or copy the file from the model's source again")]
    Missing { field: String },
    #[error("`{field}` is {value}, but must be {expected}; correct it, or copy the file from the model's source again")]
    Invalid { field: String, value: String, expected: String },
    #[error("`{field}` is {value}, which is not supported; use a model with {supported}")]
    Unsupported { field: String, value: String, supported: String },
    #[error("`{field}` is {value}, but must be {expected}; use a head that was trained for that model")]
    OfAnotherModel { field: String, value: String, expected: String },
}

/// One JSON object of the config. Its readers return `None` for a field that is absent and has no default, and also for
/// one that is `null`, which switches a default off.
#[derive(Clone)]
pub struct Fields<'a> {
    object: &'a Map<String, Value>,
    defaults: &'a Value,
    /// The keys that lead to this object, such as `text_config.`, which errors put before a field's name.
    path: String,
}

impl<'a> Fields<'a> {
    pub fn root(config: &'a Value) -> Result<Self, ConfigError> {
        config.as_object().map(Self::of).ok_or(ConfigError::NotAnObject)
    }

    pub fn of(object: &'a Map<String, Value>) -> Self {
        Self { object, defaults: &Value::Null, path: String::new() }
    }

    pub fn with_defaults(self, defaults: &'a Value) -> Self {
        Self { defaults, ..self }
    }

    pub fn without_defaults(&self) -> Self {
        self.clone().with_defaults(&Value::Null)
    }

    pub fn get(&self, name: &str) -> Option<&'a Value> {
        self.object.get(name).or_else(|| self.defaults.get(name)).filter(|value| !value.is_null())
    }

    pub fn names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.object.keys().map(String::as_str)
    }

    /// Returns a field's full name, and the start of its value.
    pub(crate) fn describe(&self, name: &str) -> (String, String) {
        let mut value = self.get(name).unwrap_or(&Value::Null).to_string();
        if let Some((cut, _)) = value.char_indices().nth(80) {
            value.replace_range(cut.., "...");
        }
        (format!("{}{name}", self.path), value)
    }

    pub fn missing(&self, name: &str) -> ConfigError {
        ConfigError::Missing { field: self.describe(name).0 }
    }

    pub fn invalid(&self, name: &str, expected: impl Into<String>) -> ConfigError {
        let (field, value) = self.describe(name);
        ConfigError::Invalid { field, value, expected: expected.into() }
    }

    pub fn unsupported(&self, name: &str, supported: impl Into<String>) -> ConfigError {
        let (field, value) = self.describe(name);
        ConfigError::Unsupported { field, value, supported: supported.into() }
    }

    fn read<T>(
        &self,
        name: &str,
        expected: &str,
        cast: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, ConfigError> {
        self.get(name).map(|value| cast(value).ok_or_else(|| self.invalid(name, expected))).transpose()
    }

    /// Reads a count that is at least one.
    pub fn size(&self, name: &str) -> Result<Option<usize>, ConfigError> {
        let expected = format!("a whole number from 1 to {MAX_SIZE}");
        self.read(name, &expected, |value| Some(value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size))? as usize))
    }

    pub fn required_size(&self, name: &str) -> Result<usize, ConfigError> {
        self.size(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn positive(&self, name: &str) -> Result<Option<f32>, ConfigError> {
        self.read(name, "a positive number", as_positive)
    }

    pub fn required_positive(&self, name: &str) -> Result<f32, ConfigError> {
        self.positive(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn within(&self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>, ConfigError> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.read(name, &expected, |value| as_number(value).filter(|number| range.contains(number)))
    }

    pub fn number(&self, name: &str) -> Result<Option<f32>, ConfigError> {
        self.read(name, "a number", as_number)
    }

    /// Reads a whole number that may be zero.
    pub fn index(&self, name: &str) -> Result<Option<usize>, ConfigError> {
        self.read(name, "a whole number", as_index)
    }

    pub fn list<T>(
        &self,
        name: &str,
        expected: &str,
        cast: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>, ConfigError> {
        self.read(name, &format!("a list of {expected}"), |value| value.as_array()?.iter().map(&cast).collect())
    }

    /// Chooses between two names of one field. It returns `other` only if the object has that and lacks `name`.
    pub fn either(&self, name: &'static str, other: &'static str) -> &'static str {
        let has = |name| self.object.get(name).is_some_and(|value| !value.is_null());
        if !has(name) && has(other) { other } else { name }
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, ConfigError> {
        self.read(name, "true or false", Value::as_bool)
    }

    pub fn text(&self, name: &str) -> Result<Option<&'a str>, ConfigError> {
        self.read(name, "a string", Value::as_str)
    }

    pub fn object(&self, name: &str) -> Result<Option<Self>, ConfigError> {
        let path = format!("{}{name}.", self.path);
        Ok(self.read(name, "an object", Value::as_object)?.map(|object| Self { object, defaults: &Value::Null, path }))
    }

    /// Reads the members of an object whose values are objects too.
    pub fn members(&self, name: &str) -> Result<Vec<(&'a str, Self)>, ConfigError> {
        let Some(object) = self.object(name)? else { return Ok(Vec::new()) };
        object.names().filter_map(|key| Some(object.object(key).transpose()?.map(|member| (key, member)))).collect()
    }
}

fn as_number(value: &Value) -> Option<f32> {
    Some(value.as_f64()? as f32).filter(|number| number.is_finite())
}

pub(crate) fn as_positive(value: &Value) -> Option<f32> {
    as_number(value).filter(|number| *number > 0.0)
}

pub fn as_index(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}
