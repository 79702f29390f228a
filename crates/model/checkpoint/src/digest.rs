//! A hash of everything that a model computes with, which is the same however its tensors are spread over files.

use crc32fast::Hasher as Crc;
use rayon::prelude::*;

use crate::checksums::Piece;
use crate::tensors::{Entry, TensorFile};
use crate::{Error, Folder, Tensors, files};

/// Returns the CRC of a tensor's bytes, and reads only those that have not been read before. The operator's own files
/// need no cryptographic hash, and a CRC keeps up with reads from the page cache.
fn checksum(file: &TensorFile, entry: &Entry) -> Result<u32, Error> {
    let crc_of = |buffer: &mut Vec<u8>, Piece { start, len, crc }| {
        let mut read = || {
            buffer.resize(len as usize, 0);
            file.read(start, buffer).map_err(|error| Error::unreadable(&file.path, &error))?;
            Ok(crc32fast::hash(buffer))
        };
        crc.map_or_else(&mut read, Ok).map(|crc| Crc::new_with_initial_len(crc, len))
    };
    let join = |mut first: Crc, second: Crc| {
        first.combine(&second);
        Ok(first)
    };
    let pieces = file.checksums.pieces(entry.start..entry.start + entry.len as u64);
    pieces.into_par_iter().map_init(Vec::new, crc_of).try_reduce(Crc::new, join).map(Crc::finalize)
}

impl Folder {
    /// Returns a hash of the config, the tokenizer and every byte of every tensor. Unlike [`Folder::fingerprint`],
    /// nothing that users store depends on it.
    pub fn digest(&self, tensors: &Tensors) -> Result<String, Error> {
        if self.has_dummy_tensors() {
            return self.fingerprint();
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.salt.as_bytes()).update(self.other_tokenizer_hash()?.unwrap_or_default().as_bytes());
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
        for (name, (_, entry)) in &entries {
            hasher.update(format!("{name:?} {} {:?}", entry.kind, entry.shape).as_bytes());
        }
        let checksums = entries.into_par_iter().map(|(_, (file, entry))| checksum(file, entry).map(u32::to_le_bytes));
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
    fn one_changed_byte_anywhere_changes_the_digest_and_earlier_reads_do_not() {
        const LEN: u64 = (40 << 20) + 2;
        let directory = tempfile::tempdir().unwrap();
        for name in [files::CONFIG, files::TOKENIZER] {
            fs::write(directory.path().join(name), "{}").unwrap();
        }
        let header = format!(r#"{{"w":{{"dtype":"BF16","shape":[{}],"data_offsets":[0,{LEN}]}}}}"#, LEN / 2);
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

        // These reads overlap and leave gaps, and the file then changes where one of them has been.
        let tensors = folder.tensors().unwrap();
        let tensor = tensors.get("w", &[LEN as usize / 2]).unwrap();
        for (first, len) in [(1_000_000, 300_001), (1_100_000, 500_000), (7, 9000), (3_000_000, 10)] {
            tensor.read_from(0, first, &mut vec![0.0; len]).unwrap();
        }
        file.write_all_at(&[9], header.len() as u64 + 20).unwrap();
        assert_eq!(folder.digest(&tensors).unwrap(), earlier);
    }
}
