//! Sets of tokens that may be drawn.

use std::collections::HashMap;
use std::sync::Arc;

use crate::RequestId;

/// One bit for each token id, lowest first. Ids beyond the last word are not allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mask(pub Arc<[u32]>);

/// For a step's draws, in order of position. They may be computed while its forward pass runs.
pub type Masks = HashMap<RequestId, Vec<Mask>>;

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
