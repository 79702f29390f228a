//! Rotary position embeddings.

use std::f32::consts::TAU;

use crate::config::{ConfigError, Fields};

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The leading channels of each head that are rotated.
    pub size: usize,
    pub theta: f32,
    pub scaling: RopeScaling,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f32,
    },
    /// Slows the channels that turn fewer than `low_turns` times within the original length, keeps those that turn
    /// more than `high_turns` times, and blends between.
    Llama3 {
        factor: f32,
        low_turns: f32,
        high_turns: f32,
        original_positions: usize,
    },
}

impl Rope {
    /// Transformers 4 writes `rope_theta` and `rope_scaling`. Transformers 5 puts both into `rope_parameters`.
    pub(crate) fn read(config: &Fields, head_size: usize, default_theta: f32) -> Result<Self, ConfigError> {
        let parameters = match config.object("rope_scaling")? {
            Some(scaling) => Some(scaling),
            None => config.object("rope_parameters")?,
        };
        let mut theta = default_theta;
        for fields in [Some(config), config.object("rope_parameters")?.as_ref(), parameters.as_ref()].iter().flatten() {
            theta = fields.positive("rope_theta")?.unwrap_or(theta);
            if fields.positive("partial_rotary_factor")?.is_some_and(|factor| factor != 1.0) {
                return Err(fields.unsupported("partial_rotary_factor", "whole heads rotated"));
            }
            if fields.flag("rope_interleaved")? == Some(true) {
                return Err(fields.unsupported("rope_interleaved", "the usual order of rotary channels"));
            }
        }
        let scaling = parameters.as_ref().map_or(Ok(RopeScaling::None), RopeScaling::read)?;
        Ok(Self { size: head_size, theta, scaling })
    }

    /// The angle per position of each pair of channels. It is computed in `f32`, as the models were trained.
    pub fn frequencies(&self) -> Vec<f32> {
        let unscaled = |pair: usize| self.theta.powf((2 * pair) as f32 / self.size as f32).recip();
        (0..self.size / 2).map(|pair| self.scaling.apply(unscaled(pair))).collect()
    }
}

impl RopeScaling {
    fn read(fields: &Fields) -> Result<Self, ConfigError> {
        let key = if fields.get("rope_type").is_none() && fields.get("type").is_some() { "type" } else { "rope_type" };
        match fields.text(key)? {
            None if fields.get("factor").is_some() => Err(fields.missing(key)),
            None | Some("default") => Ok(Self::None),
            Some("linear") => Ok(Self::Linear { factor: fields.required_positive("factor")? }),
            Some("llama3") => Ok(Self::Llama3 {
                factor: fields.required_positive("factor")?,
                low_turns: fields.required_positive("low_freq_factor")?,
                high_turns: fields.required_positive("high_freq_factor")?,
                original_positions: fields.required_size("original_max_position_embeddings")?,
            }),
            Some(_) => Err(fields.unsupported(key, "default, linear or llama3 scaling")),
        }
    }

    fn apply(&self, frequency: f32) -> f32 {
        match *self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 { factor, low_turns, high_turns, original_positions } => {
                let turns = original_positions as f32 * frequency / TAU;
                let kept = ((turns - low_turns) / (high_turns - low_turns)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }
    }
}
