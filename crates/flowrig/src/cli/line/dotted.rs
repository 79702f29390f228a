//! Builds a JSON flag's object from flags such as `--hf-overrides.rope_scaling.factor 4`.

use serde_json::Value;

use crate::cli::values::parse_size;

/// This is how deep serde_json reads an object.
const MAX_DEPTH: usize = 128;

/// Sets the field at `path`, whose keys are separated by dots. If it ends in `+`, the parts of `text` between commas
/// are appended to a list.
pub fn set(object: &mut Value, path: &str, text: &str) -> Result<(), &'static str> {
    let (path, value) = match path.strip_suffix('+') {
        Some(path) => (path, text.split(',').collect()),
        None => (path, typed(text)),
    };
    if path.split('.').any(str::is_empty) || path.split('.').count() >= MAX_DEPTH {
        return Err("expected a key after each dot, and fewer than 128 of them");
    }
    let nest = |value, key: &str| Value::from_iter([(key.replace('-', "_"), value)]);
    merge(object, path.rsplit('.').fold(value, nest));
    Ok(())
}

/// As in vLLM, a value is JSON, or else a number with a unit of one letter, or else a string.
fn typed(text: &str) -> Value {
    let size = || parse_size(text).ok().filter(|_| text.ends_with(['k', 'm', 'g', 'K', 'M', 'G']));
    serde_json::from_str(text).ok().or_else(|| size().map(Value::from)).unwrap_or_else(|| text.into())
}

fn merge(old: &mut Value, new: Value) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, value) in new {
                merge(old.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(old), Value::Array(new)) => old.extend(new),
        (old, new) => *old = new,
    }
}

/// Adds the keys of `base` that `object` lacks, at any depth.
pub fn fill(object: &mut Value, base: Value) {
    let (Value::Object(fields), Value::Object(base)) = (object, base) else { return };
    for (key, value) in base {
        match fields.get_mut(&key) {
            Some(own) => fill(own, value),
            None => drop(fields.insert(key, value)),
        }
    }
}
