//! Names a model by what it computes with, however its tensors are spread over files.

use std::os::unix::fs::FileExt;

use crate::{Error, Folder, Tensors, files};

/// This much of the weights is read. A smaller model is read whole.
const BUDGET_BYTES: usize = 32 << 20;
const MIN_SAMPLE_BYTES: usize = 4096;
const MAX_SAMPLES_PER_TENSOR: usize = 16;

impl Folder {
    /// A hash of the config, the tokenizer and samples of every tensor, so a fine-tune of only a few tensors shows too.
    /// It also covers the caller's `settings`. Unlike [`Folder::fingerprint`], nothing that users store depends on it.
    pub fn digest(&self, tensors: &Tensors, settings: &[&str]) -> Result<String, Error> {
        let mut hasher = blake3::Hasher::new();
        serde_json::to_writer(&mut hasher, settings).expect("a hasher takes any bytes");
        match self.gguf() {
            Some(gguf) => serde_json::to_writer(&mut hasher, &gguf.keys).expect("a hasher takes any bytes"),
            None => {
                let mut config = self.json(files::CONFIG)?;
                config.sort_all_objects();
                hasher.update(config.to_string().as_bytes()).update(self.text(files::TOKENIZER)?.as_bytes());
            }
        }
        let mut entries = Vec::from_iter(tensors.names().filter_map(|name| Some((name, tensors.entry(name)?))));
        // Small tensors come first, so that the larger ones get what those leave of their shares.
        entries.sort_by_key(|&(name, (_, entry))| (entry.len, name));
        let mut budget = BUDGET_BYTES;
        let mut buffer = Vec::new();
        for (index, (name, (shard, entry))) in entries.iter().enumerate() {
            hasher.update(format!("{name:?} {} {:?}", entry.kind, entry.shape).as_bytes());
            let share = (budget / (entries.len() - index)).max(MIN_SAMPLE_BYTES);
            for (offset, len) in samples(entry.len, share) {
                buffer.resize(len, 0);
                let read = shard.file.read_exact_at(&mut buffer, entry.start + offset as u64);
                read.map_err(|error| Error::unreadable(&shard.path, &error))?;
                hasher.update(&buffer);
                budget = budget.saturating_sub(len);
            }
        }
        Ok(hasher.finalize().to_string())
    }
}

/// The offsets and lengths of evenly spread samples that add up to at most `share`. The last one ends with the tensor,
/// since that is where an embedding table has the tokens that a fine-tune adds.
fn samples(tensor_len: usize, share: usize) -> impl Iterator<Item = (usize, usize)> {
    let count = if tensor_len <= share { 1 } else { (share / MIN_SAMPLE_BYTES).min(MAX_SAMPLES_PER_TENSOR) };
    let len = tensor_len.min(share / count);
    let stride = (tensor_len - len) / (count - 1).max(1);
    (0..count).map(move |index| (tensor_len - len - index * stride, len))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_cover_a_small_tensor_and_reach_both_ends_of_a_large_one() {
        assert_eq!(Vec::from_iter(samples(5000, 8192)), [(0, 5000)]);
        assert_eq!(Vec::from_iter(samples(1 << 30, 4096)), [((1 << 30) - 4096, 4096)]);
        assert_eq!(Vec::from_iter(samples(104_096, 3 * 4096)), [(100_000, 4096), (50_000, 4096), (0, 4096)]);
    }
}
