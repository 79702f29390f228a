//! The memory of the paged KV cache, and where a key or value lies in it.
//!
//! A block is contiguous across the layers of one block table, so memory becomes resident only as blocks are first
//! used. Within a block, each layer and KV head has one *slab* for every 16 positions. A slab holds the keys and then
//! the values, each in the order in which its product loads them: a vector of keys has one channel of several
//! positions, and a vector of values has several channels of one position. Slabs of sparse and latent layers have the
//! same size, but the order that `rows` describes. On several NUMA nodes, `planes` spreads each block over them.

use std::ops::Range;

use flowrig_quant::CacheFormat;
use flowrig_quant::cache::HEAD_MULTIPLE;

use super::plan::BlockTable;
use super::planes::Planes;
use crate::memory::{Arena, Region};
use crate::simd::MAX_LANES;
use crate::{Isa, Kernels};

/// The number of positions in a slab. Block sizes must be multiples of it.
pub const SLAB_TOKENS: usize = MAX_LANES;
pub const MAX_HEAD_SIZE: usize = 512;
const _: () = assert!(HEAD_MULTIPLE.is_multiple_of(MAX_LANES));

/// The heads of one attention layer. Each KV head serves an equal group of the query heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadShape {
    pub heads: usize,
    pub kv_heads: usize,
    /// The number of channels in a head of the keys, and of the queries unless the heads are latent.
    pub head_size: usize,
    /// The number of channels in a head of the values, and so of the output.
    pub value_head_size: usize,
    pub kind: HeadKind,
}

/// How a layer's cache is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadKind {
    /// Runs of positions are multiplied straight from their slabs.
    Dense,
    /// Scattered positions are read, as by sparse attention and its indexer.
    Sparse,
    /// A query is multiplied with the key and the value together. The positions may be scattered too.
    Latent,
}

impl HeadShape {
    pub(super) fn query_size(self) -> usize {
        self.head_size + if self.kind == HeadKind::Latent { self.value_head_size } else { 0 }
    }

    pub(super) fn key_bytes(self, format: CacheFormat) -> usize {
        format.head_bytes(self.head_size)
    }

    /// Returns the number of query heads for each KV head.
    pub(super) fn group(self) -> usize {
        self.heads / self.kv_heads
    }

    /// Heads are padded with zeros to whole vectors, so that no loop needs a tail.
    pub(super) fn padded_head_size(self) -> usize {
        self.head_size.next_multiple_of(HEAD_MULTIPLE)
    }

    pub(super) fn padded_value_size(self) -> usize {
        self.value_head_size.next_multiple_of(HEAD_MULTIPLE)
    }
}

/// Says where the slabs of each layer lie within a block.
#[derive(Clone, Debug)]
pub struct KvLayout {
    pub(super) format: CacheFormat,
    pub(super) block_size: usize,
    layers: Vec<Layer>,
    block_bytes: usize,
    planes: Planes,
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    shape: HeadShape,
    first_byte: usize,
    key_bytes: usize,
    slab_bytes: usize,
}

impl KvLayout {
    /// Takes the shape of each layer, and the index of its block table. Any block can serve any table, so blocks have
    /// the size of the largest table.
    pub fn new(format: CacheFormat, block_size: usize, shapes: impl IntoIterator<Item = (HeadShape, usize)>) -> Self {
        assert!(block_size > 0 && block_size.is_multiple_of(SLAB_TOKENS));
        let mut layers = Vec::new();
        let mut table_bytes = Vec::new();
        for (shape, table) in shapes {
            assert!(shape.head_size.max(shape.value_head_size) <= MAX_HEAD_SIZE);
            assert!(shape.heads.is_multiple_of(shape.kv_heads));
            table_bytes.resize(table_bytes.len().max(table + 1), 0);
            let key_bytes = SLAB_TOKENS * shape.key_bytes(format);
            let slab_bytes = key_bytes + SLAB_TOKENS * format.head_bytes(shape.value_head_size);
            layers.push(Layer { shape, first_byte: table_bytes[table], key_bytes, slab_bytes });
            table_bytes[table] += shape.kv_heads * block_size / SLAB_TOKENS * slab_bytes;
        }
        let block_bytes = table_bytes.into_iter().max().unwrap_or(0);
        Self { format, block_size, layers, block_bytes, planes: Planes::one(block_bytes) }
    }

    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub(super) fn shape(&self, layer: usize) -> HeadShape {
        self.layers[layer].shape
    }

    /// Returns the number of elements in a slab's keys, after which its values start.
    #[inline(always)]
    pub(super) fn keys_len<Element>(&self, layer: usize) -> usize {
        self.layers[layer].key_bytes / size_of::<Element>()
    }

    #[inline(always)]
    pub(super) fn slab_bytes(&self, layer: usize) -> usize {
        self.layers[layer].slab_bytes
    }

    /// Fills `starts` with the first byte of each of a sequence's slabs, from its `first` slab on.
    #[inline(always)]
    pub(super) fn find_slabs(
        &self,
        layer: usize,
        kv_head: usize,
        table: BlockTable,
        first: usize,
        starts: &mut [usize],
    ) {
        let Layer { first_byte, slab_bytes, .. } = self.layers[layer];
        let per_block = self.block_size / SLAB_TOKENS;
        let mut block = first / per_block - table.first;
        let mut slab = first % per_block;
        let head_start = self.planes.locate(first_byte + kv_head * per_block * slab_bytes);
        for start in starts {
            *start = table.blocks[block] as usize * self.planes.block_stride + head_start + slab * slab_bytes;
            slab += 1;
            if slab == per_block {
                slab = 0;
                block += 1;
            }
        }
    }

    /// Returns the range of the cache's elements that is the slab with `position` of a sequence.
    #[inline(always)]
    pub(super) fn slab<Element>(
        &self,
        layer: usize,
        kv_head: usize,
        table: BlockTable,
        position: usize,
    ) -> Range<usize> {
        let mut start = [0];
        self.find_slabs(layer, kv_head, table, position / SLAB_TOKENS, &mut start);
        start[0] / size_of::<Element>()..(start[0] + self.slab_bytes(layer)) / size_of::<Element>()
    }

    /// Returns the bytes with the key and the value at `position` of a sequence, in a layer that is not dense.
    #[inline(always)]
    pub(super) fn entry(&self, layer: usize, kv_head: usize, table: BlockTable, position: usize) -> Range<usize> {
        let slab = self.slab::<u8>(layer, kv_head, table, position);
        let len = slab.len() / SLAB_TOKENS;
        let start = slab.start + position % SLAB_TOKENS * len;
        start..start + len
    }
}

/// The blocks of all layers. The order within a slab depends on the instruction set.
pub struct KvCache {
    pub(super) isa: Isa,
    pub(super) layout: KvLayout,
    pub(super) memory: Region,
}

impl KvCache {
    /// Appends a block to `bytes`.
    pub fn read_block(&self, index: usize, bytes: &mut Vec<u8>) {
        self.layout.planes.pieces(index).for_each(|piece| bytes.extend_from_slice(&self.memory.as_slice()[piece]));
    }

    pub fn write_block(&mut self, index: usize, mut bytes: &[u8]) {
        assert_eq!(bytes.len(), self.layout.block_bytes);
        for piece in self.layout.planes.pieces(index) {
            let (own, rest) = bytes.split_at(piece.len());
            self.memory.as_mut_slice()[piece].copy_from_slice(own);
            bytes = rest;
        }
    }
}

impl Kernels {
    pub fn kv_cache(&self, mut layout: KvLayout, blocks: usize) -> std::io::Result<KvCache> {
        let nodes = self.pool.nodes();
        let memory = Arena::on(nodes).allocate(blocks.saturating_mul(layout.block_bytes))?;
        let slabs = layout.block_size / SLAB_TOKENS;
        let size = |layer: &Layer| (layer.shape.kv_heads, layer.shape.kv_heads * slabs * layer.slab_bytes);
        let layers = Vec::from_iter(layout.layers.iter().map(size));
        layout.planes = Planes::new(nodes.len(), &layers, layout.block_bytes, blocks);
        if layout.planes.count > 1 {
            memory.stripe(nodes);
        }
        Ok(KvCache { isa: self.isa, layout, memory })
    }
}
