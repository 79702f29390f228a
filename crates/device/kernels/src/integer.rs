//! The [`Operand`]s that multiply [`flowrig_quant::int8`] codes, with four codes in each 32-bit SIMD lane.
//!
//! An instruction may sum more than the wanted product, for example because it needs unsigned weights. This *surplus*
//! must be one term that depends only on the weights and one that depends only on the inputs. A tile subtracts both at
//! its end. Integer sums wrap, so the result is exact.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::format::Operand;
use crate::simd::Simd;

/// One way to multiply int8. The slices given to these functions are whole padded rows.
pub(crate) trait Int8Operand: Operand<Element = i8> {
    /// The offset that is added to each weight when it is packed.
    const WEIGHT_OFFSET: u8;

    fn row_words(len: usize) -> usize {
        len / Self::GROUP * Self::INPUT_WORDS
    }

    #[inline(always)]
    fn weight_surplus(_codes: &[i8]) -> i32 {
        0
    }

    /// Writes an input row in the layout that `dot_i8` reads, and returns the row's surplus.
    fn store_inputs(codes: &[i8], words: &mut [f32]) -> i32;
}

macro_rules! integer_operand {
    (input_words: $words:literal) => {
        type Element = i8;
        const GROUP: usize = 4;
        const INPUT_WORDS: usize = $words;
        const INTEGER: bool = true;

        #[inline(always)]
        fn load<S: Simd>(simd: S, elements: &[i8], _: usize) -> S::Vector {
            simd.load_i8_quads(elements)
        }

        #[inline(always)]
        fn multiply_add<S: Simd>(simd: S, sums: S::Vector, stationary: S::Vector, input: &[f32]) -> S::Vector {
            simd.dot_i8(sums, stationary, input)
        }
    };
}

/// Multiplies bytes by bytes directly. `OFFSET` is 128 if the instruction takes unsigned weights, and else 0.
pub(crate) struct Int8Bytes<const OFFSET: u8>;

impl<const OFFSET: u8> Operand for Int8Bytes<OFFSET> {
    integer_operand!(input_words: 1);
}

impl<const OFFSET: u8> Int8Operand for Int8Bytes<OFFSET> {
    const WEIGHT_OFFSET: u8 = OFFSET;

    #[inline(always)]
    fn store_inputs(codes: &[i8], words: &mut [f32]) -> i32 {
        cast_slice_mut(words).copy_from_slice(codes);
        codes.iter().fold(0i32, |sum, &code| sum.wrapping_add(code.into())).wrapping_mul(OFFSET.into())
    }
}

/// Winograd's inner product, for CPUs with one integer multiplier. One multiplication gives two products:
///
/// `(w0 + x1) * (w1 + x0) = w0 * x0 + w1 * x1 + w0 * w1 + x0 * x1`
///
/// A step's first input word holds its odd codes and the second its even ones, in 16 bits, minus the weights' offset.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) struct Int8Crossed;

impl Operand for Int8Crossed {
    integer_operand!(input_words: 2);
}

impl Int8Operand for Int8Crossed {
    const WEIGHT_OFFSET: u8 = 128;

    #[inline(always)]
    fn weight_surplus(codes: &[i8]) -> i32 {
        let product = |&pair: &i16| i32::from(pair >> 8) * i32::from(pair << 8 >> 8);
        cast_slice(codes).iter().map(product).fold(0, i32::wrapping_add)
    }

    #[inline(always)]
    fn store_inputs(codes: &[i8], words: &mut [f32]) -> i32 {
        for (words, &quad) in cast_slice_mut::<_, [u32; 2]>(words).iter_mut().zip(cast_slice::<_, u32>(codes)) {
            // Flipping the sign adds 128, and a high byte of ones takes 256 away.
            let flipped = quad ^ 0x8080_8080;
            *words = [flipped >> 8 | 0xFF00_FF00, flipped | 0xFF00_FF00];
        }
        Self::weight_surplus(codes)
    }
}
