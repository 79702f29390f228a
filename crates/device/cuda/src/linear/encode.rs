//! Launches the kernel that turns rows of `f32` into a product's operand.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use flowrig_program::NormId;

use super::Linear;
use super::format::Format;
use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::layer_norm::{self, LayerNorm, row_threads};
use crate::model::{Model, Norm};
use crate::operand::{Element, Operand, SLICE_BYTES};
use crate::stream::{Cost, Stream};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Arguments {
    input: Address,
    gains: Address,
    order: Address,
    places: Address,
    output: Operand,
    layer_norm: LayerNorm,
    input_stride: u32,
    copies: u32,
    epsilon: f32,
    unused: u32,
}

/// What is applied to the rows before they are rounded.
#[derive(Clone, Copy)]
pub(super) enum Norming<'a> {
    None,
    Rms(&'a Norm),
    /// Its result is also stored. This is not for experts.
    Layer(LayerNorm),
}

impl<'a> Norming<'a> {
    pub fn of(model: &'a Model, norm: Option<NormId>) -> Self {
        norm.map_or(Self::None, |norm| Self::Rms(&model.norms[norm]))
    }
}

/// The rows to encode.
pub(super) struct Input<'a> {
    pub first_row: Address,
    pub stride: usize,
    pub norm: Norming<'a>,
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
    has_layer_norm: bool,
    has_order: bool,
    is_rotated: bool,
}

#[derive(Default)]
pub(super) struct Encoders(HashMap<Key, Kernel<Arguments>>);

impl Encoders {
    pub fn declare(&mut self, stream: &mut Stream, linear: &Linear, norm: Norming) -> Kernel<Arguments> {
        let has_norm = matches!(norm, Norming::Rms(_));
        let has_layer_norm = matches!(norm, Norming::Layer(_));
        let Linear { inputs, packing, order, .. } = linear;
        let Format { element, has_block_scales, .. } = packing.format;
        let key = Key {
            element,
            has_block_scales,
            inputs: *inputs,
            padded_inputs: packing.padded_inputs(),
            has_norm,
            has_layer_norm,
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
                ("HAS_LAYER_NORM", has_layer_norm.into()),
                ("HAS_ORDER", order.is_some().into()),
                ("IS_ROTATED", packing.is_rotated.into()),
            ];
            let threads = row_threads(packing.padded_inputs());
            let shared_bytes = 8 * 32 + usize::from(has_layer_norm) * layer_norm::SHARED_BYTES;
            stream.kernels.declare(Variant { source: source!("encode"), constants, threads, shared_bytes })
        })
    }

    pub fn run(&mut self, stream: &mut Stream, linear: &Linear, input: &Input, output: Operand) {
        let kernel = self.declare(stream, linear, input.norm);
        let mut arguments = Arguments {
            input: input.first_row,
            order: linear.order_address(),
            places: input.places,
            output,
            input_stride: input.stride as u32,
            copies: input.copies as u32,
            ..Arguments::zeroed()
        };
        let mut row_bytes = 4 * linear.inputs + linear.packing.slices.len() * SLICE_BYTES;
        match input.norm {
            Norming::None => {}
            Norming::Rms(norm) => {
                arguments.gains = norm.gains.address;
                arguments.epsilon = norm.epsilon;
            }
            Norming::Layer(norm) => {
                arguments.layer_norm = norm;
                row_bytes += 4 * linear.inputs;
            }
        }
        stream.launch(kernel, input.count, &arguments, Cost::moving(input.count * row_bytes));
    }
}
