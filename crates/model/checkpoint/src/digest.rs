//! A hash of everything that a model computes with, which is the same however its tensors are spread over files.

use rayon::prelude::*;

use crate::{Error, Folder, Tensors, files};

/// Tensors are read in chunks of this size, which stay in the CPU's cache until they are checksummed.
const CHUNK_BYTES: usize = 256 << 10;

impl Folder {
    /// Returns a hash of the config, the tokenizer and every byte of every tensor. Unlike [`Folder::fingerprint`],
    /// nothing that users store depends on it.
    pub fn digest(&self, tensors: &Tensors) -> Result<String, Error> {
        if self.has_dummy_tensors() {
            return self.fingerprint();
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.salt.as_bytes());
        match self.gguf() {
            Some(gguf) => serde_json::to_writer(&mut hasher, &gguf.keys).expect("a hasher takes any bytes"),
            None => {
                let mut config = self.json(files::CONFIG)?;
                config.sort_all_objects();
                hasher.update(config.to_string().as_bytes()).update(self.tokenizer_text()?.as_bytes());
            }
        }
        let mut entries = Vec::from_iter(tensors.names().filter_map(|name| Some((name, tensors.entry(name)?))));
        entries.sort_by_key(|&(name, _)| name);
        let mut chunks = Vec::new();
        for (name, (file, entry)) in entries {
            hasher.update(format!("{name:?} {} {:?}", entry.kind, entry.shape).as_bytes());
            let offsets = (0..entry.len).step_by(CHUNK_BYTES);
            chunks
                .extend(offsets.map(|offset| (file, entry.start + offset as u64, CHUNK_BYTES.min(entry.len - offset))));
        }
        // The operator's own files need no cryptographic hash, and a CRC keeps up with reads from the page cache.
        let checksums = chunks.into_par_iter().map_init(
            || vec![0; CHUNK_BYTES],
            |buffer, (file, start, len)| {
                let read = file.read(start, &mut buffer[..len]);
                read.map_err(|error| Error::unreadable(&file.path, &error))?;
                Ok(crc32fast::hash(&buffer[..len]).to_le_bytes())
            },
        );
        // The threads of a local pool end when the work is done, unlike those of rayon's global pool.
        let threads = rayon::ThreadPoolBuilder::new().build();
        let threads =
            threads.map_err(|error| Error::new(tensors.path().display(), error, "allow the process more threads"))?;
        hasher.update(threads.install(|| checksums.collect::<Result<Vec<_>, Error>>())?.as_flattened());
        Ok(hasher.finalize().to_string())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn one_changed_byte_anywhere_in_a_large_tensor_changes_the_digest() {
        const LEN: u64 = (40 << 20) + 2;
        let directory = tempfile::tempdir().unwrap();
        for name in [files::CONFIG, files::TOKENIZER] {
            fs::write(directory.path().join(name), "{}").unwrap();
        }
        let header = format!(r#"{{"w":{{"dtype":"U8","shape":[{LEN}],"data_offsets":[0,{LEN}]}}}}"#);
        let header = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        let file = File::create(directory.path().join("model.safetensors")).unwrap();
        file.write_all_at(&header, 0).unwrap();
        file.set_len(header.len() as u64 + LEN).unwrap();

        let folder = Folder::local(directory.path().into());
        let digest = || folder.digest(&folder.tensors().unwrap()).unwrap();
        let mut earlier = digest();
        assert_eq!(earlier, digest());
        for offset in [0, 2_300_001, LEN - 1] {
            file.write_all_at(&[1], header.len() as u64 + offset).unwrap();
            let changed = digest();
            assert_ne!(changed, earlier, "{offset}");
            earlier = changed;
        }
    }
}
