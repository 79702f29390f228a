//! Int8 and bf16 linear layers on AMX.
//!
//! A tile load needs sixteen rows at one stride. Consecutive rows are read where they were encoded. Others, such as an
//! expert's, are first *staged*: copied to memory of the thread's own, where they stay for its next panels.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use super::MicroKernel;
use crate::amx::{Amx, BLOCK_WORDS, Factors, InputTile, MAX_ROWS, PREFETCH_BYTES, RowSums, TILE_ROWS, Vectors};
use crate::linear::encode::Inputs;
use crate::linear::finish::{self, Output};
use crate::linear::panel;
use crate::linear::product::{Tile, TileRow};
use crate::memory::Scratch;
use crate::simd::Simd;
use crate::unit::UnitFormat;

/// Up to this many int8 rows go to VNNI, which needs no staging and keeps up with memory. Integer sums are the same on
/// both. Those of bf16 are not, so even a single bf16 row goes to AMX.
const MAX_VECTOR_ROWS: usize = 4;
/// A thread stages about this many bytes at most, which is half of the L2 cache.
const MAX_STAGED_BYTES: usize = 1 << 20;
const TILE_WORDS: usize = TILE_ROWS * BLOCK_WORDS;

/// Numbers the products, so that a thread can tell whether its staged rows are still those of the input.
static PRODUCTS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static MEMORY: RefCell<(Staged, Vec<RowSums>)> = RefCell::default();
}

/// Rows in the order of their tile loads, each of which is one contiguous KiB.
#[derive(Default)]
struct Staged {
    product: u64,
    rows: Vec<u32>,
    words: Scratch,
}

/// Input rows in whole tiles. The rows that fill the last tile hold anything, and nobody reads their sums.
struct InputTiles<'a> {
    first: InputTile<'a>,
    tile_stride: usize,
}

impl<'a> InputTiles<'a> {
    fn get(&self, index: usize) -> InputTile<'a> {
        InputTile { words: &self.first.words[index * self.tile_stride..], ..self.first }
    }

    /// Returns the rows where they lie, if they are consecutive and enough others follow to fill the last tile.
    fn in_place(inputs: &Inputs<'a>, rows: &[TileRow], row_words: usize) -> Option<Self> {
        let [words] = inputs.rows(rows);
        let row_stride = inputs.stride();
        let is_consecutive = (rows[0].input..).zip(rows).all(|(input, row)| row.input == input);
        let has_room = (rows.len().next_multiple_of(TILE_ROWS) - 1) * row_stride + row_words <= words.len();
        let first = InputTile { words, row_stride, block_stride: BLOCK_WORDS };
        (is_consecutive && has_room).then_some(Self { first, tile_stride: TILE_ROWS * row_stride })
    }
}

impl Staged {
    fn tiles(&mut self, product: u64, inputs: &Inputs, rows: &[TileRow], row_words: usize) -> InputTiles<'_> {
        let tile_stride = TILE_ROWS * row_words;
        let words = self.words.floats(rows.len().div_ceil(TILE_ROWS) * tile_stride);
        let indices = rows.iter().map(|row| row.input);
        if self.product != product || !self.rows.iter().copied().eq(indices.clone()) {
            self.product = product;
            self.rows.clear();
            self.rows.extend(indices);
            for row in 0..rows.len() {
                let [source] = inputs.rows(&rows[row..]);
                let tiles = words[row / TILE_ROWS * tile_stride..].chunks_exact_mut(TILE_WORDS);
                for (tile, block) in tiles.zip(source[..row_words].as_chunks::<BLOCK_WORDS>().0) {
                    tile.as_chunks_mut().0[row % TILE_ROWS] = *block;
                }
            }
        }
        InputTiles { first: InputTile { words, row_stride: BLOCK_WORDS, block_stride: TILE_WORDS }, tile_stride }
    }
}

impl MicroKernel for Amx {
    const TILE_ROWS: usize = MAX_ROWS;

    fn multiplier(self, format: UnitFormat, inputs: &Inputs, output: &Output) -> impl Fn(&Tile) + Sync {
        let product = PRODUCTS.fetch_add(1, Ordering::Relaxed);
        move |whole| {
            if format == UnitFormat::Int8 && (1..=MAX_VECTOR_ROWS).contains(&whole.rows.len()) {
                return panel::run::<_, <Vectors as Simd>::Int8>(self.vectors, inputs, whole, output);
            }
            let row_words = whole.linear.panel_bytes / size_of::<RowSums>();
            self.configure();
            MEMORY.with_borrow_mut(|(staged, sums)| {
                sums.resize(MAX_ROWS, [self.vectors.zero(); _]);
                for part in whole.chunks((MAX_STAGED_BYTES / (4 * row_words)).max(1).next_multiple_of(MAX_ROWS)) {
                    let tiles = InputTiles::in_place(inputs, part.rows, row_words)
                        .unwrap_or_else(|| staged.tiles(product, inputs, part.rows, row_words));
                    for (index, tile) in part.chunks(MAX_ROWS).enumerate() {
                        let panel = tile.linear.panel(tile.panel);
                        let lower = (tile.rows.len() > TILE_ROWS).then(|| tiles.get(2 * index + 1));
                        let factors = Factors { format, upper: tiles.get(2 * index), lower, panel };
                        finish::fetch::<Vectors>(&tile, output);
                        self.multiply(factors, sums, tile.fetcher(panel.len() / PREFETCH_BYTES, PREFETCH_BYTES));
                        finish::run(self.vectors, &sums[..tile.rows.len()], inputs, &tile, output);
                    }
                }
            });
        }
    }
}
