//! A second look at what would be cheaper than the best so far.
//!
//! The busiest part of a workload is harder than the whole, so it may have rejected too much. And the step budgets that
//! keep both targets may lie between those that were tried.

use super::Question;
use super::candidates::STEP_TOKENS;
use super::estimate::Duty;
use super::single::Search;
use super::sizing::{Sketch, Trial, cost};
use super::traffic::Traffic;
use crate::{Deployment, Miss};

/// So many runs on the whole workload may fail.
const RUNS: usize = 24;
/// No layout gets more of them.
const RUNS_PER_LAYOUT: usize = 6;
const TOKEN_GRAIN: usize = 16;

/// The cheapest that is found for less than `bound`.
pub(super) fn search(
    question: &Question,
    traffic: &Traffic,
    searches: &[Search],
    trial: &Trial,
    mut bound: f64,
) -> Option<Deployment> {
    let (mut best, mut runs, mut failed) = (None, 0, Vec::new());
    while runs < RUNS {
        // Each in its largest size that is cheaper.
        let cheaper = searches.iter().flat_map(|search| &search.sketches).filter_map(|sketch| {
            let counts = trial.ladder(sketch, bound).pop()?;
            Some((sketch.rate_of(&counts), sketch, sketch.deployment.with_counts(&counts)))
        });
        let hopeful = cheaper
            .filter(|(rate, sketch, _)| *rate >= trial.mean_rate() && !failed.contains(&sketch.deployment.to_string()));
        let promise = |(rate, sketch, _): &(f64, &Sketch, _)| rate / sketch.handicap();
        let Some((_, sketch, deployment)) = hopeful.min_by(|one, other| promise(other).total_cmp(&promise(one))) else {
            break;
        };
        let tuned = tune(question, traffic, deployment, |deployment| {
            runs += 1;
            trial.run(deployment).miss
        });
        let smallest = |deployment| trial.size(&Sketch { deployment, loads: sketch.loads.clone() }, bound, bound);
        match tuned.and_then(smallest) {
            Some(found) => (bound, best) = (cost(&found), Some(found)),
            None => failed.push(sketch.deployment.to_string()),
        }
    }
    best
}

/// With a step budget that passes. Larger steps start replies sooner, and slow down those that run.
fn tune(
    question: &Question,
    traffic: &Traffic,
    mut deployment: Deployment,
    mut run: impl FnMut(&Deployment) -> Option<Miss>,
) -> Option<Deployment> {
    let (mut too_small, mut too_large) = (STEP_TOKENS[0] / 2, 2 * STEP_TOKENS[STEP_TOKENS.len() - 1]);
    for _ in 0..RUNS_PER_LAYOUT {
        let Some(miss) = run(&deployment) else { return Some(deployment) };
        let pool = Some(&mut deployment.pools[0]).filter(|pool| pool.prefill.is_none())?;
        let tokens = pool.workers.replica.setup.step_tokens;
        match miss {
            Miss::FirstToken => too_small = tokens,
            Miss::PerToken => too_large = tokens,
            Miss::Refusal => return None,
        }
        let next = (too_small * too_large).isqrt().clamp(tokens / 2, 2 * tokens).next_multiple_of(TOKEN_GRAIN);
        if !(too_small + 1..too_large).contains(&next) {
            return None;
        }
        pool.workers.replica = question.with_step_tokens(&pool.workers.replica, &traffic.all, Duty::Both, next)?;
    }
    None
}
