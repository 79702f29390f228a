//! The memory of the KV cache.
//!
//! A block is contiguous across the layers of one block table, so memory becomes resident only as blocks are first
//! used. Within it, each KV head has slabs of 16 positions, keys and then values, each laid out as the stationary
//! operand of its product: keys with positions across the lanes, and values with channels across the lanes.

use std::ops::Range;

use flowrig_quant::CacheFormat;
use flowrig_quant::cache::HEAD_MULTIPLE;

use super::plan::Table;
use crate::memory::{Arena, Region};
use crate::simd::MAX_LANES;
use crate::{Isa, Kernels};

/// Block sizes are multiples of this.
pub const SLAB_TOKENS: usize = MAX_LANES;
pub const MAX_HEAD_SIZE: usize = 512;
const _: () = assert!(HEAD_MULTIPLE.is_multiple_of(MAX_LANES));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl HeadShape {
    pub(super) fn padded_head_size(self) -> usize {
        self.head_size.next_multiple_of(HEAD_MULTIPLE)
    }
}

/// Where everything lies within a block.
#[derive(Clone, Debug)]
pub struct KvLayout {
    format: CacheFormat,
    block_size: usize,
    layers: Vec<Layer>,
    block_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    shape: HeadShape,
    first_byte: usize,
    slab_bytes: usize,
}

impl KvLayout {
    /// Takes each layer's shape, and the index of its block table. Any block can serve any table.
    pub fn new(format: CacheFormat, block_size: usize, shapes: impl IntoIterator<Item = (HeadShape, usize)>) -> Self {
        assert!(block_size > 0 && block_size.is_multiple_of(SLAB_TOKENS));
        let (mut layers, mut lens) = (Vec::new(), Vec::new());
        for (shape, table) in shapes {
            assert!(shape.head_size <= MAX_HEAD_SIZE && shape.heads.is_multiple_of(shape.kv_heads));
            lens.resize(lens.len().max(table + 1), 0);
            let slab_bytes = 2 * SLAB_TOKENS * format.head_bytes(shape.head_size);
            layers.push(Layer { shape, first_byte: lens[table], slab_bytes });
            lens[table] += shape.kv_heads * block_size / SLAB_TOKENS * slab_bytes;
        }
        Self { format, block_size, layers, block_bytes: lens.into_iter().max().unwrap_or(0) }
    }

    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub fn block_size(&self) -> usize {
        self.block_size
    }

    pub(super) fn format(&self) -> CacheFormat {
        self.format
    }

    pub(super) fn shape(&self, layer: usize) -> HeadShape {
        self.layers[layer].shape
    }

    /// The elements of the slab that holds `position` of the sequence that has `table`.
    #[inline(always)]
    pub(super) fn slab<Element>(&self, layer: usize, kv_head: usize, table: Table, position: usize) -> Range<usize> {
        let Layer { first_byte, slab_bytes, .. } = self.layers[layer];
        let slab_in_layer = (kv_head * self.block_size + position % self.block_size) / SLAB_TOKENS;
        let block = table.blocks[position / self.block_size - table.first] as usize;
        let start = (block * self.block_bytes + first_byte + slab_in_layer * slab_bytes) / size_of::<Element>();
        start..start + slab_bytes / size_of::<Element>()
    }
}

pub struct KvCache {
    pub(super) isa: Isa,
    pub(super) layout: KvLayout,
    pub(super) memory: Region,
}

impl KvCache {
    pub fn block(&self, index: usize) -> &[u8] {
        &self.memory.as_slice()[index * self.layout.block_bytes..][..self.layout.block_bytes]
    }

    pub fn block_mut(&mut self, index: usize) -> &mut [u8] {
        &mut self.memory.as_mut_slice()[index * self.layout.block_bytes..][..self.layout.block_bytes]
    }
}

impl Kernels {
    pub fn kv_cache(&self, layout: KvLayout, blocks: usize) -> std::io::Result<KvCache> {
        let memory = Arena::on(self.pool.nodes()).allocate(blocks.saturating_mul(layout.block_bytes()))?;
        Ok(KvCache { isa: self.isa, layout, memory })
    }
}
