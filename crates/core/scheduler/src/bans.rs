//! Runs of tokens that an output must not contain.

/// The runs are sorted so that a draw finds its banned tokens by binary search. Comparing each run with each sequence
/// would let one request with many long runs slow down every step.
#[derive(Debug, Default)]
pub struct BannedRuns {
    /// Each entry is a run's last token and the tokens before it, latest first. The order is by the latter.
    runs: Vec<(u32, Vec<u32>)>,
    has_long_runs: bool,
}

impl FromIterator<Vec<u32>> for BannedRuns {
    fn from_iter<I: IntoIterator<Item = Vec<u32>>>(runs: I) -> Self {
        let split = |run: Vec<u32>| run.split_last().map(|(&last, rest)| (last, rest.iter().rev().copied().collect()));
        let mut runs: Vec<(u32, Vec<u32>)> = runs.into_iter().filter_map(split).collect();
        runs.sort_unstable_by(|a, b| (&a.1, a.0).cmp(&(&b.1, b.0)));
        runs.dedup();
        Self { has_long_runs: runs.iter().any(|(_, before)| !before.is_empty()), runs }
    }
}

impl BannedRuns {
    /// Whether the banned tokens depend on the output so far.
    pub(crate) fn has_long_runs(&self) -> bool {
        self.has_long_runs
    }

    /// Returns the tokens that would complete a run if they followed `output`.
    pub(crate) fn after(&self, output: &[u32]) -> Vec<u32> {
        let mut banned = Vec::new();
        // These runs agree with the last `depth` tokens of the output.
        let mut runs = &self.runs[..];
        let mut depth = 0;
        loop {
            let (complete, longer) = runs.split_at(runs.partition_point(|(_, before)| before.len() == depth));
            banned.extend(complete.iter().map(|&(last, _)| last));
            let Some(&token) = output.iter().nth_back(depth).filter(|_| !longer.is_empty()) else { return banned };
            let start = longer.partition_point(|(_, before)| before[depth] < token);
            runs = &longer[start..longer.partition_point(|(_, before)| before[depth] <= token)];
            depth += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_search_finds_what_comparing_every_run_finds() {
        let mut random = StdRng::seed_from_u64(1);
        let mut tokens = || Vec::from_iter((0..random.random_range(0..5)).map(|_| random.random_range(0..3)));
        for _ in 0..2000 {
            let runs = Vec::from_iter((0..6).map(|_| tokens()));
            let output = tokens();
            let completed = runs.iter().filter_map(|run| run.split_last()).filter(|(_, rest)| output.ends_with(rest));
            let expected = BTreeSet::from_iter(completed.map(|(&last, _)| last));
            assert_eq!(BTreeSet::from_iter(BannedRuns::from_iter(runs).after(&output)), expected);
        }
    }
}
