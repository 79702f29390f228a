//! Attention whose tiles are multiplied straight from the cache's slabs.

use super::operand::CacheOperand;
use super::prefetch::Prefetcher;
use super::products::Slabs;
use super::store::{self, KeysAndValues};
use super::task::{Job, TileSource};
use super::tiles::Tile;
use super::{KvCache, KvLayout, SLAB_TOKENS, STREAMS, TILE_SLABS, TILE_TOKENS};
use crate::memory::{SharedSlice, with_scratch};
use crate::pool::Pool;
use crate::simd::Simd;

/// Runs a layer's tasks. They store any `new` keys and values on their way, which the schedule must allow.
pub(super) fn run<S: Simd, F: CacheOperand>(
    simd: S,
    pool: &mut Pool,
    job: &Job,
    cache: &mut KvCache,
    new: Option<&KeysAndValues>,
) {
    assert!(new.is_none() || job.schedule.can_store);
    let layout = &cache.layout;
    let memory = &SharedSlice::new(cache.memory.as_mut_slice::<F::Element>());
    let store_len = store::scratch_len(job.shape);
    pool.run(job.schedule.task_count(), &|task| {
        with_scratch(store_len + job.scratch_len(task), |scratch| {
            let (spare, scratch) = scratch.split_at_mut(store_len);
            let mut source = CachedTiles::<S, F> { simd, job, layout, memory, new, spare, next_starts: None };
            job.run::<S, F>(simd, task, &mut source, scratch);
        });
    });
}

struct CachedTiles<'a, S, F: CacheOperand> {
    simd: S,
    job: &'a Job<'a>,
    layout: &'a KvLayout,
    memory: &'a SharedSlice<'a, F::Element>,
    new: Option<&'a KeysAndValues<'a>>,
    spare: &'a mut [f32],
    /// What `locate` gave for the next tile, when that was prefetched.
    next_starts: Option<[usize; TILE_SLABS]>,
}

/// Returns the first byte of each slab of a tile. A hidden slab may have no block, so a visible one stands in for it.
fn locate(job: &Job, layout: &KvLayout, tile: &Tile) -> [usize; TILE_SLABS] {
    let plan = job.attention.plan;
    let table = plan.table(&plan.segments[tile.run.segment]);
    let first = tile.start / SLAB_TOKENS + tile.visible.start;
    let mut starts = [0; TILE_SLABS];
    layout.find_slabs(job.attention.scoring.layer, tile.kv_head, table, first, &mut starts[tile.visible.clone()]);
    std::array::from_fn(|slab| starts[slab.clamp(tile.visible.start, tile.visible.end - 1)])
}

impl<S: Simd, F: CacheOperand> TileSource<F> for CachedTiles<'_, S, F> {
    fn read(&mut self, tile: &Tile, next: Option<&Tile>) -> (Slabs<'_, F::Element>, [Prefetcher; 2]) {
        let Self { simd, job, layout, memory, .. } = *self;
        let layer = job.attention.scoring.layer;
        let element = size_of::<F::Element>();
        let slab_bytes = layout.slab_bytes(layer);
        let starts = self.next_starts.unwrap_or_else(|| locate(job, layout, tile));
        self.next_starts = next.map(|next| locate(job, layout, next));
        let mut prefetchers = [Prefetcher::IDLE; 2];
        if let Some((next, starts)) = next.zip(self.next_starts) {
            for half in next.visible.start / STREAMS..next.visible.end.div_ceil(STREAMS) {
                let address = |slab: usize| memory.address(starts[half * STREAMS + slab] / element).cast();
                prefetchers[half] = Prefetcher::new(std::array::from_fn(address), slab_bytes);
            }
        }

        let segment = &job.attention.plan.segments[tile.run.segment];
        if let Some(new) =
            self.new.filter(|_| (tile.start..tile.start + TILE_TOKENS).contains(&segment.positions.start))
        {
            // SAFETY: This is the segment's last tile, and its slab is the last visible one. The schedule has checked
            // that only this stripe reads that slab.
            let slab = unsafe { memory.part(starts[tile.visible.end - 1] / element, slab_bytes / element) };
            store::write_segment::<S, F>(simd, layout, new, tile.kv_head, segment, slab, self.spare);
        }
        let keys_len = layout.keys_len::<F::Element>(layer);
        // SAFETY: A slab is written only by a stripe that alone reads it, and not while it reads it.
        let slabs = starts.map(|start| unsafe { memory.read(start / element, slab_bytes / element) });
        (Slabs { keys: slabs.map(|slab| &slab[..keys_len]), values: slabs.map(|slab| &slab[keys_len..]) }, prefetchers)
    }
}
