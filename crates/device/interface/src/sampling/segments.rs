//! Reads a row of logits in *segments* of a fixed length.
//!
//! The only pass over a whole vocabulary finds each segment's maximum and its sum of softmax weights. Any thread can do
//! that for any segment with the same bits. Sampling then returns to the few segments that matter.

use super::{Edit, VectorMath};

pub(super) const SEGMENT_LEN: usize = 512;
const MASK_BITS: usize = u32::BITS as usize;

pub(super) type SegmentBuffer = [f32; SEGMENT_LEN];

/// A row's logits after some edits and a mask. These apply to a segment as it is read, so the row stays as it is.
#[derive(Clone, Copy, Default)]
pub(super) struct Logits<'a> {
    pub values: &'a [f32],
    pub edits: &'a [Edit],
    pub penalties: &'a [f32],
    pub mask: Option<&'a [u32]>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    /// This is NaN if any logit is.
    pub max: f32,
    /// The sum of the weights, of which the segment's own largest is one.
    pub sum: f32,
}

impl Logits<'_> {
    /// Returns a segment, which is empty if it lies beyond the row's end.
    pub fn segment<'a>(&'a self, index: usize, buffer: &'a mut SegmentBuffer) -> &'a [f32] {
        let first = index * SEGMENT_LEN;
        let values = self.values.chunks(SEGMENT_LEN).nth(index).unwrap_or_default();
        let before = |end: usize| self.edits.partition_point(|edit| (edit.id as usize) < end);
        let edits = &self.edits[before(first)..before(first + values.len())];
        if edits.is_empty() && self.mask.is_none() {
            return values;
        }
        let edited = &mut buffer[..values.len()];
        edited.copy_from_slice(values);
        for edit in edits {
            let logit = &mut edited[edit.id as usize - first];
            let biased = *logit + edit.bias;
            let scaled = if biased > 0.0 { biased / edit.repetition } else { biased * edit.repetition };
            // An extreme factor must not make the row infinite.
            *logit = (scaled - self.penalties[edit.count as usize]).clamp(f32::MIN, f32::MAX);
        }
        let words = self.mask.unwrap_or_default().iter().skip(first / MASK_BITS);
        edited.chunks_mut(MASK_BITS).zip(words).for_each(|(logits, &word)| keep_allowed(logits, word));
        edited
    }

    /// Sums the weights only if it is given the `scale` of the logits.
    pub fn summarise(
        &self,
        math: &impl VectorMath,
        index: usize,
        scale: Option<f32>,
        [buffer, weights]: &mut [SegmentBuffer; 2],
    ) -> Summary {
        let logits = self.segment(index, buffer);
        let max = if logits.is_empty() { f32::NEG_INFINITY } else { math.max(logits) };
        let sum = |scale| math.exponentiate(logits, max, scale, &mut weights[..logits.len()]);
        Summary { max, sum: scale.filter(|_| max.is_finite()).map_or(0.0, sum) }
    }
}

fn keep_allowed(logits: &mut [f32], word: u32) {
    match word {
        u32::MAX => {}
        0 => logits.fill(f32::NEG_INFINITY),
        _ => {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word & 1 << bit == 0 { f32::NEG_INFINITY } else { *logit };
            }
        }
    }
}

/// Logits with the summaries of all their segments.
pub(super) struct Summarised<'a> {
    pub logits: Logits<'a>,
    pub max: f32,
    pub maxima: Vec<f32>,
    sums: Vec<f32>,
}

impl<'a> Summarised<'a> {
    /// Returns `None` unless the largest logit is finite.
    pub fn new(math: &impl VectorMath, logits: Logits<'a>, summaries: impl Iterator<Item = Summary>) -> Option<Self> {
        let (maxima, sums): (Vec<_>, _) = summaries.map(|summary| (summary.max, summary.sum)).unzip();
        let max = math.max(&maxima);
        max.is_finite().then_some(Self { logits, max, maxima, sums })
    }

    /// Returns each segment's sum of weights, where the row's largest is one. `scale` must be that of the summaries.
    pub fn masses(&self, math: &impl VectorMath, scale: f32) -> Vec<f32> {
        let mut masses = vec![0.0; self.maxima.len()];
        math.exponentiate(&self.maxima, self.max, scale, &mut masses);
        masses.iter_mut().zip(&self.sums).for_each(|(mass, sum)| *mass *= sum);
        masses
    }
}
