//! A learned drafter, such as an MTP or an EAGLE-3 head, as further sections of the target's program. It shares the
//! target's buffers and tables, and keeps its KV in further paged caches of the same blocks.

use crate::ids::{BufferId, VectorId};
use crate::operation::Operation;

/// The sections with which a drafter proposes tokens. A *round* is `first` or `next`, and then `head`.
///
/// The drafter's row at position `p` takes a hidden row of position `p` and the token at `p + 1`, and predicts the token
/// at `p + 2`. So the spans of its batches have the target's positions and block tables, with their tokens moved by one.
/// They have no states and no crops. Its sections overwrite buffers that the target uses too, so they run only after the
/// target's head, and no other step's forward section comes between the rounds.
#[derive(Clone, Debug, PartialEq)]
pub struct Drafter {
    /// These run on rows of the step that has just run, which keep their numbers, and end with the drafter's last write
    /// to a cache. They read the hidden rows and the `Program::rotations` that the step has left, and change neither.
    pub first: Vec<Operation>,
    /// These do the same for a later round, with a row for each sequence. The batch's `selected` are the rows of the last
    /// batch of `head` whose hidden rows it takes. The host first writes `Program::rotations` for the new positions.
    pub next: Vec<Operation>,
    /// These run on `selected` rows of the last `first` or `next`, in buffers of [`Section::Head`](crate::Section). They
    /// use no cache and embed no token, so their batch needs no spans.
    pub head: Vec<Operation>,
    /// The buffer in which `head` leaves `vocab_size` logits for each row. Only rank 0 has one.
    pub logits: Option<BufferId>,
    /// The number of tokens that the drafter can propose, which may be less than the target's.
    pub vocab_size: usize,
    /// This holds the target's token id for each column of the logits, as a float. Without it, a column is that id.
    pub token_ids: Option<VectorId>,
}
