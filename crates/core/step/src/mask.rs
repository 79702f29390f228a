//! Sets of tokens that may be sampled.

use std::sync::Arc;

/// A set of tokens as one bit for each id, lowest first. Ids beyond the last word are not allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mask(pub Arc<[u32]>);

impl Mask {
    pub fn allowing(ids: &[u32]) -> Self {
        let mut words = vec![0; ids.iter().max().map_or(0, |&id| id as usize / 32 + 1)];
        ids.iter().for_each(|&id| words[id as usize / 32] |= 1 << (id % 32));
        Self(words.into())
    }

    pub fn allows(&self, id: u32) -> bool {
        self.0.get(id as usize / 32).is_some_and(|word| word & 1 << (id % 32) != 0)
    }
}
