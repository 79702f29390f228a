//! Launches the kernel that turns rows of `f32` into a product's operand.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};

use super::Linear;
use super::format::Format;
use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::model::Norm;
use crate::operand::{Element, Operand, SLICE_BYTES};
use crate::stream::{Cost, Stream};

/// A thread takes this many columns at a time.
const THREAD_COLUMNS: usize = 8;
const MAX_THREADS: usize = 1024;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Arguments {
    input: Address,
    gains: Address,
    order: Address,
    places: Address,
    output: Operand,
    input_stride: u32,
    copies: u32,
    epsilon: f32,
    unused: u32,
}

/// The rows to encode.
pub(super) struct Input<'a> {
    pub first_row: Address,
    pub stride: usize,
    pub norm: Option<&'a Norm>,
    /// The number of rows to write, or with `places`, the number of those.
    pub count: usize,
    /// For experts, this lists the operand's row for each token and choice. Otherwise it is null.
    pub places: Address,
    /// Each input row goes to so many places. With zero, the input's rows are sorted as the operand's are.
    pub copies: usize,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    element: Element,
    has_block_scales: bool,
    inputs: usize,
    padded_inputs: usize,
    has_norm: bool,
    has_order: bool,
    is_rotated: bool,
}

#[derive(Default)]
pub(super) struct Encoders(HashMap<Key, Kernel<Arguments>>);

impl Encoders {
    pub fn declare(&mut self, stream: &mut Stream, linear: &Linear, has_norm: bool) -> Kernel<Arguments> {
        let Linear { inputs, packing, order, .. } = linear;
        let Format { element, has_block_scales, .. } = packing.format;
        let key = Key {
            element,
            has_block_scales,
            inputs: *inputs,
            padded_inputs: packing.padded_inputs(),
            has_norm,
            has_order: order.is_some(),
            is_rotated: packing.is_rotated,
        };
        *self.0.entry(key).or_insert_with(|| {
            let constants = vec![
                ("ELEMENT_TYPE", element as usize),
                ("HAS_BLOCK_SCALES", has_block_scales.into()),
                ("INPUTS", *inputs),
                ("PADDED_INPUTS", packing.padded_inputs()),
                ("HAS_NORM", has_norm.into()),
                ("HAS_ORDER", order.is_some().into()),
                ("IS_ROTATED", packing.is_rotated.into()),
            ];
            let vectors = packing.padded_inputs() / THREAD_COLUMNS;
            let threads = vectors.div_ceil(vectors.div_ceil(MAX_THREADS)).next_multiple_of(32);
            stream.kernels.declare(Variant { source: source!("encode"), constants, threads, shared_bytes: 8 * 32 })
        })
    }

    pub fn run(&mut self, stream: &mut Stream, linear: &Linear, input: &Input, output: Operand) {
        let kernel = self.declare(stream, linear, input.norm.is_some());
        let arguments = Arguments {
            input: input.first_row,
            gains: input.norm.map_or(0, |norm| norm.gains.address),
            order: linear.order_address(),
            places: input.places,
            output,
            input_stride: input.stride as u32,
            copies: input.copies as u32,
            epsilon: input.norm.map_or(0.0, |norm| norm.epsilon),
            unused: 0,
        };
        let row_bytes = 4 * linear.inputs + linear.packing.slices.len() * SLICE_BYTES;
        stream.launch(kernel, input.count, &arguments, Cost::moving(input.count * row_bytes));
    }
}
