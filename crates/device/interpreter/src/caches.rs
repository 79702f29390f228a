//! The paged caches and the state slots. Both hold `f32`, and keys and values are rounded on their way in.

use std::ops::Range;

use flowrig_device::{CacheSettings, CacheSize};
use flowrig_program::{PagedCache, PagedCacheId, Program};
use flowrig_quant::CacheFormat;
use flowrig_quant::cache::Head;
use flowrig_step::{CacheEntry, Span};

use crate::matrix::Matrix;

pub(crate) struct Caches {
    pub size: CacheSize,
    format: CacheFormat,
    block_size: usize,
    /// The block table of each paged cache, and the columns that it has within a position.
    places: Vec<(usize, Range<usize>)>,
    /// This has a row for each position of each block, which all the caches of the block's table share.
    positions: Matrix,
    /// This has a row for each state slot.
    pub states: Matrix,
}

impl Caches {
    /// Fills the caches with NaN, so that reading what no span has written shows.
    pub fn new(program: &Program, settings: &CacheSettings) -> Self {
        let mut table_widths = vec![0; program.windows.len()];
        let place = |cache: &PagedCache| {
            let start = table_widths[cache.table];
            table_widths[cache.table] += cache.values_per_token();
            (cache.table, start..table_widths[cache.table])
        };
        let places = program.paged_caches.iter().map(place).collect();
        let width = table_widths.into_iter().max().unwrap_or(0);
        let size = settings.divide(program, settings.block_size * width * size_of::<f32>());
        Self {
            size,
            format: settings.format,
            block_size: settings.block_size,
            places,
            positions: Matrix::filled(size.blocks * settings.block_size, width, f32::NAN),
            states: Matrix::filled(size.states, program.state_len(), f32::NAN),
        }
    }

    /// Returns one head of a key or a value after a round trip through the cache's format.
    pub fn round(&self, head: &[f32]) -> Vec<f32> {
        let bits = match self.format {
            CacheFormat::Float(format) => return head.iter().map(|&value| format.round(value)).collect(),
            CacheFormat::Int8 => 8,
            CacheFormat::Int4 => 4,
        };
        Head::encode(head, bits).decode()[..head.len()].to_vec()
    }

    /// Returns the keys and then the values that a cache has for one position of the span's sequence.
    pub fn position(&self, cache: PagedCacheId, span: &Span, position: usize) -> &[f32] {
        let (row, columns) = self.locate(cache, span, position);
        &self.positions.row(row)[columns]
    }

    pub fn position_mut(&mut self, cache: PagedCacheId, span: &Span, position: usize) -> &mut [f32] {
        let (row, columns) = self.locate(cache, span, position);
        &mut self.positions.row_mut(row)[columns]
    }

    fn locate(&self, cache: PagedCacheId, span: &Span, position: usize) -> (usize, Range<usize>) {
        let (table, columns) = self.places[cache].clone();
        let table = &span.tables[table];
        let block = table.blocks[position / self.block_size - table.first] as usize;
        (block * self.block_size + position % self.block_size, columns)
    }

    pub fn entry(&mut self, entry: CacheEntry) -> &mut [f32] {
        match entry {
            CacheEntry::Block(block) => {
                let first = block as usize * self.block_size;
                self.positions.rows_mut(first..first + self.block_size)
            }
            CacheEntry::State(slot) => self.states.row_mut(slot as usize),
        }
    }
}
