//! Reads a model's processor of pictures, and applies the media settings to it.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use flowrig_checkpoint::{Error, Folder, files};
use flowrig_media::{MediaSettings, Pictures, Processor, ProcessorFiles};
use flowrig_text::Tokenizer;

use crate::generation::optional_json;

fn read_files(folder: &Folder) -> Result<ProcessorFiles, Error> {
    Ok(ProcessorFiles {
        preprocessor: optional_json(folder, files::PREPROCESSOR_CONFIG)?,
        processor: optional_json(folder, files::PROCESSOR_CONFIG)?,
        tokenizer: optional_json(folder, files::TOKENIZER_CONFIG)?,
    })
}

/// Returns the processor, or the reason why pictures are refused. Only a bad flag is an error, since a model whose
/// processor cannot be read still serves text.
pub fn read_processor(folder: &Folder, settings: &MediaSettings) -> Result<Result<Processor, String>> {
    let names = format!("{} or {}", files::PREPROCESSOR_CONFIG, files::PROCESSOR_CONFIG);
    let processor = match read_files(folder) {
        _ if !settings.takes_pictures() => Err("--language-model-only or --limit-mm-per-prompt turns them off".into()),
        Err(_) => Err(format!("its {names} cannot be read")),
        Ok(files) if !files.has_processor() => Err(format!("it has no image processor in {names}")),
        Ok(files) => Processor::read(&files).map_err(|error| format!("in its {names}, {error}")),
    };
    let Ok(processor) = processor else { return Ok(processor) };
    let processor = processor.with_options(&settings.processor_options);
    processor.map(Ok).map_err(|error| anyhow!("--mm-processor-kwargs: {error}"))
}

pub(crate) fn read(
    folder: &Folder,
    settings: &MediaSettings,
    tokenizer: &Tokenizer,
) -> Result<Result<Arc<Pictures>, String>> {
    Ok(read_processor(folder, settings)?.and_then(|processor| {
        let placeholder = processor.placeholder();
        let id = tokenizer.id(placeholder).ok_or_else(|| format!("its tokenizer has no token {placeholder}"))?;
        Ok(Arc::new(Pictures::new(processor, id, settings.clone())))
    }))
}
