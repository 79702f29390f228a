//! The operations that use packed weights: projections and embeddings.
//!
//! A projection takes two kernels. The first encodes the rows in f16 or int8, with the norm fused in. The second
//! multiplies them by the weights, and applies the bias, the activation and the residual add. Sizes in *quads* count
//! groups of four channels.

use std::ops::Range;

use flowrig_program::{Embed, Project, Store};
use flowrig_quant::{Activation, Gate};

use crate::features::Unit;
use crate::geometry::padded;
use crate::kernel::{Kernel, word};
use crate::matrix::Matrix;
use crate::model::{Model, Norm};
use crate::stream::Cost;
use crate::tiles::Tile;
use crate::weights::Linear;
use crate::workspace::{Need, Scratch, Workspace};

/// Says how many encoded rows a product takes, and where its results go.
pub(crate) struct Destination<'a> {
    pub rows: usize,
    pub buffer: &'a wgpu::Buffer,
    pub first_row: usize,
    pub store: Store,
    pub routed: Option<Routed<'a>>,
}

/// The routing for a product with the weights of several experts, which has one result for each *pair* of a row and one
/// of its experts. [`crate::experts`] describes the `routes`.
#[derive(Clone, Copy)]
pub(crate) struct Routed<'a> {
    pub routes: &'a wgpu::Buffer,
    pub tile: Tile,
    /// The number of experts that each row has chosen.
    pub chosen: usize,
    /// How many pairs share one input row: `chosen` in the experts' gate and up projection, and 1 in their down
    /// projection.
    pub fan_out: usize,
}

pub(crate) fn scratch_needs(rows: usize, inputs: usize) -> [Need; 2] {
    [(Scratch::Encoded, 2 * rows * padded(inputs)), (Scratch::InputScales, rows * padded(inputs) / 4)]
}

fn encoder(gpu: &Workspace, linear: &Linear, has_norm: bool) -> Kernel {
    let integers = gpu.stream.connection.features.unit(linear.format.is_quantized()) == Unit::Integers;
    Kernel::Encode { integers, has_norm, is_rotated: linear.format.is_rotated, is_reordered: linear.order.is_some() }
}

fn product(linear: &Linear, tile: Tile, is_routed: bool) -> Kernel {
    let is_ungated = matches!(linear.activation, Activation::Ungated(_));
    Kernel::Product { format: linear.format, tile, is_routed, is_ungated }
}

/// Returns all the kernels that a product with `linear` may launch.
pub(crate) fn kernels(gpu: &Workspace, linear: &Linear, has_norm: bool, is_routed: bool) -> Vec<Kernel> {
    let products = gpu.tiles.iter().map(|&tile| product(linear, tile, is_routed));
    products.chain([encoder(gpu, linear, has_norm)]).collect()
}

/// Encodes some rows of `input` for the next call of [`multiply`].
pub(crate) fn encode(gpu: &mut Workspace, linear: &Linear, norm: Option<&Norm>, input: &Matrix, rows: Range<usize>) {
    assert!(input.columns == linear.inputs && rows.end <= input.rows);
    assert!(norm.is_none_or(|norm| norm.len == linear.inputs));
    let [encoded, scales] = scratch_needs(rows.len(), linear.inputs).map(|need| gpu.scratch(need));
    let nothing = gpu.stream.nothing.clone();
    let (gains, epsilon) = norm.map_or((&nothing, 0.0), |norm| (&norm.gains, norm.epsilon));
    gpu.stream.dispatch(
        encoder(gpu, linear, norm.is_some()),
        &[&input.buffer, gains, linear.order.as_ref().unwrap_or(&nothing), &encoded, &scales],
        &[rows.start, input.stride() / 4, linear.inputs, word(epsilon)],
        [rows.len(), 1, 1],
        Cost::moving(6 * rows.len() * linear.inputs),
    );
}

/// Returns the kind, the slope and the limit of an activation, as `parts/products.wgsl` takes them.
fn activation_words(activation: Activation) -> [usize; 3] {
    let (kind, slope, limit) = match activation {
        Activation::None => (0, 1.0, 0.0),
        Activation::Capped(cap) => (1, 1.0, cap),
        Activation::SquaredRelu => (2, 1.0, 0.0),
        Activation::Gated(gate) | Activation::Ungated(gate) => match gate {
            Gate::Silu => (3, 1.0, 0.0),
            Gate::GeluTanh => (4, 1.0, 0.0),
            Gate::Clamped { slope, limit } => (5, slope, limit),
            Gate::Gelu => (6, 1.0, 0.0),
        },
    };
    [kind, word(slope), word(limit)]
}

/// Multiplies the rows that the last call of [`encode`] left in scratch memory by the weights of `linear`.
pub(crate) fn multiply(gpu: &mut Workspace, linear: &Linear, to: &Destination) {
    let &Destination { rows, buffer, first_row, store, routed } = to;
    let [encoded, scales] = scratch_needs(rows, linear.inputs).map(|need| gpu.scratch(need));
    let routes = routed.map_or(&gpu.stream.nothing, |routed| routed.routes).clone();
    let (chosen, fan_out) = routed.map_or((1, 1), |routed| (routed.chosen, routed.fan_out));
    let pairs = rows * chosen;
    let quads = padded(linear.inputs) / 4;
    let stride = padded(linear.outputs);
    let adds = usize::from(store == Store::Add);
    let [kind, slope, limit] = activation_words(linear.activation);
    // If rows chose their experts at random, this share of the weights would be read.
    let share_read = 1.0 - (1.0 - chosen as f64 / linear.experts as f64).max(0.0).powi(rows as i32);
    for part in &linear.parts {
        let columns = part.weight_rows.len();
        let tile = routed.map_or_else(|| Tile::choose(&gpu.tiles, rows, columns), |routed| routed.tile);
        // Each expert that has rows may add a tile that is not full.
        let [full_tiles, across, _] = tile.workgroups(pairs, columns);
        let tasks = (full_tiles + linear.experts.min(pairs) - 1).min(pairs);
        let start = first_row * stride + part.weight_rows.start / linear.activation.rows_per_output();
        gpu.stream.dispatch(
            product(linear, tile, routed.is_some()),
            &[linear.buffers(part), [&encoded, &scales, &routes, buffer]].concat(),
            &[rows, columns, quads, linear.row_vectors, start, stride, fan_out, adds, kind, slope, limit],
            [tasks, across, 1],
            Cost {
                bytes: (share_read * (linear.experts * columns * linear.row_bytes()) as f64) as usize,
                operations: 2 * pairs * columns * linear.inputs,
                shape: Some([linear.inputs, linear.outputs]),
            },
        );
    }
}

pub(crate) fn project(gpu: &mut Workspace, model: &Model, project: &Project, rows: Range<usize>) {
    let linear = &model.linears[project.linear];
    let Matrix { buffer, rows: output_rows, columns } = &model.buffers[project.output];
    assert!(*columns == linear.outputs && rows.end <= *output_rows && linear.experts == 1);
    encode(gpu, linear, project.norm.map(|norm| &model.norms[norm]), &model.buffers[project.input], rows.clone());
    let to = Destination { rows: rows.len(), buffer, first_row: rows.start, store: project.store, routed: None };
    multiply(gpu, linear, &to);
}

/// Looks up the embeddings of `tokens`, or of other ids. In a step that runs ahead, a token may be a placeholder for
/// one that the last step sampled. Those tokens are in `answers`, from the slot `first_answer` on.
pub(crate) fn embed(
    gpu: &mut Workspace,
    model: &Model,
    embed: &Embed,
    first_row: usize,
    tokens: &[u32],
    answers: &wgpu::Buffer,
) {
    let table = &model.linears[embed.table];
    let output = &model.buffers[embed.output];
    assert!(table.activation.rows_per_output() == 1 && table.order.is_none());
    assert!(table.inputs == output.columns && first_row + tokens.len() <= output.rows);
    let ids = gpu.stream.add_table(tokens.iter().map(|token| token.wrapping_sub(embed.first_token) as usize));
    let quads = output.stride() / 4;
    let storing = [word(embed.scale), usize::from(embed.store == Store::Add)];
    for part in &table.parts {
        let first = part.weight_rows.start;
        let count = part.weight_rows.end.min(table.outputs) - first;
        gpu.stream.dispatch(
            Kernel::Embed(table.format),
            &[&table.buffers(part)[..], &[&gpu.stream.tables(), answers, &output.buffer]].concat(),
            &[&[ids, first_row, count, first, quads, table.row_vectors, table.inputs][..], &storing].concat(),
            [tokens.len(), 1, 1],
            Cost::moving(tokens.len() * (table.row_bytes() + 4 * table.inputs)),
        );
    }
}
