//! Chooses the groups with the highest scores for each row of an indexer.
//!
//! When there are few rows with many groups, the threads first choose the best of each stretch, as in the rounds of a
//! tournament. The best of all are among those, so this changes no choice, and no task grows with the context.

use std::borrow::Cow;

use crate::memory::with_scratch;
use crate::pool::Pool;

/// A stretch has at least this many times as many groups as are chosen from it.
const MIN_REDUCTION: usize = 4;

/// The groups that one row still chooses from, in rising order.
pub(super) struct Contest<'a> {
    scores: Cow<'a, [f32]>,
    /// The group of each score. This is empty until some have dropped out.
    groups: Vec<f32>,
    chosen: &'a mut [f32],
}

impl<'a> Contest<'a> {
    pub fn new(scores: &'a [f32], chosen: &'a mut [f32]) -> Self {
        Self { scores: scores.into(), groups: Vec::new(), chosen }
    }
}

/// Fills each row's `chosen`, which all have one length, with its best groups in rising order, and then with -1.
pub(super) fn run(pool: &mut Pool, mut contests: Vec<Contest>) {
    let wanted = contests.first().map_or(0, |contest| contest.chosen.len());
    loop {
        let total: usize = contests.iter().map(|contest| contest.scores.len()).sum();
        let stretch = total.div_ceil(pool.threads()).max(MIN_REDUCTION * wanted);
        let mut long = Vec::from_iter(contests.iter_mut().filter(|contest| contest.scores.len() > stretch));
        if long.is_empty() {
            break;
        }
        play_round(pool, &mut long, stretch, wanted);
    }
    pool.for_each(&mut contests, |_, Contest { scores, groups, chosen }| {
        let (listed, rest) = chosen.split_at_mut(scores.len().min(wanted));
        select(scores, listed);
        listed.iter_mut().for_each(|index| *index = group_at(groups, *index as usize));
        rest.fill(-1.0);
    });
}

fn group_at(groups: &[f32], index: usize) -> f32 {
    groups.get(index).copied().unwrap_or(index as f32)
}

/// Keeps only the best groups of each stretch.
fn play_round(pool: &mut Pool, contests: &mut [&mut Contest], stretch: usize, wanted: usize) {
    let room = |len: usize| vec![0.0; len / stretch * wanted + (len % stretch).min(wanted)];
    let mut winners = Vec::from_iter(contests.iter().map(|contest| [(); 2].map(|()| room(contest.scores.len()))));
    let mut tasks = Vec::new();
    for (contest, [scores, groups]) in contests.iter().zip(&mut winners) {
        let outputs = scores.chunks_mut(wanted).zip(groups.chunks_mut(wanted));
        tasks.extend((0..).step_by(stretch).zip(outputs).map(|(first, outputs)| (&**contest, first, outputs)));
    }
    pool.for_each(&mut tasks, |_, (contest, first, (scores, groups))| {
        select(&contest.scores[*first..contest.scores.len().min(*first + stretch)], groups);
        for (score, group) in scores.iter_mut().zip(groups.iter_mut()) {
            let index = *first + *group as usize;
            *score = contest.scores[index];
            *group = group_at(&contest.groups, index);
        }
    });
    for (contest, [scores, groups]) in contests.iter_mut().zip(winners) {
        contest.scores = scores.into();
        contest.groups = groups;
    }
}

/// Fills `chosen` with the indices of the highest `scores`, in rising order. Of equal scores, the earlier ones win.
fn select(scores: &[f32], chosen: &mut [f32]) {
    if chosen.is_empty() {
        return;
    }
    // These integers have the order of the floats, and adding zero makes the two signs of zero equal.
    let rank = |score: &f32| {
        let bits = (score + 0.0).to_bits().cast_signed();
        bits ^ (bits >> 31 & i32::MAX)
    };
    with_scratch(scores.len(), |scratch| {
        let ranks: &mut [i32] = bytemuck::cast_slice_mut(scratch);
        ranks.iter_mut().zip(scores).for_each(|(own, score)| *own = rank(score));
        let (_, &mut least, better) = ranks.select_nth_unstable(scores.len() - chosen.len());
        let mut ties = 1 + better.iter().filter(|&&own| own == least).count();
        let mut count = 0;
        for (index, own) in scores.iter().map(rank).enumerate() {
            // Each index is written, and only counted if it passes, since a branch here could not be predicted.
            let Some(place) = chosen.get_mut(count) else { break };
            *place = index as f32;
            let is_tie = (own == least) & (ties > 0);
            ties -= usize::from(is_tie);
            count += usize::from((own > least) | is_tie);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_choose_what_a_stable_sort_does() {
        let pool = &mut crate::Kernels::new(crate::Isa::available()[0], 5).unwrap().pool;
        for lens in [&[0, 2, 3, 13][..], &[1000], &[61, 500]] {
            let scores = |&len: &usize| Vec::from_iter((0..len).map(|at| (at * at % 251) as f32 - 100.0));
            let scores = Vec::from_iter(lens.iter().map(scores));
            let mut chosen = vec![[f32::NAN; 3]; lens.len()];
            run(pool, Vec::from_iter(scores.iter().zip(&mut chosen).map(|(own, chosen)| Contest::new(own, chosen))));
            for (scores, chosen) in scores.iter().zip(chosen) {
                let mut best = Vec::from_iter(0..scores.len());
                best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
                best.truncate(3);
                best.sort();
                assert_eq!(chosen, [0, 1, 2].map(|at| best.get(at).map_or(-1.0, |&group| group as f32)));
            }
        }
    }
}
