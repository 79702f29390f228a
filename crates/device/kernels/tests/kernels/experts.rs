//! Checks routing and the expert kernels against dense layers that run every expert on every row.

use std::ops::Range;

use flowrig_kernels::{Choice, Expert, Kernels, LinearSource, Norm, Routes, Store};
use flowrig_quant::{Activation, Gate, WeightFormat};

use crate::linear::{FORMATS, pack};
use crate::{assert_close, bits, dot, isas, kernels_for_each_isa, matrix_of, nan_matrix, normalised, random_rows};

const ROWS: usize = 90;
const EXPERTS: usize = 7;
const HIDDEN: usize = 70;
const INNER: usize = 37;
const THREE: Choice = Choice::softmax(EXPERTS, 3);

struct Layer {
    kernels: Kernels,
    norm: Norm,
    experts: Vec<Expert>,
    scores: Vec<Vec<f32>>,
    input: Vec<Vec<f32>>,
}

impl Layer {
    fn new(mut kernels: Kernels, format: WeightFormat) -> Self {
        let expert = |seed: u64| {
            let (gate_up, down) = (random_rows(seed, 2 * INNER, HIDDEN), random_rows(seed + 50, HIDDEN, INNER));
            let (gated, bias) = (Activation::Gated(Gate::Silu), random_rows(seed + 100, 1, HIDDEN));
            let gate_up = pack(&mut kernels, &gate_up, format, gated, None);
            Expert { gate_up, down: pack(&mut kernels, &down, format, Activation::None, Some(&bias[0])) }
        };
        let experts = (0..EXPERTS as u64).map(expert).collect();
        // Every row goes to expert 5 and none to expert 2, and the first row's scores are all equal.
        let mut scores = random_rows(200, ROWS, EXPERTS);
        scores.iter_mut().for_each(|row| (row[5], row[2]) = (1.5, -2.0));
        scores[0] = vec![0.25; EXPERTS];
        let norm = Norm::new(vec![0.2; HIDDEN], 0.1);
        Self { kernels, norm, experts, scores, input: random_rows(201, ROWS, HIDDEN) }
    }

    /// Runs the `held` experts on all rows, `rows_per_step` at a time, and returns the residual stream.
    fn run(&mut self, choice: Choice, held: Range<usize>, rows_per_step: usize) -> Vec<Vec<f32>> {
        let kernels = &mut self.kernels;
        let (scores, mut hidden) = (matrix_of(kernels, &self.scores), matrix_of(kernels, &self.input));
        let mut inner = nan_matrix(kernels, ROWS * choice.count, INNER);
        for start in (0..ROWS).step_by(rows_per_step) {
            let (rows, experts) = (start..ROWS.min(start + rows_per_step), &self.experts[held.clone()]);
            let routes = Routes::new(rows.clone(), &kernels.pick(&scores, rows, choice), &Vec::from_iter(held.clone()));
            kernels.gate_experts(&routes, Some(&self.norm), experts, &hidden, &mut inner);
            kernels.add_experts(&routes, experts, &inner, &mut hidden);
        }
        hidden.rows_mut().map(|row| row.to_vec()).collect()
    }

    /// Runs every expert on every row as a dense layer.
    fn reference(&mut self, choice: Choice, held: Range<usize>) -> Vec<Vec<f32>> {
        let (kernels, mut sums) = (&mut self.kernels, self.input.clone());
        let input = matrix_of(kernels, &self.input);
        let (mut inner, mut output) = (nan_matrix(kernels, ROWS, INNER), nan_matrix(kernels, ROWS, HIDDEN));
        for index in held {
            kernels.project(
                &input,
                0..ROWS,
                Some(&self.norm),
                &self.experts[index].gate_up,
                &mut inner,
                Store::Overwrite,
            );
            kernels.project(&inner, 0..ROWS, None, &self.experts[index].down, &mut output, Store::Overwrite);
            for (row, (sums, scores)) in sums.iter_mut().zip(&self.scores).enumerate() {
                let mut ranked = Vec::from_iter(0..EXPERTS);
                ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
                let counted = &ranked[..if choice.normalises { choice.count } else { EXPERTS }];
                let weight = scores[index].exp() / counted.iter().map(|&expert| scores[expert].exp()).sum::<f32>();
                if ranked[..choice.count].contains(&index) {
                    sums.iter_mut().zip(output.row(row)).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        }
        sums
    }
}

#[test]
fn each_row_gets_the_weighted_outputs_of_its_experts_that_are_held() {
    let choices =
        [(3, true), (1, false), (EXPERTS, false)].map(|(count, normalises)| Choice { count, normalises, ..THREE });
    for (kernels, format) in FORMATS.into_iter().flat_map(|format| kernels_for_each_isa(3).zip([format; 4])) {
        let mut layer = Layer::new(kernels, format);
        for (choice, held) in choices.into_iter().flat_map(|choice| [0..EXPERTS, 3..6, 2..3].map(|held| (choice, held)))
        {
            let case = format!("{} {format} {choice:?} {held:?}", layer.kernels.isa().name());
            let expected = layer.reference(choice, held.clone());
            assert_close(&layer.run(choice, held, ROWS).concat(), &expected.concat(), 1e-5, &case);
        }
    }
}

#[test]
fn the_bits_do_not_depend_on_other_rows_or_threads() {
    for (isa, format) in isas().flat_map(|isa| FORMATS.map(|format| (isa, format))) {
        let run = |threads, rows_per_step| {
            bits(
                &Layer::new(Kernels::new(isa, threads).unwrap(), format).run(THREE, 0..EXPERTS, rows_per_step).concat(),
            )
        };
        let alone = run(1, 1);
        for (threads, rows_per_step) in [(1, ROWS), (2, 7), (4, ROWS), (9, 1), (9, 64), (9, ROWS)] {
            assert!(run(threads, rows_per_step) == alone, "{} {format} {threads} {rows_per_step}", isa.name());
        }
    }
}

#[test]
fn a_score_that_is_not_finite_spoils_its_own_row_only() {
    let mut layer = Layer::new(kernels_for_each_isa(2).next().unwrap(), FORMATS[0]);
    (layer.scores[1][6], layer.scores[2], layer.scores[3][0]) = (f32::NAN, vec![f32::NAN; EXPERTS], f32::INFINITY);
    for (index, row) in layer.run(THREE, 0..EXPERTS, ROWS).iter().enumerate() {
        assert!(row.iter().all(|value| value.is_nan() == (1..=3).contains(&index)), "row {index}");
    }
}

#[test]
fn a_router_gives_its_products_with_the_same_bits_for_any_rows_and_threads() {
    let weights = random_rows(1, EXPERTS, HIDDEN);
    let bias = &random_rows(2, 1, EXPERTS)[0];
    let rows = random_rows(3, 30, HIDDEN);
    let read_rows = &|range: Range<usize>, values: &mut [f32]| {
        values.copy_from_slice(&weights[range].concat());
        Ok(())
    };
    let activation = Activation::None;
    let source = LinearSource { inputs: HIDDEN, outputs: EXPERTS, activation, read_rows, bias: Some(bias) };
    let gains = [0.2; HIDDEN];
    let norm = Norm::new(gains.into(), 0.1);
    for (isa, norm) in isas().flat_map(|isa| [(isa, None), (isa, Some(&norm))]) {
        let run = |threads, rows_per_step| {
            let kernels = &mut Kernels::new(isa, threads).unwrap();
            let router = kernels.pack_router(&source).unwrap();
            let input = matrix_of(kernels, &rows);
            let mut scores = nan_matrix(kernels, rows.len(), EXPERTS);
            for start in (0..rows.len()).step_by(rows_per_step) {
                kernels.score(&input, start..rows.len().min(start + rows_per_step), norm, &router, &mut scores);
            }
            Vec::from_iter(scores.rows_mut().flatten().map(|score| *score))
        };
        let expected = rows.iter().flat_map(|row| {
            let row = if norm.is_some() { normalised(row, &gains, 0.1) } else { row.clone() };
            weights.iter().zip(bias).map(move |(weights, bias)| dot(&row, weights) + bias)
        });
        let together = run(1, rows.len());
        assert_close(&together, &Vec::from_iter(expected), 1e-5, isa.name());
        for (threads, rows_per_step) in [(3, 1), (2, 7), (9, 11)] {
            assert_eq!(bits(&run(threads, rows_per_step)), bits(&together), "{} {threads}", isa.name());
        }
    }
}
