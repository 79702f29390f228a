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

pub(crate) use product::{BLOCK_STEPS, Factors, InputTile, InputTiles, MAX_ROWS};

use crate::simd::{Avx512, Simd};
use crate::unit::UnitFormat;

/// The vector instruction set that every CPU with AMX has.
pub(crate) type Vectors = Avx512<true, true>;
/// One input row's sums with all the columns of a panel.
pub(crate) type RowSums = crate::tile::RowSums<Vectors>;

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
    /// Returns the shapes for products of so many `steps`. Tiles 0 to 3 hold sums and tile 4 inputs. The rest hold
    /// weights, or inputs too if a product is a whole block, since all tiles then have their full size.
    ///
    /// Loading other shapes takes long, so fewer input rows are padded to sixteen.
    fn for_steps(steps: usize) -> Self {
        let mut config = Self { palette: 1, ..Self::default() };
        config.row_bytes[..TILES].fill(ROW_BYTES as u16);
        config.row_bytes[4] = 4 * steps as u16;
        config.rows[..5].fill(TILE_ROWS as u8);
        config.rows[5..TILES].fill(steps as u8);
        config
    }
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

    /// Sets this thread's shapes, unless it has them already. The CPU is asked in place of a flag, since another
    /// library in the process may have changed or released them.
    #[inline(always)]
    fn configure(self, steps: usize) {
        let config = Config::for_steps(steps);
        if self.config() != config {
            self.load_config(&config);
        }
    }

    #[inline(always)]
    fn dot<const BF16: bool, const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
        if BF16 { self.dot_bf16::<SUMS, INPUTS, WEIGHTS>() } else { self.dot_int8::<SUMS, INPUTS, WEIGHTS>() }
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
        /// Returns the operations of one turn.
        fn spin<const BF16: bool>(instructions: impl Instructions, turns: usize) -> usize {
            instructions.configure(BLOCK_STEPS);
            for _ in 0..turns {
                instructions.dot::<BF16, 0, 4, 6>();
                instructions.dot::<BF16, 1, 4, 7>();
                instructions.dot::<BF16, 2, 5, 6>();
                instructions.dot::<BF16, 3, 5, 7>();
            }
            let terms = if BF16 { ROW_BYTES / 2 } else { ROW_BYTES };
            2 * 4 * TILE_ROWS * Vectors::LANES * terms
        }
        let turns = cycles / (4 * PRODUCT_CYCLES);
        let operations = with_instructions!(self, |instructions| match format {
            UnitFormat::Int8 => spin::<false>(instructions, turns),
            UnitFormat::Bf16 => spin::<true>(instructions, turns),
        });
        turns * operations
    }
}
