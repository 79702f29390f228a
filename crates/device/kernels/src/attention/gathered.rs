//! Sparse and latent attention, whose tiles are first gathered from the cache (`rows`).

use super::operand::CacheOperand;
use super::prefetch::Prefetcher;
use super::products::Slabs;
use super::rows::{Entries, Gatherer};
use super::task::{Job, TileSource};
use super::tiles::Tile;
use super::{Attention, KvCache};
use crate::format::FloatOperand;
use crate::memory::with_scratch;
use crate::pool::Pool;
use crate::simd::Simd;

pub(super) fn run<S: Simd, W: FloatOperand>(simd: S, pool: &mut Pool, job: &Job, cache: &KvCache) {
    let gatherer_len = Gatherer::<S, W>::scratch_len(job.shape);
    pool.run(job.schedule.task_count(), &|task| {
        with_scratch(gatherer_len + job.scratch_len(task), |scratch| {
            let (for_gatherer, scratch) = scratch.split_at_mut(gatherer_len);
            let gatherer = Gatherer::<S, W>::new(simd, cache, job.attention.scoring.layer, for_gatherer);
            job.run::<S, W>(simd, task, &mut GatheredTiles { attention: job.attention, gatherer }, scratch);
        });
    });
}

struct GatheredTiles<'a, S, W> {
    attention: &'a Attention<'a>,
    gatherer: Gatherer<'a, S, W>,
}

impl<S: Simd, W: FloatOperand + CacheOperand> TileSource<W> for GatheredTiles<'_, S, W> {
    fn read(&mut self, tile: &Tile, _: Option<&Tile>) -> (Slabs<'_, W::Element>, [Prefetcher; 2]) {
        let Attention { plan, scoring, .. } = self.attention;
        let selection = scoring.selection.zip(tile.bundle.sparse_position);
        let listed = selection.map(|(own, position)| (own.budget, own.groups.row(tile.bundle.rows[0].index), position));
        let entries = Entries {
            kv_head: tile.kv_head,
            table: plan.table(&plan.segments[tile.run.segment]),
            len: tile.run.positions.end,
            position: &|index| {
                listed.map_or(index, |(budget, chosen, position)| budget.listed(chosen, position, index))
            },
        };
        self.gatherer.gather(&entries, tile.start..tile.start + tile.len);
        (Slabs { keys: self.gatherer.keys(), values: self.gatherer.values() }, [Prefetcher::IDLE; 2])
    }
}
