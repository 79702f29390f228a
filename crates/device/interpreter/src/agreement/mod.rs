//! Checks the logprobs of a whole model against a reference, such as float32 Transformers.
//!
//! Both the mean and the worst token are bounded. A bound is worth only as much as the faults that it catches, so every
//! check also plants two faults in the same model, and fails unless each bound catches its own.
//!
//! Where two experts nearly tie, any rounding may send a token to the other one, which moves that token and the later ones
//! by far more than the rounding does. No bound has to allow for that, because the check replays the reference's routing:
//! the experts are given the router's scores of a run in `f32`. Routers are checked by that run, which must itself agree,
//! and on each device by [`conformance`](crate::conformance).

mod scorer;

use flowrig_device::Device;
use flowrig_weights::Weights;
use scorer::{Changes, RouterScores, Scorer};

use crate::{Failure, Formats, Interpreter};

/// How far logprobs may be from the reference's, in nats. The fixtures' logprobs lie 0.7 to 2 nats from their own mean.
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
    pub const F16: Self = Self { mean: 0.005, worst: 0.03, noticed_factor: 1.05 };
    /// The same are rounded to bf16 or to eight-bit integers.
    pub const BF16: Self = Self { mean: 0.04, worst: 0.3, noticed_factor: 1.5 };
    /// The weights are a checkpoint's own codes, and activations are rounded to int8.
    pub const INT8_ACTIVATIONS: Self = Self { mean: 0.06, worst: 0.4, noticed_factor: 1.5 };
    /// Both weights and activations are rounded to int8.
    pub const INT8: Self = Self { mean: 0.12, worst: 0.7, noticed_factor: 2.0 };

    pub fn judge(&self, actual: &[f32], expected: &[f32]) -> Result<(), Failure> {
        match Distance::between(actual, expected) {
            Distance { mean, worst } if mean < self.mean && worst < self.worst => Ok(()),
            distance => Err(format!("the logprobs are off by {distance:?}, which exceeds {self:?}").into()),
        }
    }
}

/// The absolute differences of some logprobs from others. Both figures are NaN if any logprob is.
#[derive(Clone, Copy, Debug)]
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

/// A text, with the logprob of each token after the first, and the routing that led to them.
pub struct Reference {
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
    routing: RouterScores,
}

impl Reference {
    /// Takes the logprobs and the routing from the interpreter.
    pub fn interpreted(weights: &Weights, formats: Formats, tokens: Vec<u32>) -> Result<Self, Failure> {
        let recorded = Some(vec![Default::default(); weights.program.mixtures.len()]);
        let (logprobs, changes) = Scorer::load(&Interpreter, weights, formats, tokens.len())?.score(
            &tokens[..tokens.len() - 1],
            &tokens[1..],
            Changes { recorded, ..Changes::default() },
        )?;
        Ok(Self { tokens, logprobs, routing: changes.recorded.unwrap_or_default() })
    }

    /// Takes `logprobs` that another program has computed in `f32`, and the routing from the interpreter in `f32`.
    pub fn new(weights: &Weights, tokens: Vec<u32>, logprobs: Vec<f32>) -> Result<Self, Failure> {
        if weights.program.mixtures.is_empty() {
            return Ok(Self { tokens, logprobs, routing: Vec::new() });
        }
        Ok(Self { logprobs, ..Self::interpreted(weights, Formats::F32, tokens)? })
    }

    fn inputs(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }

    fn replay(&self, scorer: &mut Scorer, inputs: &[u32], score_factor: Option<f32>) -> Result<Vec<f32>, Failure> {
        let changes = Changes { replayed: Some(self.routing.clone()), recorded: None, score_factor };
        Ok(scorer.score(inputs, &self.tokens[1..], changes)?.0)
    }

    /// Returns how far the model on `device` is from this reference.
    pub fn distance(&self, device: &dyn Device, weights: &Weights, formats: Formats) -> Result<Distance, Failure> {
        let mut scorer = Scorer::load(device, weights, formats, self.tokens.len())?;
        Ok(Distance::between(&self.replay(&mut scorer, self.inputs(), None)?, &self.logprobs))
    }

    /// Checks that the model on `device` is within `bound`, and that it is not once a fault is planted.
    pub fn check(&self, device: &dyn Device, weights: &Weights, formats: Formats, bound: Bound) -> Result<(), Failure> {
        let mut scorer = Scorer::load(device, weights, formats, self.tokens.len())?;
        let clean = self.replay(&mut scorer, self.inputs(), None)?;

        let scaled = self.replay(&mut scorer, self.inputs(), Some(bound.noticed_factor))?;
        let with_bad_token = self.replay(&mut scorer, &self.with_bad_token(), None)?;
        eprintln!(
            "MEASURE {:?} {:?} {:?}",
            Distance::between(&clean, &self.logprobs),
            Distance::between(&scaled, &self.logprobs).mean,
            Distance::between(&with_bad_token, &self.logprobs)
        );
        if std::env::var_os("MEASURE").is_some() {
            return Ok(());
        }
        bound.judge(&clean, &self.logprobs)?;
        if Distance::between(&scaled, &self.logprobs).mean < bound.mean {
            return Err(format!("the mean of {bound:?} misses a wrong scale of attention").into());
        }
        if Distance::between(&with_bad_token, &self.logprobs).worst < bound.worst {
            return Err(format!("the worst token of {bound:?} misses one wrong input").into());
        }
        Ok(())
    }

    /// Returns the inputs with a wrong id in one place, as a misplaced row would give. That is the place with the best
    /// prediction, because a wrong input anywhere else may predict equally badly by chance.
    fn with_bad_token(&self) -> Vec<u32> {
        let mut inputs = self.inputs().to_vec();
        let place = (0..inputs.len()).max_by(|&a, &b| self.logprobs[a].total_cmp(&self.logprobs[b]));
        inputs[place.expect("a text is not empty")] ^= 1;
        inputs
    }
}
