//! A model of how long a step takes, fitted to the steps that have run. The latency target and speculation both use it.
//!
//! The model is linear in a few measures of a step's work, its *terms*. Its coefficients, the `weights`, are not
//! negative, so more work never takes less time. Steps of similar shape share one data point, so that a thousand
//! decodes do not erase what one prefill has shown.
//!
//! Steps in which the image encoder works are left out of the fit. What they take beyond their spans' predicted time
//! gives the encoder's speed.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Work;

/// The cost of a row may rise at each of these row counts, since a small step is bound by reading the model from
/// memory.
const ROW_KNEES: [usize; 5] = [0, 3, 8, 24, 96];
/// The index of the first term for rows. Before it come the fixed cost, the rows of logits, two for attention, and
/// the rounds of a learned drafter.
const ROWS_TERM: usize = 5;
const TERMS: usize = ROWS_TERM + ROW_KNEES.len();
/// This many positions of attention cost roughly what a row does, which puts all terms on one scale.
const POSITIONS_PER_UNIT: f64 = 1024.0;
/// Weights are pulled toward zero, so that work that no step has shown lately looks cheap and gets tried.
const PULL_TO_ZERO: f64 = 1e-3;
/// The age, in steps, at which a data point counts a quarter as much in the fit.
const FADING_STEPS: f64 = 64.0;
/// A data point is the mean of about this many steps.
const STEPS_PER_POINT: f64 = 8.0;
/// A step counts as at most this much slower than expected, since one that was interrupted says little about the next.
const MAX_SURPRISE: f64 = 1.5;
/// The safety margin on predictions rises after a step that overruns it and sinks after any other, so that it settles
/// where this share of steps overrun it.
const OVERRUN_SHARE: f64 = 0.015;
const MARGIN_RISE: f64 = 0.04;
/// The model is trusted up to the most rows that a recent step had. That number decays by this factor at each step.
const TRUST_KEPT: f64 = 0.99;
/// What earlier steps have shown of the image encoder's speed fades by this factor at each step that encodes.
const ENCODING_KEPT: f64 = 0.75;

type Terms = [f64; TERMS];

#[derive(Default)]
struct DataPoint {
    terms: Terms,
    seconds: f64,
    count: f64,
    last_step: u64,
}

#[derive(Default)]
pub struct StepTimes {
    weights: Terms,
    points: BTreeMap<[u32; 4], DataPoint>,
    steps: u64,
    /// The share by which steps may overrun their predictions.
    margin: f64,
    trusted_rows: f64,
    encoder: EncoderTimes,
}

/// Fading sums over the steps that have encoded, and their ratio.
#[derive(Default)]
struct EncoderTimes {
    seconds: f64,
    units: f64,
    seconds_per_unit: f64,
}

impl EncoderTimes {
    fn observe(&mut self, units: usize, seconds: f64) {
        self.seconds = self.seconds * ENCODING_KEPT + seconds;
        self.units = self.units * ENCODING_KEPT + units as f64;
        self.seconds_per_unit = self.seconds.max(0.0) / self.units;
    }
}

fn terms(work: Work) -> Terms {
    let mut terms = [0.0; TERMS];
    let attention = [work.reads, work.pairs].map(|positions| positions as f64 / POSITIONS_PER_UNIT);
    terms[..ROWS_TERM].copy_from_slice(&[
        1.0,
        work.logit_rows as f64,
        attention[0],
        attention[1],
        work.draft_rounds as f64,
    ]);
    terms[ROWS_TERM..].copy_from_slice(&ROW_KNEES.map(|knee| work.rows.saturating_sub(knee) as f64));
    terms
}

impl StepTimes {
    /// Predicts the time of a step. The prediction is zero until a step has been observed.
    pub fn seconds(&self, work: Work) -> f64 {
        let spans: f64 = terms(work).iter().zip(&self.weights).map(|(term, weight)| term * weight).sum();
        spans + work.encoded as f64 * self.encoder.seconds_per_unit
    }

    /// Returns the longest predicted time, in seconds, at which a step still seldom takes longer than `limit`.
    pub fn safely_within(&self, limit: Duration) -> f64 {
        limit.as_secs_f64() / (1.0 + self.margin)
    }

    /// Returns whether a step of few rows has been observed. Until then, a step's fixed cost cannot be told from its
    /// rows'.
    pub(crate) fn has_seen_a_small_step(&self) -> bool {
        self.points.values().any(|point| point.terms[ROWS_TERM] <= ROW_KNEES[2] as f64)
    }

    /// Returns the number of rows beyond which a step is too unlike the recent ones to be predicted.
    pub(crate) fn max_predictable_rows(&self) -> usize {
        2 * self.trusted_rows as usize + ROW_KNEES[2]
    }

    /// Returns the same limit for the work of the image encoder.
    pub(crate) fn max_predictable_encoding(&self) -> usize {
        self.encoder.units as usize + ROW_KNEES[2]
    }

    pub fn observe(&mut self, work: Work, time: Duration) {
        if work.encoded > 0 {
            let spans = if work.rows > 0 { self.seconds(Work { encoded: 0, ..work }) } else { 0.0 };
            return self.encoder.observe(work.encoded, time.as_secs_f64() - spans);
        }
        let predicted = self.seconds(work);
        let mut seconds = time.max(Duration::from_nanos(1)).as_secs_f64();
        let shape =
            [work.rows.pow(2), work.logit_rows, work.reads / 256, work.draft_rounds].map(|count| (count + 1).ilog2());
        self.steps += 1;
        let point = self.points.entry(shape).or_default();
        // An old data point gives way to the machine's present speed.
        point.count = (point.count * fading(self.steps - point.last_step) + 1.0).min(STEPS_PER_POINT);
        if point.count > 2.0 {
            let overruns = f64::from(u8::from(seconds > predicted * (1.0 + self.margin)));
            self.margin = (self.margin + MARGIN_RISE * (overruns - OVERRUN_SHARE)).clamp(0.0, MAX_SURPRISE - 1.0);
            seconds = seconds.min(MAX_SURPRISE * predicted.max(point.seconds));
        }
        point.terms.iter_mut().zip(terms(work)).for_each(|(mean, term)| *mean += (term - *mean) / point.count);
        point.seconds += (seconds - point.seconds) / point.count;
        point.last_step = self.steps;
        self.trusted_rows = (self.trusted_rows * TRUST_KEPT).max(work.rows as f64);
        self.fit();
    }

    /// Fits the weights by least squares of the relative errors.
    fn fit(&mut self) {
        let mut equations = [[0.0; TERMS + 1]; TERMS];
        for DataPoint { terms, seconds, count, last_step } in self.points.values() {
            let weight = count.sqrt() * fading(self.steps - last_step) / seconds.powi(2);
            for (equation, term) in equations.iter_mut().zip(terms) {
                let others = terms.iter().chain([seconds]);
                equation.iter_mut().zip(others).for_each(|(sum, other)| *sum += weight * term * other);
            }
        }
        let shortest = self.points.values().map(|point| point.seconds).fold(f64::MAX, f64::min);
        (1..TERMS).for_each(|term| equations[term][term] += PULL_TO_ZERO / shortest.powi(2));
        self.weights = solve_without_negatives(equations);
    }
}

fn fading(age: u64) -> f64 {
    (1.0 + age as f64 / FADING_STEPS).powi(-2)
}

/// Solves the equations, fixing the most negative unknown at zero and solving again until none is negative. The
/// equations are positive definite, so no pivot is sought.
fn solve_without_negatives(mut equations: [[f64; TERMS + 1]; TERMS]) -> Terms {
    loop {
        let mut reduced = equations;
        for pivot in 0..TERMS {
            let source = reduced[pivot].map(|value| value / reduced[pivot][pivot]);
            for equation in &mut reduced {
                *equation = std::array::from_fn(|column| equation[column] - equation[pivot] * source[column]);
            }
            reduced[pivot] = source;
        }
        let solution = reduced.map(|equation| equation[TERMS]);
        let negative = (0..TERMS).filter(|&term| solution[term] < 0.0);
        let Some(worst) = negative.min_by(|&a, &b| solution[a].total_cmp(&solution[b])) else { return solution };
        equations[worst] = std::array::from_fn(|column| f64::from(u8::from(column == worst)));
        (0..TERMS).filter(|&term| term != worst).for_each(|term| equations[term][worst] = 0.0);
    }
}
