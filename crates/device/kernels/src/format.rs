//! The [`Operand`] trait, which tells [`tile::multiply`] how to load and multiply a number format, and its float types.
//!
//! A product has a *stationary* operand (weights, keys or values), whose columns lie across the SIMD lanes, and *input*
//! rows, which are broadcast to all lanes one 32-bit word at a time. One *step* of the loop advances along the inner
//! dimension by what one lane holds. The integer formats are in [`crate::integer`].

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::simd::Simd;
use crate::tile::{self, Operands, Sums};

pub(crate) trait Operand: Sized {
    type Element: Pod + Send + Sync;
    /// The number of consecutive elements of the inner dimension that one lane holds.
    const GROUP: usize;
    /// The number of words of an input row that one step consumes.
    const INPUT_WORDS: usize = 1;
    /// The number of `f32` vectors that a loaded vector is widened to. Each part meets one input word.
    const PARTS: usize = 1;
    /// Whether the sums are integers that have yet to be scaled.
    const INTEGER: bool = false;

    fn load<S: Simd>(simd: S, elements: &[Self::Element], part: usize) -> S::Vector;

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, sums: S::Vector, stationary: S::Vector, input: &[f32]) -> S::Vector {
        simd.mul_add(stationary, simd.splat(input[0]), sums)
    }

    /// Adds to `sums` some `steps` of the product of the input rows and a *panel*: the packed weights of one tile's
    /// columns.
    #[inline(always)]
    fn multiply_panel<S: Simd, const ROWS: usize>(
        simd: S,
        sums: &mut Sums<S, ROWS>,
        operands: Operands<Self, ROWS>,
        steps: Range<usize>,
        each_step: impl FnMut(),
    ) {
        tile::multiply(simd, sums, S::TILE_VECTORS, operands.part(steps), each_step);
    }
}

/// A floating-point format. The slices given to these functions are a whole number of vectors long.
pub(crate) trait FloatOperand: Operand {
    /// The format of the input rows that this operand is multiplied with.
    type Input: FloatOperand;

    fn narrow<S: Simd>(simd: S, values: &[f32], elements: &mut [Self::Element]);
    fn widen(element: Self::Element) -> f32;

    /// Writes one vector of an input row, starting at column `at`.
    #[inline(always)]
    fn store_input<S: Simd>(simd: S, vector: S::Vector, words: &mut [f32], at: usize) {
        simd.store(vector, &mut words[at..]);
    }
}

pub(crate) struct F32;

impl Operand for F32 {
    type Element = f32;
    const GROUP: usize = 1;

    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[f32], _: usize) -> S::Vector {
        simd.load(elements)
    }
}

impl FloatOperand for F32 {
    type Input = Self;

    #[inline(always)]
    fn narrow<S: Simd>(_: S, values: &[f32], elements: &mut [f32]) {
        elements.copy_from_slice(values);
    }

    fn widen(element: f32) -> f32 {
        element
    }
}

/// The operand is stored as f16, and multiplied with `f32` inputs.
pub(crate) struct F16;

impl Operand for F16 {
    type Element = f16;
    const GROUP: usize = 1;

    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[f16], _: usize) -> S::Vector {
        simd.load_f16(elements)
    }
}

impl FloatOperand for F16 {
    type Input = F32;

    #[inline(always)]
    fn narrow<S: Simd>(_: S, values: &[f32], elements: &mut [f16]) {
        elements.convert_from_f32_slice(values);
    }

    fn widen(element: f16) -> f32 {
        element.to_f32()
    }
}

/// The operand is stored as bf16 and multiplied with `f32` inputs, for CPUs that cannot multiply bf16. With two
/// elements in a lane, widening takes one shift or mask.
pub(crate) struct Bf16Widened;

impl Operand for Bf16Widened {
    type Element = bf16;
    const GROUP: usize = 2;
    const INPUT_WORDS: usize = 2;
    const PARTS: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[bf16], part: usize) -> S::Vector {
        simd.widen_bf16(simd.load_i8_quads(cast_slice(elements)), part)
    }
}

impl FloatOperand for Bf16Widened {
    type Input = F32;

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, values: &[f32], elements: &mut [bf16]) {
        for (values, elements) in values.chunks_exact(S::LANES).zip(elements.chunks_exact_mut(S::LANES)) {
            simd.store_bf16(simd.load(values), elements);
        }
    }

    fn widen(element: bf16) -> f32 {
        element.to_f32()
    }
}

/// Both operands are bf16, two to a lane, for CPUs that have a bf16 dot product.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) struct Bf16Pairs;

impl Operand for Bf16Pairs {
    type Element = bf16;
    const GROUP: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[bf16], _: usize) -> S::Vector {
        simd.load_i8_quads(cast_slice(elements))
    }

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, sums: S::Vector, stationary: S::Vector, input: &[f32]) -> S::Vector {
        simd.dot_bf16(sums, stationary, simd.splat(input[0]))
    }
}

impl FloatOperand for Bf16Pairs {
    type Input = Self;

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, values: &[f32], elements: &mut [bf16]) {
        Bf16Widened::narrow(simd, values, elements);
    }

    fn widen(element: bf16) -> f32 {
        element.to_f32()
    }

    #[inline(always)]
    fn store_input<S: Simd>(simd: S, vector: S::Vector, words: &mut [f32], at: usize) {
        simd.store_bf16(vector, &mut cast_slice_mut(words)[at..]);
    }
}

/// Calls the generic function `$function::<$simd, F>`, with `F` the operand for the float format `$format`.
macro_rules! with_float_operand {
    ($format:expr, $function:ident::<$simd:ident, _>($($argument:expr),*)) => {
        match $format {
            flowrig_quant::FloatFormat::Bf16 => $function::<$simd, $simd::Bf16>($($argument),*),
            flowrig_quant::FloatFormat::F16 => $function::<$simd, $crate::format::F16>($($argument),*),
            flowrig_quant::FloatFormat::F32 => $function::<$simd, $crate::format::F32>($($argument),*),
        }
    };
}
pub(crate) use with_float_operand;
