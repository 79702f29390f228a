//! Checks the logprobs of a whole model against a reference, such as float32 Transformers.
//!
//! Both the mean and the worst token are bounded. A bound is worth only as much as the faults that it catches, so every
//! check also plants two faults in the same model, and fails unless each bound catches its own.
//!
//! Where two experts nearly tie, any rounding may send a token to the other one, which moves that token and the later
//! ones by far more than the rounding does. No bound has to allow for that, because the check replays the reference's
//! routing: the experts are given the router's scores of a run in `f32`. Routers are checked by that run, which must
//! itself agree, and on each device by [`conformance`](crate::conformance). The selections of indexers are replayed
//! and checked in the same way.

mod scorer;

use std::collections::BTreeSet;

use flowrig_device::Device;
use flowrig_program::Mixture;
use flowrig_weights::Weights;
pub use scorer::Fault;
use scorer::{Changes, Choices, Scorer};

use crate::executable::Unrounded;
use crate::{Failure, Formats, Interpreter};

/// How far logprobs may be from the reference's, in nats. On the fixtures, a constant guess has a mean of 0.7 or more.
#[derive(Clone, Copy, Debug)]
pub struct Bound {
    pub mean: f32,
    pub worst: f32,
    /// The bound on the mean must notice if the scale of attention's scores is wrong by this factor.
    pub noticed_factor: f32,
}

impl Bound {
    /// Only the order of sums differs, and the reference has six decimals.
    pub const F32: Self = Self { mean: 1e-5, worst: 1e-4, noticed_factor: 1.001 };
    /// Weights are exact, and keys, values and perhaps activations are rounded to f16.
    pub const F16: Self = Self { mean: 0.005, worst: 0.05, noticed_factor: 1.05 };
    /// As `F16`, but the rounding is to bf16, or the cache is in int8.
    pub const BF16: Self = Self { mean: 0.04, worst: 0.3, noticed_factor: 1.5 };
    /// The weights are a checkpoint's own codes, and activations are rounded to int8.
    pub const INT8_ACTIVATIONS: Self = Self { mean: 0.06, worst: 0.5, noticed_factor: 1.5 };
    /// Both weights and activations are rounded to int8.
    pub const INT8: Self = Self { mean: 0.12, worst: 1.0, noticed_factor: 3.0 };

    pub fn judge(&self, actual: &[f32], expected: &[f32]) -> Result<(), Failure> {
        self.admit(Distance::between(actual, expected))
    }

    fn admit(&self, distance: Distance) -> Result<(), Failure> {
        match distance {
            Distance { mean, worst } if mean < self.mean && worst < self.worst => Ok(()),
            distance => Err(format!("the logprobs are off by {distance:?}, which exceeds {self:?}").into()),
        }
    }
}

/// The absolute differences of some logprobs from others. Both figures are NaN if any logprob is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Distance {
    pub mean: f32,
    pub worst: f32,
}

impl Distance {
    pub fn between(actual: &[f32], expected: &[f32]) -> Self {
        assert_eq!(actual.len(), expected.len());
        let differences = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs());
        let worst = differences.clone().max_by(f32::total_cmp).expect("a text is not empty");
        Self { mean: differences.sum::<f32>() / actual.len() as f32, worst }
    }
}

/// Whether a token keeps its experts if their scores fall by `error` and all others rise by that, and also if the
/// scores of their whole groups fall.
fn is_clear_choice(mixture: &Mixture, scores: &[f32], vectors: &[Vec<f32>], error: f32) -> bool {
    let choice = |scores: &[f32]| BTreeSet::from_iter(mixture.choose(scores, vectors).iter().map(|pick| pick.0));
    let chosen = choice(scores);
    let group_size = mixture.routing.experts / mixture.routing.sigmoid.map_or(1, |sigmoid| sigmoid.groups);
    [1, group_size].into_iter().all(|size| {
        let falls = |expert: usize| chosen.iter().any(|own| own / size == expert / size);
        let moved = |(expert, score): (usize, &f32)| if falls(expert) { score - error } else { score + error };
        choice(&Vec::from_iter(scores.iter().enumerate().map(moved))) == chosen
    })
}

/// A text, with the logprob of each token after the first, and the routing that led to them.
pub struct Reference {
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
    choices: Choices,
}

impl Reference {
    /// Takes the `logprobs` that another program has computed in `f32`. The routing comes from the interpreter with the
    /// checkpoint's exact weights, and this fails unless that gives the same logprobs.
    pub fn new(weights: &Weights, tokens: Vec<u32>, logprobs: Vec<f32>) -> Result<Self, Failure> {
        let own = Self::record(&Unrounded, weights, Formats::F32, tokens)?;
        Bound::F32.judge(&own.logprobs, &logprobs).map_err(|failure| format!("in the interpreter, {failure}"))?;
        Ok(Self { logprobs, ..own })
    }

    /// Takes both the logprobs and the routing from the interpreter in these formats.
    pub fn interpreted(weights: &Weights, formats: Formats, tokens: Vec<u32>) -> Result<Self, Failure> {
        Self::record(&Interpreter, weights, formats, tokens)
    }

    fn record(device: &dyn Device, weights: &Weights, formats: Formats, tokens: Vec<u32>) -> Result<Self, Failure> {
        let recorded = Some(Choices::none_yet(&weights.program));
        let mut scorer = Scorer::load(device, weights, formats, tokens.len())?;
        let (logprobs, changes) = scorer.score(&tokens, Changes { recorded, ..Changes::default() })?;
        Ok(Self { tokens, logprobs, choices: changes.recorded.unwrap_or_default() })
    }

    /// Loads the model on `device`, and returns its distance from this reference with each of the faults, or with none.
    pub fn distances<const N: usize>(
        &self,
        device: &dyn Device,
        weights: &Weights,
        formats: Formats,
        faults: [Option<Fault>; N],
    ) -> Result<[Distance; N], Failure> {
        let mut scorer = Scorer::load(device, weights, formats, self.tokens.len())?;
        let mut distances = [Distance::default(); N];
        for (distance, fault) in distances.iter_mut().zip(faults) {
            let changes = Changes { replayed: Some(self.choices.clone()), recorded: None, fault };
            *distance = Distance::between(&scorer.score(&self.tokens, changes)?.0, &self.logprobs);
        }
        Ok(distances)
    }

    /// Judges the logprobs of a server, whose routing cannot be replayed. All tokens count for the mean. The worst
    /// token is sought among those whose choice of experts is clear, by a margin of twice the error that a logprob
    /// typically has.
    pub fn judge_served(&self, weights: &Weights, logprobs: &[f32], bound: Bound) -> Result<(), Failure> {
        let vectors = weights.vectors()?;
        let is_clear = |&token: &usize| {
            weights.program.mixtures.iter().zip(&self.choices.router_scores).all(|(mixture, scores)| {
                let columns = scores.len() / self.logprobs.len();
                let scores = Vec::from_iter(scores.range(token * columns..).take(columns).copied());
                is_clear_choice(mixture, &scores, &vectors, bound.mean)
            })
        };
        let clear = Vec::from_iter((0..logprobs.len()).filter(is_clear));
        if clear.len() < logprobs.len() * 9 / 10 {
            return Err("so many tokens have experts that nearly tie that the worst token would mean little".into());
        }
        let [actual, expected] =
            [logprobs, &self.logprobs].map(|all| Vec::from_iter(clear.iter().map(|&token| all[token])));
        let worst = Distance::between(&actual, &expected).worst;
        bound.admit(Distance { worst, ..Distance::between(logprobs, &self.logprobs) })
    }

    /// Returns the fault that skips the row of the least likely token. Another's logprob may be near a uniform guess
    /// anyway.
    pub fn skipped_row(&self) -> Fault {
        let row = (0..self.logprobs.len()).min_by(|&a, &b| self.logprobs[a].total_cmp(&self.logprobs[b]));
        Fault::SkippedRow(row.expect("a text is not empty"))
    }

    /// Checks that the model on `device` is within `bound`, and that the limits on the mean and on the worst token each
    /// catch a planted fault.
    pub fn check(&self, device: &dyn Device, weights: &Weights, formats: Formats, bound: Bound) -> Result<(), Failure> {
        let faults = [None, Some(Fault::ScoreScale(bound.noticed_factor)), Some(self.skipped_row())];
        let [clean, scaled, skipped] = self.distances(device, weights, formats, faults)?;
        bound.admit(clean)?;
        if scaled.mean < bound.mean {
            return Err(format!("the mean of {bound:?} misses a wrong scale of attention: {scaled:?}").into());
        }
        if skipped.worst < bound.worst {
            return Err(format!("the worst token of {bound:?} misses a skipped row: {skipped:?}").into());
        }
        Ok(())
    }
}
