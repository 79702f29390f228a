//! The micro-kernels of the matrix units. Each chooses its own packing and tile shape, and shares the encoding of the
//! inputs and the epilogue with its vector instruction set.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "aarch64")]
mod i8mm;

use std::sync::atomic::{AtomicU64, Ordering};

use flowrig_quant::FloatFormat;

use super::encode::Inputs;
use super::finish::Output;
use super::groups::Groups;
use super::product::Tile;
use super::{Linear, Packing};
use crate::unit::{Unit, UnitFormat, with_unit};

/// A unit takes groups of at least this many steps. With shorter ones, scaling their sums would take all the time.
const MIN_GROUP_STEPS: usize = 8;

/// What a unit has to provide for linear layers. Both products take any number of rows, and store the results.
trait MicroKernel: Copy {
    const ROWS: RowCounts;

    fn multiply(self, product: &UnitProduct, tile: &Tile);
    /// Every group of the tile's panel has `group_steps` steps.
    fn multiply_groups(self, product: &UnitProduct, groups: &Groups, group_steps: usize, tile: &Tile);
}

struct RowCounts {
    /// This many use the unit best. Tasks are made of about as many, or of multiples.
    tile: usize,
    /// Fewer rows than these go to the vector kernels, which must then read the same packing. Integer sums are exact,
    /// so a row gets the same bits either way. Those of bf16 are not, so a unit that takes it takes all its rows.
    min_for_int8: usize,
    min_for_groups: usize,
}

/// The product of an encoded input with layers of one format, on a unit.
pub(super) struct UnitProduct<'a> {
    unit: Unit,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    format: UnitFormat,
    min_rows: usize,
    pub tile_rows: usize,
    inputs: &'a Inputs<'a>,
    output: &'a Output<'a>,
    /// No other product has this number, so a thread can tell whether its copy of some rows is still the input's.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    number: u64,
}

impl<'a> UnitProduct<'a> {
    /// Returns `None` if the vector kernels multiply all tiles of so many `rows` with layers like `linear`.
    pub fn new(linear: &Linear, rows: usize, inputs: &'a Inputs<'a>, output: &'a Output<'a>) -> Option<Self> {
        static PRODUCTS: AtomicU64 = AtomicU64::new(0);
        fn row_counts<K: MicroKernel>(_: K) -> RowCounts {
            K::ROWS
        }
        let unit = linear.isa.unit()?;
        let counts = with_unit!(unit, |own| row_counts(own));
        let (format, min_rows) = match linear.packing {
            Packing::Int8 => (UnitFormat::Int8, counts.min_for_int8),
            Packing::Groups(_) => (UnitFormat::Int8, counts.min_for_groups),
            Packing::Float(FloatFormat::Bf16) => (UnitFormat::Bf16, 1),
            _ => return None,
        };
        (unit.multiplies(format) && rows >= min_rows).then(|| {
            let number = PRODUCTS.fetch_add(1, Ordering::Relaxed);
            Self { unit, format, min_rows, tile_rows: counts.tile, inputs, output, number }
        })
    }

    /// Multiplies the tile on the unit, or gives it to `vectors` if they do better.
    pub fn multiply(&self, tile: &Tile, vectors: &dyn Fn(&Tile)) {
        match &tile.linear.packing {
            _ if tile.rows.len() < self.min_rows => vectors(tile),
            Packing::Groups(groups) => match groups.common_steps(tile.panel) {
                Some(steps @ MIN_GROUP_STEPS..) => {
                    with_unit!(self.unit, |own| own.multiply_groups(self, groups, steps, tile))
                }
                _ => vectors(tile),
            },
            _ => with_unit!(self.unit, |own| own.multiply(self, tile)),
        }
    }
}

/// Calls the generic function `$function::<$simd, F>`, with `F` the operand that int8 weights are packed as for `$isa`.
macro_rules! with_int8_packing {
    ($isa:expr, $function:ident::<$simd:ident, _>($($argument:expr),*)) => {
        match $isa.unit() {
            #[cfg(target_arch = "aarch64")]
            Some($crate::unit::Unit::I8mm(_)) => $function::<$simd, $crate::i8mm::Int8Octets>($($argument),*),
            _ => $function::<$simd, $simd::Int8>($($argument),*),
        }
    };
}
pub(super) use with_int8_packing;
