//! Sets of tokens that may be sampled.

use std::collections::HashMap;
use std::sync::Arc;

use crate::RequestId;

/// A set of tokens as one bit for each id, lowest first. Ids beyond the last word are not allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mask(pub Arc<[u32]>);

/// The grammar masks for a step: each request's, in order of position. They are computed while the forward pass runs.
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
