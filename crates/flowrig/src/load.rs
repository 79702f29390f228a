//! From a model's name to a running engine.

use anyhow::{Result, bail};
use flowrig_checkpoint::{Folder, files};
use flowrig_model::Weights;
use flowrig_server::ServedModel;
use flowrig_spec::ModelSpec;
use tracing::warn;

use crate::cli::ModelOptions;
use crate::hardware::Hardware;
use crate::text::TextFiles;

pub fn load(options: &ModelOptions) -> Result<ServedModel> {
    let hardware = Hardware::choose(options)?;
    let folder = Folder::locate(options.name())?;
    let config = folder.json(files::CONFIG)?;
    let spec = match ModelSpec::from_config(&config) {
        Ok(spec) => spec,
        Err(error) => bail!("{}: {error}", folder.path(files::CONFIG).display()),
    };
    let max_model_len = options.max_model_len.unwrap_or(spec.max_positions);
    if max_model_len > spec.max_positions {
        bail!(
            "--max-model-len is {max_model_len}, but `max_position_embeddings` is {}; use at most that",
            spec.max_positions
        );
    }
    let TextFiles { tokenizer, template, defaults } = TextFiles::read(&folder, &config)?;

    let tensors = folder.tensors()?;
    let weights = Weights::find(&spec, &tensors)?;
    if let [first, ..] = weights.unused() {
        warn!("{} has no use for {} tensors, such as {first:?}", files::CONFIG, weights.unused().len());
    }
    let engine = hardware.start(options, &weights, max_model_len, tokenizer.id_count())?;
    Ok(ServedModel { name: options.name().into(), tokenizer, template, defaults, engine })
}
