//! Linear layers on AMX.
//!
//! A tile load needs sixteen rows at one stride. Consecutive rows are read where they were encoded. Others, such as an
//! expert's, are first *staged*: copied to memory of the thread's own, where they stay for its next panels.

use std::cell::RefCell;

use super::{MicroKernel, RowCounts, UnitProduct};
use crate::amx::{Amx, BLOCK_STEPS, Factors, InputTile, InputTiles, MAX_ROWS, RowSums, TILE_ROWS, Vectors};
use crate::linear::encode::Inputs;
use crate::linear::finish;
use crate::linear::groups::{self, Groups};
use crate::linear::product::{Tile, TileRow};
use crate::matrix::padded;
use crate::memory::Scratch;
use crate::simd::Simd;

/// A thread stages about this many bytes at most, which is half of the L2 cache.
const MAX_STAGED_BYTES: usize = 1 << 20;
const TILE_WORDS: usize = TILE_ROWS * BLOCK_STEPS;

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

/// Returns the rows where they lie, if they are consecutive and enough others follow to fill the last tile.
fn in_place<'a>(inputs: &Inputs<'a>, rows: &[TileRow], row_words: usize) -> Option<InputTiles<'a>> {
    let [words] = inputs.rows(rows);
    let row_stride = inputs.stride();
    let is_consecutive = (rows[0].input..).zip(rows).all(|(input, row)| row.input == input);
    let has_room = (rows.len().next_multiple_of(TILE_ROWS) - 1) * row_stride + row_words <= words.len();
    let first = InputTile { words, row_stride, block_stride: BLOCK_STEPS };
    (is_consecutive && has_room).then_some(InputTiles { first, tile_stride: TILE_ROWS * row_stride })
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
                for (tile, block) in tiles.zip(source[..row_words].as_chunks::<BLOCK_STEPS>().0) {
                    tile.as_chunks_mut().0[row % TILE_ROWS] = *block;
                }
            }
        }
        InputTiles { first: InputTile { words, row_stride: BLOCK_STEPS, block_stride: TILE_WORDS }, tile_stride }
    }
}

/// Calls `work` on at most `max_rows` of `whole` at a time, with the first `row_words` of those rows as tiles, and with
/// room for the sums of two tiles. `max_rows` is a multiple of a tile's rows.
fn with_tiles(
    amx: Amx,
    &UnitProduct { inputs, number, .. }: &UnitProduct,
    whole: &Tile,
    row_words: usize,
    max_rows: usize,
    mut work: impl FnMut(&Tile, InputTiles, &mut [RowSums]),
) {
    MEMORY.with_borrow_mut(|(staged, sums)| {
        sums.resize(MAX_ROWS, [amx.vectors.zero(); _]);
        for part in whole.chunks(MAX_STAGED_BYTES.div_ceil(4 * row_words).next_multiple_of(max_rows)) {
            let tiles = in_place(inputs, part.rows, row_words)
                .unwrap_or_else(|| staged.tiles(number, inputs, part.rows, row_words));
            for (index, tile) in part.chunks(max_rows).enumerate() {
                work(&tile, InputTiles { first: tiles.get(index * max_rows / TILE_ROWS), ..tiles }, sums);
            }
        }
    });
}

impl MicroKernel for Amx {
    // With four int8 rows, VNNI still keeps up with memory. Groups pay for storing a whole tile of sums each time.
    const ROWS: RowCounts = RowCounts { tile: MAX_ROWS, min_for_int8: 5, min_for_groups: 9 };

    fn multiply(self, product: &UnitProduct, whole: &Tile) {
        let &UnitProduct { format, inputs, output, .. } = product;
        let panel = whole.linear.panel(whole.panel);
        self.configure(BLOCK_STEPS);
        with_tiles(self, product, whole, panel.len() / size_of::<RowSums>(), MAX_ROWS, |tile, tiles, sums| {
            let lower = (tile.rows.len() > TILE_ROWS).then(|| tiles.get(1));
            finish::fetch::<Vectors>(tile, output);
            self.sum(&Factors { format, upper: tiles.first, lower, panel, ahead: tile.ahead }, sums);
            finish::run(self.vectors, &sums[..tile.rows.len()], inputs, tile, output);
        });
    }

    fn multiply_groups(self, product: &UnitProduct, groups: &Groups, group_steps: usize, whole: &Tile) {
        // A load asks for a whole block's room, even for a short group at the row's end, where its statistics lie.
        let row_words = padded(whole.linear.inputs) / 4 + BLOCK_STEPS;
        let max_rows = groups::MAX_ROWS / TILE_ROWS * TILE_ROWS;
        self.configure(group_steps);
        with_tiles(self, product, whole, row_words, max_rows, |tile, tiles, integers| {
            groups::amx::run(self, groups, (product.inputs, tiles), tile, integers, product.output);
        });
    }
}
