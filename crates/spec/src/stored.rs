//! How a config marks the weights that `flowrig quantize` has written.

use serde_json::{Value, json};

use crate::config::{ConfigError, Fields};

pub(crate) const METHOD: &str = "flowrig";
const VERSION: usize = 1;

/// The value of `quantization_config`. Only people read `format`, since each tensor says how it is held.
pub fn stored_config(format: &str) -> Value {
    json!({"quant_method": METHOD, "format_version": VERSION, "format": format})
}

pub(crate) fn is_stored(config: &Fields) -> Result<bool, ConfigError> {
    match config.object("quantization_config")? {
        Some(fields) if fields.text("quant_method")? == Some(METHOD) => match fields.required_size("format_version")? {
            VERSION => Ok(true),
            _ => Err(fields.unsupported("format_version", format!("version {VERSION}, or a later flowrig"))),
        },
        _ => Ok(false),
    }
}
