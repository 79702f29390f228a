//! The crops in one sequence's prompt: which it needs next, and how far its spans can go with the rows at hand. All of
//! that follows from the number of computed tokens, so it is also right after a prefix hit or a preemption.

use std::ops::Range;
use std::sync::Arc;

use super::{Caches, Sequence};
use crate::rows::{RowCache, RowsName};
use crate::{Crop, EncodedCrop, Grid, PlacedCrop, Preceding};

/// A crop's start and name. Two sequences that have one in common are likely to share the prefix up to its end.
pub(crate) type CropId = (usize, RowsName);

impl Sequence {
    pub fn has_crops(&self) -> bool {
        !self.hashes.crops.is_empty()
    }

    /// Returns the crops that have a position from this one on.
    fn crops_from(&self, position: usize) -> &[PlacedCrop] {
        let crops = &self.hashes.crops;
        &crops[crops.partition_point(|crop| crop.positions().end <= position)..]
    }

    fn crops_in(&self, Range { start, end }: Range<usize>) -> impl Iterator<Item = &PlacedCrop> {
        self.crops_from(start).iter().take_while(move |crop| crop.start < end)
    }

    fn name_of(&self, placed: &PlacedCrop) -> RowsName {
        (self.hashes.chain[0], placed.crop.hash)
    }

    pub fn crops_left(&self) -> usize {
        self.crops_from(self.computed).len()
    }

    /// Returns the first crop that is not wholly computed.
    pub fn next_crop(&self) -> Option<CropId> {
        self.crops_from(self.computed).first().map(|crop| (crop.start, self.name_of(crop)))
    }

    pub fn has_crop(&self, (start, name): CropId) -> bool {
        self.crops_from(start).first().is_some_and(|crop| crop.start == start && self.name_of(crop) == name)
    }

    /// Returns the crops that begin within the next `tokens`, or that have begun. An import needs none.
    pub fn upcoming_crops(&self, tokens: usize) -> impl Iterator<Item = (RowsName, &Arc<Crop>)> {
        let end = if self.is_importing() { 0 } else { self.computed + tokens.min(self.uncomputed()) };
        self.crops_in(self.computed..end).map(|placed| (self.name_of(placed), &placed.crop))
    }

    /// Returns whether a crop that the sequence has yet to compute has no rows.
    pub fn lacks_rows(&self, rows: &RowCache) -> bool {
        self.lacks_rows_from(self.computed, rows)
    }

    /// Returns whether the sequence would need the image encoder if it started now.
    pub fn would_lack_rows(&mut self, caches: &Caches) -> bool {
        let cached = self.cached_prefix(caches).blocks.len;
        self.lacks_rows_from(cached, &caches.rows)
    }

    fn lacks_rows_from(&self, position: usize, rows: &RowCache) -> bool {
        self.crops_from(position).iter().any(|crop| !rows.has_rows(&self.name_of(crop)))
    }

    /// Returns how many uncomputed tokens come before the first crop without rows.
    pub fn ready_tokens(&self, rows: &RowCache) -> usize {
        let uncomputed = self.computed..self.computed + self.uncomputed();
        let lacking = self.crops_in(uncomputed.clone()).find(|crop| !rows.has_rows(&self.name_of(crop)));
        lacking.map_or(uncomputed.len(), |crop| crop.start.saturating_sub(self.computed))
    }

    /// Returns the length of the longest span of at most `tokens` that does not end within a crop.
    pub fn without_partial_crop(&self, tokens: usize) -> usize {
        let end = self.computed + tokens;
        self.crops_in(end..end).next().map_or(tokens, |crop| crop.start.saturating_sub(self.computed))
    }

    /// Returns how many tokens are left of the crop that the next token belongs to, or zero if it is text.
    pub fn rest_of_crop(&self) -> usize {
        self.crops_in(self.computed..self.computed + 1).next().map_or(0, |crop| crop.positions().end - self.computed)
    }

    pub(super) fn encoded_crops(&self, positions: Range<usize>, rows: &mut RowCache) -> Vec<EncodedCrop> {
        let encoded =
            |placed: &PlacedCrop| EncodedCrop::new(placed.start, placed.crop.grid, rows.take(self.name_of(placed)));
        self.crops_in(positions).map(encoded).collect()
    }

    pub(super) fn recent_crops(&self, start: usize) -> Vec<(usize, Grid)> {
        let recent = self.crops_from(start.saturating_sub(Preceding::LEN)).iter();
        let passed = recent.take_while(|placed| placed.positions().end <= start);
        passed.map(|placed| (placed.start, placed.crop.grid)).collect()
    }

    pub(super) fn saved_positions(&self, start: usize) -> usize {
        let passed = self.hashes.crops.iter().take_while(|placed| placed.positions().end <= start);
        passed.map(|placed| placed.crop.grid.saved_positions()).sum()
    }
}
