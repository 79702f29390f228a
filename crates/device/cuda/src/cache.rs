//! The two kinds of cache in the GPU's memory: paged blocks of keys and values, and slots of states in `f32`.
//!
//! Any block can serve any block table, so each table has its own layout of the same bytes: its caches in order, each
//! with its KV heads in order, and each of those with its *slabs* of 16 positions. `kernels/cache.cuh` has the
//! layout of a slab.

use std::io;

use bytemuck::{Pod, Zeroable};
use flowrig_device::{CacheSettings, CacheSize};
use flowrig_program::{PagedCache, PagedCacheId, Program};
use flowrig_quant::{CacheFormat, FloatFormat};
use flowrig_step::CacheEntry;

use crate::driver::{Address, Buffer};
use crate::stream::Stream;

/// The number of positions in a slab.
const SLAB: usize = 16;

/// One paged cache, as kernels take it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PagedView {
    /// The cache starts here in the first block.
    first_block: Address,
    block_bytes: u32,
    block_slabs: u32,
}

pub(crate) struct Caches {
    pub format: CacheFormat,
    pub size: CacheSize,
    pub block_size: usize,
    blocks: Buffer,
    /// Each of the program's paged caches starts so many bytes into a block.
    offsets: Vec<usize>,
    states: Buffer,
}

/// Returns the format that keys and values are kept in. Tensor cores take no `f32`, so f16 stands in for it.
pub(crate) fn stored_format(format: CacheFormat) -> CacheFormat {
    if format == FloatFormat::F32.into() { FloatFormat::F16.into() } else { format }
}

impl Caches {
    /// Allocates the largest caches that fit within `settings`.
    pub fn allocate(stream: &Stream, program: &Program, settings: CacheSettings) -> io::Result<Self> {
        let block_size = settings.block_size;
        if block_size == 0 || !block_size.is_multiple_of(SLAB) {
            let message = format!("the CUDA device needs a block size that {SLAB} divides, which {block_size} is not");
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        let format = stored_format(settings.format);
        let mut table_bytes = vec![0; program.windows.len()];
        let place = |&PagedCache { table, kv_heads, key_head_size, value_head_size }: &PagedCache| {
            let offset = table_bytes[table];
            let head_bytes = format.head_bytes(key_head_size) + format.head_bytes(value_head_size);
            table_bytes[table] += block_size * kv_heads * head_bytes;
            offset
        };
        let offsets = program.paged_caches.iter().map(place).collect();
        let size = settings.divide(program, table_bytes.into_iter().max().unwrap_or(0));
        if u32::try_from(size.block_bytes).is_err() {
            let message = format!("blocks of {block_size} positions take 4 GiB or more, which the CUDA device refuses");
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        Ok(Self {
            blocks: Buffer::zeroed(&stream.context, size.blocks * size.block_bytes)?,
            states: Buffer::zeroed(&stream.context, size.states * size.state_bytes)?,
            format,
            size,
            block_size,
            offsets,
        })
    }

    /// Returns the address and the size of an entry.
    pub fn locate(&self, entry: CacheEntry) -> (Address, usize) {
        let (pool, index) = match entry {
            CacheEntry::Block(block) => (&self.blocks, block as usize),
            CacheEntry::State(slot) => (&self.states, slot as usize),
        };
        // A stage of a pipeline may lack a kind of cache that the model has. Its entries are then empty.
        let bytes = self.size.bytes_of(entry);
        assert!((index + 1) * bytes <= pool.bytes);
        (pool.address + (index * bytes) as Address, bytes)
    }

    pub fn paged(&self, cache: PagedCacheId) -> PagedView {
        PagedView {
            first_block: self.blocks.address + self.offsets[cache] as Address,
            block_bytes: self.size.block_bytes as u32,
            block_slabs: (self.block_size / SLAB) as u32,
        }
    }

    /// Returns the address of the first state slot. Slots are `size.state_bytes` apart.
    pub fn states(&self) -> Address {
        self.states.address
    }
}
