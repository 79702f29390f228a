//! A quick, stable hash of samples of a model's files, by which a resumed batch tells whether the model is the same.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use crate::{Error, Folder, files};

/// Training changes nearly every weight, so this many samples of a file show it. A small file is read whole.
const SAMPLES: u64 = 256;
const SAMPLE_BYTES: u64 = 4096;

impl Folder {
    /// Returns a hash of all that is read from the tokenizer that replaces the model's, if there is one. Batch outputs
    /// store it too.
    pub fn other_tokenizer_hash(&self) -> Result<Option<String>, Error> {
        let Some(other) = &self.other_tokenizer else { return Ok(None) };
        let mut hasher = blake3::Hasher::new();
        for name in other.tokenizer_files().iter().chain(&files::BESIDE_TOKENIZER).filter(|name| other.has(name)) {
            hasher.update(name.as_bytes()).update(blake3::hash(other.text(name)?.as_bytes()).as_bytes());
        }
        Ok(Some(hasher.finalize().to_string()))
    }

    /// Returns the hash, after downloading any missing weights. Batch outputs store it, so it must never change.
    pub fn fingerprint(&self) -> Result<String, Error> {
        if self.has_dummy_tensors() {
            let text = format!("dummy weights {} {}{}", self.config()?, self.tokenizer_text()?, self.salt);
            let text = text + &self.other_tokenizer_hash()?.unwrap_or_default();
            return Ok(blake3::hash(text.as_bytes()).to_hex().to_string());
        }
        let configs = [files::CONFIG, files::GENERATION_CONFIG];
        let names = [&configs, self.tokenizer_files(), &[files::TOKENIZER_CONFIG, files::CHAT_TEMPLATE]].concat();
        let small = names.into_iter().filter(|name| self.has(name)).map(|name| self.path(name));
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.salt.as_bytes()).update(self.other_tokenizer_hash()?.unwrap_or_default().as_bytes());
        let paths = match self.gguf() {
            // The keys are hashed whole, because samples could miss a change to the chat template.
            Some(gguf) => {
                serde_json::to_writer(&mut hasher, &gguf.keys).expect("a hasher takes any bytes");
                gguf.paths.clone()
            }
            None => {
                // Overrides make the config differ from its file.
                hasher.update(self.derived(files::CONFIG).unwrap_or_default().as_bytes());
                let of_modules = self.module_weights()?.into_iter().map(|(path, _)| path);
                small.chain(self.weight_paths()?).chain(of_modules).collect()
            }
        };
        for path in paths {
            sample(&path, &mut hasher).map_err(|error| Error::unreadable(&path, &error))?;
        }
        Ok(hasher.finalize().to_hex().to_string())
    }
}

fn sample(path: &Path, hasher: &mut blake3::Hasher) -> io::Result<()> {
    let mut file = File::open(path)?;
    let len = file.metadata()?.len();
    hasher.update(&len.to_le_bytes());
    for start in (0..len).step_by(len.div_ceil(SAMPLES).max(SAMPLE_BYTES) as usize) {
        file.seek(SeekFrom::Start(start))?;
        hasher.update_reader((&file).take(SAMPLE_BYTES))?;
    }
    Ok(())
}
