//! The micro-kernels of the matrix units. Each chooses its own packing and tile shape, and shares the encoding of the
//! inputs and the epilogue with its vector instruction set.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "aarch64")]
mod i8mm;

use flowrig_quant::FloatFormat;

use super::encode::Inputs;
use super::finish::Output;
use super::product::{Multiply, Tile};
use super::{Linear, Packing};
use crate::unit::{Unit, UnitFormat, with_unit};

/// What a unit has to provide for linear layers.
trait MicroKernel: Copy + Sync {
    /// The number of rows that use the unit best. Tasks are made of about as many, or of multiples.
    const TILE_ROWS: usize;

    /// Returns a function that multiplies any number of the rows of `inputs` by a panel, and finishes them.
    fn multiplier(self, format: UnitFormat, inputs: &Inputs, output: &Output) -> impl Fn(&Tile) + Sync;
}

/// A unit, and the format in which it multiplies a layer.
#[derive(Clone, Copy)]
pub(super) struct UnitKernel(Unit, UnitFormat);

impl UnitKernel {
    /// Returns `None` if the vector kernels multiply this layer.
    pub fn of(linear: &Linear) -> Option<Self> {
        let format = match linear.packing {
            Packing::Int8 => UnitFormat::Int8,
            Packing::Float(FloatFormat::Bf16) => UnitFormat::Bf16,
            _ => return None,
        };
        Some(Self(linear.isa.unit().filter(|unit| unit.multiplies(format))?, format))
    }

    /// Calls `run` with the height of the unit's tile, and its product.
    pub fn with(self, inputs: &Inputs, output: &Output, run: &mut dyn FnMut(usize, &Multiply)) {
        fn tile_rows<K: MicroKernel>(_: K) -> usize {
            K::TILE_ROWS
        }
        with_unit!(self.0, |own| run(tile_rows(own), &own.multiplier(self.1, inputs, output)))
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
