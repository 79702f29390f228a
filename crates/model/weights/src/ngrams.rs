//! Checks the constants of an n-gram layer's hash. They follow from the config, but a checkpoint stores them too, and
//! Transformers takes those.

use flowrig_checkpoint::{Dtype, Error};
use flowrig_spec::{NgramHash, Role};

use crate::lookup::Lookup;

impl Lookup<'_> {
    /// Refuses a layer whose stored constants differ from the config's, since it would read the wrong rows.
    pub fn check_hash(&mut self, prefix: &str, hash: &NgramHash) -> Result<(), Error> {
        let offsets = Vec::from_iter(hash.head_offsets());
        let constants = [&hash.multipliers, &hash.head_sizes, &offsets];
        for (name, expected) in self.spec.names.of(Role::NgramHashing).iter().zip(constants) {
            let name = format!("{prefix}{name}");
            if !self.tensors.has(&name) {
                continue;
            }
            let remedy = "check that the config and the weights belong together";
            let stored = self.raw(name.clone(), Dtype::I64, &[expected.len()])?.to_vec();
            let stored = stored.map_err(|error| Error::new(&name, error.to_string(), remedy))?;
            if !stored.into_iter().eq(expected.iter().flat_map(|number| number.to_le_bytes())) {
                let problem = "it differs from what the config's `seed` and `ngram_vocab_size_base` imply";
                return Err(Error::new(name, problem, remedy));
            }
        }
        Ok(())
    }
}
