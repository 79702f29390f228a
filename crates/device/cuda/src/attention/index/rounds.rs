//! Cuts a batch's rows into *rounds*, whose scores fit the scratch memory, and each round into tasks.
//!
//! Tasks are data in the stream's lists. A round has the same launches whatever its contexts, so decode steps replay
//! one graph unless their contexts together outgrow the scratch memory.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_program::Selection;

use crate::attention::plan::Context;
use crate::driver::Address;
use crate::stream::Stream;

/// The kernel that scores takes so many groups at a time, for up to so many rows.
pub(super) const TILE_GROUPS: usize = 64;
const TASK_ROWS: usize = 8;
/// Loading a task's queries takes about as long as this many tiles.
const MIN_TASK_TILES: usize = 2;
/// A multiprocessor gets several tasks, which evens out their lengths, as long as each has about so many tiles.
const LONG_TASK_TILES: usize = 32;
const MAX_TASKS_EACH: usize = 8;
/// Choosing in two launches gains nothing for a row that has fewer groups for each that it keeps.
const MIN_SPLIT_RATIO: usize = 8;
/// Scores are written in runs of so many.
const RUN: usize = 16;

const NOWHERE: u32 = u32::MAX;

/// Some rows of one span, and a range of groups to score them against.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ScoringTask {
    first_row: u32,
    rows: u32,
    start: u32,
    end: u32,
    /// The first row's score of group zero has this place in the scratch memory.
    first_score: u32,
    score_stride: u32,
    unused: [u32; 2],
}

/// Some scores to keep the best of. All places count floats of the scratch memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    /// Without scores, the row keeps all its `count` groups.
    first_score: u32,
    count: u32,
    /// The scores belong to the groups from this one on, unless their groups are listed.
    first_group: u32,
    listed_groups: u32,
    /// The result goes to this row of the selection, unless it is kept for a further choice.
    row: u32,
    kept_scores: u32,
    kept_groups: u32,
    unused: u32,
}

impl Choice {
    fn of_row(row: usize, first_score: u32, count: usize) -> Self {
        let [listed_groups, kept_scores, kept_groups] = [NOWHERE; 3];
        let [row, count] = [row, count].map(|value| value as u32);
        Self { first_score, count, listed_groups, row, kept_scores, kept_groups, ..Self::zeroed() }
    }
}

/// The lists of a round's launches: to score, to choose in parts of rows, and to choose for whole rows.
#[derive(Clone, Copy)]
pub(in crate::attention) struct Round {
    pub(super) lists: [Address; 3],
    /// For the cost, these count the keys that must be read, and the scores.
    pub(super) reads: usize,
    pub(super) scores: usize,
}

/// Returns the most floats of scratch memory that a row takes. What its parts keep is less than its scores.
pub(super) fn row_floats(candidates: usize) -> usize {
    2 * (candidates.next_multiple_of(RUN) + RUN)
}

/// A round, while its tasks are listed.
#[derive(Default)]
struct Draft {
    scoring: Vec<ScoringTask>,
    parts: Vec<Choice>,
    rows: Vec<Choice>,
    /// So many floats of the scratch memory are taken.
    floats: usize,
}

impl Draft {
    fn take(&mut self, floats: usize) -> u32 {
        let first = self.floats;
        self.floats += floats.next_multiple_of(RUN);
        first as u32
    }

    /// Lets several CTAs keep the best `groups` of a part each, and returns the choice among what they keep. The
    /// parts are about as long as that last choice.
    fn split(&mut self, whole: Choice, groups: usize) -> Choice {
        let count = whole.count as usize;
        let len = (count * groups).isqrt().next_multiple_of(RUN);
        let parts = (count / len).max(1);
        let [kept_scores, kept_groups] = [(); 2].map(|()| self.take(parts * groups));
        self.parts.extend((0..parts).map(|part| Choice {
            first_score: whole.first_score + (part * len) as u32,
            count: if part + 1 == parts { count - part * len } else { len } as u32,
            first_group: (part * len) as u32,
            kept_scores: kept_scores + (part * groups) as u32,
            kept_groups: kept_groups + (part * groups) as u32,
            ..whole
        }));
        Choice { first_score: kept_scores, count: (parts * groups) as u32, listed_groups: kept_groups, ..whole }
    }

    /// Adds some sparse rows of a span. Those with more than `longest_whole` groups are chosen in parts.
    fn add(&mut self, selection: &Selection, first_row: usize, positions: Range<usize>, longest_whole: usize) {
        let end = selection.candidates(positions.end - 1);
        let stride = end.next_multiple_of(RUN);
        let first_score = self.take(positions.len() * stride);
        self.scoring.push(ScoringTask {
            first_row: first_row as u32,
            rows: positions.len() as u32,
            end: end as u32,
            first_score,
            score_stride: stride as u32,
            ..ScoringTask::zeroed()
        });
        for (index, position) in positions.enumerate() {
            let count = selection.candidates(position);
            let whole = Choice::of_row(first_row + index, first_score + (index * stride) as u32, count);
            let choice = if count > longest_whole { self.split(whole, selection.groups) } else { whole };
            self.rows.push(choice);
        }
    }

    fn upload(mut self, stream: &mut Stream) -> Round {
        let multiprocessors = stream.gpu.properties.multiprocessors;
        let reads: usize = self.scoring.iter().map(|task| task.end as usize).sum();
        let share = reads.div_ceil(TILE_GROUPS * multiprocessors);
        let tasks_each = (share / LONG_TASK_TILES).clamp(1, MAX_TASKS_EACH);
        let len = share.div_ceil(tasks_each).max(MIN_TASK_TILES) * TILE_GROUPS;
        let cut = |whole: ScoringTask| {
            (0..whole.end).step_by(len).map(move |start| ScoringTask {
                start,
                end: whole.end.min(start + len as u32),
                ..whole
            })
        };
        let mut scoring = Vec::from_iter(self.scoring.iter().copied().flat_map(cut));
        // Tasks of equal length that read the same keys run side by side.
        scoring.sort_by_key(|task| (Reverse(task.end - task.start), task.start));
        self.rows.sort_by_key(|choice| Reverse(choice.count));
        Round {
            lists: [stream.tasks(&scoring), stream.tasks(&self.parts), stream.tasks(&self.rows)],
            reads,
            scores: self.scoring.iter().map(|task| task.rows as usize * task.end as usize).sum(),
        }
    }
}

/// Returns the rounds of a batch, for scratch memory of `capacity` floats.
pub(super) fn plan(stream: &mut Stream, contexts: &[Context], selection: &Selection, capacity: usize) -> Vec<Round> {
    let all_positions = contexts.iter().flat_map(|context| context.positions.clone());
    let candidates: usize = all_positions.map(|position| selection.candidates(position)).sum();
    let share = candidates.min(capacity) / stream.gpu.properties.multiprocessors;
    let longest_whole = (2 * share).max(MIN_SPLIT_RATIO * selection.groups);

    let mut rounds = Vec::new();
    let mut draft = Draft::default();
    for Context { first_row, positions, .. } in contexts {
        let row_of = |position: usize| first_row + position - positions.start;
        let dense_end = selection.first_sparse_position().clamp(positions.start, positions.end);
        let keep_all = |position| Choice::of_row(row_of(position), NOWHERE, selection.candidates(position));
        draft.rows.extend((positions.start..dense_end).map(keep_all));

        let floats = row_floats(positions.end / selection.group_len);
        assert!(floats <= capacity, "a context is no longer than the cache");
        let task_rows = TASK_ROWS.min(capacity / floats);
        for start in (dense_end..positions.end).step_by(task_rows) {
            let own = start..positions.end.min(start + task_rows);
            if draft.floats + own.len() * floats > capacity {
                rounds.push(std::mem::take(&mut draft).upload(stream));
            }
            draft.add(selection, row_of(start), own, longest_whole);
        }
    }
    rounds.push(draft.upload(stream));
    rounds
}
