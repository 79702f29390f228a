//! The memory of the KV cache.
//!
//! A block is contiguous across the layers of one block table, so memory becomes resident only as blocks are first
//! used. Within it, each KV head has slabs of 16 positions, keys and then values, each laid out as the stationary
//! operand of its product: keys with positions across the lanes, and values with channels across the lanes.

use flowrig_quant::FloatFormat;

use super::plan::Table;
use crate::memory::{Arena, Region};
use crate::simd::MAX_LANES;
use crate::{Isa, Kernels};

/// Block sizes are multiples of this.
pub const SLAB_TOKENS: usize = MAX_LANES;
pub const MAX_HEAD_SIZE: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl HeadShape {
    pub(super) fn padded_head_size(self) -> usize {
        self.head_size.next_multiple_of(MAX_LANES)
    }

    /// The elements of one slab's keys, or of its values.
    pub(super) fn half_slab_len(self) -> usize {
        SLAB_TOKENS * self.padded_head_size()
    }
}

/// Where everything lies within a block.
#[derive(Clone, Debug)]
pub struct KvLayout {
    format: FloatFormat,
    block_size: usize,
    /// Each layer's shape and first element.
    layers: Vec<(HeadShape, usize)>,
    block_len: usize,
}

impl KvLayout {
    /// Takes each layer's shape, and the index of its block table. Any block can serve any table.
    pub fn new(format: FloatFormat, block_size: usize, shapes: impl IntoIterator<Item = (HeadShape, usize)>) -> Self {
        assert!(block_size > 0 && block_size.is_multiple_of(SLAB_TOKENS));
        let (mut layers, mut lens) = (Vec::new(), Vec::new());
        for (shape, table) in shapes {
            assert!(shape.head_size <= MAX_HEAD_SIZE && shape.heads.is_multiple_of(shape.kv_heads));
            lens.resize(lens.len().max(table + 1), 0);
            layers.push((shape, lens[table]));
            lens[table] += shape.kv_heads * block_size * 2 * shape.padded_head_size();
        }
        Self { format, block_size, layers, block_len: lens.into_iter().max().unwrap_or(0) }
    }

    pub fn block_bytes(&self) -> usize {
        self.block_len * self.format.bytes()
    }

    pub fn block_size(&self) -> usize {
        self.block_size
    }

    pub(super) fn format(&self) -> FloatFormat {
        self.format
    }

    pub(super) fn shape(&self, layer: usize) -> HeadShape {
        self.layers[layer].0
    }

    /// The first element of the slab that holds `position` of the sequence that has `table`.
    #[inline(always)]
    pub(super) fn slab_start(&self, layer: usize, kv_head: usize, table: Table, position: usize) -> usize {
        let (shape, layer_start) = self.layers[layer];
        let slab_in_layer = (kv_head * self.block_size + position % self.block_size) / SLAB_TOKENS;
        table.blocks[position / self.block_size - table.first] as usize * self.block_len
            + layer_start
            + slab_in_layer * 2 * shape.half_slab_len()
    }
}

pub struct KvCache {
    pub(super) isa: Isa,
    pub(super) layout: KvLayout,
    pub(super) memory: Region,
}

impl Kernels {
    pub fn kv_cache(&self, layout: KvLayout, blocks: usize) -> std::io::Result<KvCache> {
        let memory = Arena::default().allocate(blocks.saturating_mul(layout.block_bytes()))?;
        Ok(KvCache { isa: self.isa, layout, memory })
    }
}
