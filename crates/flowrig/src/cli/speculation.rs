//! The value of `--speculative-config`, with vLLM's keys.

use clap::ValueEnum;
use flowrig_speculation::Ngram;
use serde_json::{Map, Value};

use super::Quantization;
use super::text::parse_object;

const DEFAULT_GUESSES: usize = 5;
const MAX_GUESSES: usize = 64;
const MAX_MATCH_LEN: usize = 1024;
/// vLLM takes a `model` with one of these in its name for a head that was trained onto the large model.
const HEAD_METHODS: [&str; 4] = ["eagle", "medusa", "mtp", "speculator"];

#[derive(Clone)]
pub struct Speculation {
    pub method: Method,
    pub max_guesses: usize,
    pub unused_keys: Vec<String>,
}

#[derive(Clone)]
pub enum Method {
    Ngram(Ngram),
    Draft(DraftOptions),
    /// The output is the same without it, so the server still starts.
    Unsupported(String),
}

#[derive(Clone)]
pub struct DraftOptions {
    pub model: String,
    pub revision: Option<String>,
    pub quantization: Option<Quantization>,
}

struct Keys(Map<String, Value>);

impl Keys {
    fn text(&mut self, key: &str) -> Result<Option<String>, String> {
        match self.0.shift_remove(key) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(text)) if !text.trim().is_empty() => Ok(Some(text)),
            Some(_) => Err(format!("`{key}` must be a string that is not empty")),
        }
    }

    fn count(&mut self, key: &str, max: usize) -> Result<Option<usize>, String> {
        let count = |value: Value| {
            let count = value.as_u64().or_else(|| value.as_str()?.parse().ok());
            let count = count.map(|count| count as usize).filter(|count| (1..=max).contains(count));
            count.ok_or_else(|| format!("`{key}` must be a whole number from 1 to {max}"))
        };
        self.0.shift_remove(key).filter(|value| !value.is_null()).map(count).transpose()
    }

    fn ngram(&mut self) -> Result<Ngram, String> {
        let min = self.count("prompt_lookup_min", MAX_MATCH_LEN)?.unwrap_or(1);
        let max = self.count("prompt_lookup_max", MAX_MATCH_LEN)?.unwrap_or(min.max(Ngram::USEFUL_LEN));
        if min > max {
            return Err("`prompt_lookup_min` must not be above `prompt_lookup_max`".into());
        }
        Ok(Ngram { lengths: min..=max })
    }

    fn draft(&mut self, model: Option<String>) -> Result<DraftOptions, String> {
        let model = model.ok_or("`model` must name the draft model")?;
        let format = |name: String| {
            Quantization::from_str(&name, true).map_err(|_| format!("`quantization` is {name:?}; use int8 or int4"))
        };
        let quantization = self.text("quantization")?.map(format).transpose()?;
        Ok(DraftOptions { model, revision: self.text("revision")?, quantization })
    }
}

impl Speculation {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut keys = Keys(parse_object(text)?);
        let (method, model) = (keys.text("method")?, keys.text("model")?);
        let implied = model.as_ref().map(|model| {
            let name = model.trim_end_matches('/').rsplit('/').next().unwrap_or(model).to_lowercase();
            let head =
                HEAD_METHODS.into_iter().find(|head| name.split(['-', '_', '.']).any(|word| word.starts_with(head)));
            if ["ngram", "[ngram]"].contains(&model.as_str()) { "ngram" } else { head.unwrap_or("draft_model") }
        });
        let method = match method.as_deref().or(implied) {
            Some("ngram" | "ngram_gpu") => {
                keys.0.extend(model.filter(|_| implied != Some("ngram")).map(|model| ("model".into(), model.into())));
                Method::Ngram(keys.ngram()?)
            }
            Some("draft_model" | "draft") => Method::Draft(keys.draft(model)?),
            Some(other) => Method::Unsupported(format!("the method {other:?} is not supported")),
            None => Method::Unsupported("it has no `method` or `model`".into()),
        };
        let max_guesses = keys.count("num_speculative_tokens", MAX_GUESSES)?.unwrap_or(DEFAULT_GUESSES);
        Ok(Self { method, max_guesses, unused_keys: keys.0.into_iter().map(|(key, _)| key).collect() })
    }
}
