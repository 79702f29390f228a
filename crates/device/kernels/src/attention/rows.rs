//! The layout of the cache in which each position's key and value are contiguous, and how tiles are gathered from it.
//!
//! Sparse attention reads scattered positions, and latent attention multiplies one vector both as a key and as a value.
//! No order that a product can load directly serves either. So these caches keep a plain *entry* for each position,
//! and a task first copies a tile's entries into the order of the usual slabs. All of its queries share that copy.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use flowrig_quant::cache::Grid;
use flowrig_quant::{CacheFormat, FloatFormat};
use half::f16;

use super::cache::HeadKind;
use super::codes::Codes;
use super::operand::CacheOperand;
use super::plan::BlockTable;
use super::{HeadShape, KvCache, SLAB_TOKENS, TILE_SLABS, TILE_TOKENS};
use crate::format::{Bf16Widened, F16, FloatOperand};
use crate::memory::prefetch_all;
use crate::simd::{MAX_LANES, Simd, math, vectorized};

/// Entries are prefetched this many positions before they are copied, which covers the latency of memory.
const PREFETCH_DISTANCE: usize = 8;

/// Writes a padded `head` to its `bytes` of an entry. It may change `head`, and `spare` is at least as long.
pub(super) fn encode<S: Simd>(simd: S, format: CacheFormat, head: &mut [f32], spare: &mut [f32], bytes: &mut [u8]) {
    vectorized!(
        simd,
        match format {
            CacheFormat::Float(FloatFormat::F32) => bytes.copy_from_slice(cast_slice(head)),
            CacheFormat::Float(FloatFormat::F16) => F16::narrow(simd, head, cast_slice_mut(bytes)),
            CacheFormat::Float(FloatFormat::Bf16) => Bf16Widened::narrow(simd, head, cast_slice_mut(bytes)),
            CacheFormat::Int8 | CacheFormat::Int4 => {
                Codes::<8>::hadamard(simd, head);
                let (packed, grid_bytes) = bytes.split_at_mut(bytes.len() - size_of::<Grid>());
                let (codes, grid) = match format {
                    CacheFormat::Int8 => Codes::<8>::quantize(simd, head, spare),
                    _ => Codes::<4>::quantize(simd, head, spare),
                };
                grid_bytes.copy_from_slice(bytes_of(&[grid.scale, grid.minimum]));
                // With four bits, the second half of the channels lies in the high halves of the bytes.
                let (low, high) = codes.split_at(packed.len());
                packed.iter_mut().zip(low).for_each(|(byte, &code)| *byte = code as u8);
                packed.iter_mut().zip(high).for_each(|(byte, &code)| *byte = *byte & 0xF | (code as u8) << 4);
            }
        }
    );
}

/// Reads what [`encode`] has written into a padded `head`.
pub(super) fn decode<S: Simd>(simd: S, format: CacheFormat, bytes: &[u8], head: &mut [f32]) {
    vectorized!(
        simd,
        match format {
            CacheFormat::Float(FloatFormat::F32) => head.copy_from_slice(cast_slice(bytes)),
            CacheFormat::Float(FloatFormat::F16) => {
                for (values, halves) in head.chunks_exact_mut(S::LANES).zip(cast_slice(bytes).chunks_exact(S::LANES)) {
                    simd.store(simd.load_f16(halves), values);
                }
            }
            CacheFormat::Float(FloatFormat::Bf16) => {
                for (value, &bits) in head.iter_mut().zip(cast_slice::<_, u16>(bytes)) {
                    *value = f32::from_bits(u32::from(bits) << 16);
                }
            }
            CacheFormat::Int8 | CacheFormat::Int4 => {
                let (packed, grid) = bytes.split_at(bytes.len() - size_of::<Grid>());
                let [scale, minimum] = pod_read_unaligned::<[f16; 2]>(grid).map(f16::to_f32);
                let mask = if format == CacheFormat::Int8 { 0xFF } else { 0xF };
                let (low, high) = head.split_at_mut(packed.len());
                low.iter_mut().zip(packed).for_each(|(value, byte)| *value = minimum + f32::from(byte & mask) * scale);
                high.iter_mut().zip(packed).for_each(|(value, byte)| *value = minimum + f32::from(byte >> 4) * scale);
                Codes::<8>::hadamard(simd, head);
            }
        }
    );
}

/// Calls the generic function `$function::<$simd, W>`, where `W` is the operand in which a cache's tiles are gathered.
/// Only bf16 has a faster product than `f32`, so all other formats are widened.
macro_rules! with_gathered_operand {
    ($format:expr, $function:ident::<$simd:ident, _>($($argument:expr),*)) => {
        match $format {
            flowrig_quant::CacheFormat::Float(flowrig_quant::FloatFormat::Bf16) => {
                $function::<$simd, $simd::Bf16>($($argument),*)
            }
            _ => $function::<$simd, $crate::format::F32>($($argument),*),
        }
    };
}
pub(super) use with_gathered_operand;

/// A list of cached positions of one KV head.
pub(super) struct Entries<'a> {
    pub kv_head: usize,
    pub table: BlockTable<'a>,
    pub len: usize,
    /// Gives the position of the sequence for each index below `len`.
    pub position: &'a dyn Fn(usize) -> usize,
}

/// The sizes of a gathered tile, in channels.
#[derive(Clone, Copy)]
struct Sizes {
    /// The channels that a query is multiplied with, which in latent attention include the value.
    key: usize,
    value: usize,
    /// Where the value starts in a staged entry, and the length of one.
    first_value: usize,
    staged: usize,
}

impl Sizes {
    fn of(shape: HeadShape) -> Self {
        let value = shape.padded_value_size();
        let first_value = if shape.kind == HeadKind::Latent { shape.head_size } else { shape.padded_head_size() };
        // Keys are transposed in squares of words, and a word may hold two channels.
        let key = shape.query_size().next_multiple_of(2 * MAX_LANES);
        Self { key, value, first_value, staged: key.max((first_value + value).next_multiple_of(2 * MAX_LANES)) }
    }
}

/// Copies tiles out of the cache, into slabs of the operand `W`.
pub(super) struct Gatherer<'a, S, W> {
    simd: S,
    cache: &'a KvCache,
    layer: usize,
    sizes: Sizes,
    /// The entries of one slab, each as its key and then its value.
    staged: &'a mut [f32],
    keys: &'a mut [f32],
    values: &'a mut [f32],
    operand: PhantomData<W>,
}

impl<'a, S: Simd, W: FloatOperand> Gatherer<'a, S, W> {
    pub fn scratch_len(shape: HeadShape) -> usize {
        let Sizes { key, value, staged, .. } = Sizes::of(shape);
        (SLAB_TOKENS * staged + TILE_TOKENS * (key + value)) / W::GROUP
    }

    pub fn new(simd: S, cache: &'a KvCache, layer: usize, scratch: &'a mut [f32]) -> Self {
        let sizes = Sizes::of(cache.layout.shape(layer));
        let (staged, scratch) = scratch.split_at_mut(SLAB_TOKENS * sizes.staged / W::GROUP);
        let (keys, values) = scratch.split_at_mut(TILE_TOKENS * sizes.key / W::GROUP);
        // No entry reaches the padding at the end, which a NaN must not be left in.
        staged.fill(0.0);
        Self { simd, cache, layer, sizes, staged, keys, values, operand: PhantomData }
    }

    /// Returns the keys of each slab of the last tile. Slabs past its end hold anything.
    pub fn keys(&self) -> [&[W::Element]; TILE_SLABS] {
        slabs(self.keys, self.sizes.key)
    }

    pub fn values(&self) -> [&[W::Element]; TILE_SLABS] {
        slabs(self.values, self.sizes.value)
    }

    /// Gathers the entries at `indices`, which are at most one tile.
    pub fn gather(&mut self, entries: &Entries, indices: Range<usize>) {
        let simd = self.simd;
        for (slab, start) in indices.clone().step_by(SLAB_TOKENS).enumerate() {
            self.stage(entries, start..indices.end.min(start + SLAB_TOKENS));
            vectorized!(simd, self.transpose_keys(slab));
            vectorized!(simd, self.copy_values(slab));
        }
    }

    fn stage(&mut self, entries: &Entries, indices: Range<usize>) {
        let layout = &self.cache.layout;
        let memory = self.cache.memory.as_slice::<u8>();
        let entry =
            |index| &memory[layout.entry(self.layer, entries.kv_head, entries.table, (entries.position)(index))];
        let shape = layout.shape(self.layer);
        let key_bytes = shape.key_bytes(layout.format);
        let Sizes { value: value_len, first_value, .. } = self.sizes;
        let mut rows = self.staged.chunks_exact_mut(self.sizes.staged / W::GROUP);
        for (index, row) in indices.zip(&mut rows) {
            if index + PREFETCH_DISTANCE < entries.len {
                prefetch_all(entry(index + PREFETCH_DISTANCE));
            }
            let (key, value) = entry(index).split_at(key_bytes);
            if W::GROUP == 2 {
                let row: &mut [u8] = cast_slice_mut(row);
                row[..key.len()].copy_from_slice(key);
                row[first_value * size_of::<W::Element>()..][..value.len()].copy_from_slice(value);
            } else {
                decode(self.simd, layout.format, key, &mut row[..shape.padded_head_size()]);
                if value_len > 0 {
                    decode(self.simd, layout.format, value, &mut row[first_value..][..value_len]);
                }
            }
        }
        // A product may take a missing position together with the last one, and gives it a weight of zero.
        rows.next().into_iter().for_each(|row| row.fill(0.0));
    }

    #[inline(always)]
    fn transpose_keys(&mut self, slab: usize) {
        let simd = self.simd;
        let stride = self.sizes.staged / W::GROUP;
        let words = self.sizes.key / W::GROUP;
        let keys = &mut self.keys[slab * SLAB_TOKENS * words..][..SLAB_TOKENS * words];
        for (square, keys) in keys.chunks_exact_mut(SLAB_TOKENS * S::LANES).enumerate() {
            for token in (0..SLAB_TOKENS).step_by(S::LANES) {
                let mut vectors = [simd.zero(); MAX_LANES];
                for row in 0..S::LANES {
                    vectors[row] = simd.load(&self.staged[(token + row) * stride + square * S::LANES..]);
                }
                math::transpose(simd, &mut vectors);
                for word in 0..S::LANES {
                    simd.store(vectors[word], &mut keys[word * SLAB_TOKENS + token..]);
                }
            }
        }
    }

    #[inline(always)]
    fn copy_values(&mut self, slab: usize) {
        let Sizes { value: len, first_value, staged: stride, .. } = self.sizes;
        let steps = SLAB_TOKENS / W::GROUP;
        for step in 0..steps {
            let words = &mut self.values[(slab * steps + step) * len..][..len];
            let first = step * W::GROUP * stride + first_value;
            if W::GROUP == 1 {
                words.copy_from_slice(&self.staged[first..][..len]);
            } else {
                let halves: &[u16] = cast_slice(self.staged);
                let pairs = halves[first..][..len].iter().zip(&halves[first + stride..][..len]);
                for (word, (&even, &odd)) in words.iter_mut().zip(pairs) {
                    *word = f32::from_bits(u32::from(even) | u32::from(odd) << 16);
                }
            }
        }
    }
}

fn slabs<Element: bytemuck::Pod>(words: &[f32], channels: usize) -> [&[Element]; TILE_SLABS] {
    std::array::from_fn(|slab| &cast_slice(words)[slab * SLAB_TOKENS * channels..][..SLAB_TOKENS * channels])
}
