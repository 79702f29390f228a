//! Cuts a layer's attention into tasks of equal cost, by position as well as by head and by bundle.
//!
//! Each tile of a sequence gives a query a partial result of its own, and these are added pairwise: tiles 0 and 1, 2
//! and 3, then those two sums, and so on. That tree depends only on the positions. A *stripe* is the tiles under one of
//! its nodes, which one task adds up. So stripes can be as long or short as the threads need, without changing any
//! bits. Above them, a *merge* is made by whichever task finishes the second of its two halves, and no thread waits.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::AcqRel;

use super::bundles::{self, Bundle, Pattern};
use super::{AttentionPlan, HeadKind, TILE_TOKENS};

/// A stripe costs at most this part of a thread's share, unless it has only one tile.
const STRIPES_PER_THREAD: usize = 16;
/// A task has about this many multiplications, or 10 µs, so that taking it and starting on cold memory cost little.
const TASK_PRODUCTS: usize = 2 << 20;
const MAX_TASKS_PER_THREAD: usize = 32;

pub(super) struct Stripe {
    pub bundle: usize,
    /// The length of this range is a power of two, and its start is a multiple of that.
    pub tiles: Range<usize>,
    cost: usize,
    /// Unless it has all its bundle's tiles, this is the merge that takes its results, and the first slot for them.
    pub destination: Option<(usize, usize)>,
}

pub(super) struct Merge {
    /// The first slots of its halves, where a *slot* holds one query's partial result. The sum replaces the first half.
    pub slots: [usize; 2],
    pub parent: Option<usize>,
}

/// A node of the tree, as an index into the stripes or the merges.
#[derive(Clone, Copy)]
enum Node {
    Stripe(usize),
    Merge(usize),
}

/// Whether one half of a merge is finished. The second half clears it, so it is ready for the next layer.
#[derive(Default)]
#[repr(align(64))]
struct Arrival(AtomicBool);

/// The bundles, stripes, merges and slots are those of one KV head, and each KV head has the same.
pub(super) struct Schedule {
    pub pattern: Pattern,
    pub bundles: Vec<Bundle>,
    pub stripes: Vec<Stripe>,
    pub merges: Vec<Merge>,
    pub slots: usize,
    /// Whether each segment's slab is read by one stripe alone, whose task can then store it too.
    pub can_store: bool,
    /// Each task's first stripe, counted through all KV heads, and then the end of the last. Neighbouring tasks have
    /// the same head, whose keys then stay in the CPU's cache.
    bounds: Vec<usize>,
    tasks_per_thread: usize,
    arrivals: Vec<Arrival>,
}

impl Schedule {
    pub fn new(plan: &AttentionPlan, pattern: Pattern) -> Self {
        let shape = pattern.shape;
        let bundles = bundles::of_plan(plan, pattern);
        let all_tiles = |bundle: &Bundle| {
            let end = bundle.runs.iter().map(|run| run.positions.end).max().unwrap_or(0);
            0..end.div_ceil(TILE_TOKENS).next_power_of_two()
        };
        let cost = shape.kv_heads * bundles.iter().map(|bundle| bundle.cost(&all_tiles(bundle))).sum::<usize>();
        let mut schedule = Self {
            pattern,
            can_store: shape.kind == HeadKind::Dense && has_single_readers(plan, &bundles, shape.group()),
            bundles,
            stripes: Vec::new(),
            merges: Vec::new(),
            slots: 0,
            bounds: vec![0],
            tasks_per_thread: 1,
            arrivals: Vec::new(),
        };
        for bundle in 0..schedule.bundles.len() {
            schedule.cut(bundle, all_tiles(&schedule.bundles[bundle]), cost / plan.threads / STRIPES_PER_THREAD);
        }
        schedule.arrivals.resize_with(shape.kv_heads * schedule.merges.len(), Arrival::default);
        schedule.deal(plan.threads);
        schedule
    }

    /// Halves `tiles` until each stripe costs at most `max_cost`. Returns their node, unless no row sees any of them.
    fn cut(&mut self, bundle: usize, tiles: Range<usize>, max_cost: usize) -> Option<Node> {
        let cost = self.bundles[bundle].cost(&tiles);
        if cost == 0 {
            return None;
        }
        if cost <= max_cost || tiles.len() == 1 {
            self.stripes.push(Stripe { bundle, tiles, cost, destination: None });
            return Some(Node::Stripe(self.stripes.len() - 1));
        }
        let middle = tiles.start.midpoint(tiles.end);
        let halves = [tiles.start..middle, middle..tiles.end].map(|half| self.cut(bundle, half, max_cost));
        let [Some(first), Some(second)] = halves else { return halves[0].or(halves[1]) };
        let merge = self.merges.len();
        let slots = [first, second].map(|half| match half {
            Node::Stripe(stripe) => {
                let slot = self.slots;
                self.slots += self.bundles[bundle].queries();
                self.stripes[stripe].destination = Some((merge, slot));
                slot
            }
            Node::Merge(child) => {
                self.merges[child].parent = Some(merge);
                self.merges[child].slots[0]
            }
        });
        self.merges.push(Merge { slots, parent: None });
        Some(Node::Merge(merge))
    }

    /// Deals the stripes out to tasks, so that each thread's share of them costs the same. Some tasks may be empty.
    fn deal(&mut self, threads: usize) {
        let shape = self.pattern.shape;
        let count = shape.kv_heads * self.stripes.len();
        let total = shape.kv_heads * self.stripes.iter().map(|stripe| stripe.cost).sum::<usize>();
        let products = total * (shape.query_size() + shape.value_head_size);
        self.tasks_per_thread =
            (products / threads / TASK_PRODUCTS).min(count.div_ceil(threads)).clamp(1, MAX_TASKS_PER_THREAD);
        let tasks = threads * self.tasks_per_thread;
        if count <= tasks {
            self.bounds.extend(1..=count);
            return;
        }
        let mut before = 0;
        for (index, stripe) in self.stripes.iter().cycle().take(count).enumerate() {
            // A stripe goes to the task in which its middle lies.
            self.bounds.resize((before + stripe.cost / 2) * tasks / total + 1, index);
            before += stripe.cost;
        }
        self.bounds.resize(tasks + 1, count);
    }

    pub fn task_count(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Returns a task's stripes, counted through all KV heads.
    pub fn task(&self, task: usize) -> Range<usize> {
        self.bounds[task]..self.bounds[task + 1]
    }

    /// Returns whether the thread that runs a task is likely to run the stripe after it too.
    pub fn is_continued(&self, task: usize) -> bool {
        !(task + 1).is_multiple_of(self.tasks_per_thread) && self.bounds[task + 1] < self.bounds[self.task_count()]
    }

    /// Takes a stripe's number among those of all KV heads, and returns its head and the stripe.
    pub fn stripe(&self, index: usize) -> (usize, &Stripe) {
        (index / self.stripes.len(), &self.stripes[index % self.stripes.len()])
    }

    /// Reports that one half of a merge is in its slots, and returns whether the other is too.
    pub fn arrive(&self, kv_head: usize, merge: usize) -> bool {
        self.arrivals[kv_head * self.merges.len() + merge].0.fetch_xor(true, AcqRel)
    }
}

/// Returns whether no sequence reads another's new positions, and each sequence's queries are all in one bundle.
fn has_single_readers(plan: &AttentionPlan, bundles: &[Bundle], group: usize) -> bool {
    let first_segment = |bundle: &Bundle| bundle.runs[0].segment;
    let continues = |first: usize| first > 0 && plan.segments[first].has_sequence_of(&plan.segments[first - 1]);
    plan.has_private_writes && bundles.iter().all(|own| own.heads.len() == group && !continues(first_segment(own)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{HeadShape, SequenceRows};

    fn decode(kv_heads: usize, kind: HeadKind, threads: usize, tables: &[(Vec<u32>, usize)]) -> Schedule {
        let rows = tables.iter().map(|(blocks, len)| SequenceRows { positions: len - 1..*len, blocks, first_block: 0 });
        let shape = HeadShape { heads: 32, kv_heads, head_size: 128, value_head_size: 128, kind };
        Schedule::new(&AttentionPlan::new(TILE_TOKENS, 0, threads, rows), Pattern { shape, window: None, budget: None })
    }

    #[test]
    fn each_shared_tile_is_read_once_for_its_whole_branch() {
        let tables: [&[u32]; 4] = [&[1, 2, 3, 4], &[9, 10], &[1, 5], &[1, 2, 3, 6]];
        let schedule = decode(8, HeadKind::Dense, 1, &tables.map(|table| (table.to_vec(), table.len() * TILE_TOKENS)));
        let describe = |bundle: &Bundle| {
            Vec::from_iter(bundle.runs.iter().map(|run| {
                let rows = Vec::from_iter(bundle.rows[run.rows.clone()].iter().map(|row| row.index));
                format!("{rows:?} {:?}", run.positions)
            }))
        };
        let bundles = Vec::from_iter(schedule.bundles.iter().map(describe));
        assert_eq!(bundles[0], ["[0, 3, 2] 0..128", "[0, 3] 128..384", "[0] 384..512", "[3] 384..512", "[2] 128..256"]);
        assert_eq!(bundles[1..], [["[1] 0..256"]]);
        assert!(schedule.can_store);
    }

    #[test]
    fn one_stream_or_unequal_ones_fill_64_threads_evenly() {
        let unequal = Vec::from_iter((0..32).map(|index| 100 + 8 * index * index));
        for (kv_heads, kind) in [(8, HeadKind::Dense), (4, HeadKind::Dense), (1, HeadKind::Latent)] {
            for lens in [&[2000], &[8192], &unequal[..]] {
                let table = |(index, &len): (usize, _)| (Vec::from_iter((0..64).map(|at| index as u32 * 64 + at)), len);
                let schedule = decode(kv_heads, kind, 64, &Vec::from_iter(lens.iter().enumerate().map(table)));
                let cost = |task| schedule.task(task).map(|index| schedule.stripe(index).1.cost).sum::<usize>();
                let costs = Vec::from_iter((0..schedule.task_count()).map(cost));
                let longest = costs.chunks(schedule.tasks_per_thread).map(|share| share.iter().sum::<usize>()).max();
                let efficiency = costs.iter().sum::<usize>() as f32 / (64 * longest.unwrap()) as f32;
                assert!(efficiency > 0.88, "{kv_heads} heads, {lens:?}: {efficiency}");
            }
        }
    }
}
