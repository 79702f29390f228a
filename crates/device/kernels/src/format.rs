//! How operands enter a register tile, and the float formats among them.
//!
//! A product has a stationary operand (weights, keys or values), whose columns lie across the lanes, and input rows,
//! which are broadcast one 32-bit word at a time. A lane holds `GROUP` consecutive elements of the inner dimension.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::simd::Simd;
use crate::tile::{self, Operands, Sums};

pub(crate) trait Operand: Sized {
    type Element: Pod + Send + Sync;
    const GROUP: usize;
    /// The words of an input row that one step takes.
    const INPUT_WORDS: usize = 1;
    /// A step that is widened in several parts takes one input word for each.
    const PARTS: usize = 1;
    /// Whether sums are integers that have yet to be scaled.
    const INTEGER: bool = false;

    fn load<S: Simd>(simd: S, elements: &[Self::Element], part: usize) -> S::Vector;

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, sums: S::Vector, stationary: S::Vector, input: &[f32]) -> S::Vector {
        simd.mul_add(stationary, simd.splat(input[0]), sums)
    }

    /// Over the whole inner dimension of a panel of weights.
    #[inline(always)]
    fn multiply_panel<S: Simd, const ROWS: usize>(
        simd: S,
        sums: &mut Sums<S, ROWS>,
        operands: Operands<Self, ROWS>,
        each_step: impl FnMut(),
    ) {
        tile::multiply(simd, sums, S::TILE_VECTORS, operands, each_step);
    }
}

/// The slices given to these functions are a whole number of vectors long.
pub(crate) trait FloatOperand: Operand {
    /// The format of the rows that it is multiplied with.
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

/// Stored as f16, and multiplied with `f32` inputs.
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

/// Stored as bf16, and multiplied with `f32` inputs: for CPUs with no bf16 product. With two to a lane, widening
/// takes one instruction.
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

/// Both operands in bf16, two to a lane.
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
