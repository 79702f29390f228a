//! Launches the kernel that multiplies each head by a matrix of its own.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_program::{LinearId, Operation, ProjectHeads};

use super::Layer;
use super::format::STRIP_ROWS;
use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::model::Model;
use crate::operand::Operand;
use crate::stream::{Cost, Stream};

/// Each warp takes one strip, and holds it in its registers, which sets the limit.
const WARPS: usize = 8;
const MAX_INPUTS: usize = 512;
const TILE_ROWS: usize = 16;
/// Rows are shared out until each multiprocessor has about so many CTAs.
const CTAS_EACH: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    layer: Layer,
    input: Address,
    output: Address,
    operand: Operand,
    input_stride: u32,
    output_stride: u32,
    rows: u32,
    cta_rows: u32,
    heads: u32,
    head_ctas: u32,
    passed: u32,
    outputs: u32,
}

/// Has the kernel of each layer.
#[derive(Default)]
pub(crate) struct HeadProducts(HashMap<LinearId, Kernel<Arguments>>);

impl HeadProducts {
    /// Declares the kernels of a program's operations, or says why one cannot run.
    pub fn new(stream: &mut Stream, model: &Model) -> io::Result<Self> {
        let mut products = Self::default();
        for operation in model.program.device_operations() {
            let Operation::ProjectHeads(project) = operation else { continue };
            let linear = &model.linears[project.linear];
            let format = linear.packing.format;
            if linear.inputs > MAX_INPUTS || format.group > 0 || format.element.is_byte() {
                let message = format!("the CUDA device projects only heads of up to {MAX_INPUTS} channels, in floats");
                return Err(io::Error::new(io::ErrorKind::Unsupported, message));
            }
            products.declare(stream, model, project.linear);
        }
        Ok(products)
    }

    fn declare(&mut self, stream: &mut Stream, model: &Model, id: LinearId) -> Kernel<Arguments> {
        *self.0.entry(id).or_insert_with(|| {
            let linear = &model.linears[id];
            let mut constants = linear.packing.format.constants();
            constants.push(("INPUTS", linear.inputs));
            let row_bytes = (linear.inputs.next_multiple_of(32) + 8) * size_of::<u16>() + size_of::<f32>();
            let shared_bytes = TILE_ROWS * row_bytes;
            let variant = Variant { source: source!("project_heads"), constants, threads: 32 * WARPS, shared_bytes };
            stream.kernels.declare(variant)
        })
    }

    /// With an `operand`, the result goes there in bf16, and not to the operation's output.
    pub fn run(
        &mut self,
        stream: &mut Stream,
        model: &Model,
        project: &ProjectHeads,
        rows: Range<usize>,
        operand: Option<Operand>,
    ) {
        let kernel = self.declare(stream, model, project.linear);
        let linear = &model.linears[project.linear];
        let [input, output] = [project.input, project.output].map(|id| &model.buffers[id]);
        let outputs = linear.outputs / project.heads;
        // Unless strips divide a head, its first may start with the rows of the head before.
        let strips = outputs.div_ceil(STRIP_ROWS) + usize::from(!outputs.is_multiple_of(STRIP_ROWS));
        let head_ctas = strips.div_ceil(WARPS);
        let shares = (CTAS_EACH * stream.gpu.properties.multiprocessors).div_ceil(project.heads * head_ctas);
        let cta_rows = rows.len().div_ceil(shares).next_multiple_of(TILE_ROWS);
        let arguments = Arguments {
            layer: linear.layer,
            input: input.row(rows.start),
            output: if operand.is_some() { 0 } else { output.row(rows.start) },
            operand: operand.unwrap_or(Operand::zeroed()),
            input_stride: input.stride() as u32,
            output_stride: output.stride() as u32,
            rows: rows.len() as u32,
            cta_rows: cta_rows as u32,
            heads: project.heads as u32,
            head_ctas: head_ctas as u32,
            passed: project.passed as u32,
            outputs: outputs as u32,
        };
        let cost = Cost {
            operations: 2 * rows.len() * linear.inputs * linear.outputs,
            ..Cost::moving(linear.packing.bytes() + rows.len() * (input.columns + output.columns) * size_of::<f32>())
        };
        stream.launch(kernel, rows.len().div_ceil(cta_rows) * project.heads * head_ctas, &arguments, cost);
    }
}
