//! Lists the tiles that a task reads, in order.

use std::ops::Range;

use super::bundles::{Bundle, TileRun};
use super::schedule::Schedule;
use super::{SLAB_TOKENS, TILE_TOKENS};

/// One tile of one KV head, as some of a bundle's queries read it.
pub(super) struct Tile<'a> {
    /// The number of its stripe among those of all KV heads.
    pub stripe: usize,
    pub kv_head: usize,
    pub bundle: &'a Bundle,
    pub run: &'a TileRun,
    /// Its first position, and how many of its positions there are up to the last that any query sees.
    pub start: usize,
    pub len: usize,
    /// The slabs with any position that a query sees.
    pub visible: Range<usize>,
}

impl Tile<'_> {
    #[inline(always)]
    pub fn queries(&self) -> Range<usize> {
        self.run.rows.start * self.bundle.heads.len()..self.run.rows.end * self.bundle.heads.len()
    }
}

/// Goes through the tiles of some stripes, run by run. Those before a sliding window are skipped.
pub(super) struct Tiles<'a> {
    schedule: &'a Schedule,
    stripes: Range<usize>,
    /// The run of the first stripe's bundle that has the next tile, and a position that no earlier tile reaches.
    run: usize,
    position: usize,
}

impl<'a> Tiles<'a> {
    pub fn new(schedule: &'a Schedule, stripes: Range<usize>) -> Self {
        Self { schedule, stripes, run: 0, position: 0 }
    }
}

impl<'a> Iterator for Tiles<'a> {
    type Item = Tile<'a>;

    fn next(&mut self) -> Option<Tile<'a>> {
        while !self.stripes.is_empty() {
            let (kv_head, stripe) = self.schedule.stripe(self.stripes.start);
            let bundle = &self.schedule.bundles[stripe.bundle];
            while let Some(run) = bundle.runs.get(self.run) {
                let positions = run.within(&stripe.tiles);
                let first = positions.start.max(self.position);
                if first < positions.end {
                    let start = first / TILE_TOKENS * TILE_TOKENS;
                    let len = (positions.end - start).min(TILE_TOKENS);
                    let visible = (first - start) / SLAB_TOKENS..len.div_ceil(SLAB_TOKENS);
                    self.position = start + TILE_TOKENS;
                    return Some(Tile { stripe: self.stripes.start, kv_head, bundle, run, start, len, visible });
                }
                self.run += 1;
                self.position = 0;
            }
            self.stripes.start += 1;
            self.run = 0;
        }
        None
    }
}
