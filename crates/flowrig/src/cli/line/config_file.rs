//! Reads the YAML file of `--config`, whose keys are the names of flags.

use std::path::Path;

use flowrig_checkpoint::read_text;
use serde_json::{Map, Value};

use super::known::Shape;
use super::{Flag, Line, SECRETS};

/// Returns the file's keys and values.
pub fn read(path: &Path) -> Result<Map<String, Value>, String> {
    if !path.extension().is_some_and(|extension| extension == "yaml" || extension == "yml") {
        return Err(format!("the name of {path:?} must end in .yaml or .yml"));
    }
    let text = read_text(path).map_err(|error| error.to_string())?;
    match serde_saphyr::from_str(&text) {
        Ok(Value::Object(fields)) => Ok(fields),
        Ok(Value::Null) => Ok(Map::new()),
        Ok(_) => Err(format!("{path:?} must map the names of flags to their values")),
        Err(error) => {
            // The lines after the first quote the file, which may hold keys.
            let error = error.to_string();
            Err(format!("{path:?} is not valid YAML: {}", error.lines().next().unwrap_or_default()))
        }
    }
}

impl Line<'_> {
    /// Adds the flag that one key of the file stands for.
    pub(super) fn add_field(&mut self, key: &str, value: Value) {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from).into();
        let written = format!("--{key}");
        let Some((mut known, path)) = self.look_up(&written) else { return };
        // A blank key would open the server, and YAML rewrites one that looks like a number.
        let is_text = |items: &Vec<Value>| !items.is_empty() && items.iter().all(Value::is_string);
        if SECRETS.contains(&&*known.name) && !value.is_string() && !value.as_array().is_some_and(is_text) {
            return self.mistakes.push(format!("{written}: it must be text in quotes, or be left out"));
        }
        let values = match &value {
            Value::Null => return,
            Value::Bool(is_on) if known.shape == Shape::Switch => {
                known.is_negated ^= !is_on;
                Vec::new()
            }
            // vLLM leaves these out, and so the flag keeps its default.
            Value::Bool(false) if path.is_none() => return,
            Value::Array(items) if items.is_empty() => return,
            Value::Array(items) if known.shape == Shape::List => items.iter().map(text).collect(),
            _ => vec![text(&value)],
        };
        self.add(Flag { known, values }, path);
    }
}
