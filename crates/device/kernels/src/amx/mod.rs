//! Intel's Advanced Matrix Extensions, for int8 and bf16 (Sapphire Rapids and later).
//!
//! AMX has eight *tile registers* of up to 16 rows of 64 bytes. One instruction multiplies two of them and adds the 16
//! by 16 sums to a third. The product is written against [`Instructions`], so that tests can run the same code on a
//! software model.

mod detect;
#[cfg(debug_assertions)]
mod model;
mod native;
mod product;
#[cfg(all(test, debug_assertions))]
mod tests;

pub(crate) use product::{BLOCK_WORDS, Factors, InputTile, MAX_ROWS, PREFETCH_BYTES};

use crate::simd::{Avx512, Simd};
use crate::tile::MAX_TILE_VECTORS;
use crate::unit::UnitFormat;

/// The vector instruction set that every CPU with AMX has.
pub(crate) type Vectors = Avx512<true, true>;
/// One input row's sums with all the columns of a panel.
pub(crate) type RowSums = [<Vectors as Simd>::Vector; MAX_TILE_VECTORS];

pub(crate) const TILE_ROWS: usize = 16;
const ROW_BYTES: usize = 64;
const TILES: usize = 8;
/// A product of two full tiles keeps the unit busy this long.
const PRODUCT_CYCLES: usize = 16;

/// The shapes of the tile registers, as `LDTILECFG` reads them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Config {
    /// 0 turns the tiles off, and 1 gives the eight that every AMX has.
    palette: u8,
    /// The row at which an interrupted load or store resumes.
    start_row: u8,
    reserved: [u8; 14],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Config {
    /// Every tile has its full size. Changing shapes takes hundreds of cycles, so fewer rows are padded instead.
    const FULL: Self = {
        let mut config = Self { palette: 1, start_row: 0, reserved: [0; _], row_bytes: [0; _], rows: [0; _] };
        let mut tile = 0;
        while tile < TILES {
            config.row_bytes[tile] = ROW_BYTES as u16;
            config.rows[tile] = TILE_ROWS as u8;
            tile += 1;
        }
        config
    };
}

/// The instructions that the kernels use. The constants number the tile registers.
trait Instructions: Copy {
    /// `LDTILECFG` sets this thread's shapes, and zeroes all its tiles.
    fn load_config(self, config: &Config);
    /// `STTILECFG` returns this thread's shapes.
    fn config(self) -> Config;
    /// `TILEZERO` clears a tile.
    fn zero<const TILE: usize>(self);
    /// `TILELOADD` reads rows that start every `stride` bytes.
    fn load<const TILE: usize>(self, bytes: &[u8], stride: usize);
    /// `TILELOADDT1` does the same, with a hint that the bytes need not stay in the L1 cache.
    fn stream<const TILE: usize>(self, bytes: &[u8], stride: usize);
    /// `TILESTORED` writes rows that start every `stride` bytes.
    fn store<const TILE: usize>(self, bytes: &mut [u8], stride: usize);
    /// `TDPBSUD` adds the products of signed inputs and unsigned weights to integer sums, which wrap.
    fn dot_int8<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self);
    /// `TDPBF16PS` adds the products of bf16 inputs and weights to `f32` sums.
    fn dot_bf16<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self);

    /// Gives this thread full tiles, which takes long only the first time. The CPU is asked in place of a flag, since
    /// another library in the process may have changed or released the shapes.
    #[inline(always)]
    fn configure(self) {
        if self.config() != Config::FULL {
            self.load_config(&Config::FULL);
        }
    }

    #[inline(always)]
    fn dot<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self, format: UnitFormat) {
        match format {
            UnitFormat::Int8 => self.dot_int8::<SUMS, INPUTS, WEIGHTS>(),
            UnitFormat::Bf16 => self.dot_bf16::<SUMS, INPUTS, WEIGHTS>(),
        }
    }
}

/// A token that proves that AMX's instructions can be run, by the CPU or by the model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx {
    pub vectors: Vectors,
    implementation: Implementation,
}

#[derive(Clone, Copy, Debug)]
enum Implementation {
    Native(native::Native),
    #[cfg(debug_assertions)]
    Model(model::Model),
}

/// Evaluates `$body` with `$instructions` bound to the [`Instructions`] of `$amx`.
macro_rules! with_instructions {
    ($amx:expr, |$instructions:ident| $body:expr) => {
        match $amx.implementation {
            $crate::amx::Implementation::Native($instructions) => $body,
            #[cfg(debug_assertions)]
            $crate::amx::Implementation::Model($instructions) => $body,
        }
    };
}
use with_instructions;

impl Amx {
    pub fn name(self) -> &'static str {
        match self.implementation {
            Implementation::Native(_) => "amx",
            #[cfg(debug_assertions)]
            Implementation::Model(_) => "amx-model",
        }
    }

    pub fn multiplies(self, _: UnitFormat) -> bool {
        true
    }

    pub fn spin(self, format: UnitFormat, cycles: usize) -> usize {
        fn spin(instructions: impl Instructions, format: UnitFormat, turns: usize) {
            instructions.load_config(&Config::FULL);
            for _ in 0..turns {
                instructions.dot::<0, 4, 6>(format);
                instructions.dot::<1, 4, 7>(format);
                instructions.dot::<2, 5, 6>(format);
                instructions.dot::<3, 5, 7>(format);
            }
        }
        let turns = cycles / (4 * PRODUCT_CYCLES);
        with_instructions!(self, |instructions| spin(instructions, format, turns));
        let terms = if format == UnitFormat::Int8 { ROW_BYTES } else { ROW_BYTES / 2 };
        2 * 4 * turns * TILE_ROWS * Vectors::LANES * terms
    }
}
