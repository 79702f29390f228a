//! Products and look-ups with packed weights.

use std::ops::Range;

use flowrig_model::Projection;

use crate::matrix::padded;
use crate::shaders::Kernel;
use crate::{Gpu, Linear, Matrix, Tile};

pub struct Norm {
    pub(crate) gains: wgpu::Buffer,
    pub(crate) len: usize,
    pub(crate) epsilon: f32,
}

impl Gpu {
    pub(crate) fn multiply(
        &mut self,
        by: &Projection<Self>,
        input: &Matrix,
        output: &Matrix,
        rows: Range<usize>,
        adds: bool,
    ) {
        let (&Linear { inputs, outputs, is_gated, int8, ref parts }, norm) = (&by.linear, by.norm.as_ref());
        assert_eq!((input.columns, output.columns), (inputs, outputs));
        assert!(rows.end <= input.rows.min(output.rows) && norm.is_none_or(|norm| norm.len == inputs));
        let (scratch, quads) =
            (self.scratch.as_ref().expect("the cache comes before the first step"), padded(inputs) / 4);
        assert!(
            8 * quads * rows.len() <= scratch.encoded.size() as usize
                && 4 * rows.len() <= scratch.row_scales.size() as usize
        );

        let (gains, epsilon) = norm.map_or((&input.buffer, 0.0), |norm| (&norm.gains, norm.epsilon));
        self.stream.dispatch(
            Kernel::Encode { int8, norm: norm.is_some() },
            &[&input.buffer, gains, &scratch.encoded, &scratch.row_scales],
            &[rows.start, quads, inputs, epsilon.to_bits() as usize],
            [rows.len(), 1, 1],
        );
        for part in parts {
            let tile = Tile::choose(&self.tiles, rows.len(), part.len);
            let output_start = rows.start * output.stride() + if is_gated { part.first / 2 } else { part.first };
            self.stream.dispatch(
                Kernel::Product { int8, tile },
                &[&scratch.encoded, &scratch.row_scales, &part.weights, &part.scales_and_biases, &output.buffer],
                &[rows.len(), part.len, quads, output_start, output.stride(), is_gated.into(), adds.into()],
                tile.workgroups(rows.len(), part.len),
            );
        }
    }

    pub(crate) fn look_up(&mut self, table: &Linear, tokens: &[u32], scale: f32, output: &Matrix, first_row: usize) {
        assert!(!table.is_gated && table.inputs == output.columns && first_row + tokens.len() <= output.rows);
        assert!(tokens.iter().all(|&token| (token as usize) < table.outputs));
        let start = self.stream.table(tokens.iter().map(|&token| token as usize));
        for part in &table.parts {
            self.stream.dispatch(
                Kernel::Embed { int8: table.int8 },
                &[&self.stream.tables(), &part.weights, &part.scales_and_biases, &output.buffer],
                &[start, first_row, output.stride() / 4, part.first, part.len, table.inputs, scale.to_bits() as usize],
                [tokens.len(), 1, 1],
            );
        }
    }
}
