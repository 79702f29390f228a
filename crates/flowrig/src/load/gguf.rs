//! Gives a GGUF file the small files of a folder.

use anyhow::{Result, anyhow};
use flowrig_checkpoint::{Folder, files};
use flowrig_text::gguf::TextFiles;

/// After this, the tokenizer, the template and the defaults are read as those of any folder.
pub fn derive_text_files(folder: &mut Folder) -> Result<()> {
    let Some(gguf) = folder.gguf() else { return Ok(()) };
    let text = TextFiles::new(&gguf.keys).map_err(|error| anyhow!("{}: {error}", gguf.tensors.path().display()))?;
    folder.derive(files::TOKENIZER, text.tokenizer);
    folder.derive(files::TOKENIZER_CONFIG, text.tokenizer_config.to_string());
    folder.derive(files::GENERATION_CONFIG, text.generation_config.to_string());
    Ok(())
}
