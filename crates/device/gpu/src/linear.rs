//! Products, look-ups and norms with packed weights.

use std::ops::Range;

use flowrig_model::Projection;
use flowrig_quant::{Activation, Gate};

use crate::kernel::{Kernel, word};
use crate::matrix::padded;
use crate::scratch::Use;
use crate::stream::Cost;
use crate::{Gpu, Linear, Matrix, Tile, Unit};

pub struct Norm {
    pub(crate) gains: wgpu::Buffer,
    pub(crate) len: usize,
    pub(crate) epsilon: f32,
}

/// Which of the encoded rows a product takes, and where its rows go.
pub(crate) struct Destination<'a> {
    pub rows: usize,
    pub buffer: &'a wgpu::Buffer,
    pub first_row: usize,
    pub adds: bool,
    /// Of experts.
    pub routed: Option<Routed>,
}

#[derive(Clone, Copy)]
pub(crate) struct Routed {
    pub tile: Tile,
    pub chosen: usize,
    /// Whether there is one input for each token, and not for each of its experts.
    pub fans_out: bool,
}

/// The kind, the slope and the limit, as the product's shader takes them.
fn activation_words(activation: Activation) -> [usize; 3] {
    let (kind, slope, limit) = match activation {
        Activation::None => (0, 1.0, 0.0),
        Activation::Capped(cap) => (1, 1.0, cap),
        Activation::Gated(Gate::Silu) => (2, 1.0, 0.0),
        Activation::Gated(Gate::GeluTanh) => (3, 1.0, 0.0),
        Activation::Gated(Gate::Clamped { slope, limit }) => (4, slope, limit),
    };
    [kind, word(slope), word(limit)]
}

impl Gpu {
    fn encoder(&self, linear: &Linear, has_norm: bool) -> Kernel {
        let integers = self.stream.features.unit(linear.format.is_quantized()) == Unit::Integers;
        Kernel::Encode {
            integers,
            has_norm,
            is_rotated: linear.format.is_rotated,
            is_reordered: linear.order.is_some(),
        }
    }

    /// Compiles what products with `linear` need, so that no step has to.
    pub(crate) fn prepare_products(&mut self, linear: &Linear, is_routed: bool) {
        let products = self.tiles.iter().map(|&tile| Kernel::Product { format: linear.format, tile, is_routed });
        let encoders = [false, true].map(|has_norm| self.encoder(linear, has_norm));
        products.chain(encoders).for_each(|kernel| self.stream.prepare(kernel));
    }

    pub(crate) fn encode(&mut self, linear: &Linear, norm: Option<&Norm>, input: &Matrix, rows: Range<usize>) {
        assert!(
            input.columns == linear.inputs
                && rows.end <= input.rows
                && norm.is_none_or(|norm| norm.len == linear.inputs)
        );
        let [encoded, scales] = Use::encoding(rows.len(), linear.inputs).map(|need| self.scratch(need));
        let nothing = self.stream.nothing();
        let (gains, epsilon) = norm.map_or((&nothing, 0.0), |norm| (&norm.gains, norm.epsilon));
        self.stream.dispatch(
            self.encoder(linear, norm.is_some()),
            &[&input.buffer, gains, linear.order.as_ref().unwrap_or(&nothing), &encoded, &scales],
            &[rows.start, input.stride() / 4, linear.inputs, word(epsilon)],
            [rows.len(), 1, 1],
            Cost::moving(6 * rows.len() * linear.inputs),
        );
    }

    /// Follows `encode`.
    pub(crate) fn multiply(
        &mut self,
        linear: &Linear,
        &Destination { rows, buffer, first_row, adds, routed }: &Destination,
    ) {
        let [encoded, scales] = Use::encoding(rows, linear.inputs).map(|need| self.scratch(need));
        let routes = routed.map_or(self.stream.nothing(), |_| self.scratch(Use::routes(rows, linear.experts)));
        let (stride, pairs) = (padded(linear.outputs), rows * routed.map_or(1, |routed| routed.chosen));
        let fan_out = routed.filter(|routed| routed.fans_out).map_or(1, |routed| routed.chosen);
        let [activation, slope, limit] = activation_words(linear.activation);
        for part in &linear.parts {
            let (columns, busy_experts) = (part.lines.len(), linear.experts.min(pairs));
            let tile = routed.map_or_else(|| Tile::choose(&self.tiles, rows, columns), |routed| routed.tile);
            // Each expert may have a tile that is not full.
            let [full_tiles, across, _] = tile.workgroups(pairs, columns);
            let tasks = (full_tiles + busy_experts - 1).min(pairs);
            let start = first_row * stride + part.lines.start / linear.activation.rows_per_output();
            let quads = padded(linear.inputs) / 4;
            // Were the choice of experts random, so many would have rows.
            let share_read = 1.0 - (1.0 - (pairs / rows) as f64 / linear.experts as f64).max(0.0).powi(rows as i32);
            self.stream.dispatch(
                Kernel::Product { format: linear.format, tile, is_routed: routed.is_some() },
                &[linear.buffers(part), [&encoded, &scales, &routes, buffer]].concat(),
                &[
                    rows,
                    columns,
                    quads,
                    linear.line_vectors,
                    start,
                    stride,
                    fan_out,
                    adds.into(),
                    activation,
                    slope,
                    limit,
                ],
                [tasks, across, 1],
                Cost {
                    bytes: (share_read * (linear.experts * columns * linear.line_bytes()) as f64) as usize,
                    operations: 2 * pairs * columns * linear.inputs,
                    shape: Some([linear.inputs, linear.outputs]),
                },
            );
        }
    }

    pub(crate) fn project_rows(
        &mut self,
        by: &Projection<Self>,
        input: &Matrix,
        output: &Matrix,
        rows: Range<usize>,
        adds: bool,
    ) {
        assert!(output.columns == by.linear.outputs && rows.end <= output.rows && by.linear.experts == 1);
        if !rows.is_empty() {
            self.encode(&by.linear, by.norm.as_ref(), input, rows.clone());
            self.multiply(
                &by.linear,
                &Destination { rows: rows.len(), buffer: &output.buffer, first_row: rows.start, adds, routed: None },
            );
        }
    }

    pub(crate) fn normalise(&mut self, norm: &Norm, input: &Matrix, output: &Matrix, rows: Range<usize>) {
        assert!([input.columns, output.columns] == [norm.len; 2] && rows.end <= input.rows.min(output.rows));
        self.stream.dispatch(
            Kernel::Normalise,
            &[&input.buffer, &norm.gains, &output.buffer],
            &[rows.start, input.stride() / 4, norm.len, word(norm.epsilon)],
            [rows.len(), 1, 1],
            Cost::moving(12 * rows.len() * norm.len),
        );
    }

    pub(crate) fn look_up(&mut self, table: &Linear, tokens: &[u32], scale: f32, output: &Matrix, first_row: usize) {
        assert!(table.activation.rows_per_output() == 1 && table.order.is_none());
        assert!(table.inputs == output.columns && first_row + tokens.len() <= output.rows);
        let (start, answers) =
            (self.stream.table(tokens.iter().map(|&token| token as usize)), self.scratch(Use::TOKENS));
        for part in &table.parts {
            let (first, count) = (part.lines.start, part.lines.end.min(table.outputs) - part.lines.start);
            self.stream.dispatch(
                Kernel::Embed(table.format),
                &[&table.buffers(part)[..], &[&self.stream.tables(), &answers, &output.buffer]].concat(),
                &[start, first_row, count, first, output.stride() / 4, table.line_vectors, table.inputs, word(scale)],
                [tokens.len(), 1, 1],
                Cost::moving(tokens.len() * (table.line_bytes() + 4 * table.inputs)),
            );
        }
    }
}
