//! The points of the forward section at which the rows of crops enter it. They are no operations, so a step without
//! crops runs as if there were none.

use crate::ids::BufferId;
use crate::operation::Operation;

/// The host writes a part of the image encoder's row to `buffer` for each token of a crop, and leaves the other rows as
/// they are. No sum over the ranks is under way at that point.
#[derive(Clone, Debug, PartialEq)]
pub struct CropInput {
    /// The number of the forward section's operations that come before.
    pub after: usize,
    /// An encoder's row consists of parts that are each as wide as `buffer`.
    pub part: usize,
    /// The values are multiplied by this.
    pub scale: f32,
    pub buffer: BufferId,
    /// This then runs on just those rows. Without it, they have taken the place of embeddings.
    pub addition: Option<Operation>,
}
