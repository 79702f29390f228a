//! Cuts a batch's attention into tasks for the prefill kernel and the decode kernel.
//!
//! Tasks are data in the stream's lists, and the kernels' CTAs take turns at them. The grids of a decode step depend
//! only on how many tokens each span has and on whether prefixes are shared, so that such steps replay one graph.

use std::cmp::Reverse;

use flowrig_program::Selection;

use super::partitions::{Partitions, TILE};
use super::plan::{AttentionPlan, Context};
use super::prefixes::SharedPrefix;
use super::shape::{DECODE_QUERIES, GATHER_QUERIES, PREFILL_QUERIES};
use super::task::{NO_STATE, Task};
use crate::driver::Address;
use crate::stream::Stream;

/// A span with more queries for each KV head goes to the prefill kernel.
const MAX_DECODE_SPAN_QUERIES: usize = 48;
/// Saving and folding states takes about as long as so many tiles, so no shorter context is split.
const MAX_UNSPLIT_DECODE_TILES: usize = 4;
const MAX_UNSPLIT_PREFILL_TILES: usize = 16;
/// This percentage of the multiprocessors can saturate the memory, with one CTA each.
const SATURATING_PERCENT: usize = 60;
/// The two further launches for shared prefixes take about as long as this many tiles.
const PREFIX_OVERHEAD_TILES: usize = 6;
/// A decode task that only folds takes so many queries, which gives each thread about one vector.
const FOLDED_QUERIES: u32 = 4;

/// All that a layer's schedule depends on, besides the batch.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Layer {
    pub kv_heads: usize,
    pub group: usize,
    pub window: usize,
    /// Whether the rows see the later positions that the plan lists.
    pub sees_ahead: bool,
    pub is_gathered: bool,
    pub selection: Option<Selection>,
    pub resident_ctas: usize,
    pub passes: usize,
    /// So many states can be saved for each KV head.
    pub max_states: usize,
}

/// The work of one kernel.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    /// The table with the address and the number of the tasks.
    pub list: Address,
    pub ctas: usize,
    /// For the cost, these count for one KV head the positions that must be read, and the scores.
    pub reads: usize,
    pub scores: usize,
}

/// The work of each of [`super::shape::ShapeKernels::attend`].
pub(super) type Schedule = [Work; 2];

/// The tasks of one kernel, while they are listed.
#[derive(Default)]
pub(super) struct TaskList {
    pub tasks: Vec<Task>,
    pub work: Work,
}

impl TaskList {
    fn tiles(&self) -> usize {
        self.tasks.iter().map(Task::tiles).sum()
    }

    pub fn upload(mut self, stream: &mut Stream, ctas: usize) -> Work {
        // The longest tasks come first, so that short ones fill the gaps at the end.
        self.tasks.sort_by_cached_key(|task| Reverse(task.tiles()));
        Work { list: stream.tasks(&self.tasks), ctas, ..self.work }
    }
}

pub(super) struct Scheduler<'a> {
    pub plan: &'a AttentionPlan,
    pub layer: Layer,
    pub multiprocessors: usize,
    prefill: TaskList,
    /// With a gathered cache, all tasks are here.
    pub decode: TaskList,
    /// So many saved states are taken.
    states: usize,
}

pub(super) fn schedule(stream: &mut Stream, plan: &AttentionPlan, layer: Layer) -> Schedule {
    let multiprocessors = stream.multiprocessors();
    let prefill = TaskList::default();
    let decode = TaskList::default();
    let mut scheduler = Scheduler { plan, layer, multiprocessors, prefill, decode, states: 0 };
    if layer.is_gathered {
        return scheduler.gather(stream);
    }
    let resumptions = scheduler.share_prefixes(stream);
    let shares = scheduler.states > 0;
    plan.contexts.iter().zip(resumptions).for_each(|(context, resumed)| scheduler.add_span(context, resumed));
    let folds = scheduler.split_prefills();
    let prefill_pieces = scheduler.prefill.tasks.len() * layer.kv_heads * layer.passes;
    let prefill_ctas = if shares { multiprocessors } else { prefill_pieces.min(multiprocessors) };
    let decode_ctas = scheduler.decode_ctas().max(if folds.is_empty() { 0 } else { multiprocessors });
    scheduler.split_decodes();
    scheduler.decode.tasks.extend(folds);
    [scheduler.prefill.upload(stream, prefill_ctas), scheduler.decode.upload(stream, decode_ctas)]
}

/// A span goes on from this position, and its queries from the saved states that start at this index.
#[derive(Clone, Copy)]
pub(super) struct Resumption {
    position: usize,
    first_state: usize,
}

impl Scheduler<'_> {
    fn queries_of(&self, context: &Context) -> usize {
        context.positions.len() * self.layer.group
    }

    /// Returns the end of what one of a span's positions sees, which never falls from one position to the next.
    fn end_of_sight(&self, context: &Context, position: usize) -> usize {
        let row = context.first_row + position - context.positions.start;
        position + 1 + if self.layer.sees_ahead { self.plan.aheads[row] as usize } else { 0 }
    }

    /// Says whether a span is for the decode kernel, in which no query sees a later position.
    fn is_short(&self, context: &Context) -> bool {
        let sees_ahead = || context.positions.clone().any(|own| self.end_of_sight(context, own) > own + 1);
        self.queries_of(context) <= MAX_DECODE_SPAN_QUERIES && !sees_ahead()
    }

    /// Adds the tasks for the shared prefixes, if they save time, and returns where each span goes on from.
    fn share_prefixes(&mut self, stream: &mut Stream) -> Vec<Option<Resumption>> {
        let AttentionPlan { contexts, prefixes, .. } = self.plan;
        let mut resumptions = vec![None; contexts.len()];
        let tiles = |prefix: &SharedPrefix| prefix.len / TILE;
        // The decode kernel spreads its reading over all multiprocessors, but one CTA walks the whole of a prefix.
        let saved: usize = prefixes.iter().map(|prefix| prefix.spans.len() * tiles(prefix)).sum();
        let added = prefixes.iter().map(tiles).max().unwrap_or(0) + PREFIX_OVERHEAD_TILES;
        let has_window = contexts.iter().any(|context| context.positions.end > self.layer.window);
        if has_window || saved * self.layer.kv_heads <= added * self.multiprocessors {
            return resumptions;
        }
        for &SharedPrefix { len, ref spans } in prefixes {
            let first_state = self.states;
            let mut rows = Vec::new();
            for &span in spans {
                let context = &contexts[span];
                let queries = self.queries_of(context);
                if self.is_short(context) && self.states + queries <= self.layer.max_states {
                    resumptions[span] = Some(Resumption { position: len, first_state: self.states });
                    rows.extend((context.first_row as u32..).take(context.positions.len()));
                    self.states += queries;
                }
            }
            let queries = self.states - first_state;
            let shared = Task {
                rows: stream.list(&rows),
                first_position: len as u32,
                end: len as u32,
                ..Task::of(&contexts[spans[0]])
            };
            self.prefill.tasks.extend((0..queries).step_by(PREFILL_QUERIES).map(|first| Task {
                first_query: first as u32,
                queries: PREFILL_QUERIES.min(queries - first) as u32,
                first_state: (first_state + first) as i32,
                ..shared
            }));
            self.prefill.work.reads += len;
            self.prefill.work.scores += len * queries;
        }
        resumptions
    }

    pub fn add_span(&mut self, context: &Context, resumed: Option<Resumption>) {
        let Layer { group, window, .. } = self.layer;
        let Context { positions, first_block, .. } = context;
        if positions.is_empty() {
            return;
        }
        let skipped = resumed.map_or(0, |resumed| resumed.position);
        let first_seen = |position: usize| (position + 1).saturating_sub(window).max(skipped);
        assert!(first_block * self.plan.block_size <= first_seen(positions.start));
        let queries = self.queries_of(context);
        let is_prefill = !self.layer.is_gathered && !self.is_short(context);
        let most = match is_prefill {
            true => PREFILL_QUERIES,
            false if self.layer.is_gathered => GATHER_QUERIES,
            false => DECODE_QUERIES,
        };
        let tasks = Vec::from_iter((0..queries).step_by(most).map(|first| {
            let count = most.min(queries - first);
            Task {
                first_query: first as u32,
                queries: count as u32,
                start: first_seen(positions.start + first / group) as u32,
                end: self.end_of_sight(context, positions.start + (first + count - 1) / group) as u32,
                resumed_state: resumed.map_or(NO_STATE, |resumed| (resumed.first_state + first) as i32),
                ..Task::of(context)
            }
        }));
        let scores: usize = positions.clone().map(|own| self.end_of_sight(context, own) - first_seen(own)).sum();
        let list = if is_prefill { &mut self.prefill } else { &mut self.decode };
        list.tasks.extend(tasks);
        list.work.reads += positions.end.saturating_sub(first_seen(positions.start));
        list.work.scores += group * scores;
    }

    /// Returns the splits of a task, if there is room for their states. `share` is the tiles that a CTA should get.
    fn split(&mut self, task: Task, share: usize) -> Option<Vec<Task>> {
        let splits = task.split(Partitions::new(self.layer.window), share / 2, self.states);
        let states = self.states + splits.len() * task.queries as usize;
        (splits.len() > 1 && states <= self.layer.max_states).then(|| {
            self.states = states;
            splits
        })
    }

    /// Splits the long contexts of prefill tasks that are too few for the GPU, as when a short turn follows a cached
    /// conversation. Their states are many, so all CTAs of the decode kernel fold them.
    fn split_prefills(&mut self) -> Vec<Task> {
        let pieces_each = self.layer.kv_heads * self.layer.passes;
        let mut folds = Vec::new();
        if 2 * pieces_each * self.prefill.tasks.len() > self.multiprocessors {
            return folds;
        }
        let share = pieces_each * self.prefill.tiles() / self.multiprocessors;
        let is_long = |task: &mut Task| task.first_state == NO_STATE && task.tiles() > MAX_UNSPLIT_PREFILL_TILES;
        for task in Vec::from_iter(self.prefill.tasks.extract_if(.., is_long)) {
            let splits = self.split(task, share);
            folds.extend(splits.iter().flat_map(|splits| splits[0].folds(FOLDED_QUERIES)));
            self.prefill.tasks.extend(splits.unwrap_or_else(|| vec![task]));
        }
        folds
    }

    /// Splits each decode task that would still run when the others have ended.
    pub fn split_decodes(&mut self) {
        let kv_heads = self.layer.kv_heads;
        let pieces = kv_heads * self.decode.tasks.len();
        let busy_ctas = pieces.min(self.decode_ctas()).max(self.multiprocessors * SATURATING_PERCENT / 100);
        let share = kv_heads * self.decode.tiles() / busy_ctas.max(1);
        let longest_whole = (share + share / 4 + 1).max(MAX_UNSPLIT_DECODE_TILES);
        let mut long = Vec::from_iter(self.decode.tasks.extract_if(.., |task| task.tiles() > longest_whole));
        long.sort_by_key(|task| Reverse(task.tiles()));
        for (counter, task) in long.into_iter().enumerate() {
            let splits = self.split(Task { counter: counter as u32, ..task }, share);
            self.decode.tasks.extend(splits.unwrap_or_else(|| vec![task]));
        }
    }

    /// With few rows, one CTA on each multiprocessor leaves room for the products before and after it.
    fn decode_ctas(&self) -> usize {
        let pieces = self.decode.tasks.len() * self.layer.kv_heads;
        self.multiprocessors * pieces.div_ceil(self.multiprocessors).min(self.layer.resident_ctas)
    }
}
