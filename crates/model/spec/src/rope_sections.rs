//! Multimodal RoPE (M-RoPE) gives a token three positions: its time, its line and its column. They are equal for text.
//! In a crop, the time is that of its first token, and lines and columns count on from there.

use crate::config::{ConfigError, Fields, as_index};

pub(crate) const SECTIONS: &str = "mrope_section";

/// Says which of the three positions turns each pair of channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RopeSections {
    /// The numbers of pairs that turn with the time, with the line and with the column.
    pub lens: [usize; 3],
    /// Whether the three take turns, with the time in each place that is left, or else follow each other.
    pub is_interleaved: bool,
}

impl RopeSections {
    /// These are what Transformers assumes if a config has no `mrope_section`.
    pub(crate) const QWEN2_5_VL: Self = Self { lens: [16, 24, 24], is_interleaved: false };
    pub(crate) const QWEN3_VL: Self = Self { lens: [24, 20, 20], is_interleaved: true };
    pub(crate) const QWEN3_5: Self = Self { lens: [11, 11, 10], is_interleaved: true };

    /// Returns zero for a pair that turns with the time, one for the line, and two for the column.
    pub fn axis(self, pair: usize) -> usize {
        let [time, line, _] = self.lens;
        match self.is_interleaved {
            true if pair / 3 < self.lens[pair % 3] => pair % 3,
            true => 0,
            false => usize::from(pair >= time) + usize::from(pair >= time + line),
        }
    }

    /// Returns these sections with the lengths that `fields` gives, if it does, for a RoPE with so many `pairs`.
    pub(crate) fn read(self, fields: &Fields, pairs: usize) -> Result<Self, ConfigError> {
        let Some(lens) = fields.list(SECTIONS, "whole numbers", as_index)? else { return Ok(self) };
        let lens = <[usize; 3]>::try_from(lens).map_err(|_| fields.invalid(SECTIONS, "a list of three numbers"))?;
        if !self.is_interleaved && lens.into_iter().fold(0, usize::saturating_add) != pairs {
            return Err(fields.invalid(SECTIONS, format!("three numbers that add up to the {pairs} pairs of channels")));
        }
        Ok(Self { lens, ..self })
    }
}
