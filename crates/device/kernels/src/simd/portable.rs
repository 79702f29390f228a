//! [`Simd`] in plain Rust, for CPUs with none of the other instruction sets. The compiler vectorizes what it can.

use std::array::from_fn;

use bytemuck::{cast, cast_slice, pod_read_unaligned};
use flowrig_quant::mxfp4;
use half::f16;

use super::{Simd, stands_alone};
use crate::format::Bf16Widened;
use crate::integer::Int8Bytes;

const LANES: usize = 4;
type Vector = [f32; LANES];
type Integers = [i32; LANES];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

/// Defines trait methods that apply a scalar expression to each lane.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident),*) $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Vector),*) -> Vector {
            from_fn(|lane| {
                $(let $argument = $argument[lane];)*
                $body
            })
        }
    )*};
}

/// Marks each method `#[inline(always)]`, as `intrinsics!` does for the other instruction sets.
macro_rules! inlined {
    ($($method:item)*) => {$(#[inline(always)] $method)*};
}

impl Simd for Portable {
    type Vector = Vector;
    type Bf16 = Bf16Widened;
    type Int8 = Int8Bytes<0>;

    const LANES: usize = LANES;
    const TILE_VECTORS: usize = 2;
    const FLOAT_TILE_ROWS: usize = 4;
    const INT8_TILE_ROWS: usize = 4;
    // Without the instruction, `f32::mul_add` is a library call.
    const FUSES: bool = false;

    stands_alone!();

    #[inline(never)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    inlined! {
        fn splat(self, value: f32) -> Vector { [value; LANES] }
        fn first_lane(self, vector: Vector) -> f32 { vector[0] }
        fn load(self, values: &[f32]) -> Vector { pod_read_unaligned(cast_slice(&values[..LANES])) }
        fn load_i8_quads(self, values: &[i8]) -> Vector { pod_read_unaligned(cast_slice(&values[..4 * LANES])) }
        fn load_u8(self, values: &[u8]) -> Vector { from_fn(|lane| f32::from_bits(values[lane].into())) }
        fn load_f16(self, values: &[f16]) -> Vector { from_fn(|lane| values[lane].to_f32_const()) }
        fn store(self, vector: Vector, values: &mut [f32]) { values[..LANES].copy_from_slice(&vector); }
        fn store_i8(self, vector: Vector, values: &mut [i8]) {
            values[..LANES].copy_from_slice(&cast::<_, Integers>(vector).map(|lane| lane as i8));
        }

        fn any_greater(self, a: Vector, b: Vector) -> bool { (0..LANES).any(|lane| a[lane] > b[lane]) }
        fn swap_lanes(self, vector: Vector, distance: usize) -> Vector { from_fn(|lane| vector[lane ^ distance]) }
        fn zip(self, a: Vector, b: Vector) -> [Vector; 2] { [[a[0], b[0], a[1], b[1]], [a[2], b[2], a[3], b[3]]] }
        fn widen_bf16(self, pairs: Vector, half: usize) -> Vector {
            from_fn(|lane| f32::from_bits(pairs[lane].to_bits() >> (16 * half) << 16))
        }
        fn byte_bits(self, vector: Vector, shift: usize, mask: u8) -> Vector {
            from_fn(|lane| f32::from_bits(vector[lane].to_bits() >> shift & u32::from_ne_bytes([mask; 4])))
        }
        fn load_table(self, table: &[u8; 16]) -> Vector { cast(*table) }
    }

    lanewise! {
        fn add(a, b) { a + b }
        fn sub(a, b) { a - b }
        fn mul(a, b) { a * b }
        fn div(a, b) { a / b }
        fn mul_add(a, b, c) { a * b + c }
        fn max(a, b) { if a > b { a } else { b } }
        fn min(a, b) { if a < b { a } else { b } }
        fn zero_where_less(vector, a, b) { if a < b { 0.0 } else { vector } }
        fn max_magnitude(peak, vector) { f32::from_bits(peak.to_bits().max(vector.abs().to_bits())) }
        fn bits_to_exponent(vector) { f32::from_bits(vector.to_bits() << 23) }
        fn widen_fp4(vector) { mxfp4::VALUES[vector.to_bits() as usize & 15] }
        fn drop_nibble(vector) { f32::from_bits(vector.to_bits() >> 4) }
        fn round_to_int(vector) { cast(vector.round_ties_even() as i32) }
        fn int_to_float(vector) { cast::<_, i32>(vector) as f32 }
        fn add_int(a, b) { f32::from_bits(a.to_bits().wrapping_add(b.to_bits())) }
    }

    #[inline(always)]
    fn look_up_bytes(self, table: Vector, indices: Vector) -> Vector {
        let (table, indices): ([u8; 16], [u8; 16]) = (cast(table), cast(indices));
        cast(indices.map(|index| table[usize::from(index & 15)]))
    }

    #[inline(always)]
    fn dot_u8<const NARROW: bool>(self, sums: Vector, weights: Vector, inputs: Vector) -> Vector {
        let (weights, inputs): ([u16; 2 * LANES], [i16; 2 * LANES]) = (cast(weights), cast(inputs));
        let even: [i16; 2 * LANES] = from_fn(|half| (weights[half] & 0xFF) as i16 * (inputs[half] << 8 >> 8));
        let odd: [i16; 2 * LANES] = from_fn(|half| (weights[half] >> 8) as i16 * (inputs[half] >> 8));
        let (sums, even, odd): (Integers, Integers, Integers) = (cast(sums), cast(even), cast(odd));
        let both = |pair: i32| (pair >> 16) + (pair << 16 >> 16);
        cast::<Integers, _>(from_fn(|lane| sums[lane].wrapping_add(both(even[lane]) + both(odd[lane]))))
    }

    #[inline(always)]
    fn dot_i8(self, sums: Vector, weights: Vector, input: &[f32]) -> Vector {
        // Each 16-bit half holds two codes, whose products sum to at most 2 * 127^2.
        let (weights, inputs): ([i16; 2 * LANES], [i16; 2 * LANES]) = (cast(weights), cast(self.splat(input[0])));
        let pairs: [i16; 2 * LANES] = from_fn(|half| {
            let (weight, input) = (weights[half], inputs[half]);
            (weight >> 8).wrapping_mul(input >> 8).wrapping_add((weight << 8 >> 8).wrapping_mul(input << 8 >> 8))
        });
        let (sums, pairs): (Integers, Integers) = (cast(sums), cast(pairs));
        cast::<Integers, _>(from_fn(|lane| sums[lane].wrapping_add((pairs[lane] >> 16) + (pairs[lane] << 16 >> 16))))
    }
}
