//! The two kinds of cache in the GPU's memory: paged blocks of keys and values in f16, and slots of states in f32.
//!
//! A pool may be larger than the largest buffer that a kernel can bind, so it is spread over *banks*. A bank is a
//! buffer that holds the same part of every block, or of every slot. When a block or a state is copied to the host, its
//! parts are joined in the order of the banks.

use std::io;
use std::ops::Range;

use flowrig_device::{CacheSettings, CacheSize};
use flowrig_program::{PagedCache, Program};
use flowrig_step::{CacheEntry, Span};

use crate::block_layout::{BlockLayout, head_bytes};
use crate::geometry::SLAB;
use crate::stream::Stream;

/// This much memory is left free for the driver, and for the buffers that results come back in.
pub(crate) const SPARE_BYTES: usize = 512 << 20;

pub(crate) struct Bank {
    pub buffer: wgpu::Buffer,
    /// The size of the part that each block or slot has here.
    pub part_bytes: usize,
}

/// Some KV heads of one cache that follow each other in one bank, so that one launch of a kernel reaches them all.
pub(crate) struct HeadRun {
    pub heads: Range<usize>,
    pub bank: usize,
    /// The offset in bytes of the first head within a block's part.
    pub offset: usize,
}

pub(crate) struct Caches {
    pub size: CacheSize,
    pub block_size: usize,
    pub block_banks: Vec<Bank>,
    /// These lists say where the heads of each of the program's paged caches are.
    pub head_runs: Vec<Vec<HeadRun>>,
    /// There is one bank for each of the program's state caches.
    pub state_banks: Vec<Bank>,
    /// Whether one block table may keep keys in the bytes where another keeps values.
    tables_differ: bool,
}

impl Caches {
    /// Allocates the largest caches that fit within `settings`. Drivers do not say how much memory is free, so after
    /// each failure this asks for an eighth less. It ignores the settings' format.
    pub fn allocate(stream: &mut Stream, program: &Program, mut settings: CacheSettings) -> io::Result<Self> {
        assert!(settings.block_size.is_multiple_of(SLAB));
        let layout = BlockLayout::new(&program.paged_caches, settings.block_size);
        let binding = stream.connection.max_buffer_bytes;
        loop {
            let mut size = settings.divide(program, layout.block_bytes());
            size.blocks = layout.segments.iter().map(|segment| binding / segment.bytes).fold(size.blocks, usize::min);
            size.states = program.state_caches.iter().map(|own| binding / (4 * own.len)).fold(size.states, usize::min);
            match Self::try_allocate(stream, program, &layout, settings.block_size, size) {
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory && size.bytes() > size.block_bytes => {
                    settings.max_bytes = size.bytes() * 7 / 8;
                    stream.synchronize()?;
                }
                caches => return caches,
            }
        }
    }

    fn try_allocate(
        stream: &mut Stream,
        program: &Program,
        layout: &BlockLayout,
        block_size: usize,
        size: CacheSize,
    ) -> io::Result<Self> {
        let connection = &stream.connection;
        // A new bank starts wherever that cuts no cache, and otherwise only when a binding is full.
        let mut parts: Vec<usize> = Vec::new();
        let mut segment_places = Vec::new();
        for segment in &layout.segments {
            let fits = |part: &usize| (part + segment.bytes) * size.blocks <= connection.max_buffer_bytes;
            let start = parts.pop_if(|part| segment.continues_cache && fits(part)).unwrap_or(0);
            segment_places.push((parts.len(), start));
            parts.push(start + segment.bytes);
        }
        let runs_of = |(cache, places): (&PagedCache, &Vec<(usize, usize)>)| {
            let mut runs: Vec<HeadRun> = Vec::new();
            for (head, &(segment, within)) in places.iter().enumerate() {
                let (bank, start) = segment_places[segment];
                let end_of = |run: &HeadRun| (run.bank, run.offset + run.heads.len() * head_bytes(cache, block_size));
                match runs.last_mut().filter(|run| end_of(run) == (bank, start + within)) {
                    Some(run) => run.heads.end += 1,
                    None => runs.push(HeadRun { heads: head..head + 1, bank, offset: start + within }),
                }
            }
            runs
        };
        let head_sizes = program.paged_caches.iter().map(|cache| (cache.key_head_size, cache.value_head_size));

        // Only a cache takes what memory is left, so a program without one need not hold any back.
        let spare_bytes = if size.bytes() == 0 { 0 } else { SPARE_BYTES };
        let spare = connection.buffer(connection.max_buffer_bytes.min(spare_bytes))?;
        let bank =
            |entries: usize, part_bytes| Ok(Bank { buffer: connection.buffer(entries * part_bytes)?, part_bytes });
        let caches = Self {
            size,
            block_size,
            block_banks: parts.into_iter().map(|bytes| bank(size.blocks, bytes)).collect::<io::Result<_>>()?,
            head_runs: program.paged_caches.iter().zip(&layout.places).map(runs_of).collect(),
            state_banks: program
                .state_caches
                .iter()
                .map(|own| bank(size.states, 4 * own.len))
                .collect::<io::Result<_>>()?,
            tables_differ: program.windows.len() > 1 && head_sizes.clone().min() != head_sizes.max(),
        };
        drop(spare);
        // wgpu would otherwise fill them with zeros during the first step.
        for Bank { buffer, .. } in caches.block_banks.iter().chain(&caches.state_banks) {
            stream.clear(buffer, 0..buffer.size() as usize);
        }
        stream.synchronize().map(|()| caches)
    }

    /// Returns each buffer that holds a part of `entry`, with the range of that part in words.
    pub fn parts(&self, entry: CacheEntry) -> impl Iterator<Item = (&wgpu::Buffer, Range<usize>)> {
        let (banks, index, count) = match entry {
            CacheEntry::Block(block) => (&self.block_banks, block as usize, self.size.blocks),
            CacheEntry::State(slot) => (&self.state_banks, slot as usize, self.size.states),
        };
        // A stage of a pipeline may lack a kind of cache that the model has.
        assert!(banks.is_empty() || index < count);
        banks.iter().map(move |bank| (&bank.buffer, index * bank.part_bytes / 4..(index + 1) * bank.part_bytes / 4))
    }

    /// Zeroes the blocks that `spans` begin, if block tables differ in layout. Attention multiplies the values of
    /// masked positions by zero, so leftover values must be finite. Stored values always are, but a key may be NaN, and
    /// one table's old keys may lie where another table reads values.
    pub fn clear_new_blocks(&self, stream: &mut Stream, spans: &[Span]) {
        for span in spans.iter().filter(|_| self.tables_differ) {
            let begun = span.start.div_ceil(self.block_size)..span.positions().end.div_ceil(self.block_size);
            let blocks =
                span.tables.iter().flat_map(|table| begun.clone().map(|index| table.blocks[index - table.first]));
            for (buffer, words) in blocks.flat_map(|block| self.parts(CacheEntry::Block(block))) {
                stream.clear(buffer, 4 * words.start..4 * words.end);
            }
        }
    }
}
