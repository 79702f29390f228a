//! The two kinds of cache in the host's memory. Their pages become resident only as they are first used.

use std::io;

use flowrig_device::{CacheSettings, CacheSize};
use flowrig_kernels::{HeadKind, HeadShape, Kernels, KvCache, KvLayout, MAX_HEAD_SIZE, Matrix};
use flowrig_program::{Attend, Operation, PagedCache, Program};
use flowrig_step::CacheEntry;

pub(crate) struct Caches {
    pub size: CacheSize,
    pub block_size: usize,
    pub paged: KvCache,
    /// Each state slot is one row of this matrix.
    pub states: Matrix,
}

fn kind_of(attend: &Attend) -> HeadKind {
    match attend {
        Attend { is_latent: true, .. } => HeadKind::Latent,
        Attend { selection: Some(_), .. } => HeadKind::Sparse,
        _ => HeadKind::Dense,
    }
}

impl Caches {
    /// Lays out a block. This comes before any weight is loaded, so that heads which the kernels cannot take are
    /// refused early.
    pub fn layout(program: &Program, settings: &CacheSettings) -> io::Result<KvLayout> {
        let mut shapes = Vec::new();
        for (cache, &PagedCache { table, kv_heads, key_head_size, value_head_size }) in
            program.paged_caches.iter().enumerate()
        {
            let reader = program.device_operations().find_map(|operation| match operation {
                Operation::Attend(attend) if attend.cache == cache => Some((attend.heads, kind_of(attend))),
                Operation::Index(index) if index.cache == cache => Some((index.heads, HeadKind::Sparse)),
                _ => None,
            });
            let (heads, kind) = reader.expect("some operation reads each paged cache");
            let size = key_head_size.max(value_head_size);
            if size > MAX_HEAD_SIZE {
                return Err(io::Error::other(format!(
                    "`head_dim` is {size}; use a model with at most {MAX_HEAD_SIZE}"
                )));
            }
            shapes.push((HeadShape { heads, kv_heads, head_size: key_head_size, value_head_size, kind }, table));
        }
        Ok(KvLayout::new(settings.format, settings.block_size, shapes))
    }

    pub fn allocate(
        kernels: &mut Kernels,
        program: &Program,
        layout: KvLayout,
        settings: &CacheSettings,
    ) -> io::Result<Self> {
        let size = settings.divide(program, layout.block_bytes());
        Ok(Self {
            size,
            block_size: settings.block_size,
            paged: kernels.kv_cache(layout, size.blocks)?,
            states: kernels.matrix(size.states, program.state_len())?,
        })
    }

    pub fn read(&self, entries: &[CacheEntry]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &entry in entries {
            match entry {
                CacheEntry::Block(block) => self.paged.read_block(block as usize, &mut bytes),
                // A stage of a pipeline may have no recurrent layer, although the model has some.
                CacheEntry::State(_) if self.size.state_bytes == 0 => {}
                CacheEntry::State(slot) => {
                    bytes.extend_from_slice(bytemuck::cast_slice(self.states.row(slot as usize)))
                }
            }
        }
        bytes
    }

    pub fn write(&mut self, entry: CacheEntry, bytes: &[u8]) {
        match entry {
            CacheEntry::Block(block) => self.paged.write_block(block as usize, bytes),
            CacheEntry::State(_) if self.size.state_bytes == 0 => {}
            CacheEntry::State(slot) => {
                bytemuck::cast_slice_mut(self.states.row_mut(slot as usize)).copy_from_slice(bytes)
            }
        }
    }
}
