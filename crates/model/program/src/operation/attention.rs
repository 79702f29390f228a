//! The operations that attention is made of: attention itself, the indexer of sparse attention, and the projections
//! into and out of a latent space.

use crate::ids::{BufferId, LinearId, NormId, PagedCacheId, VectorId};
use crate::operation::Columns;
use crate::program::PagedCache;

/// Stores the keys and values in the cache, and computes causal attention. All rows of the batch are stored before any
/// is attended to, so a span can read a block that another span of the batch writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attend {
    /// A row starts with the queries, head after head. Further columns may follow.
    pub queries: BufferId,
    /// The number of query heads. The cache gives the number of KV heads and the sizes of all heads.
    pub heads: usize,
    /// The norm of each query head, which comes before its rotation.
    pub query_norm: Option<NormId>,
    /// A buffer of `Program::rotations`. With `2n` columns, it turns channels `i` and `i + n` of a query head, for `i`
    /// below `n`. It is no wider than a key head.
    pub rotations: BufferId,
    /// This is `None` where layers share a cache, and an earlier operation has stored the batch's rows.
    pub stored: Option<KeysAndValues>,
    pub cache: PagedCacheId,
    /// In latent attention a query head is as wide as a key head and a value head together, and its score is the dot
    /// product with both. There is then one KV head, and no window, cap, sink or norm of queries or keys.
    pub is_latent: bool,
    pub score_scale: f32,
    /// With a cap, scaled scores become `cap * tanh(score / cap)`.
    pub score_cap: Option<f32>,
    /// How many positions a query sees, its own included.
    pub window: Option<usize>,
    /// Whether a query within a crop also sees the crop's later positions, which lie in its span. A window then limits
    /// only how far back it sees. Such attention is neither latent nor sparse.
    pub sees_whole_crops: bool,
    /// With this, a query sees only the positions that an [`Index`] has chosen for its row. There is then no window.
    pub selection: Option<Selection>,
    /// The attention sinks: a learned score for each head, which takes part in its softmax but has no value vector.
    pub sinks: Option<VectorId>,
    pub output: BufferId,
}

impl Attend {
    /// Returns the number of channels in a query head, given the operation's cache.
    pub fn query_size(&self, cache: &PagedCache) -> usize {
        cache.key_head_size + if self.is_latent { cache.value_head_size } else { 0 }
    }
}

/// What an [`Attend`] stores in its cache for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeysAndValues {
    /// This is often the buffer of the queries too. It is not changed.
    pub buffer: BufferId,
    /// The columns at which the keys and the values start, each head after head. They are equal if a layer has one
    /// projection for both.
    pub first_key: usize,
    pub first_value: usize,
    /// The norm of each key head, which comes before its rotation.
    pub key_norm: Option<NormId>,
    /// The norm of each value head.
    pub value_norm: Option<NormId>,
    /// The rotations of the keys. They are as wide as those of the queries, and in most models the same buffer.
    pub rotations: BufferId,
}

/// The positions that each row attends to in sparse attention. A sequence's positions form groups of `group_len`, from
/// position zero on. A row sees the `groups` best of the groups that are complete at its position, or all of them if
/// there are no more, and the positions that follow the last complete group, up to its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    /// A row has `groups` columns: the numbers of the chosen groups in rising order, and then -1 in any that are left.
    pub buffer: BufferId,
    pub group_len: usize,
    pub groups: usize,
}

impl Selection {
    /// A float holds the number of a group exactly, so a sequence has at most this many.
    pub const MAX_GROUPS: usize = 1 << f32::MANTISSA_DIGITS;

    /// Returns the number of groups that are complete at a position.
    pub fn candidates(&self, position: usize) -> usize {
        (position + 1) / self.group_len
    }

    /// Returns the first position that does not see all those before it.
    pub fn first_sparse_position(&self) -> usize {
        (self.groups + 1) * self.group_len - 1
    }

    /// Returns the positions that a row at `position` sees, in rising order, given its row of `buffer`.
    pub fn positions(&self, row: &[f32], position: usize) -> impl Iterator<Item = usize> {
        let len = self.group_len;
        let candidates = self.candidates(position);
        let chosen = row[..candidates.min(self.groups)].iter().map(move |&group| group as usize * len);
        chosen.flat_map(move |first| first..first + len).chain(candidates * len..=position)
    }
}

/// The indexer of sparse attention. It caches a key for each group of positions, and chooses the groups whose keys
/// score highest against each row. As in [`Attend`], all rows of the batch are stored first.
///
/// 1. A position that does not end its group caches its key as it is.
/// 2. One that does takes the mean of the keys that its group has cached and of its own, which it adds last. It
///    normalises and rotates that mean, and caches it as the group's key.
/// 3. A group's score is the sum over the heads of `weight * max(dot(query, key), 0)`. Of equal scores, the earlier
///    group wins, and zeros of either sign are equal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Index {
    /// The queries lie head after head, and each is as wide as the key.
    pub queries: Columns,
    pub heads: usize,
    /// The norm of each query head, which comes before its rotation.
    pub query_norm: Option<NormId>,
    /// The weight of each head, which may be negative. Without these, each is one.
    pub weights: Option<Columns>,
    pub key: Columns,
    pub key_norm: NormId,
    /// With this, the key's norm is a LayerNorm: the mean of its channels is subtracted before, and this is added
    /// after.
    pub key_bias: Option<VectorId>,
    /// The rotations of the queries and of a group's key, as in [`Attend`]. The key takes those of its group's last
    /// row.
    pub rotations: [BufferId; 2],
    /// This has one KV head, whose values have no channels. Its block table has no window.
    pub cache: PagedCacheId,
    /// The operation overwrites the buffer of this.
    pub selection: Selection,
}

/// Multiplies each head by a matrix of its own. Latent attention takes its queries into the latent space with this,
/// and its results out of it. The first `passed` channels of each head are copied to the start of the head's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProjectHeads {
    /// A row starts with the heads, each of `passed` channels and then the layer's inputs. Further columns may follow.
    pub input: BufferId,
    pub heads: usize,
    pub passed: usize,
    /// This has the weight rows of one head after those of the other. It is served in floats, and has neither a bias
    /// nor an activation.
    pub linear: LinearId,
    /// This is overwritten, and has no further columns.
    pub output: BufferId,
}
