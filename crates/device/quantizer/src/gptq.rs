//! GPTQ: rounds weights one input after the other, each time making up for the errors so far.
//!
//! With the inputs' moments as `R * R^T` for an upper triangular `R`, a row's errors `e` cost the squared length of
//! `e * R`. Its element `j` is least if weight `j` is rounded towards `w[j] + sum(e[i] * R[i, j] / R[j, j] for i < j)`.
//!
//! A *block* is 64 inputs that are rotated together and share a scale. It is *narrow* if its codes have four bits, and
//! *wide* if they have more.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, get_global_parallelism};
use flowrig_quant::groups::{BLOCK, Codes, Row};
use flowrig_quant::{int4, int8};
use half::bf16;
use rayon::prelude::*;

use crate::floats::Floats;
use crate::moments::Hessian;
use crate::plan::Plan;

/// The techniques of the quantizer. Each can be turned off, to measure what it gains.
#[derive(Clone, Copy, Debug)]
pub struct Techniques {
    /// Whether four-bit codes stand for the levels of a lookup table, instead of evenly spaced ones.
    pub table: bool,
    pub clipping: bool,
    pub reordering: bool,
    /// Whether the blocks whose errors cost most get six or eight bits.
    pub outliers: bool,
    pub gptq: bool,
}

impl Techniques {
    pub const ALL: Self = Self { table: true, clipping: true, reordering: true, outliers: true, gptq: true };

    /// Returns the values that four-bit codes stand for.
    pub(crate) fn levels(self) -> [i8; 16] {
        const EVEN: [i8; 16] = [-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15];
        if self.table { int4::LEVELS } else { EVEN }
    }
}

/// This many scales are tried for each block, side by side.
const TRIALS: usize = 8;

/// The levels that a block's codes can stand for.
struct Grid {
    /// The nearest level to each half step from -128 on.
    nearest: [f32; 512],
    largest: f32,
    is_narrow: bool,
}

impl Grid {
    fn new(codes: Codes) -> Self {
        let levels = Vec::from_iter(codes.levels().into_iter().map(f32::from));
        let nearest = |step: usize| {
            let value = (step as f32 + 0.5) / 2.0 - 128.0;
            *levels.iter().min_by(|a, b| (*a - value).abs().total_cmp(&(*b - value).abs())).expect("there are levels")
        };
        Self { nearest: std::array::from_fn(nearest), largest: levels[levels.len() - 1], is_narrow: codes.bits() == 4 }
    }

    #[inline(always)]
    fn nearest(&self, value: f32) -> f32 {
        self.nearest[((2.0 * value + 256.0) as usize).min(511)]
    }

    /// Returns the scales to try, rounded as they are stored. The smaller ones clip
    /// the largest weights, and resolve the others more finely.
    fn scales(&self, targets: &[f32], clips: bool) -> [f32; TRIALS] {
        let peak = targets.iter().fold(0.0, |peak: f32, target| peak.max(target.abs()));
        let spread = (targets.iter().map(|target| target * target).sum::<f32>() / BLOCK as f32).sqrt();
        let (least, step) = match (clips, self.is_narrow) {
            (false, _) => (peak, 0.0),
            (true, true) => (f32::min(2.2 * spread, 0.85 * peak), 0.06),
            (true, false) => (0.92 * peak, 0.025),
        };
        std::array::from_fn(|trial| bf16::from_f32(least * (1.0 + step * trial as f32) / self.largest).to_f32())
    }
}

/// How the rounding error of each weight in a block shifts the targets of the later ones, and what it costs.
struct Feedback {
    /// `[i][j]` carries the error of weight `i` to a later weight `j`.
    carries: Vec<[f32; BLOCK]>,
    costs: [f32; BLOCK],
}

impl Feedback {
    /// Rounds `targets` with each of `scales`, and returns the scale and levels that cost least.
    fn round(&self, grid: &Grid, scales: [f32; TRIALS], weights: &[f32], targets: &[f32]) -> (f32, [f32; BLOCK]) {
        let factors = scales.map(|scale| if scale.is_normal() { scale.recip() } else { 0.0 });
        let mut wanted: [_; BLOCK] = std::array::from_fn(|index| [targets[index]; TRIALS]);
        let (mut levels, mut costs) = ([[0.0; TRIALS]; BLOCK], [0.0; TRIALS]);
        for index in 0..BLOCK {
            let mut errors = [0.0; TRIALS];
            for trial in 0..TRIALS {
                levels[index][trial] = grid.nearest(wanted[index][trial] * factors[trial]);
                let value = levels[index][trial] * scales[trial];
                costs[trial] += self.costs[index] * (wanted[index][trial] - value).powi(2);
                errors[trial] = weights[index] - value;
            }
            for (wanted, carry) in wanted.iter_mut().zip(&self.carries[index]).skip(index + 1) {
                wanted.iter_mut().zip(errors).for_each(|(wanted, error)| *wanted += error * carry);
            }
        }
        let best = (0..TRIALS).min_by(|&a, &b| costs[a].total_cmp(&costs[b])).expect("there are trials");
        (scales[best], levels.map(|levels| levels[best]))
    }
}

/// Returns the quantized weight rows, or `None` if the weights or the moments are not finite.
pub(crate) fn quantize(weights: &Floats, hessian: &Hessian, plan: &Plan, techniques: Techniques) -> Option<Vec<Row>> {
    // Wide blocks go last, where they take up the others' errors. Otherwise the costliest go first.
    let mut turns = Vec::from_iter(0..plan.bits.len());
    turns.sort_by(|&a, &b| plan.bits[a].cmp(&plan.bits[b]).then(plan.stakes[b].total_cmp(&plan.stakes[a])));
    let places = turns.iter().flat_map(|block| block * BLOCK..(block + 1) * BLOCK);
    let channels = Vec::from_iter(places.map(|place| plan.order.get(place).copied()));
    let (len, count) = (channels.len(), weights.rows());
    let mut carries = if techniques.gptq { hessian.factor(&channels)? } else { Mat::identity(len, len) };
    let pivots = Vec::from_iter(carries.diagonal().column_vector().iter().copied());
    for (column, pivot) in pivots.iter().enumerate() {
        carries.col_as_slice_mut(column).iter_mut().for_each(|carry| *carry /= pivot);
    }

    // A block holds its rotated weights until its turn, and then their errors.
    let (mut errors, mut targets) = (vec![0.0; count * len], vec![0.0; count * BLOCK]);
    errors.par_chunks_mut(len).zip(weights.values.par_chunks(weights.inputs)).for_each(|(rotated, row)| {
        rotated.iter_mut().zip(&channels).for_each(|(value, channel)| *value = channel.map_or(0.0, |input| row[input]));
        int8::rotate(rotated);
    });
    let mut rows = vec![Row::default(); count];
    rows.iter_mut().for_each(|row| row.reset(len));
    for (start, block) in (0..).step_by(BLOCK).zip(turns) {
        let earlier = MatRef::from_column_major_slice(&errors, len, count).subrows(0, start);
        let carried = MatMut::from_column_major_slice_mut(&mut targets, BLOCK, count);
        let (from_earlier, threads) = (carries.submatrix(0, start, start, BLOCK).transpose(), get_global_parallelism());
        matmul(carried, Accum::Replace, from_earlier, earlier, 1.0, threads);
        let largest = pivots[start..][..BLOCK].iter().copied().fold(0.0, f32::max);
        let feedback = Feedback {
            carries: Vec::from_iter(
                (start..start + BLOCK).map(|from| std::array::from_fn(|to| carries[(from, start + to)])),
            ),
            costs: std::array::from_fn(|index| (pivots[start + index] / largest).powi(2)),
        };
        let grid = Grid::new(flowrig_quant::stored::codes(plan.bits[block], techniques.levels())?);
        (&mut rows, errors.par_chunks_mut(len), targets.par_chunks_mut(BLOCK)).into_par_iter().for_each(
            |(row, errors, targets)| {
                let weights = &mut errors[start..][..BLOCK];
                targets.iter_mut().zip(&*weights).for_each(|(target, weight)| *target += weight);
                let (scale, levels) =
                    feedback.round(&grid, grid.scales(targets, techniques.clipping), weights, targets);
                weights.iter_mut().zip(levels).for_each(|(weight, level)| *weight -= level * scale);
                row.levels[block * BLOCK..][..BLOCK].copy_from_slice(&levels.map(|level| level as i8));
                row.set_group(block * BLOCK, BLOCK, scale, 0.0);
            },
        );
    }
    errors.iter().all(|error| error.is_finite()).then_some(rows)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::moments::Moments;
    use crate::plan;

    const ROWS: usize = 64;
    const INPUTS: usize = 200;

    /// The squared error of the outputs, on other inputs than it was calibrated with.
    fn error(samples: usize, techniques: Techniques, mut spare_bits: f64) -> f32 {
        let random = &mut StdRng::seed_from_u64(1);
        let weights =
            Floats { inputs: INPUTS, values: (0..ROWS * INPUTS).map(|_| random.random_range(-1.0..1.0)).collect() };
        // Neighbours are correlated, and a few channels are outliers.
        let mut input = || {
            let mut value = 0.0;
            Vec::from_iter((0..INPUTS).map(|channel| {
                value = 0.95 * value + random.random_range(-1.0..1.0);
                if channel % 50 == 7 { 10.0 * value } else { value }
            }))
        };
        let (tests, mut moments) = (Vec::from_iter((0..50).map(|_| input())), Moments::new(INPUTS));
        (0..samples).for_each(|_| moments.add(&input(), 1.0));
        let hessian = moments.finish();
        let mut plan = Plan::new(&weights, &hessian, plan::order(&hessian, INPUTS, INPUTS), 1.0);
        plan::widen(&mut [&mut plan], &mut spare_bits);
        let mut sum = 0.0;
        for (row, weights) in
            quantize(&weights, &hessian, &plan, techniques).unwrap().iter().zip(weights.values.chunks(INPUTS))
        {
            let mut values = row.values();
            int8::rotate(&mut values);
            for test in &tests {
                let terms =
                    plan.order.iter().zip(&values).map(|(&input, value)| (value - weights[input]) * test[input]);
                sum += terms.sum::<f32>().powi(2);
            }
        }
        sum
    }

    #[test]
    fn each_technique_lowers_the_error_of_the_outputs() {
        let plain = Techniques { gptq: false, ..Techniques::ALL };
        let rounded = error(1500, plain, 0.0);
        assert!(error(1500, Techniques::ALL, 0.0) < 0.5 * rounded);
        assert!(error(1500, plain, (4 * ROWS * BLOCK) as f64) < 0.8 * rounded);
        assert!(error(1500, Techniques { clipping: false, ..plain }, 0.0) > rounded);
    }

    #[test]
    fn few_samples_or_none_do_no_harm() {
        let rounded = error(0, Techniques { gptq: false, ..Techniques::ALL }, 0.0);
        assert!([0, 1, 20].iter().all(|&samples| error(samples, Techniques::ALL, 0.0) < 1.2 * rounded));
    }
}
