//! Counts a tower's arithmetic, and turns a share of it into some rows of some passes.

use std::ops::Range;

use flowrig_program::{PassKind, Program, TowerPlan};
use flowrig_spec::TowerSpec;

/// A pass is cut only at multiples of so many rows, since fewer would not repay the reading of its weights.
const MIN_ROWS: usize = 32;

/// The multiply-adds of one pass, for each token of a crop and for each pair of them.
#[derive(Clone, Copy)]
struct Work {
    token: f64,
    pair: f64,
    rows_per_token: usize,
}

impl Work {
    fn of(self, tokens: usize) -> f64 {
        tokens as f64 * (self.token + tokens as f64 * self.pair)
    }
}

/// The work of each of a tower's passes.
pub(super) struct Workload(Vec<Work>);

impl Workload {
    pub fn new(tower: &TowerSpec, program: &Program, plan: &TowerPlan) -> Self {
        let patches = tower.patches_per_token();
        let window_patches =
            tower.windows.as_ref().map_or(0.0, |windows| (windows.side as f64).powi(2) * patches as f64);
        let works = plan.passes.iter().map(|pass| {
            let rows_per_token = if let PassKind::Merger { .. } = pass.kind { 1 } else { patches };
            let work = pass.work(program) as f64 * rows_per_token as f64;
            let (token, pair) = match pass.kind {
                PassKind::Attention { is_windowed: true } => (work * window_patches, 0.0),
                PassKind::Attention { is_windowed: false } => (0.0, work * patches as f64),
                _ => (work, 0.0),
            };
            Work { token, pair, rows_per_token }
        });
        Self(works.collect())
    }

    /// Returns the multiply-adds of all passes, for each token and for each pair of tokens.
    pub fn sums(&self) -> [f64; 2] {
        [self.0.iter().map(|work| work.token).sum(), self.0.iter().map(|work| work.pair).sum()]
    }

    /// Returns the passes that a `piece` of the `cost` of a crop reaches, each with some of its rows. Consecutive
    /// pieces give each row of each pass once, and in order.
    pub fn rows_of(&self, tokens: usize, piece: &Range<usize>, cost: usize) -> Vec<(usize, Range<usize>)> {
        let [starts, ends] = [piece.start, piece.end].map(|done| self.finished_rows(tokens, done, cost));
        let ranges = starts.into_iter().zip(ends).map(|(start, end)| start..end);
        ranges.enumerate().filter(|(_, rows)| !rows.is_empty()).collect()
    }

    /// Returns how many rows each pass has finished when so much of the cost is `done`.
    fn finished_rows(&self, tokens: usize, done: usize, cost: usize) -> Vec<usize> {
        let whole: f64 = self.0.iter().map(|work| work.of(tokens)).sum();
        let mut left = if done == cost { f64::INFINITY } else { whole * done as f64 / cost as f64 };
        let finished = |work: &Work| {
            let rows = tokens * work.rows_per_token;
            let share = left / work.of(tokens);
            left = if share >= 1.0 { left - work.of(tokens) } else { 0.0 };
            if share >= 1.0 { rows } else { (share * rows as f64) as usize / MIN_ROWS * MIN_ROWS }
        };
        self.0.iter().map(finished).collect()
    }
}
