//! The few vector operations that all kernels are written in.
//!
//! A kernel is generic over [`Simd`], runs inside [`vectorized`], and calls only `#[inline(always)]` functions from
//! there, so that all of it is compiled with the instruction set's features.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use half::{bf16, f16};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

use crate::format::FloatOperand;
use crate::integer::Int8Operand;

pub(crate) const MAX_LANES: usize = 16;

/// The operations of one instruction set. A value of the type is a token that proves that the CPU has it.
///
/// A vector is `LANES` lanes of 32 bits, which each operation reads as floats unless it says otherwise. Loads and
/// stores use the start of their slice, and panic if it is too short.
pub(crate) trait Simd: Copy + Send + Sync {
    type Vector: Copy;
    /// How bf16 operands are laid out and multiplied.
    type Bf16: FloatOperand;
    type Int8: Int8Operand;
    /// The simplest instruction sets that compute floats, and group-quantized weights, exactly as this one does.
    /// Running those kernels on them saves compiling another copy.
    type ForFloats: Simd;
    type ForGroups: Simd;

    const LANES: usize;
    /// The register tile is this many vectors wide.
    const TILE_VECTORS: usize;
    const TILE_COLUMNS: usize = Self::TILE_VECTORS * Self::LANES;
    /// The register tile is this many rows high, for floats and for int8.
    const FLOAT_TILE_ROWS: usize;
    const INT8_TILE_ROWS: usize;
    /// Whether `dot_u8` is faster with `NARROW`, which promises that no weight is above 127.
    const HAS_NARROW_DOT: bool = false;
    /// Whether `dot_i8` is one instruction.
    const HAS_INT8_DOT: bool = false;
    /// Whether `mul_add` rounds only once.
    const FUSES: bool = true;

    fn for_floats(self) -> Self::ForFloats;
    fn for_groups(self) -> Self::ForGroups;

    /// Calls `work` from a function that is compiled for this instruction set.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn first_lane(self, vector: Self::Vector) -> f32;
    fn load(self, values: &[f32]) -> Self::Vector;
    /// Loads four bytes into each lane, without converting them.
    fn load_i8_quads(self, values: &[i8]) -> Self::Vector;
    /// Loads bytes, and widens each to an integer lane.
    fn load_u8(self, values: &[u8]) -> Self::Vector;
    fn load_f16(self, values: &[f16]) -> Self::Vector;
    fn store(self, vector: Self::Vector, values: &mut [f32]);
    /// Stores integer lanes as bytes. They must fit `i8`.
    fn store_i8(self, vector: Self::Vector, values: &mut [i8]);

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Returns `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Both `max` and `min` return `b` in the lanes where either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn any_greater(self, a: Self::Vector, b: Self::Vector) -> bool;
    /// Returns `vector` with zeros in the lanes where `a < b`.
    fn zero_where_less(self, vector: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Exchanges lane `i` with lane `i ^ distance`, for a power of two below `LANES`.
    fn swap_lanes(self, vector: Self::Vector, distance: usize) -> Self::Vector;
    /// Interleaves the lanes of `a` and `b`, and returns the first and the second half of the result.
    fn zip(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];

    /// Returns the larger of `peak` and the magnitude of `vector`, where NaN counts as the largest of all.
    fn max_magnitude(self, peak: Self::Vector, vector: Self::Vector) -> Self::Vector;
    /// Shifts the low bits of each lane into the exponent field.
    fn bits_to_exponent(self, vector: Self::Vector) -> Self::Vector;
    /// Widens the first or the second of the two bf16 values in each lane.
    fn widen_bf16(self, pairs: Self::Vector, half: usize) -> Self::Vector;
    /// Returns the value of the MXFP4 code in the low four bits of each lane.
    fn widen_fp4(self, vector: Self::Vector) -> Self::Vector;
    /// Shifts each lane right by four bits.
    fn drop_nibble(self, vector: Self::Vector) -> Self::Vector;
    /// Rounds to integer lanes, ties to even.
    fn round_to_int(self, vector: Self::Vector) -> Self::Vector;
    fn int_to_float(self, vector: Self::Vector) -> Self::Vector;
    /// Adds integer lanes, and wraps on overflow.
    fn add_int(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Adds to each integer lane of `sums` the products of its four weights and four inputs. The inputs are in the
    /// layout of `Self::Int8`, and the sum includes that format's surplus (see [`crate::integer`]).
    fn dot_i8(self, sums: Self::Vector, weights: Self::Vector, input: &[f32]) -> Self::Vector;

    /// Shifts each lane right, and keeps the bits of each byte that `mask` has.
    fn byte_bits(self, vector: Self::Vector, shift: usize, mask: u8) -> Self::Vector;
    fn load_table(self, table: &[u8; 16]) -> Self::Vector;
    /// Replaces each byte, which is below 16, with its entry in what `load_table` gave.
    fn look_up_bytes(self, table: Self::Vector, indices: Self::Vector) -> Self::Vector;
    /// Adds to each integer lane of `sums` the products of its four unsigned weights and four signed inputs. No input
    /// may be -128, and with `NARROW` no weight may be above 127.
    fn dot_u8<const NARROW: bool>(
        self,
        sums: Self::Vector,
        weights: Self::Vector,
        inputs: Self::Vector,
    ) -> Self::Vector;

    /// Does `dot_i8` for two steps at once. The weights must be small, or the inputs encoded by `crate::paired`.
    #[inline(always)]
    fn dot_i8_twice(self, sums: Self::Vector, [first, second]: [Self::Vector; 2], input: &[f32]) -> Self::Vector {
        self.dot_i8(self.dot_i8(sums, first, input), second, &input[1..])
    }

    /// Returns `(vector - origin) * scale`. The difference and `origin * scale` must be exact, so both forms agree.
    #[inline(always)]
    fn scale_difference(self, vector: Self::Vector, origin: f32, scale: Self::Vector) -> Self::Vector {
        if Self::FUSES {
            self.mul_add(vector, scale, self.mul(scale, self.splat(-origin)))
        } else {
            self.mul(self.sub(vector, self.splat(origin)), scale)
        }
    }

    /// Adds to each lane of `sums` the two products of its bf16 halves.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    fn dot_bf16(self, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let [mut sums, a, b] = [sums, a, b].map(|vector| self.to_array(vector));
        let (a, b): (&[[bf16; 2]], &[[bf16; 2]]) = (bytemuck::cast_slice(&a), bytemuck::cast_slice(&b));
        for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
            *sum += a[1].to_f32() * b[1].to_f32() + a[0].to_f32() * b[0].to_f32();
        }
        self.load(&sums)
    }

    #[inline(always)]
    fn store_bf16(self, vector: Self::Vector, values: &mut [bf16]) {
        for (value, lane) in values[..Self::LANES].iter_mut().zip(self.to_array(vector)) {
            *value = bf16::from_f32(lane);
        }
    }

    /// Returns `2^x` in bf16 for the lanes of one vector and then of another, or at least `2^100` for any `x` above
    /// that. Before the rounding to bf16, the relative error is below 1e-4.
    #[inline(always)]
    fn exp2_to_bf16(self, vectors: [Self::Vector; 2]) -> Self::Vector {
        let mut pairs = [0.0; MAX_LANES];
        for (x, halves) in vectors.into_iter().zip(bytemuck::cast_slice_mut(&mut pairs).chunks_mut(Self::LANES)) {
            self.store_bf16(math::exp2(self, self.min(self.splat(100.0), x)), halves);
        }
        self.load(&pairs)
    }

    /// Like `load`, but gives zeros in the lanes that `values` is too short for.
    #[inline(always)]
    fn load_part(self, values: &[f32]) -> Self::Vector {
        if values.len() >= Self::LANES {
            return self.load(values);
        }
        let mut lanes = [0.0; MAX_LANES];
        copy_tail(values, &mut lanes[..values.len()]);
        self.load(&lanes)
    }

    /// Stores as many lanes as `values` has room for.
    #[inline(always)]
    fn store_part(self, vector: Self::Vector, values: &mut [f32]) {
        if values.len() >= Self::LANES {
            return self.store(vector, values);
        }
        copy_tail(&self.to_array(vector)[..values.len()], values);
    }

    #[inline(always)]
    fn to_array(self, vector: Self::Vector) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(vector, &mut lanes);
        lanes
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }
}

/// This is marked as rare, since the compiler would otherwise keep the sums of nearby loops in memory, to have them
/// safe during the call.
#[cold]
#[inline(never)]
fn copy_tail(from: &[f32], to: &mut [f32]) {
    to.copy_from_slice(from);
}

/// Runs `$body` in a function of its own, compiled for the instruction set of `$simd`.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.vectorize(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// Fills in `ForFloats` and `ForGroups` for an instruction set that has no simpler variant.
macro_rules! stands_alone {
    () => {
        type ForFloats = Self;
        type ForGroups = Self;

        fn for_floats(self) -> Self {
            self
        }

        fn for_groups(self) -> Self {
            self
        }
    };
}
use stands_alone;

/// Defines trait methods whose bodies are intrinsics that need nothing but the token's instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident$(<const $flag:ident: bool>)?($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name$(<const $flag: bool>)?(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: The token proves that the CPU has these instructions, and each pointer comes from a slice that
            // was just cut to the length of the access.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
