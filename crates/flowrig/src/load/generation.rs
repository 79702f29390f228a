//! Reads a model's generation config, and the flags that replace it.

use std::path::Path;

use anyhow::{Result, bail};
use flowrig_checkpoint::{Error, Folder, files};
use flowrig_server::GenerationDefaults;
use serde_json::{Value, json};

use super::text::optional_json;
use crate::cli::GenerationOptions;

pub fn read(folder: &Folder, config: &Value, options: &GenerationOptions) -> Result<GenerationDefaults> {
    let parse = |subject: &Path, config: &Value| {
        GenerationDefaults::from_config(config).map_err(|error| {
            Error::new(subject.display(), error.to_string().trim_end_matches('.'), "correct or remove that field")
        })
    };
    let own = optional_json(folder, files::GENERATION_CONFIG)?;
    let (path, mut chosen) = match options.generation_config.as_str() {
        "auto" => (folder.path(files::GENERATION_CONFIG), own.clone()),
        "vllm" => (folder.path(files::GENERATION_CONFIG), json!({})),
        path if Path::new(path).is_dir() => {
            let other = Folder::local(path.into());
            (other.path(files::GENERATION_CONFIG), other.json(files::GENERATION_CONFIG)?)
        }
        other => {
            bail!("--generation-config is {other:?}; use auto, vllm, or a folder with {}", files::GENERATION_CONFIG)
        }
    };
    parse(&path, &chosen)?;
    options.override_generation_config.iter().flatten().for_each(|(name, value)| chosen[name] = value.clone());
    let mut defaults = parse(Path::new("--override-generation-config"), &chosen)?;
    // As in vLLM, a length that the operator has chosen is a cap, and the model's own is only a default.
    let is_capped = options.generation_config != "auto"
        || options.override_generation_config.as_ref().is_some_and(|given| given.contains_key("max_new_tokens"));
    defaults.max_tokens_cap = defaults.max_tokens.filter(|_| is_capped);
    defaults.max_logprobs = usize::try_from(options.max_logprobs).unwrap_or(usize::MAX);
    defaults.returns_tokens_as_ids = options.return_tokens_as_token_ids;
    for (name, file) in [(files::GENERATION_CONFIG, &own), (files::CONFIG, config)] {
        if defaults.end_tokens.is_empty() {
            defaults.end_tokens = parse(&folder.path(name), &json!({"eos_token_id": file["eos_token_id"]}))?.end_tokens;
        }
    }
    Ok(defaults)
}
