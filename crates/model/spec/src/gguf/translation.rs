//! Copies a GGUF file's keys into a config, and remembers which it has read, so that the rest can be refused.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::GgufTensors;
use super::architectures::Architecture;
use crate::TensorNames;
use crate::config::{ConfigError, Fields};
use crate::read::MAX_LAYERS;

/// The type of value that a key must have.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Size,
    /// A whole number that may be zero.
    Index,
    Positive,
    Flag,
    Text,
}

/// A config in the making. Its methods take keys without their prefix, so `block_count` means `llama.block_count`.
pub(super) struct Translation<'a> {
    keys: &'a Map<String, Value>,
    prefix: String,
    used: HashSet<String>,
    pub tensors: &'a dyn GgufTensors,
    pub config: Value,
    /// A step replaces these if the file's tensors are those of another version of the converter.
    pub names: &'static TensorNames,
}

impl<'a> Translation<'a> {
    pub fn new(keys: &'a Map<String, Value>, tensors: &'a dyn GgufTensors, architecture: &Architecture) -> Self {
        let Architecture { name, model_type, names, .. } = *architecture;
        let config = json!({"model_type": model_type});
        Self { keys, prefix: format!("{name}."), used: HashSet::new(), tensors, config, names }
    }

    fn full(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.keys.get(&self.full(key))
    }

    pub fn missing(&self, key: &str) -> ConfigError {
        Fields::of(self.keys).missing(&self.full(key))
    }

    pub fn unsupported(&self, key: &str, supported: impl Into<String>) -> ConfigError {
        Fields::of(self.keys).unsupported(&self.full(key), supported)
    }

    pub fn invalid(&self, key: &str, expected: impl Into<String>) -> ConfigError {
        Fields::of(self.keys).invalid(&self.full(key), expected)
    }

    pub fn ignore(&mut self, key: &str) {
        self.used.insert(key.into());
    }

    /// Says whether a step has read this key, or has translated this tensor.
    pub fn has_read(&self, name: &str) -> bool {
        self.used.contains(name)
    }

    /// Says whether a key has other values in some layers. Only a step that expects this reads such a key.
    pub fn differs_by_layer(&self, key: &str) -> bool {
        self.get(key).is_some_and(Value::is_array)
    }

    /// Returns a key's value. Its type is checked here, so that an error names the key and not the config's field.
    pub fn read(&mut self, kind: Kind, key: &str) -> Result<Option<&'a Value>, ConfigError> {
        let fields = Fields::of(self.keys);
        let name = self.full(key);
        match kind {
            Kind::Size => drop(fields.size(&name)?),
            Kind::Index => drop(fields.index(&name)?),
            Kind::Positive => drop(fields.positive(&name)?),
            Kind::Flag => drop(fields.flag(&name)?),
            Kind::Text => drop(fields.text(&name)?),
        }
        self.ignore(key);
        Ok(self.get(key))
    }

    /// Reads a key that has a value for each layer, or one for all. `cast` refuses what is not one of the `expected`.
    pub fn read_by_layer<T>(
        &mut self,
        key: &str,
        expected: &str,
        cast: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>, ConfigError> {
        self.ignore(key);
        let Some(value) = self.get(key) else { return Ok(None) };
        let layers = self.size("num_hidden_layers") as usize;
        if layers > MAX_LAYERS {
            return Err(self.invalid("block_count", format!("at most {MAX_LAYERS}")));
        }
        let values = match value.as_array() {
            Some(values) => values.iter().map(cast).collect::<Option<Vec<T>>>(),
            None => (0..layers).map(|_| cast(value)).collect(),
        };
        let values = values.filter(|values| values.len() == layers);
        values.map(Some).ok_or_else(|| self.invalid(key, format!("a list of {layers} {expected}, one a layer")))
    }

    /// Copies a key's value to a field of the config, and returns whether the file has the key.
    pub fn copy(&mut self, kind: Kind, key: &str, field: &str) -> Result<bool, ConfigError> {
        Ok(self.read(kind, key)?.map(|value| self.config[field] = value.clone()).is_some())
    }

    pub fn require(&mut self, kind: Kind, key: &str, field: &str) -> Result<(), ConfigError> {
        if self.copy(kind, key, field)? { Ok(()) } else { Err(self.missing(key)) }
    }

    /// Refuses a key that has not been read yet, unless it is absent or has this value.
    pub fn expect(&mut self, key: &str, value: Value) -> Result<(), ConfigError> {
        match self.get(key) {
            Some(own) if self.used.insert(key.into()) && *own != value => {
                Err(self.unsupported(key, format!("{value} there")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses any key that has not been read, except those of an image encoder.
    pub fn refuse_the_rest(&self) -> Result<(), ConfigError> {
        let mut own = self.keys.keys().filter_map(|key| key.strip_prefix(&self.prefix));
        let is_of_images = |key: &str| ["vision.", "mm."].iter().any(|start| key.starts_with(start));
        own.find(|key| !self.used.contains(*key) && !is_of_images(key)).map_or(Ok(()), |key| {
            Err(self.unsupported(key, if self.differs_by_layer(key) { "no such list" } else { "no such key" }))
        })
    }

    /// Returns a size that has already been copied into the config.
    pub fn size(&self, field: &str) -> u64 {
        self.config[field].as_u64().expect("it was required")
    }

    /// Returns the hidden size divided by the number of heads.
    pub fn default_head_size(&self) -> u64 {
        self.size("hidden_size") / self.size("num_attention_heads")
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.tensors.rows(name).is_some()
    }

    /// Reads a tensor with a RoPE factor for each pair of channels. Its length is checked before anything is read.
    pub fn factors(&self, tensor: &str) -> Result<Vec<f32>, ConfigError> {
        let is_short = self.tensors.rows(tensor).is_some_and(|len| len as u64 <= self.size("head_dim"));
        let factors = is_short.then(|| self.tensors.vector(tensor)).flatten();
        factors
            .filter(|factors| factors.iter().all(|factor| factor.is_normal() && *factor > 0.0))
            .ok_or_else(|| unfit_factors(tensor))
    }
}

pub(super) fn unfit_factors(tensor: &str) -> ConfigError {
    let expected = "one positive number for each pair of channels, and the only scaling of RoPE".into();
    ConfigError::Invalid { field: tensor.into(), value: "unfit".into(), expected }
}
