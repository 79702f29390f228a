//! Rotary position embeddings (RoPE): the frequencies of each kind of scaling, and how a config describes them.

use std::f32::consts::TAU;
use std::sync::Arc;

use crate::config::{ConfigError, Fields, as_positive};
use crate::rope_sections::{RopeSections, SECTIONS};

const DEFAULT_THETA: f32 = 10_000.0;
const QUERY_BETA: &str = "llama_4_scaling_beta";
const ORIGINAL_LEN: &str = "original_max_position_embeddings";

/// RoPE turns each pair of channels of a query or key by an angle that grows with the token's position.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The number of channels that are rotated, from the start of each head.
    pub size: usize,
    pub theta: f32,
    pub scaling: RopeScaling,
    /// This multiplies the cosines and sines. Transformers calls it the attention factor.
    pub magnitude: f32,
    pub query_scale: Option<QueryScale>,
    /// A token takes the angles of the position that lies this many before its own.
    pub lag: usize,
    /// This makes it a multimodal RoPE.
    pub sections: Option<RopeSections>,
}

/// Queries, but not keys, are multiplied by `1 + beta * ln(1 + floor(position / period))`, which keeps attention sharp
/// in long contexts. The factor goes into their cosines and sines, so devices need not know of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScale {
    beta: f32,
    period: usize,
}

/// A scaling divides some frequencies by a factor, so that the model works beyond the length that it was trained for.
#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f32,
    },
    /// Llama 3 slows the pairs that turn fewer than `low_turns` times within the original length, keeps those that turn
    /// more than `high_turns` times, and blends between.
    Llama3 {
        factor: f32,
        low_turns: f32,
        high_turns: f32,
        original_len: usize,
    },
    /// YaRN keeps the pairs up to `last_kept`, slows those from `first_slowed` on, and blends between.
    Yarn {
        factor: f32,
        last_kept: f32,
        first_slowed: f32,
        original_len: usize,
    },
    /// Each pair is slowed by a factor of its own.
    Factors(Arc<[f32]>),
    /// LongRoPE has a factor for each pair too, and `short` ones for a context within the original length.
    Long {
        factors: Arc<[f32]>,
        short: Arc<[f32]>,
        original_len: usize,
    },
}

impl Rope {
    pub(crate) fn plain(size: usize) -> Self {
        Self {
            size,
            theta: DEFAULT_THETA,
            scaling: RopeScaling::None,
            magnitude: 1.0,
            query_scale: None,
            lag: 0,
            sections: None,
        }
    }

    /// Returns the RoPE of a layer without positions. Its one pair never turns, so devices need no case for it.
    pub fn unrotated() -> Self {
        Self { scaling: RopeScaling::Factors([f32::INFINITY].into()), ..Self::plain(2) }
    }

    /// Returns the RoPE of the queries and that of the keys.
    pub fn of_queries_and_keys(&self) -> [Self; 2] {
        [self.clone(), Self { query_scale: None, ..self.clone() }]
    }

    /// Returns what the cosines and sines of a position are multiplied by.
    pub fn magnitude_at(&self, position: usize) -> f32 {
        let growth = |QueryScale { beta, period }| beta * ((1 + position / period) as f32).ln();
        self.magnitude * (1.0 + self.query_scale.map_or(0.0, growth))
    }

    pub(crate) fn short_len(&self) -> Option<usize> {
        if let RopeScaling::Long { original_len, .. } = self.scaling { Some(original_len) } else { None }
    }

    /// Chooses LongRoPE's factors for sequences of at most `len` tokens. One set has to serve all sequences, since a
    /// change midway would invalidate every key in the cache.
    pub(crate) fn limit_to(&mut self, len: usize) {
        if let RopeScaling::Long { factors, short, original_len } = &mut self.scaling
            && len <= *original_len
        {
            *factors = Arc::clone(short);
        }
    }

    /// Returns the context length that YaRN is set up for. Users who add it to a config often leave the other lengths
    /// alone.
    pub(crate) fn extended_len(&self) -> Option<usize> {
        let RopeScaling::Yarn { factor, original_len, .. } = self.scaling else { return None };
        Some((original_len as f32 * factor).min(16_777_216.0) as usize)
    }

    /// Returns each pair's angle per position. It is computed in `f32`, as it was when the models were trained.
    pub fn frequencies(&self) -> Vec<f32> {
        let frequency = |pair: usize| {
            let unscaled = self.theta.powf((2 * pair) as f32 / self.size as f32).recip();
            let blend = |factor: f32, kept: f32| (1.0 - kept) * unscaled / factor + kept * unscaled;
            match self.scaling {
                RopeScaling::None => unscaled,
                RopeScaling::Linear { factor } => unscaled / factor,
                RopeScaling::Llama3 { factor, low_turns, high_turns, original_len } => {
                    blend(factor, ramp(original_len as f32 * unscaled / TAU, low_turns, high_turns))
                }
                RopeScaling::Yarn { factor, last_kept, first_slowed, .. } => {
                    blend(factor, 1.0 - ramp(pair as f32, last_kept, first_slowed))
                }
                RopeScaling::Factors(ref factors) | RopeScaling::Long { ref factors, .. } => unscaled / factors[pair],
            }
        };
        (0..self.size / 2).map(frequency).collect()
    }
}

/// Rises linearly from zero at `start` to one at `end`.
fn ramp(value: f32, start: f32, end: f32) -> f32 {
    let width = if start == end { 0.001 } else { end - start };
    ((value - start) / width).clamp(0.0, 1.0)
}

/// The places where a config may describe a RoPE. Transformers 4 writes the base into the top-level field that `theta`
/// names, and a `scaling` beside it. Transformers 5 puts both into `parameters`.
pub(crate) struct RopeFields<'a> {
    pub config: &'a Fields<'a>,
    pub theta: &'static str,
    pub parameters: Option<Fields<'a>>,
    pub scaling: Option<Fields<'a>>,
    pub dialect: Dialect,
}

/// Some fields mean something in only one family. In the others, they are refused.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    Usual,
    /// Phi rotates only part of a head, and its early configs have other names for LongRoPE.
    Phi,
    /// Ministral 3 has a [`QueryScale`].
    Ministral3,
    /// Qwen's hybrids rotate only part of a head, with a multimodal RoPE.
    QwenHybrid,
    /// The RoPE is multimodal, and has these sections by default.
    QwenVl(RopeSections),
    /// GLM and MiniMax rotate only part of a head.
    Partial,
    /// Gemma 4 has the type `proportional`.
    Gemma4,
}

impl Dialect {
    fn sections(self) -> Option<RopeSections> {
        match self {
            Self::QwenHybrid => Some(RopeSections::QWEN3_5),
            Self::QwenVl(sections) => Some(sections),
            _ => None,
        }
    }
}

impl RopeFields<'_> {
    pub fn read(&self, head_size: usize, max_len: usize) -> Result<Rope, ConfigError> {
        if let Some(fields) = self.parameters.as_ref().filter(|_| self.dialect == Dialect::Gemma4)
            && fields.text("rope_type")? == Some("proportional")
        {
            return proportional(fields, head_size);
        }
        let mut rope = Rope::plain(head_size);
        // A later place overrides an earlier one.
        let inner = [&self.parameters, &self.scaling].into_iter().flatten().map(|fields| (fields, "rope_theta"));
        for (fields, theta) in [(self.config, self.theta)].into_iter().chain(inner) {
            rope.theta = fields.positive(theta)?.unwrap_or(rope.theta);
            rope.size = self.rotated_size(fields, head_size)?.unwrap_or(rope.size);
            if fields.flag("rope_interleaved")? == Some(true) {
                return Err(fields.unsupported("rope_interleaved", "the usual order of rotary channels"));
            }
        }
        rope.sections = self.dialect.sections();
        for fields in [&self.parameters, &self.scaling].into_iter().flatten() {
            rope.sections = rope.sections.map(|sections| sections.read(fields, rope.size / 2)).transpose()?;
        }
        match self.scaling.as_ref().or(self.parameters.as_ref()) {
            Some(fields) => self.scale(rope, fields, max_len),
            None => Ok(rope),
        }
    }

    /// Returns how many channels are rotated, if `fields` says. It multiplies in `f64`, to round down as Python does.
    fn rotated_size(&self, fields: &Fields, head_size: usize) -> Result<Option<usize>, ConfigError> {
        const NAME: &str = "partial_rotary_factor";
        let Some(share) = fields.positive(NAME)?.and(fields.get(NAME)).and_then(|share| share.as_f64()) else {
            return Ok(None);
        };
        match (head_size as f64 * share) as usize {
            size if size == head_size => Ok(Some(size)),
            _ if !matches!(self.dialect, Dialect::Phi | Dialect::QwenHybrid | Dialect::Partial) => {
                Err(fields.unsupported(NAME, "whole heads rotated"))
            }
            size if (2..head_size).contains(&size) && size.is_multiple_of(2) => Ok(Some(size)),
            _ => Err(fields.invalid(NAME, format!("a share that gives an even number of the {head_size} channels"))),
        }
    }

    fn scale(&self, mut rope: Rope, fields: &Fields, max_len: usize) -> Result<Rope, ConfigError> {
        let unknown = ["short_mscale", "long_mscale"].into_iter().chain(rope.sections.is_none().then_some(SECTIONS));
        let mut unknown = (self.dialect != Dialect::Ministral3).then_some(QUERY_BETA).into_iter().chain(unknown);
        if let Some(name) = unknown.find(|name| fields.get(name).is_some()) {
            return Err(fields.unsupported(name, "a RoPE without it"));
        }
        let original_len = self.config.size(ORIGINAL_LEN)?.or(fields.size(ORIGINAL_LEN)?).unwrap_or(max_len);
        let beta = fields.within(QUERY_BETA, 0.0..=10.0)?.filter(|beta| *beta > 0.0);
        rope.query_scale = beta.map(|beta| QueryScale { beta, period: original_len });
        let stretch = || Ok(fields.positive("factor")?.unwrap_or(max_len as f32 / original_len as f32));
        let key = fields.either("rope_type", "type");
        let (scaling, magnitude) = match fields.text(key)? {
            None if fields.get("factor").is_some() => return Err(fields.missing(key)),
            None | Some("default") => return Ok(rope),
            Some("mrope") if rope.sections.is_some() => return Ok(rope),
            Some("linear") => (RopeScaling::Linear { factor: fields.required_positive("factor")? }, 1.0),
            Some("llama3") => (llama3(fields, original_len)?, 1.0),
            Some("longrope") => long_rope(&rope, fields, stretch()?, original_len)?,
            Some("su" | "yarn") if self.dialect == Dialect::Phi => long_rope(&rope, fields, stretch()?, original_len)?,
            Some("yarn") => yarn(&rope, fields, stretch()?, original_len)?,
            Some(_) => return Err(fields.unsupported(key, "default, linear, llama3, yarn or longrope scaling")),
        };
        Ok(Rope { scaling, magnitude, ..rope })
    }
}

/// Returns a RoPE over the whole head, in which only the first pairs turn. Unlike in a partial RoPE, those keep the
/// frequencies and the channels that they have in the whole head.
fn proportional(fields: &Fields, head_size: usize) -> Result<Rope, ConfigError> {
    const SHARE: &str = "partial_rotary_factor";
    let share = fields.within(SHARE, 0.0..=1.0)?.and(fields.get(SHARE)).and_then(|share| share.as_f64());
    let turning = (share.unwrap_or(1.0) * head_size as f64) as usize / 2;
    let factor = fields.positive("factor")?.unwrap_or(1.0);
    let factors = (0..head_size / 2).map(|pair| if pair < turning { factor } else { f32::INFINITY });
    let theta = fields.required_positive("rope_theta")?;
    Ok(Rope { theta, scaling: RopeScaling::Factors(factors.collect()), ..Rope::plain(head_size) })
}

fn llama3(fields: &Fields, original_len: usize) -> Result<RopeScaling, ConfigError> {
    Ok(RopeScaling::Llama3 {
        factor: fields.required_positive("factor")?,
        low_turns: fields.required_positive("low_freq_factor")?,
        high_turns: fields.required_positive("high_freq_factor")?,
        original_len,
    })
}

/// Returns YaRN's scaling and its magnitude, as Transformers computes them.
fn yarn(rope: &Rope, fields: &Fields, factor: f32, original_len: usize) -> Result<(RopeScaling, f32), ConfigError> {
    let pair_that_turns = |turns: f32| {
        let wavelength = original_len as f64 / f64::from(turns);
        rope.size as f64 * (wavelength / std::f64::consts::TAU).ln() / (2.0 * f64::from(rope.theta).ln())
    };
    let mut low = pair_that_turns(fields.positive("beta_fast")?.unwrap_or(32.0));
    let mut high = pair_that_turns(fields.positive("beta_slow")?.unwrap_or(1.0));
    if fields.flag("truncate")?.unwrap_or(true) {
        low = low.floor();
        high = high.ceil();
    }
    let last_kept = low.max(0.0) as f32;
    let first_slowed = high.min((rope.size - 1) as f64) as f32;
    let growth = |rate: f32| 1.0 + 0.1 * rate * factor.max(1.0).ln();
    let rate = |name| Ok(fields.number(name)?.filter(|rate| *rate != 0.0));
    let magnitude = rate("mscale")?.zip(rate("mscale_all_dim")?).map_or(growth(1.0), |(a, b)| growth(a) / growth(b));
    let scaling = RopeScaling::Yarn { factor, last_kept, first_slowed, original_len };
    Ok((scaling, fields.positive("attention_factor")?.unwrap_or(magnitude)))
}

/// Returns LongRoPE's scaling and its magnitude.
fn long_rope(
    rope: &Rope,
    fields: &Fields,
    factor: f32,
    original_len: usize,
) -> Result<(RopeScaling, f32), ConfigError> {
    let factors = |name| match fields.list(name, "positive numbers", as_positive)? {
        Some(factors) if factors.len() == rope.size / 2 => Ok(factors.into()),
        Some(_) => Err(fields.invalid(name, format!("a list of {} numbers, one a pair of channels", rope.size / 2))),
        None => Err(fields.missing(name)),
    };
    let scaling = RopeScaling::Long { short: factors("short_factor")?, factors: factors("long_factor")?, original_len };
    let magnitude = (1.0 + factor.max(1.0).ln() / (original_len as f32).ln()).sqrt();
    Ok((scaling, fields.positive("attention_factor")?.unwrap_or(magnitude)))
}
