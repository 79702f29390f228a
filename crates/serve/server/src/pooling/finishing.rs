//! Turns what the model has pooled into an embedding, or into probabilities.

use super::{Pooler, PoolingTask, ScoreActivation};

#[derive(Clone, Copy)]
pub(super) enum Finishing {
    Embedding { dimensions: usize, normalises: bool },
    Logits { mean: f32, sigma: f32, activation: ScoreActivation },
}

impl Finishing {
    /// The two options are a request's, and replace the model's defaults.
    pub fn new(pooler: &Pooler, use_activation: Option<bool>, dimensions: Option<usize>) -> Self {
        match pooler.task {
            PoolingTask::Embed { normalises, .. } => Self::Embedding {
                dimensions: dimensions.or(pooler.default_dimensions).unwrap_or(pooler.width),
                normalises: use_activation.unwrap_or(normalises && pooler.uses_activation),
            },
            PoolingTask::Classify { activation, .. } => Self::Logits {
                mean: pooler.logit_mean,
                sigma: pooler.logit_sigma,
                activation: match use_activation.unwrap_or(pooler.uses_activation) {
                    true => activation,
                    false => ScoreActivation::Identity,
                },
            },
        }
    }

    pub fn apply(self, mut values: Vec<f32>) -> Vec<f32> {
        match self {
            Self::Embedding { dimensions, normalises } => {
                values.truncate(dimensions);
                if normalises {
                    let length = length(&values);
                    values.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
                }
            }
            Self::Logits { mean, sigma, activation } => {
                values.iter_mut().for_each(|logit| *logit = (*logit - mean) / sigma);
                activate(activation, &mut values);
            }
        }
        values
    }
}

fn activate(activation: ScoreActivation, logits: &mut [f32]) {
    match activation {
        ScoreActivation::Identity => {}
        ScoreActivation::Sigmoid => logits.iter_mut().for_each(|logit| *logit = 1.0 / (1.0 + (-*logit).exp())),
        ScoreActivation::Softmax => {
            let highest = logits.iter().copied().fold(f32::MIN, f32::max);
            logits.iter_mut().for_each(|logit| *logit = (*logit - highest).exp());
            let sum: f32 = logits.iter().sum();
            logits.iter_mut().for_each(|weight| *weight /= sum);
        }
    }
}

fn dot(one: &[f32], other: &[f32]) -> f64 {
    one.iter().zip(other).map(|(&one, &other)| f64::from(one) * f64::from(other)).sum()
}

/// The floor is PyTorch's, and keeps a vector of zeros finite.
fn length(vector: &[f32]) -> f64 {
    dot(vector, vector).sqrt().max(1e-12)
}

pub(super) fn cosine(one: &[f32], other: &[f32]) -> f32 {
    (dot(one, other) / (length(one) * length(other))) as f32
}
