//! The gated short convolution against its definition, and the ways in which a step can use the state slots.

use std::ops::Range;

use flowrig_kernels::{Convolution, Form, Kernels, Matrix, StateRows};

use crate::{assert_close, bits, kernels_for_each_isa, matrix_of, nan_matrix, random_rows};

const TOKENS: usize = 12;
const SLOTS: usize = 4;
/// Other layers' states lie before and after this layer's.
const MARGIN: usize = 3;

/// One layer, and its input for one sequence.
struct Case {
    channels: usize,
    width: usize,
    filters: Vec<f32>,
    bias: Option<Vec<f32>>,
    input: Vec<Vec<f32>>,
}

/// A span's positions, the slot that it reads, and each slot that it writes with the number of tokens in that state.
type Span<'a> = (Range<usize>, Option<usize>, &'a [(usize, usize)]);

/// Returns layers whose channels lie below, on and above the width of a vector and of a task.
fn cases() -> impl Iterator<Item = Case> {
    [(1, 3), (15, 2), (64, 3), (65, 4), (600, 3)].into_iter().map(|(channels, width)| Case {
        channels,
        width,
        filters: random_rows(1, 1, channels * width).remove(0),
        bias: (channels % 2 == 1).then(|| random_rows(2, 1, channels).remove(0)),
        input: random_rows(3, TOKENS, 3 * channels),
    })
}

impl Case {
    fn reference(&self, position: usize, channel: usize) -> f32 {
        let input = |position: usize, part: usize| self.input[position][part * self.channels + channel];
        let weight = |age: usize| self.filters[(channel + 1) * self.width - 1 - age];
        let term = |age: usize| weight(age) * input(position - age, 0) * input(position - age, 2);
        let sum: f32 = (0..self.width.min(position + 1)).map(term).sum();
        input(position, 1) * (sum + self.bias.as_ref().map_or(0.0, |bias| bias[channel]))
    }

    fn unwritten_states(&self, kernels: &mut Kernels) -> Matrix {
        nan_matrix(kernels, SLOTS, (self.width - 1) * self.channels + 2 * MARGIN)
    }

    /// Runs one step, and returns the outputs of its spans.
    fn step(&self, kernels: &mut Kernels, states: &mut Matrix, spans: &[Span]) -> Vec<Vec<f32>> {
        let mut rows = Vec::new();
        let mut sequences = Vec::new();
        for (positions, read, writes) in spans {
            let first = rows.len();
            rows.extend_from_slice(&self.input[positions.clone()]);
            let writes = writes.iter().map(|&(end, slot)| (first + end - 1 - positions.start, slot)).collect();
            sequences.push(StateRows { rows: first..rows.len(), read: *read, writes });
        }
        let layer =
            Convolution { width: self.width, filters: &self.filters, bias: self.bias.as_deref(), state_offset: MARGIN };
        let input = matrix_of(kernels, &rows);
        let mut output = nan_matrix(kernels, rows.len(), self.channels);
        kernels.filter(Form::Gated, &sequences, states, layer, &input, &mut output);
        output.rows_mut().map(|row| row.to_vec()).collect()
    }

    fn whole(&self, kernels: &mut Kernels) -> Vec<Vec<f32>> {
        let mut states = self.unwritten_states(kernels);
        let rows = self.step(kernels, &mut states, &[(0..TOKENS, None, &[])]);
        assert!(states.rows_mut().flatten().all(|value| value.is_nan()), "no write was asked for");
        rows
    }
}

#[test]
fn a_convolution_matches_its_definition() {
    for case in cases() {
        let expected = (0..TOKENS * case.channels).map(|at| case.reference(at / case.channels, at % case.channels));
        let expected = Vec::from_iter(expected);
        for mut kernels in kernels_for_each_isa(3) {
            assert_close(&case.whole(&mut kernels).concat(), &expected, 1e-6, kernels.isa().name());
        }
    }
}

#[test]
fn a_span_goes_on_from_any_state_with_the_same_bits() {
    let steps: [&[Span]; 4] = [
        // One span writes several states, of which the first is shorter than a filter and two are the same.
        &[(0..6, None, &[(1, 0), (4, 1), (4, 2), (6, 3)])],
        // These overwrite the slots that they read, after one token, and before their last.
        &[(1..2, Some(0), &[(2, 0)]), (4..9, Some(1), &[(5, 1)]), (0..3, None, &[])],
        // Two spans read one slot.
        &[(4..7, Some(2), &[]), (4..5, Some(2), &[]), (2..3, Some(0), &[(3, 0)])],
        &[(3..12, Some(0), &[]), (5..8, Some(1), &[]), (6..7, Some(3), &[])],
    ];
    for case in cases() {
        for (mut alone, mut kernels) in kernels_for_each_isa(1).zip(kernels_for_each_isa(3)) {
            let whole = case.whole(&mut alone);
            let mut states = case.unwritten_states(&mut kernels);
            for spans in steps {
                let expected = Vec::from_iter(spans.iter().map(|span| whole[span.0.clone()].concat())).concat();
                assert_eq!(bits(&case.step(&mut kernels, &mut states, spans).concat()), bits(&expected), "{spans:?}");
            }
            let margins = |slot: &mut [f32]| [&slot[..MARGIN], &slot[slot.len() - MARGIN..]].concat();
            assert!(states.rows_mut().flat_map(margins).all(f32::is_nan));
        }
    }
}
