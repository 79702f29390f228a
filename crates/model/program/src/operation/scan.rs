//! The operation that passes a matrix-valued state over a sequence: a Gated DeltaNet or Mamba-2.

use flowrig_spec::OutputGate;

use crate::ids::{BufferId, NormId, StateCacheId, VectorId};
use crate::operation::Columns;

/// Computes a linear attention between its linear layers. It reads and writes the state slots that each span names, and
/// a span may write the slot that it reads. Rows are taken one after the other in `f32`, so that a row has the same
/// bits wherever its span starts. For each row:
///
/// 1. Each channel of the queries, keys and values becomes `silu(bias + filter(channel))`, where the filter is a
///    weighted sum over the last `width` positions.
/// 2. Value head `h` takes the query `q` and the key `k` of head `h / (value_heads / key_heads)`, and its own values
///    `v`. It has `dt = softplus(a[h] + dt_bias[h])`, and its state is multiplied by `exp(-exp(a_log[h]) * dt)`.
/// 3. The [`Rule`] adds to each column `s` of that state, and gives the output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scan {
    pub rule: Rule,
    /// A row holds the queries, the keys, the values and the output gates `z`, each head after head, and then the
    /// [`Scan::rates`].
    pub input: BufferId,
    pub key_heads: usize,
    /// This is a multiple of `key_heads`.
    pub value_heads: usize,
    pub key_head_size: usize,
    pub value_head_size: usize,
    /// These are `width` weights for each of the [`Scan::channels`], with that of the oldest position first.
    pub filters: VectorId,
    pub filter_bias: Option<VectorId>,
    /// The number of positions in a filter, which is at least two.
    pub width: usize,
    /// This and `dt_bias` have a value for each value head.
    pub a_log: VectorId,
    pub dt_bias: VectorId,
    /// The filters' inputs at the last `width - 1` positions: all channels of the oldest, then of the next.
    pub history: StateCacheId,
    /// Each value head has a matrix here, which is `key_head_size` rows of `value_head_size` columns, row after row.
    pub state: StateCacheId,
    /// This has a column for each channel. The device may keep the filtered channels here, or anything else.
    pub filtered: BufferId,
    /// This has a column for each column of each value head.
    pub output: BufferId,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// The gated delta rule. `q` and `k` are first divided by `sqrt(sum of their squares + Scan::EPSILON)`, and `q`
    /// also by `sqrt(key_head_size)`. A column becomes `s + k * sigmoid(b[h]) * (v[column] - dot(s, k))`, and its
    /// result is `dot(s, q)`. Each head's results are normalised with the one `norm`, and multiplied by `gate(z)`.
    Delta { norm: NormId, gate: OutputGate },
    /// Mamba-2, which calls the queries `C`, the keys `B`, the values `x` and the `skips` `D`. A column becomes
    /// `s + k * dt * v[column]`, and its output is `(dot(s, q) + skips[h] * v[column]) * silu(z[column])`. The norm
    /// that follows spans several heads, so it is an operation of its own.
    Mamba { skips: VectorId },
}

impl Scan {
    pub const EPSILON: f32 = 1e-6;

    /// Returns the number of queries, keys and values in a row, which is also the column at which `z` starts.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_head_size + self.value_heads * self.value_head_size
    }

    /// Returns where a row has its rates. The delta rule has `b` for each value head there, and then `a` for each.
    /// Mamba-2 has only `a`.
    pub fn rates(&self) -> Columns {
        Columns { buffer: self.input, first: self.channels() + self.value_heads * self.value_head_size }
    }

    /// Returns the arithmetic for one token and one value of the state, where a multiply-add counts as two. The value
    /// is decayed, added to and multiplied by the query, and the delta rule also multiplies it by the key.
    pub fn operations_per_value(&self) -> usize {
        match self.rule {
            Rule::Delta { .. } => 7,
            Rule::Mamba { .. } => 5,
        }
    }
}
