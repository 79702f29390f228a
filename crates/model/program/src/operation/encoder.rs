//! The operations that only encoders have. An encoder keeps no cache. Its rows form *segments*, such as a text or a
//! window of a picture, which the batch names.

use crate::ids::{BufferId, NormId, VectorId};
use crate::operation::Columns;

/// Computes attention in both directions, in which a row sees the rows of its segment. A segment may reach beyond the
/// batch's rows, so a large one can be attended to a few rows at a time, with the same bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SelfAttend {
    /// A row has the queries, the keys and the values, each head after head. It is not changed.
    pub input: BufferId,
    /// The queries, the keys and the values each have this many heads.
    pub heads: usize,
    pub head_size: usize,
    /// The norms of each head of the queries, the keys and the values. They come before the rotation.
    pub norms: Option<[NormId; 3]>,
    /// These turn the queries and the keys, as in [`Attend`](crate::Attend).
    pub rotations: Option<BufferId>,
    pub score_scale: f32,
    /// With this, a row sees only those that are at most so far before or after it.
    pub reach: Option<usize>,
    /// These are added to the scaled scores. Each head has `2n + 1` of them, for the keys from `n` rows before the
    /// query to `n` rows after it. A key that is further away takes the bias of the furthest on its side.
    pub distance_biases: Option<VectorId>,
    pub output: BufferId,
}

/// Makes each row of the batch from one segment of `input`, which belongs to the forward section. The batch has a
/// segment for each of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pool {
    pub input: BufferId,
    pub reduction: Reduction,
    pub output: BufferId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Mean,
    /// NaN counts as the largest value.
    Max,
    /// The rows are put side by side. Each segment has as many as fill a row of the output.
    Join,
}

/// Applies a function to each of `len` columns of `input`, and writes as many of `output`, whose other columns stay as
/// they are. The two are in different buffers, or else they are the same columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Map {
    pub input: Columns,
    pub len: usize,
    pub function: Mapping,
    pub output: Columns,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mapping {
    /// Each of these has one value, which may be infinite. NaN stays NaN.
    Clamp { min: VectorId, max: VectorId },
    /// Column `c` becomes `(factor * value - means[c]) * scales[c]`.
    Standardise { factor: f32, means: VectorId, scales: VectorId },
}
