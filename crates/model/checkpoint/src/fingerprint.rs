//! Tells one model from another by its files, wherever they are.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use crate::{Error, Folder, files};

/// Training changes nearly every weight, so samples show it. A smaller file is read whole.
const SAMPLES: u64 = 256;
const SAMPLE_BYTES: u64 = 4096;

impl Folder {
    /// Downloads the weights if they are missing. Batch outputs depend on this value, so it must never change.
    pub fn fingerprint(&self) -> Result<String, Error> {
        let names =
            [files::CONFIG, files::GENERATION_CONFIG, files::TOKENIZER, files::TOKENIZER_CONFIG, files::CHAT_TEMPLATE];
        let small = names.into_iter().filter(|name| self.has(name)).map(|name| self.path(name));
        let mut hasher = blake3::Hasher::new();
        let paths = match self.gguf() {
            // Samples would miss a change to the template.
            Some(gguf) => {
                serde_json::to_writer(&mut hasher, &gguf.keys).expect("a hasher takes any bytes");
                gguf.paths.clone()
            }
            None => small.chain(self.weight_paths()?).collect(),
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
