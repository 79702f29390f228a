//! Takes a second look at the candidates that would be cheaper than the best so far.
//!
//! The first search ran on the busiest part of the workload, which is harder than the whole, so it may have rejected
//! too much. Also, a step budget (`--max-num-batched-tokens`) that meets both the TTFT and the TPOT target may lie
//! between those that were tried.

use super::Question;
use super::estimate::Duty;
use super::setups::STEP_TOKENS;
use super::single::DeviceSearch;
use super::sizing::{Candidate, Trial, cost};
use super::traffic::Traffic;
use crate::{Deployment, Miss};

/// The second look ends after this many simulations of the whole workload.
const RUNS: usize = 24;
/// One layout gets at most this many of those.
const RUNS_PER_LAYOUT: usize = 6;
const TOKEN_GRAIN: usize = 16;

/// Returns the cheapest deployment that it finds for less than `bound`.
pub(super) fn search(
    question: &Question,
    traffic: &Traffic,
    searches: &[&DeviceSearch],
    trial: &Trial,
    mut bound: f64,
) -> Option<Deployment> {
    let mut best = None;
    let mut runs = 0;
    let mut failed = Vec::new();
    while runs < RUNS {
        // Each candidate is tried in its largest size that is still cheaper.
        let cheaper = searches.iter().flat_map(|search| &search.candidates).filter_map(|candidate| {
            let counts = trial.sizes_below(candidate, bound).pop()?;
            Some((candidate.rate_of(&counts), candidate, candidate.deployment.with_counts(&counts)))
        });
        let hopeful = cheaper.filter(|(rate, candidate, _)| {
            *rate >= trial.mean_rate() && !failed.contains(&candidate.deployment.to_string())
        });
        let promise = |(rate, candidate, _): &(f64, &Candidate, _)| rate / candidate.handicap();
        let Some((_, candidate, deployment)) = hopeful.min_by(|one, other| promise(other).total_cmp(&promise(one)))
        else {
            break;
        };
        let tuned = tune(question, traffic, deployment, |deployment| {
            runs += 1;
            trial.run(deployment).miss
        });
        let smallest = |deployment| trial.size(&Candidate { deployment, loads: candidate.loads.clone() }, bound, bound);
        match tuned.and_then(smallest) {
            Some(found) => (bound, best) = (cost(&found), Some(found)),
            None => failed.push(candidate.deployment.to_string()),
        }
    }
    best
}

/// Searches for a step budget that meets the target. Larger steps start replies sooner, and slow down those that run.
fn tune(
    question: &Question,
    traffic: &Traffic,
    mut deployment: Deployment,
    mut run: impl FnMut(&Deployment) -> Option<Miss>,
) -> Option<Deployment> {
    let mut too_small = STEP_TOKENS[0] / 2;
    let mut too_large = 2 * STEP_TOKENS[STEP_TOKENS.len() - 1];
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
