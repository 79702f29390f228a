//! Launches the product kernel with a given tile.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use flowrig_program::Store;
use flowrig_quant::{Activation, Gate};

use super::format::Format;
use super::tiles::Tile;
use super::{Layer, Linear};
use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::operand::{Operand, SLICE_BYTES};
use crate::stream::{Cost, Stream};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Arguments {
    layer: Layer,
    token_tiles: Address,
    input: Operand,
    encoded_output: Operand,
    output: Address,
    output_stride: u32,
    rows: u32,
    activation: [f32; 2],
}

/// Where a product's results go.
#[derive(Clone, Copy)]
pub(super) enum Output {
    Floats {
        first_row: Address,
        stride: usize,
        store: Store,
    },
    /// The first layer of a network writes the next product's operand, in bf16.
    Encoded(Operand),
}

/// The rows of a product's operand.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub operand: Operand,
    pub count: usize,
    /// For experts, this is the list of token tiles, which is made on the GPU.
    pub token_tiles: Option<Address>,
}

/// What a kernel is compiled for, beside its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kind {
    pub format: Format,
    /// These two are the numbers in `kernels/product_output.cuh`.
    activation: usize,
    output: usize,
}

/// Returns the kernel's number for an activation, and its parameters.
fn describe(activation: Activation) -> (usize, [f32; 2]) {
    const UNGATED: usize = 7;
    match activation {
        Activation::None => (0, [0.0; 2]),
        Activation::Capped(cap) => (1, [cap, 0.0]),
        Activation::SquaredRelu => (2, [0.0; 2]),
        Activation::Gated(Gate::Silu) => (3, [0.0; 2]),
        Activation::Gated(Gate::GeluTanh) => (4, [0.0; 2]),
        Activation::Gated(Gate::Clamped { slope, limit }) => (5, [slope, limit]),
        Activation::Gated(Gate::Gelu) => (6, [0.0; 2]),
        Activation::Ungated(gate) => {
            let (number, parameters) = describe(Activation::Gated(gate));
            (UNGATED + number, parameters)
        }
    }
}

impl Kind {
    pub fn of(linear: &Linear, output: Output) -> Self {
        let output = match output {
            Output::Floats { store: Store::Overwrite, .. } => 0,
            Output::Floats { store: Store::Add, .. } => 1,
            Output::Encoded(_) => 2,
        };
        Self { format: linear.packing.format, activation: describe(linear.activation).0, output }
    }
}

#[derive(Default)]
pub(super) struct Multipliers(HashMap<(Kind, Tile), Kernel<Arguments>>);

impl Multipliers {
    pub fn declare(&mut self, stream: &mut Stream, kind: Kind, tile: Tile) -> Kernel<Arguments> {
        *self.0.entry((kind, tile)).or_insert_with(|| {
            let shared_bytes = tile.shared_bytes(kind.format);
            let mut constants = kind.format.constants();
            constants.extend([
                ("SPLITS", kind.format.splits()),
                ("ACTIVATION", kind.activation),
                ("OUTPUT", kind.output),
                ("TOKENS", tile.tokens),
                ("STRIP_WARPS", tile.strip_warps),
                ("WARP_STRIPS", tile.warp_strips),
                ("SPLIT_WARPS", tile.split_warps),
                ("USES_WARPGROUPS", tile.uses_warpgroups.into()),
                ("STAGE_SLICES", tile.stage_slices),
                ("STAGES", tile.stages),
                ("RESIDENT_CTAS", tile.resident_ctas()),
            ]);
            let threads = tile.threads();
            stream.kernels.declare(Variant { source: source!("product"), constants, threads, shared_bytes })
        })
    }

    pub fn run(&mut self, stream: &mut Stream, linear: &Linear, tile: Tile, rows: Rows, output: Output) {
        let kernel = self.declare(stream, Kind::of(linear, output), tile);
        let format = linear.packing.format;
        let mut arguments = Arguments {
            layer: linear.layer,
            token_tiles: rows.token_tiles.unwrap_or(0),
            input: rows.operand,
            rows: rows.count.div_ceil(linear.experts) as u32,
            activation: describe(linear.activation).1,
            ..Arguments::zeroed()
        };
        match output {
            Output::Encoded(operand) => arguments.encoded_output = operand,
            Output::Floats { first_row, stride, .. } => {
                arguments.output = first_row;
                arguments.output_stride = stride as u32;
            }
        }

        // Every CTA gets equally many tiles. For experts, only a bound on their number is known here.
        let used_experts = linear.experts.min(rows.count);
        let tiles =
            (used_experts + (rows.count - used_experts) / tile.tokens) * linear.packing.strips.div_ceil(tile.strips());
        let multiprocessors = stream.multiprocessors();
        let ctas = match rows.token_tiles {
            None => tiles.div_ceil(tiles.div_ceil(multiprocessors)),
            Some(_) => tiles.min(multiprocessors),
        };
        let row_bytes = linear.packing.slices.len() * SLICE_BYTES + 4 * linear.outputs;
        let cost = Cost {
            bytes: used_experts * linear.packing.bytes() + rows.count * row_bytes,
            operations: 2 * rows.count * linear.inputs * linear.outputs * linear.activation.rows_per_output(),
            // FP8 has the peak of int8.
            is_integer: format.element.is_byte(),
            shape: Some([linear.inputs, linear.outputs]),
        };
        stream.launch(kernel, ctas, &arguments, cost);
    }
}
