//! The sizes and memory layouts that the host and the shaders must agree on. Shaders get them as template variables.
//!
//! Shaders work on *quads*: vectors of four neighbouring channels.

use flowrig_program::{Attend, Index, PagedCache, Program, SelfAttend};
use serde::Serialize;

/// Kernels read codes in vectors of this size.
pub(crate) const VECTOR_BYTES: usize = 16;
/// Every API allows this many workgroups along one axis. Most kernels take one for each row, so it also limits a step.
pub(crate) const MAX_WORKGROUPS: usize = 65_535;
/// A step can sample or score a token for each of its rows.
pub(crate) const ANSWER_SLOTS: flowrig_device::AnswerSlots = flowrig_device::AnswerSlots::new(MAX_WORKGROUPS);

/// Returns the length of a row once zeros have filled it up to whole rotation blocks, so that kernels need no tail.
pub(crate) fn padded(columns: usize) -> usize {
    columns.next_multiple_of(flowrig_quant::int8::ROTATION_BLOCK)
}

/// The largest `head_dim`. Larger heads would not fit into the workgroup memory of every adapter.
pub(crate) const MAX_HEAD_SIZE: usize = 512;
/// The like limits for a latent query, with its two parts padded, and for an indexer's heads.
pub(crate) const MAX_QUERY_SIZE: usize = 576;
pub(crate) const MAX_INDEX_HEAD_SIZE: usize = 256;
/// Within a block, a KV head is stored in *slabs*: the keys of this many positions, and then their values.
pub(crate) const SLAB: usize = 16;
/// A context is cut into *stripes* of this many positions. They go round-robin to `SPLITS` workgroups, and the stripes
/// of one workgroup are called a *split*.
pub(crate) const STRIPE: usize = 256;
pub(crate) const SPLITS: usize = 8;
/// A workgroup of attention scores this many queries against this many positions at a time.
pub(crate) const TASK_QUERIES: usize = 16;
pub(crate) const TILE_POSITIONS: usize = 64;
/// A workgroup that rotates or normalises heads has this many threads, of which `HEAD_LANES` work on each head.
pub(crate) const HEAD_THREADS: usize = 128;
pub(crate) const HEAD_LANES: usize = 16;
/// A workgroup that projects a head computes this many rows and columns.
pub(crate) const HEAD_TILE_ROWS: usize = 16;
pub(crate) const HEAD_TILE_COLUMNS: usize = 64;

/// A workgroup that pools a segment takes this many columns, which divides the length of a padded row.
pub(crate) const POOL_COLUMNS: usize = 32;

/// The heads of one attention sublayer or indexer. Its kernels are compiled for each shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct HeadShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub is_latent: bool,
}

impl HeadShape {
    pub fn of(program: &Program, attend: &Attend) -> Self {
        Self::new(program.paged_caches[attend.cache], attend.heads, attend.is_latent)
    }

    pub fn of_index(program: &Program, index: &Index) -> Self {
        Self::new(program.paged_caches[index.cache], index.heads, false)
    }

    pub fn of_encoder(&SelfAttend { heads, head_size, .. }: &SelfAttend) -> Self {
        Self { heads, kv_heads: heads, key_size: head_size, value_size: head_size, is_latent: false }
    }

    fn new(
        PagedCache { kv_heads, key_head_size, value_head_size, .. }: PagedCache,
        heads: usize,
        is_latent: bool,
    ) -> Self {
        Self { heads, kv_heads, key_size: key_head_size, value_size: value_head_size, is_latent }
    }

    pub fn query_size(self) -> usize {
        self.key_size + if self.is_latent { self.value_size } else { 0 }
    }

    /// Returns the number of an indexer's keys that a workgroup scores, all of which it holds in its memory.
    pub fn index_tile(self) -> usize {
        if self.key_size <= MAX_INDEX_HEAD_SIZE / 2 { TILE_POSITIONS } else { TILE_POSITIONS / 2 }
    }

    pub fn query_quads(self) -> usize {
        if self.is_latent { self.cached_quads() } else { head_quads(self.key_size) }
    }

    /// Returns the number of quads that one KV head has for a position.
    pub fn cached_quads(self) -> usize {
        head_quads(self.key_size) + head_quads(self.value_size)
    }

    /// Returns the size of one slab of each KV head.
    pub fn slab_bytes(self) -> usize {
        self.kv_heads * SLAB * self.cached_quads() * HALF_QUAD_BYTES
    }
}

/// The size of a quad in f16, as the cache holds it.
pub(crate) const HALF_QUAD_BYTES: usize = 8;

/// Returns the number of quads in a head, which is padded to the side of the largest cooperative matrix.
pub(crate) fn head_quads(head_size: usize) -> usize {
    head_size.next_multiple_of(16) / 4
}

/// A workgroup of a scan holds this many columns of a head's state in registers, and this many threads share each
/// column.
pub(crate) const SCAN_COLUMNS: usize = 32;
pub(crate) const SCAN_LANES: usize = 8;
/// The largest key of a scan. A thread's share of a longer column would not fit into its registers.
pub(crate) const MAX_SCAN_KEY_SIZE: usize = 256;

pub(crate) const MAX_EXPERTS: usize = 1024;
/// These are the words at which the tasks and the experts' lists start in the routes, which `experts.rs` describes.
pub(crate) const FIRST_TASK: usize = 1 + MAX_EXPERTS;
pub(crate) const FIRST_LIST: usize = FIRST_TASK + MAX_WORKGROUPS;

/// A workgroup that measures a peak has this many threads. Each keeps `PEAK_CHAINS` independent sums or loads under
/// way, which hides their latency.
pub(crate) const PEAK_THREADS: usize = 256;
pub(crate) const PEAK_CHAINS: usize = 8;
