//! Cuts a batch's attention over a gathered cache into tasks.

use flowrig_program::Selection;

use super::plan::Context;
use super::schedule::{Schedule, Scheduler, TaskList};
use super::shape::GATHER_QUERIES;
use super::task::Task;
use crate::stream::Stream;

/// So many CTAs of the kernel that folds fit a multiprocessor.
const RESIDENT_FOLDS: usize = 2;

/// Returns how many positions a row sees, at a position where its selection leaves some out.
fn seen_at(selection: &Selection, position: usize) -> usize {
    selection.groups * selection.group_len + (position + 1) % selection.group_len
}

impl Scheduler<'_> {
    /// Returns the work of the kernel that gathers, and of the one that folds. Their grids are the same in every step.
    pub(super) fn gather(mut self, stream: &mut Stream) -> Schedule {
        self.plan.contexts.iter().for_each(|context| self.add_gathered_span(context));
        self.split_decodes();
        // Tasks that read the same positions run side by side, so that all but the first find them in the L2 cache.
        self.decode.tasks.sort_by_key(|task| (task.first_row, task.start));
        let split = self.decode.tasks.iter().filter(|task| task.splits > 1 && task.split == 0);
        let folds = TaskList { tasks: split.flat_map(|task| task.folds(1)).collect(), ..TaskList::default() };
        [self.decode.upload(stream, self.multiprocessors), folds.upload(stream, RESIDENT_FOLDS * self.multiprocessors)]
    }

    /// Tokens that see all earlier positions share their tasks. Each later one has tasks of its own, whose range counts
    /// only what it sees, so that their cost does not grow with the context.
    fn add_gathered_span(&mut self, context: &Context) {
        let positions = &context.positions;
        let first_sparse = self.layer.selection.map_or(usize::MAX, |selection| selection.first_sparse_position());
        let dense_end = first_sparse.clamp(positions.start, positions.end);
        self.add_span(&Context { positions: positions.start..dense_end, ..*context }, None);

        let Some(selection) = &self.layer.selection else { return };
        let group = self.layer.group;
        for position in dense_end..positions.end {
            let seen = seen_at(selection, position);
            self.decode.tasks.extend((0..group).step_by(GATHER_QUERIES).map(|first| Task {
                first_query: ((position - positions.start) * group + first) as u32,
                queries: GATHER_QUERIES.min(group - first) as u32,
                end: seen as u32,
                ..Task::of(context)
            }));
            self.decode.work.reads += seen;
            self.decode.work.scores += group * seen;
        }
    }
}
