//! Reads a model's sampling defaults from its generation config, and from the settings that replace it.

use std::path::Path;

use anyhow::{Result, ensure};
use flowrig_checkpoint::files::{CONFIG, GENERATION_CONFIG};
use flowrig_checkpoint::{Error, Folder};
use flowrig_server::{ChatSampling, GenerationDefaults};
use serde_json::{Value, json};

use crate::settings::{GenerationConfig, GenerationSettings};

const SUPPRESSED: &str = "suppress_tokens";

/// Reads a JSON file that a model need not have. A missing one reads as an empty object.
pub(crate) fn optional_json(folder: &Folder, name: &str) -> Result<Value, Error> {
    if folder.has(name) { folder.json(name) } else { Ok(json!({})) }
}

/// Reads the defaults in `config`. An error names its `origin`, which is a file or a flag.
fn parse(origin: &Path, config: &Value) -> Result<GenerationDefaults, Error> {
    GenerationDefaults::from_config(config).map_err(|error| {
        Error::new(origin.display(), error.to_string().trim_end_matches('.'), "correct or remove that field")
    })
}

pub(crate) fn read(
    folder: &Folder,
    settings: &GenerationSettings,
) -> Result<(GenerationDefaults, Option<ChatSampling>)> {
    let model_config = optional_json(folder, CONFIG)?;
    let own = optional_json(folder, GENERATION_CONFIG)?;
    let (path, mut chosen) = match &settings.config {
        GenerationConfig::OfModel => (folder.path(GENERATION_CONFIG), own.clone()),
        GenerationConfig::Ignored => (folder.path(GENERATION_CONFIG), json!({})),
        GenerationConfig::InFolder(path) => {
            ensure!(
                path.is_dir(),
                "--generation-config is {path:?}; use auto, vllm, or a folder with {GENERATION_CONFIG}"
            );
            let other = Folder::local(path.clone());
            (other.path(GENERATION_CONFIG), other.json(GENERATION_CONFIG)?)
        }
    };
    // A model that suppresses tokens would otherwise write them, so they are no matter of taste, as its defaults are.
    if chosen.is_object() && chosen.get(SUPPRESSED).is_none() {
        chosen[SUPPRESSED] = own[SUPPRESSED].clone();
    }
    parse(&path, &chosen)?;
    settings.overrides.iter().for_each(|(name, value)| chosen[name] = value.clone());
    let mut defaults = parse(Path::new("--override-generation-config"), &chosen)?;
    // As in vLLM, a length that the operator has chosen is a cap, and the model's own is only a default.
    let is_capped = settings.config != GenerationConfig::OfModel || settings.overrides.contains_key("max_new_tokens");
    defaults.max_tokens_cap = defaults.max_tokens.filter(|_| is_capped);
    defaults.max_logprobs = settings.max_logprobs;
    defaults.returns_tokens_as_ids = settings.returns_tokens_as_ids;
    // The end tokens come from the model's own files if the chosen config has none, since replies still have to end.
    for (name, file) in [(GENERATION_CONFIG, &own), (CONFIG, &model_config), (CONFIG, &model_config["text_config"])] {
        if defaults.end_tokens.is_empty() {
            defaults.end_tokens = parse(&folder.path(name), &json!({"eos_token_id": file["eos_token_id"]}))?.end_tokens;
        }
    }
    // An operator who ignores the model's config has chosen vLLM's defaults.
    let chat_sampling = ChatSampling::unless_named_in(&chosen).filter(|_| settings.config != GenerationConfig::Ignored);
    Ok((defaults, chat_sampling))
}
