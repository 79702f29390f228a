//! The cluster's secret. It is never sent; only proofs made with it are.

use blake3::Hash;

const MIN_CHARACTERS: usize = 16;

#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    /// Whitespace around the secret does not count, since one that comes from a file ends with a line break.
    pub fn parse(text: &str) -> Result<Self, String> {
        match text.trim() {
            text if text.chars().count() < MIN_CHARACTERS => Err(format!(
                "the cluster secret must have at least {MIN_CHARACTERS} characters; `openssl rand -hex 32` makes one"
            )),
            text => Ok(Self(blake3::derive_key("flowrig cluster secret", text.as_bytes()))),
        }
    }

    /// Returns a keyed hash of `parts`, which only a holder of the secret can make. A `Hash` compares in constant time.
    pub fn prove(&self, parts: &[&[u8]]) -> Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        hasher.finalize()
    }
}
