//! A software model of AMX's instructions, on which tests run the kernels. Release builds leave it out.
//!
//! It follows the pseudocode in Intel's Software Developer's Manual, for tiles of any shape. Each thread has its own
//! registers, which start without a configuration. Where the CPU would fault, the model panics with the fault's name.

use std::cell::RefCell;

use bytemuck::{bytes_of, bytes_of_mut, cast};

use super::{Config, Instructions, ROW_BYTES, TILE_ROWS, TILES, Vectors};
use crate::simd::{Simd, vectorized};

const ROW_WORDS: usize = ROW_BYTES / 4;

type Row = [u32; ROW_WORDS];
type Tile = [Row; TILE_ROWS];

#[derive(Default)]
struct Registers {
    config: Config,
    tiles: [Tile; TILES],
}

thread_local! {
    static REGISTERS: RefCell<Registers> = RefCell::default();
}

/// It holds the vector token only so that its own loops are compiled with vectors, which keeps the tests short.
#[derive(Clone, Copy, Debug)]
pub(super) struct Model(pub Vectors);

impl Registers {
    fn load_config(&mut self, config: &Config) {
        assert!(config.palette <= 1, "#GP: there is no palette {}", config.palette);
        if config.palette == 0 {
            *self = Self::default();
            return;
        }
        assert!(config.reserved == [0; 14], "#GP: a reserved byte is set");
        for (tile, (&rows, &row_bytes)) in config.rows.iter().zip(&config.row_bytes).enumerate() {
            assert!(tile < TILES || (rows, row_bytes) == (0, 0), "#GP: there is no tile {tile}");
            assert!(rows as usize <= TILE_ROWS && row_bytes as usize <= ROW_BYTES, "#GP: tile {tile} is too large");
            assert!((rows == 0) == (row_bytes == 0), "#GP: tile {tile} has only one dimension");
        }
        *self = Self { config: *config, ..Self::default() };
    }

    /// Returns the rows of a tile, and the words in each.
    fn shape(&self, tile: usize) -> (usize, usize) {
        assert!(self.config.palette != 0, "#UD: the tiles are not configured");
        assert!(tile < TILES && self.config.rows[tile] != 0, "#UD: tile {tile} is not valid");
        assert!(self.config.row_bytes[tile].is_multiple_of(4), "#UD: the rows of tile {tile} are not whole words");
        (self.config.rows[tile].into(), usize::from(self.config.row_bytes[tile]) / 4)
    }

    /// Returns the rows that a load or store has yet to move, and the bytes in each.
    fn start_moving(&mut self, tile: usize) -> (std::ops::Range<usize>, usize) {
        let (rows, words) = self.shape(tile);
        let start = std::mem::take(&mut self.config.start_row).into();
        assert!(start < rows, "#UD: tile {tile} has no row {start}");
        (start..rows, 4 * words)
    }

    fn zero(&mut self, tile: usize) {
        self.shape(tile);
        self.tiles[tile] = Tile::default();
        self.config.start_row = 0;
    }

    fn load(&mut self, tile: usize, bytes: &[u8], stride: usize) {
        let (rows, len) = self.start_moving(tile);
        self.tiles[tile][rows.start..].fill(Row::default());
        for row in rows {
            bytes_of_mut(&mut self.tiles[tile][row])[..len].copy_from_slice(&bytes[row * stride..][..len]);
        }
    }

    fn store(&mut self, tile: usize, bytes: &mut [u8], stride: usize) {
        let (rows, len) = self.start_moving(tile);
        for row in rows {
            bytes[row * stride..][..len].copy_from_slice(&bytes_of(&self.tiles[tile][row])[..len]);
        }
    }

    /// Checks the shapes of a product, and has `add_row` add each input row's products to its sums.
    fn dot(&mut self, [sums, inputs, weights]: [usize; 3], add_row: impl Fn(&mut Row, &[u32], &[Row])) {
        assert!(sums != inputs && sums != weights && inputs != weights, "#UD: a product names a tile twice");
        let (rows, columns) = self.shape(sums);
        let (input_rows, steps) = self.shape(inputs);
        assert!(input_rows == rows && self.shape(weights) == (steps, columns), "#UD: the shapes do not agree");
        for row in 0..rows {
            let mut result = self.tiles[sums][row];
            add_row(&mut result, &self.tiles[inputs][row][..steps], &self.tiles[weights]);
            result[columns..].fill(0);
            self.tiles[sums][row] = result;
        }
        self.config.start_row = 0;
    }
}

#[inline(always)]
fn add_int8_row(sums: &mut Row, inputs: &[u32], weights: &[Row]) {
    for (&input, weights) in inputs.iter().zip(weights) {
        for (byte, input) in cast::<_, [i8; 4]>(input).into_iter().enumerate() {
            for column in 0..ROW_WORDS {
                let weight = (weights[column] >> (8 * byte) & 0xFF).cast_signed();
                sums[column] = sums[column].wrapping_add_signed(i32::from(input) * weight);
            }
        }
    }
}

/// The even and the odd products are summed apart, and meet the old sum only at the end. That is why AMX rounds unlike
/// AVX-512, which adds each product to the old sum.
#[inline(always)]
fn add_bf16_row(sums: &mut Row, inputs: &[u32], weights: &[Row]) {
    let mut halves = [[0.0f32; ROW_WORDS]; 2];
    for (&input, weights) in inputs.iter().zip(weights) {
        for half in 0..2 {
            for column in 0..ROW_WORDS {
                let sum = widen(input, half).mul_add(widen(weights[column], half), halves[half][column]);
                halves[half][column] = flush(sum);
            }
        }
    }
    for column in 0..ROW_WORDS {
        let both = flush(halves[0][column] + halves[1][column]);
        sums[column] = flush(flush(f32::from_bits(sums[column])) + both).to_bits();
    }
}

#[inline(always)]
fn widen(pair: u32, half: usize) -> f32 {
    flush(f32::from_bits(pair >> (16 * half) << 16))
}

/// AMX takes subnormal operands and results as zero, whatever the thread's floating-point mode is.
#[inline(always)]
fn flush(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { 0f32.copysign(value) } else { value }
}

impl Model {
    fn run_int8(self, tiles: [usize; 3]) {
        let add_row =
            |sums: &mut Row, inputs: &[u32], weights: &[Row]| vectorized!(self.0, add_int8_row(sums, inputs, weights));
        REGISTERS.with_borrow_mut(|registers| registers.dot(tiles, add_row));
    }

    fn run_bf16(self, tiles: [usize; 3]) {
        let add_row =
            |sums: &mut Row, inputs: &[u32], weights: &[Row]| vectorized!(self.0, add_bf16_row(sums, inputs, weights));
        REGISTERS.with_borrow_mut(|registers| registers.dot(tiles, add_row));
    }
}

impl Instructions for Model {
    fn load_config(self, config: &Config) {
        REGISTERS.with_borrow_mut(|registers| registers.load_config(config));
    }

    fn config(self) -> Config {
        REGISTERS.with_borrow(|registers| registers.config)
    }

    fn zero<const TILE: usize>(self) {
        REGISTERS.with_borrow_mut(|registers| registers.zero(TILE));
    }

    fn load<const TILE: usize>(self, bytes: &[u8], stride: usize) {
        REGISTERS.with_borrow_mut(|registers| registers.load(TILE, bytes, stride));
    }

    fn stream<const TILE: usize>(self, bytes: &[u8], stride: usize) {
        self.load::<TILE>(bytes, stride);
    }

    fn store<const TILE: usize>(self, bytes: &mut [u8], stride: usize) {
        REGISTERS.with_borrow_mut(|registers| registers.store(TILE, bytes, stride));
    }

    fn dot_int8<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
        self.run_int8([SUMS, INPUTS, WEIGHTS]);
    }

    fn dot_bf16<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
        self.run_bf16([SUMS, INPUTS, WEIGHTS]);
    }
}
