//! Launches the kernel that looks tokens up in an embedding table.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_device::FIRST_ANSWER;
use flowrig_program::{Embed, LinearId, Store};

use super::Layer;
use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::model::Model;
use crate::stream::{Cost, Stream};

/// Each warp takes one slice.
const WARPS: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    layer: Layer,
    order: Address,
    tokens: Address,
    answers: Address,
    output: Address,
    output_stride: u32,
    columns: u32,
    first_token: u32,
    token_count: u32,
    scale: f32,
    adds: u32,
}

/// Has the kernel of each table.
#[derive(Default)]
pub(crate) struct Embeddings(HashMap<LinearId, Kernel<Arguments>>);

impl Embeddings {
    pub fn declare(&mut self, stream: &mut Stream, model: &Model, table: LinearId) {
        self.0.entry(table).or_insert_with(|| {
            let packing = &model.linears[table].packing;
            let mut constants = packing.format.constants();
            constants.extend([("IS_ROTATED", packing.is_rotated.into()), ("FIRST_ANSWER", FIRST_ANSWER as usize)]);
            let shared_bytes = WARPS * packing.format.element.slice_len() * size_of::<f32>();
            stream.kernels.declare(Variant { source: source!("embed"), constants, threads: 32 * WARPS, shared_bytes })
        });
    }

    /// `tokens` is a table with an id for each row. `answers` is where the sampler keeps its tokens.
    pub fn run(
        &mut self,
        stream: &mut Stream,
        model: &Model,
        embed: &Embed,
        rows: Range<usize>,
        tokens: Address,
        answers: Address,
    ) {
        self.declare(stream, model, embed.table);
        let table = &model.linears[embed.table];
        let output = &model.buffers[embed.output];
        let arguments = Arguments {
            layer: table.layer,
            order: table.order_address(),
            tokens,
            answers,
            output: output.row(rows.start),
            output_stride: output.stride() as u32,
            columns: output.columns as u32,
            first_token: embed.first_token,
            token_count: table.outputs as u32,
            scale: embed.scale,
            adds: (embed.store == Store::Add).into(),
        };
        let ctas = rows.len() * table.packing.slices.len().div_ceil(WARPS);
        stream.launch(self.0[&embed.table], ctas, &arguments, Cost::moving(4 * rows.len() * output.columns));
    }
}
