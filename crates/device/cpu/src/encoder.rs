//! Runs the operations that only encoders have.

use std::ops::Range;

use flowrig_kernels::{Bidirectional, Kernels, Matrix};
use flowrig_program::{Map, Mapping, Pool, Reduction, SelfAttend};

use crate::executable::DISTINCT;
use crate::parameters::Parameters;

/// What these operations read and write, for one batch.
pub(crate) struct Encoder<'a> {
    pub kernels: &'a mut Kernels,
    pub buffers: &'a mut [Matrix],
    pub parameters: &'a Parameters,
    pub rows: Range<usize>,
    pub segments: &'a [Range<usize>],
}

impl Encoder<'_> {
    pub fn attend(self, attend: &SelfAttend, may_round: bool) {
        let Self { kernels, buffers, parameters, rows, segments } = self;
        let mut output = buffers[attend.output].take();
        let job = Bidirectional {
            input: &buffers[attend.input],
            heads: attend.heads,
            head_size: attend.head_size,
            norms: attend.norms.map(|norms| norms.map(|norm| &parameters.norms[norm])),
            rotations: attend.rotations.map(|rotations| &buffers[rotations]),
            scale: attend.score_scale,
            reach: attend.reach,
            distance_biases: attend.distance_biases.map(|biases| &parameters.vectors[biases][..]),
            may_round,
        };
        kernels.attend_within(&job, segments, rows, &mut output);
        buffers[attend.output] = output;
    }

    pub fn pool(self, &Pool { input, reduction, output }: &Pool) {
        let Self { kernels, buffers, rows, segments, .. } = self;
        let [input, output] = buffers.get_disjoint_mut([input, output]).expect(DISTINCT);
        kernels.for_each_row(rows.clone(), output, &|row, results| {
            let segment = &segments[row - rows.start];
            let terms = segment.clone().map(|row| input.row(row));
            match reduction {
                Reduction::Mean => {
                    fold(results, 0.0, terms, |sum, value| sum + value);
                    results.iter_mut().for_each(|sum| *sum /= segment.len() as f32);
                }
                Reduction::Max => {
                    let larger = |most: f32, value: f32| if value > most || value.is_nan() { value } else { most };
                    fold(results, f32::NEG_INFINITY, terms, larger);
                }
                Reduction::Join => {
                    results.chunks_mut(input.columns()).zip(terms).for_each(|(part, row)| part.copy_from_slice(row));
                }
            }
        });
    }

    pub fn map(self, &Map { input, len, function, output }: &Map) {
        let Self { kernels, buffers, parameters: Parameters { vectors, .. }, rows, .. } = self;
        let mut written = buffers[output.buffer].take();
        kernels.for_each_row(rows, &mut written, &|row, values| {
            let values = &mut values[output.first..][..len];
            if input != output {
                values.copy_from_slice(&buffers[input.buffer].row(row)[input.first..][..len]);
            }
            match function {
                Mapping::Clamp { min, max } => {
                    let [min, max] = [min, max].map(|bound| vectors[bound][0]);
                    // `f32::clamp` would panic on a checkpoint whose bounds are the wrong way round.
                    let raise = |value: f32| if value < min { min } else { value };
                    values.iter_mut().for_each(|value| *value = if raise(*value) > max { max } else { raise(*value) });
                }
                Mapping::Standardise { factor, means, scales } => {
                    for (value, (mean, scale)) in values.iter_mut().zip(vectors[means].iter().zip(&vectors[scales])) {
                        *value = (factor * *value - mean) * scale;
                    }
                }
            }
        });
        buffers[output.buffer] = written;
    }
}

/// Combines each column of some rows, from the first row to the last.
fn fold<'a>(results: &mut [f32], start: f32, rows: impl Iterator<Item = &'a [f32]>, combine: impl Fn(f32, f32) -> f32) {
    results.fill(start);
    for row in rows {
        results.iter_mut().zip(row).for_each(|(result, &value)| *result = combine(*result, value));
    }
}
