//! What the operations of encoders compute, one row at a time.

use std::ops::Range;

use flowrig_program::{Map, Mapping, Pool, Reduction, SelfAttend, Store};

use crate::matrix::dot;
use crate::operations::{Machine, OwnedBatch, add_scaled, softmax};

impl Machine {
    pub(crate) fn self_attend(&mut self, attend: &SelfAttend, batch: &OwnedBatch) {
        for segment in &batch.segments {
            let [keys, values] =
                [1, 2].map(|part| Vec::from_iter(segment.clone().map(|row| self.heads(attend, part, row))));
            for row in segment.clone().filter(|row| batch.rows.contains(row)) {
                let reach = attend.reach.unwrap_or(usize::MAX);
                let seen = Vec::from_iter(segment.clone().filter(|other| other.abs_diff(row) <= reach));
                let mut output = vec![0.0; attend.heads * attend.head_size];
                let queries = self.heads(attend, 0, row);
                for (head, (query, output)) in queries.iter().zip(output.chunks_mut(attend.head_size)).enumerate() {
                    let score = |&other: &usize| {
                        let bias = self.distance_bias(attend, head, other as isize - row as isize);
                        dot(query, &keys[other - segment.start][head]) as f32 * attend.score_scale + bias
                    };
                    for (weight, other) in softmax(&Vec::from_iter(seen.iter().map(score))).into_iter().zip(&seen) {
                        add_scaled(output, weight, &values[other - segment.start][head]);
                    }
                }
                self.store(attend.output, row, Store::Overwrite, output);
            }
        }
    }

    /// Returns the heads of a row's queries, keys or values, for a `part` of zero, one or two.
    fn heads(&self, attend: &SelfAttend, part: usize, row: usize) -> Vec<Vec<f32>> {
        let all = self.buffers[attend.input].row(row).chunks(attend.head_size);
        let prepare = |head| {
            let head = self.normalise(head, attend.norms.map(|norms| norms[part]));
            match attend.rotations.filter(|_| part < 2) {
                Some(rotations) => self.rotate(head, rotations, row),
                None => head,
            }
        };
        all.skip(part * attend.heads).take(attend.heads).map(prepare).collect()
    }

    fn distance_bias(&self, attend: &SelfAttend, head: usize, distance: isize) -> f32 {
        let Some(biases) = attend.distance_biases.map(|id| &self.parameters.vectors[id]) else { return 0.0 };
        let len = biases.len() / attend.heads;
        biases[head * len + (len / 2).saturating_add_signed(distance).min(len - 1)]
    }

    pub(crate) fn pool(&mut self, &Pool { input, reduction, output }: &Pool, row: usize, segment: Range<usize>) {
        let input = &self.buffers[input];
        let columns = (0..input.columns).map(|column| segment.clone().map(move |row| input.row(row)[column]));
        let larger = |most: f32, value: f32| if value > most || value.is_nan() { value } else { most };
        let result = match reduction {
            Reduction::Mean => {
                columns.map(|values| (values.map(f64::from).sum::<f64>() / segment.len() as f64) as f32).collect()
            }
            Reduction::Max => columns.map(|values| values.fold(f32::NEG_INFINITY, larger)).collect(),
            Reduction::Join => input.rows(segment.clone()).to_vec(),
        };
        self.store(output, row, Store::Overwrite, result);
    }

    pub(crate) fn map(&mut self, &Map { input, len, function, output }: &Map, row: usize) {
        let vectors = &self.parameters.vectors;
        let apply = |(column, value): (usize, f32)| match function {
            Mapping::Clamp { .. } if value.is_nan() => value,
            Mapping::Clamp { min, max } => value.max(vectors[min][0]).min(vectors[max][0]),
            Mapping::Standardise { factor, means, scales } => {
                (factor * value - vectors[means][column]) * vectors[scales][column]
            }
        };
        let results = Vec::from_iter(self.copy_of(input, len, row).into_iter().enumerate().map(apply));
        self.buffers[output.buffer].row_mut(row)[output.first..][..len].copy_from_slice(&results);
    }
}
