//! Embedding tables that are too large to load. A token needs only a few of their weight rows, so they stay on disk.

use std::ops::Range;
use std::sync::Arc;

use flowrig_spec::NgramHash;

use crate::ids::BufferId;
use crate::parameter::Name;

/// Before the forward section runs, the host reads each token's weight rows from this table, and writes them side by
/// side into the token's row of `buffer`. No device holds the table, and operations may overwrite the buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct DiskTable {
    pub name: Name,
    /// The shape in the checkpoint, where the weight rows may be spread over several tensors.
    pub rows: usize,
    pub columns: usize,
    /// The columns of each weight row that this rank needs.
    pub kept: Range<usize>,
    pub ids: RowIds,
    /// The values are multiplied by this.
    pub scale: f32,
    pub buffer: BufferId,
}

/// Says which weight rows of a table a token takes.
#[derive(Clone, Debug, PartialEq)]
pub enum RowIds {
    /// It takes one, whose number is its id. Within a crop, it takes this one instead.
    Token { in_crops: usize },
    /// It takes one for each head of a hash of itself and the tokens before it.
    Ngrams(Arc<NgramHash>),
}
