//! What the operations that only scale rows compute: norms and gates.

use flowrig_program::{Columns, Gate, Gating, Normalise, Store, SumSquares};

use crate::matrix::dot;
use crate::operations::{Machine, add_scaled, sigmoid};

impl Machine {
    pub(crate) fn copy_of(&self, columns: Columns, len: usize, row: usize) -> Vec<f32> {
        self.buffers[columns.buffer].row(row)[columns.first..][..len].to_vec()
    }

    pub(crate) fn normalise_columns(&mut self, normalise: &Normalise, row: usize) {
        let &Normalise { input, len, group_len, output, store, .. } = normalise;
        let mut input = self.copy_of(input, len, row);
        if normalise.is_centred {
            let mean = (input.iter().copied().map(f64::from).sum::<f64>() / len as f64) as f32;
            input.iter_mut().for_each(|value| *value -= mean);
        }
        let given = normalise.mean_square.map(|column| self.copy_of(column, 1, row)[0]);
        let norm = &self.parameters.norms[normalise.norm];
        let factor = normalise.factor.map_or(1.0, |factor| self.parameters.vectors[factor][0]);
        let results = input.chunks(group_len).flat_map(|group| {
            let mean_square = given.unwrap_or(dot(group, group) as f32 / group_len as f32);
            let divisor = (mean_square + norm.epsilon).sqrt();
            group.iter().map(move |value| value / divisor)
        });
        let outputs = &mut self.buffers[output.buffer].row_mut(row)[output.first..][..len];
        for ((output, result), gain) in outputs.iter_mut().zip(results).zip(norm.gains.iter().cycle()) {
            let earlier = if store == Store::Add { *output } else { 0.0 };
            *output = (earlier + result * gain) * factor;
        }
        normalise.bias.inspect(|&bias| add_scaled(outputs, 1.0, &self.parameters.vectors[bias]));
    }

    pub(crate) fn sum_squares(&mut self, &SumSquares { input, len, scale, output }: &SumSquares, row: usize) {
        let input = self.copy_of(input, len, row);
        self.buffers[output.buffer].row_mut(row)[output.first] = scale * dot(&input, &input) as f32;
    }

    pub(crate) fn gate(&mut self, &Gate { gates, columns_per_gate, values, function }: &Gate, row: usize) {
        let gates = self.buffers[gates.buffer].row(row)[gates.first..].to_vec();
        for (column, value) in self.buffers[values].row_mut(row).iter_mut().enumerate() {
            let gate = gates[column / columns_per_gate];
            *value = match function {
                Gating::Sigmoid => *value * sigmoid(gate),
                Gating::Gelu => flowrig_quant::Gate::GeluTanh.apply(*value, gate),
            };
        }
    }
}
