//! Parses the value of `--speculative-config`, which is a JSON object with vLLM's keys.

use clap::ValueEnum;
use flowrig_runtime::settings::{DraftMethod, DraftSettings, HeadMethod, HeadSettings, Speculation};
use flowrig_speculation::Ngram;
use serde_json::{Map, Value};

use super::formats::QuantizationName;
use super::values::parse_object;

const DEFAULT_DRAFT_TOKENS: usize = 5;
const MAX_DRAFT_TOKENS: usize = 64;
const MAX_MATCH_LEN: usize = 1024;
/// vLLM takes a `model` with one of these in its name for a head that was trained onto the large model.
const HEAD_METHODS: [&str; 5] = ["eagle3", "eagle", "medusa", "mtp", "speculator"];

/// The keys that have not been read yet.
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

    fn head(&mut self, method: HeadMethod, model: Option<String>) -> Result<DraftMethod, String> {
        if method == HeadMethod::Eagle3 && model.is_none() {
            return Err("`model` must name the EAGLE-3 head".into());
        }
        Ok(DraftMethod::Head(HeadSettings { method, model, revision: self.text("revision")? }))
    }

    fn draft(&mut self, model: Option<String>) -> Result<DraftSettings, String> {
        let model = model.ok_or("`model` must name the draft model")?;
        let format = |name: String| {
            QuantizationName::from_str(&name, true).map_err(|_| format!("`quantization` is {name:?}; use int8 or int4"))
        };
        let quantization = self.text("quantization")?.map(format).transpose()?.map(Into::into);
        Ok(DraftSettings { model, revision: self.text("revision")?, quantization })
    }
}

/// Returns the method that vLLM infers from a `model` that comes without one.
fn implied_method(model: &str) -> &'static str {
    let name = model.trim_end_matches('/').rsplit('/').next().unwrap_or(model).to_lowercase();
    let head = HEAD_METHODS.into_iter().find(|head| name.split(['-', '_', '.']).any(|word| word.starts_with(head)));
    if ["ngram", "[ngram]"].contains(&model) { "ngram" } else { head.unwrap_or("draft_model") }
}

pub fn parse_speculation(text: &str) -> Result<Speculation, String> {
    let mut keys = Keys(parse_object(text)?);
    let method = keys.text("method")?;
    let model = keys.text("model")?;
    let implied = model.as_deref().map(implied_method);
    let method = match method.as_deref().or(implied) {
        Some("ngram" | "ngram_gpu") => {
            // The name of a real model goes back among the unused keys, so that the log mentions it.
            keys.0.extend(model.filter(|_| implied != Some("ngram")).map(|model| ("model".into(), model.into())));
            DraftMethod::Ngram(keys.ngram()?)
        }
        Some("draft_model" | "draft") => DraftMethod::Model(keys.draft(model)?),
        Some("eagle3") => keys.head(HeadMethod::Eagle3, model)?,
        // vLLM has a name such as `deepseek_mtp` for each family, and takes them all for `mtp`.
        Some(name) if name == "mtp" || name.ends_with("_mtp") => keys.head(HeadMethod::Mtp, model)?,
        Some(other) => DraftMethod::Unsupported(format!("the method {other:?} is not supported")),
        None => DraftMethod::Unsupported("it has no `method` or `model`".into()),
    };
    let max_draft_tokens = keys.count("num_speculative_tokens", MAX_DRAFT_TOKENS)?.unwrap_or(DEFAULT_DRAFT_TOKENS);
    Ok(Speculation { method, max_draft_tokens, unused_keys: keys.0.into_iter().map(|(key, _)| key).collect() })
}
