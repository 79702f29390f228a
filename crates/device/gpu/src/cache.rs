//! The paged KV cache, in f16.
//!
//! Any block can serve any block table, so the n-th layers of all tables share their buffers. Where a layer's blocks
//! exceed one binding, its KV heads are dealt to several.

use std::io;
use std::ops::Range;

use flowrig_model::{Attention, CacheSettings};
use flowrig_scheduler::BlockId;

use crate::Gpu;
use crate::attention::Heads;
use crate::kernel::Kernel;

/// The positions whose keys, and then values, lie together for one KV head.
pub(crate) const SLAB: usize = 16;
/// Left free for the driver, and for the buffers that results come back in.
pub(crate) const SPARE_BYTES: usize = 512 << 20;

/// Some KV heads of the layers that share it. Within a block, they lie one after the other.
pub(crate) struct Bank {
    pub heads: Range<usize>,
    pub block_bytes: usize,
    pub buffer: wgpu::Buffer,
}

pub(crate) struct Layer {
    pub shape: Heads,
    /// An index into the cache's `banks`.
    pub slot: usize,
    pub sinks: Option<wgpu::Buffer>,
}

pub struct Cache {
    pub(crate) layers: Vec<Layer>,
    pub(crate) banks: Vec<Vec<Bank>>,
    pub(crate) blocks: usize,
    pub(crate) block_size: usize,
}

impl Cache {
    /// Each buffer, and the words of it that belong to `block`. Together they are the same however the heads are dealt.
    pub(crate) fn parts(&self, block: BlockId) -> impl Iterator<Item = (&wgpu::Buffer, Range<usize>)> {
        assert!((block as usize) < self.blocks);
        self.banks.iter().flatten().map(move |Bank { block_bytes, buffer, .. }| {
            (buffer, block as usize * block_bytes / 4..(block as usize + 1) * block_bytes / 4)
        })
    }
}

impl Gpu {
    /// Drivers do not say how much memory is free, so this asks for less until it gets it.
    pub(crate) fn kv_cache(
        &mut self,
        all: &[&Attention<Self>],
        settings: CacheSettings,
    ) -> io::Result<(Cache, usize, usize)> {
        let (block_size, mut layers, mut slot_heads) = (settings.block_size, Vec::new(), Vec::<usize>::new());
        assert!(block_size.is_multiple_of(SLAB));
        for (index, attention) in all.iter().enumerate() {
            let (shape, slot) = (
                Heads::of(&attention.spec),
                all[..index].iter().filter(|other| other.table == attention.table).count(),
            );
            [Kernel::Prepare(shape), Kernel::Fold(shape), Kernel::Merge(shape)]
                .into_iter()
                .for_each(|kernel| self.stream.prepare(kernel));
            slot_heads.resize(slot_heads.len().max(slot + 1), 0);
            slot_heads[slot] = slot_heads[slot].max(shape.kv_heads);
            let sinks = attention.sinks.as_ref().map(|sinks| self.stream.buffer_of(sinks)).transpose()?;
            layers.push(Layer { shape, slot, sinks });
        }
        let head_bytes = block_size * layers.iter().map(|layer| layer.shape.cache_bytes_per_head()).max().unwrap_or(1);
        let (block_bytes, bindable) =
            (head_bytes * slot_heads.iter().sum::<usize>(), self.stream.max_buffer_bytes / head_bytes);
        let mut blocks = (settings.max_bytes / block_bytes).min(settings.max_blocks).min(bindable);
        loop {
            let heads_per_bank = bindable / blocks.max(1);
            let bank = |heads: Range<usize>| {
                let block_bytes = heads.len() * head_bytes;
                Ok(Bank { buffer: self.stream.buffer(blocks * block_bytes)?, heads, block_bytes })
            };
            let slot = |&heads: &usize| {
                (0..heads)
                    .step_by(heads_per_bank.max(1))
                    .map(|first| bank(first..heads.min(first + heads_per_bank)))
                    .collect()
            };
            let spare = self.stream.buffer(self.stream.max_buffer_bytes.min(SPARE_BYTES));
            match spare.and_then(|_held| slot_heads.iter().map(slot).collect::<io::Result<Vec<Vec<_>>>>()) {
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory && blocks > 1 => blocks = blocks * 7 / 8,
                banks => {
                    let banks = banks?;
                    // Otherwise the first step would do it.
                    banks.iter().flatten().for_each(|bank| self.stream.clear(&bank.buffer));
                    return self
                        .stream
                        .read(&[])
                        .map(|_| (Cache { layers, banks, blocks, block_size }, blocks, block_bytes));
                }
            }
            self.stream.read(&[])?;
        }
    }
}
