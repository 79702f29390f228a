//! Small integers in groups, each with a scale: a weight is `scale * level + minimum`.
//!
//! flowrig's own four-bit weights and other people's formats all map onto these few layouts. They are multiplied with
//! activations in int8 that have a scale for each group too.

use crate::int8::{self, ROTATION_BLOCK};

/// The shortest group.
pub const UNIT: usize = 16;
/// The longest group. Rows are padded to whole blocks, and a layout holds for whole blocks.
pub const BLOCK: usize = ROTATION_BLOCK;

/// The levels that a weight can have, by the bits that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    /// `0..=3`
    Two,
    Four([i8; 16]),
    /// `-32..=31`
    Six,
    Eight,
}

impl Codes {
    /// Four bits for the levels from `first` on.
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

    /// The level of each code in turn.
    pub fn levels(self) -> Vec<i8> {
        match self {
            Self::Two => (0..=3).collect(),
            Self::Four(levels) => levels.into(),
            Self::Six => (-32..=31).collect(),
            Self::Eight => (i8::MIN..=i8::MAX).collect(),
        }
    }

    /// By the level's byte. A level that it lacks can only be padding, which meets inputs of zero.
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
    /// Weights that share a scale: 16 or 32, or twice that if they are rotated.
    pub group: usize,
    pub has_minima: bool,
}

impl Layout {
    /// The smallest that holds the weights of both.
    pub fn covering(self, other: Self) -> Self {
        if self == other {
            return self;
        }
        let needed = [self.codes.levels(), other.codes.levels()].concat();
        let holds = |codes: &Codes| needed.iter().all(|level| codes.levels().contains(level));
        let codes = [self.codes, other.codes, Codes::Six].into_iter().find(holds).unwrap_or(Codes::Eight);
        Self { codes, group: self.group.min(other.group), has_minima: self.has_minima || other.has_minima }
    }

    /// Of one row's group in memory, where its scale and minimum are f16.
    pub fn group_bytes(self) -> usize {
        self.group * self.codes.bits() / 8 + 2 * (1 + usize::from(self.has_minima))
    }
}

/// Consecutive rows that have the same layouts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub rows: usize,
    /// One for each block of a row.
    pub layouts: Vec<Layout>,
}

impl Part {
    pub fn uniform(rows: usize, inputs: usize, layout: Layout) -> Self {
        Self { rows, layouts: vec![layout; inputs.div_ceil(BLOCK)] }
    }
}

/// How a layer's weights are held.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scheme {
    /// Whether they are for inputs that are rotated as in [`int8`].
    pub is_rotated: bool,
    /// The input that each place of a row is for, before any rotation, unless they are in their own order.
    pub order: Option<Vec<u32>>,
    /// The tensors that are fused into the layer may differ.
    pub parts: Vec<Part>,
}

impl Scheme {
    pub fn bytes(&self) -> usize {
        let block_bytes = |layout: &Layout| BLOCK / layout.group * layout.group_bytes();
        self.parts.iter().map(|part| part.rows * part.layouts.iter().map(block_bytes).sum::<usize>()).sum()
    }
}

/// Activations that share a scale. Without a rotation, an outlier should spoil few others.
pub const fn input_group(is_rotated: bool) -> usize {
    if is_rotated { BLOCK } else { 2 * UNIT }
}

/// One row in any layout. A group's scale and minimum stand once for each of its units.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    pub levels: Vec<i8>,
    pub scales: Vec<f32>,
    pub minima: Vec<f32>,
}

impl Row {
    pub const LAYOUT_OF_FLOATS: Layout = Layout { codes: Codes::Eight, group: input_group(false), has_minima: false };

    /// Makes it a row of `inputs` zeros, padded to whole blocks.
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

    /// Eight bits in groups, for floats that are fused with quantized tensors, and for codes that fit no layout.
    pub fn of_floats(values: &[f32]) -> Self {
        let (mut row, group) = (Self::default(), Self::LAYOUT_OF_FLOATS.group);
        row.reset(values.len());
        for (start, values) in (0..).step_by(group).zip(values.chunks(group)) {
            let peak = values.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap_or(0.0);
            let (scale, factor) = int8::scale_and_factor(peak);
            row.set_group(start, group, scale, 0.0);
            for (level, value) in row.levels[start..].iter_mut().zip(values) {
                *level = (value * factor).round_ties_even() as i8;
            }
        }
        row
    }

    /// With its padding, and still rotated if it is.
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
