//! Group-quantized weights: small integers whose group shares a scale, so a weight is `scale * level + minimum`.
//!
//! flowrig's int4, GGUF's types, GPTQ and AWQ all map onto the layouts here, so that one kernel serves them all. A
//! *code* is the bits that are stored, and a *level* is the signed integer that it stands for. Such weights are
//! multiplied with int8 activations that also have a scale for each group.

use crate::int8::{self, ROTATION_BLOCK};

/// The length of the shortest group. Every group is a whole number of these units.
pub const UNIT: usize = 16;
/// The length of the longest group. Weight rows are padded to a multiple of it, and change layout only at one.
pub const BLOCK: usize = ROTATION_BLOCK;

/// The width of a weight's code, and the levels that its codes stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    /// The levels are `0..=3`.
    Two,
    Four([i8; 16]),
    /// The levels are `-32..=31`.
    Six,
    Eight,
}

impl Codes {
    /// Returns four-bit codes for the 16 consecutive levels that start at `first`.
    pub const fn linear(first: i8) -> Self {
        let (mut levels, mut code) = ([first; 16], 0);
        while code < 16 {
            levels[code] += code as i8;
            code += 1;
        }
        Self::Four(levels)
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Two => 2,
            Self::Four(_) => 4,
            Self::Six => 6,
            Self::Eight => 8,
        }
    }

    /// Returns all levels, indexed by their codes.
    pub fn levels(self) -> Vec<i8> {
        match self {
            Self::Two => (0..=3).collect(),
            Self::Four(levels) => levels.into(),
            Self::Six => (-32..=31).collect(),
            Self::Eight => (i8::MIN..=i8::MAX).collect(),
        }
    }

    /// Returns the code of each level, indexed by the level's byte. A level that these codes lack gets code 0, which is
    /// harmless, since such levels occur only in padding that is multiplied by zero.
    pub fn code_of_each_level(self) -> [u8; 256] {
        let mut codes = [0; 256];
        for (code, level) in self.levels().into_iter().enumerate() {
            codes[usize::from(level.cast_unsigned())] = code as u8;
        }
        codes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub codes: Codes,
    /// The number of weights that share a scale: 16 or 32, or twice that if they are rotated.
    pub group: usize,
    pub has_minima: bool,
}

impl Layout {
    /// Returns the smallest layout that can hold the weights of both layouts.
    pub fn covering(self, other: Self) -> Self {
        if self == other {
            return self;
        }
        let needed = [self.codes.levels(), other.codes.levels()].concat();
        let holds = |codes: &Codes| needed.iter().all(|level| codes.levels().contains(level));
        let codes = [self.codes, other.codes, Codes::Six].into_iter().find(holds).unwrap_or(Codes::Eight);
        Self { codes, group: self.group.min(other.group), has_minima: self.has_minima || other.has_minima }
    }

    /// Returns the size of one group in memory: its codes, and its scale and any minimum in f16.
    pub fn group_bytes(self) -> usize {
        self.group * self.codes.bits() / 8 + 2 * (1 + usize::from(self.has_minima))
    }
}

/// Consecutive weight rows that have the same layouts, such as one of the tensors that are fused into a layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub rows: usize,
    /// The layout of each [`BLOCK`] of columns.
    pub layouts: Vec<Layout>,
}

impl Part {
    pub fn uniform(rows: usize, inputs: usize, layout: Layout) -> Self {
        Self { rows, layouts: vec![layout; inputs.div_ceil(BLOCK)] }
    }
}

/// Describes how all the weights of one linear layer are quantized.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scheme {
    /// Whether the weights are rotated as in [`int8`], so that the inputs must be too.
    pub is_rotated: bool,
    /// If the columns are permuted (GPTQ's act-order), the input that each one multiplies, before any rotation.
    pub order: Option<Vec<u32>>,
    pub parts: Vec<Part>,
}

impl Scheme {
    pub fn bytes(&self) -> usize {
        let block_bytes = |layout: &Layout| BLOCK / layout.group * layout.group_bytes();
        self.parts.iter().map(|part| part.rows * part.layouts.iter().map(block_bytes).sum::<usize>()).sum()
    }
}

/// Returns how many activations share a scale. Unrotated groups are shorter, so that an outlier spoils fewer others.
pub const fn input_group(is_rotated: bool) -> usize {
    if is_rotated { BLOCK } else { 2 * UNIT }
}

/// One weight row, unpacked from any layout. `scales` and `minima` have an entry for each [`UNIT`] of levels.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    pub levels: Vec<i8>,
    pub scales: Vec<f32>,
    pub minima: Vec<f32>,
}

impl Row {
    pub const LAYOUT_OF_FLOATS: Layout = Layout { codes: Codes::Eight, group: input_group(false), has_minima: false };

    /// Fills the row with `inputs` zeros, padded to a multiple of [`BLOCK`].
    pub fn reset(&mut self, inputs: usize) {
        fn zeros<T: Clone + Default>(values: &mut Vec<T>, len: usize) {
            values.clear();
            values.resize(len, T::default());
        }
        let len = inputs.next_multiple_of(BLOCK);
        zeros(&mut self.levels, len);
        zeros(&mut self.scales, len / UNIT);
        zeros(&mut self.minima, len / UNIT);
    }

    /// Sets the scale and minimum of the weights `start..start + len`, which are whole units.
    pub fn set_group(&mut self, start: usize, len: usize, scale: f32, minimum: f32) {
        self.scales[start / UNIT..][..len / UNIT].fill(scale);
        self.minima[start / UNIT..][..len / UNIT].fill(minimum);
    }

    /// Quantizes floats to 8-bit groups. This serves float tensors that share a layer with quantized ones, and
    /// quantized weights that fit no [`Layout`].
    pub fn of_floats(values: &[f32]) -> Self {
        let group = Self::LAYOUT_OF_FLOATS.group;
        let mut row = Self::default();
        row.reset(values.len());
        for (start, values) in (0..).step_by(group).zip(values.chunks(group)) {
            let (scale, factor) = int8::scale_and_factor(int8::peak(values));
            row.set_group(start, group, scale, 0.0);
            for (level, value) in row.levels[start..].iter_mut().zip(values) {
                *level = int8::round_to_byte(value * factor);
            }
        }
        row
    }

    /// Returns the weights as floats, with their padding. A rotation is not undone.
    pub fn values(&self) -> Vec<f32> {
        let value = |(index, &level)| self.scales[index / UNIT] * f32::from(level) + self.minima[index / UNIT];
        self.levels.iter().enumerate().map(value).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_covering_layout_is_no_wider_than_it_must_be() {
        let layout = |codes, group, has_minima| Layout { codes, group, has_minima };
        let (q2_k, q4_k) = (layout(Codes::Two, 16, true), layout(Codes::linear(0), 32, true));
        let (q4_0, q6_k) = (layout(Codes::linear(-8), 32, false), layout(Codes::Six, 16, false));
        assert_eq!(q2_k.covering(q4_k), layout(q4_k.codes, 16, true));
        assert_eq!(q4_0.covering(q4_k), layout(Codes::Six, 32, true));
        assert_eq!(q6_k.covering(q4_0), q6_k);
        assert_eq!(q6_k.covering(layout(Codes::linear(30), 32, false)).codes, Codes::Eight);
    }
}
