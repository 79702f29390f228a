//! Derives the tokenizer, the chat template and the generation config that a GGUF file has in its keys.

use anyhow::{Result, bail};
use flowrig_checkpoint::{Folder, files};
use flowrig_text::Tokenizer;
use flowrig_text::gguf::TextFiles;
use serde_json::{Map, Value};

/// Adds the derived files to `folder` if it is a GGUF file, so that they can be read like those of any other folder.
pub(crate) fn derive_text_files(folder: &mut Folder) -> Result<()> {
    let Some(gguf) = folder.gguf() else { return Ok(()) };
    let text = match TextFiles::new(&gguf.keys) {
        Ok(text) => text,
        // The tokenizer that replaces an unreadable one also names the end token.
        Err(_) if folder.other_tokenizer.is_some() => {
            folder.derive(files::GENERATION_CONFIG, "{}".into());
            return Ok(());
        }
        Err(error) => bail!("{}: {error}", gguf.tensors.path().display()),
    };
    folder.derive(files::TOKENIZER, text.tokenizer);
    folder.derive(files::TOKENIZER_CONFIG, text.tokenizer_config.to_string());
    folder.derive(files::GENERATION_CONFIG, text.generation_config.to_string());
    Ok(())
}

/// Returns the BOS token of a GGUF file whose tokenizer adds one. llama.cpp adds it to chat prompts too, so templates
/// in such files often leave it out. In a folder only the template decides, as in Transformers.
pub(crate) fn chat_bos(folder: &Folder, tokenizer: &Tokenizer, special_tokens: &Map<String, Value>) -> Option<u32> {
    folder.gguf().filter(|_| folder.other_tokenizer.is_none())?;
    let bos = tokenizer.id(special_tokens.get("bos_token")?.as_str()?)?;
    tokenizer.encode("a", true).ok()?.starts_with(&[bos]).then_some(bos)
}
