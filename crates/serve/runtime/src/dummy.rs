//! `--load-format dummy` runs a model from its config alone.

use anyhow::Result;
use flowrig_checkpoint::{Folder, Hub, files};
use flowrig_spec::ModelSpec;
use flowrig_weights::dummy::use_dummy_weights;
use serde_json::{Map, json};
use tracing::warn;

use crate::other_tokenizer;
use crate::pooling::{self, PoolingFiles};
use crate::settings::ModelSettings;

/// Finds the model's folder and reads its spec. With dummy weights, the folder makes up what it need not have.
pub(crate) fn locate(settings: &ModelSettings) -> Result<(Folder, ModelSpec, Option<PoolingFiles>)> {
    let other_tokenizer = other_tokenizer::locate(settings)?;
    let locate = match other_tokenizer {
        _ if settings.has_dummy_weights => Hub::locate_config,
        Some(_) => Hub::locate_weights,
        None => Hub::locate,
    };
    let mut folder = locate(&settings.hub, &settings.model, settings.revision.as_deref())?;
    folder.other_tokenizer = other_tokenizer.map(Box::new);
    folder.override_config(&settings.config_overrides)?;
    let (spec, pooling) = pooling::read(&mut folder, settings)?;
    if settings.has_dummy_weights {
        use_dummy_weights(&mut folder, &spec)?;
        warn!("--load-format dummy: THE WEIGHTS ARE RANDOM, so replies are nonsense; use it only to measure speed");
        if !folder.has(folder.tokenizer_files()[0]) {
            warn!("there is no {}, so the text of a token is its id", files::TOKENIZER);
            folder.derive(files::TOKENIZER, tokenizer_of_ids(spec.vocab_size));
        }
    }
    Ok((folder, spec, pooling))
}

/// Returns a `tokenizer.json` whose words are the numbers below `vocab_size`.
fn tokenizer_of_ids(vocab_size: usize) -> String {
    let vocabulary = Map::from_iter((0..vocab_size).map(|id| (id.to_string(), id.into())));
    let model = json!({"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"});
    json!({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}).to_string()
}
