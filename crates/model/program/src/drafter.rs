//! A learned drafter, such as an MTP or an EAGLE-3 head, as further sections of the target's program. It shares the
//! target's buffers and tables, and keeps its KV in further paged caches of the same blocks.

use crate::ids::{BufferId, VectorId};
use crate::operation::Operation;
use crate::parameter::Mixture;
use crate::program::Program;

/// The sections with which a drafter proposes tokens. A *round* is `first` or `next`, and then `head`.
///
/// The drafter's row at position `p` takes a hidden row of position `p` and the token at `p + 1`, and predicts the
/// token at `p + 2`. So the spans of its batches have the target's positions and block tables, with their tokens moved
/// by one. They have no states and no crops. Its sections overwrite buffers that the target uses too, so they run only
/// after the target's head, and no other step's forward section comes between the rounds.
#[derive(Clone, Debug, PartialEq)]
pub struct Drafter {
    /// These start from the batch's `selected` rows of the step that has just run, which they leave as they are, and
    /// end with the drafter's last write to a cache. The host first writes `Program::rotations` for the batch's rows.
    pub first: Vec<Operation>,
    /// These do the same for a later round. The batch's `selected` are rows of the last batch of `head`.
    pub next: Vec<Operation>,
    /// These run on `selected` rows of the last `first` or `next`, in buffers of [`Section::Head`](crate::Section).
    /// They use no cache and embed no token, so their batch needs no spans.
    pub head: Vec<Operation>,
    /// The buffer in which `head` leaves `vocab_size` logits for each row. Only rank 0 has one, and it may be the
    /// target's too.
    pub logits: Option<BufferId>,
    /// The number of tokens that the drafter can propose, which may be less than the target's.
    pub vocab_size: usize,
    /// This holds the target's token id for each column of the logits, as a float. Without it, a column is that id.
    pub token_ids: Option<VectorId>,
}

impl Program {
    /// Returns a program without operations that declares just the drafter's own parameters.
    pub fn drafter_parameters(&self) -> Self {
        // The drafter's linear layers follow all of the target's.
        let first = self.linears.iter().take_while(|linear| !linear.name.is_drafter).count();
        let moved = |own: &Mixture| Mixture { gate_up: own.gate_up - first, down: own.down - first, ..own.clone() };
        Self {
            linears: self.linears[first..].to_vec(),
            norms: self.norms.iter().filter(|norm| norm.name.is_drafter).copied().collect(),
            vectors: self.vectors.iter().filter(|vector| vector.name.is_drafter).cloned().collect(),
            mixtures: self.mixtures.iter().filter(|mixture| mixture.down >= first).map(moved).collect(),
            ..Self::empty(Vec::new(), self.vocab_size, self.layout)
        }
    }
}
