//! The operations that only copy, gate or map rows.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_program::{Gate, Gating, Map, Mapping};

use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::matrix::Matrix;
use crate::model::Model;
use crate::operand::Operand;
use crate::stream::{Cost, Stream};

/// A kernel that takes a thread for each *vector* of four channels has CTAs of this size.
pub(crate) const VECTOR_THREADS: usize = 128;

/// Returns the grid of such a kernel.
pub(crate) fn vector_ctas(matrix: &Matrix, rows: usize) -> usize {
    rows * (matrix.stride() / 4).div_ceil(VECTOR_THREADS)
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SelectArguments {
    selected: Address,
    input: Address,
    output: Address,
    vectors: u32,
    unused: u32,
}

/// Copies chosen rows from one buffer to another.
pub(crate) struct Selection(Kernel<SelectArguments>);

impl Selection {
    pub fn new(stream: &mut Stream) -> Self {
        let source = source!("select_rows");
        Self(stream.kernels.declare(Variant {
            source,
            constants: Vec::new(),
            threads: VECTOR_THREADS,
            shared_bytes: 0,
        }))
    }

    /// Fills `rows` of `output` from the rows of `input` that the table `selected` lists.
    pub fn run(&self, stream: &mut Stream, input: &Matrix, selected: Address, output: &Matrix, rows: Range<usize>) {
        assert_eq!(input.columns, output.columns);
        let arguments = SelectArguments {
            selected,
            input: input.row(0),
            output: output.row(rows.start),
            vectors: (input.stride() / 4) as u32,
            unused: 0,
        };
        let cost = Cost::moving(2 * Matrix::bytes(rows.len(), input.columns));
        stream.launch(self.0, vector_ctas(input, rows.len()), &arguments, cost);
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct GateArguments {
    gates: Address,
    values: Address,
    operand: Operand,
    vectors: u32,
    columns: u32,
    columns_per_gate: u32,
    gate_stride: u32,
}

/// Combines rows with their gates.
#[derive(Default)]
pub(crate) struct Gates(HashMap<Gating, Kernel<GateArguments>>);

impl Gates {
    pub fn declare(&mut self, stream: &mut Stream, function: Gating) -> Kernel<GateArguments> {
        *self.0.entry(function).or_insert_with(|| {
            let constants = vec![("IS_GELU", usize::from(function == Gating::Gelu))];
            let variant = Variant { source: source!("gate"), constants, threads: VECTOR_THREADS, shared_bytes: 0 };
            stream.kernels.declare(variant)
        })
    }

    /// With an `operand`, this writes that, and leaves the values as they are.
    pub fn run(
        &mut self,
        stream: &mut Stream,
        model: &Model,
        gate: &Gate,
        rows: Range<usize>,
        operand: Option<Operand>,
    ) {
        let [gates, values] = [gate.gates.buffer, gate.values].map(|id| &model.buffers[id]);
        assert!(gate.gates.first + values.columns.div_ceil(gate.columns_per_gate) <= gates.columns);
        let arguments = GateArguments {
            gates: gates.row(rows.start) + (gate.gates.first * size_of::<f32>()) as Address,
            values: values.row(rows.start),
            operand: operand.unwrap_or(Operand::zeroed()),
            vectors: (values.stride() / 4) as u32,
            columns: values.columns as u32,
            columns_per_gate: gate.columns_per_gate as u32,
            gate_stride: gates.stride() as u32,
        };
        let cost = Cost::moving(Matrix::bytes(rows.len(), 2 * values.columns + values.columns / gate.columns_per_gate));
        let kernel = self.declare(stream, gate.function);
        stream.launch(kernel, vector_ctas(values, rows.len()), &arguments, cost);
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct MapArguments {
    input: Address,
    output: Address,
    vectors: [Address; 2],
    input_stride: u32,
    output_stride: u32,
    len: u32,
    factor: f32,
}

/// Has the kernel that clamps under `true`, and the one that standardises under `false`.
#[derive(Default)]
pub(crate) struct Maps(HashMap<bool, Kernel<MapArguments>>);

impl Maps {
    pub fn declare(&mut self, stream: &mut Stream, function: Mapping) -> Kernel<MapArguments> {
        let clamps = matches!(function, Mapping::Clamp { .. });
        *self.0.entry(clamps).or_insert_with(|| {
            let constants = vec![("CLAMPS", clamps.into())];
            stream.kernels.declare(Variant { source: source!("map_columns"), constants, threads: 128, shared_bytes: 0 })
        })
    }

    pub fn run(&mut self, stream: &mut Stream, model: &Model, map: &Map, rows: Range<usize>) {
        let (input, input_stride) = model.locate(map.input, map.len, rows.start);
        let (output, output_stride) = model.locate(map.output, map.len, rows.start);
        let (vectors, factor) = match map.function {
            Mapping::Clamp { min, max } => ([min, max], 1.0),
            Mapping::Standardise { factor, means, scales } => ([means, scales], factor),
        };
        let vectors = vectors.map(|id| model.vectors[id].address);
        let arguments =
            MapArguments { input, output, vectors, input_stride, output_stride, len: map.len as u32, factor };
        let kernel = self.declare(stream, map.function);
        stream.launch(kernel, rows.len(), &arguments, Cost::moving(2 * Matrix::bytes(rows.len(), map.len)));
    }
}
