//! Drives a learned drafter, such as an MTP or an EAGLE-3 head, which the executor runs beside the target model.
//!
//! Draft tokens are made a round at a time, for as long as one more is expected to save more time than it takes. A
//! host that waits for each round knows the drafter's probabilities, and so stops at an unlikely token. One that runs
//! ahead has only the rates of each depth, and verifies all that it asks for.

mod feeding;
mod rates;
mod round_times;
mod trials;

use std::collections::HashMap;
use std::time::Instant;

use feeding::Feeding;
use flowrig_scheduler::{Draft, DraftRound, DraftRow, ExecutorError, RequestId, SequenceView, Step, StepTimes, Work};
use rates::Rates;
use round_times::RoundTimes;
use trials::{Mode, Trials};

use crate::payoff::{Candidate, Payoff};
use crate::{DraftsAllowed, HOPED_RATE, Planning};

/// The speed-up is a moving average over about this many steps.
const AVERAGED_STEPS: f64 = 32.0;

#[derive(Default)]
pub struct LearnedDrafter {
    rates: Rates,
    round_times: RoundTimes,
    feeding: Feeding,
    /// The share by which drafting has lately been expected to raise the tokens per second. An accepted draft token
    /// saves only the time that a token takes at that higher speed.
    gain: f64,
    trials: Trials,
    /// The chains of the last step, from which the rates are learnt.
    pending: Vec<Chain>,
}

/// One request's draft tokens for a step.
struct Chain {
    request: RequestId,
    /// The position of the first draft token.
    position: usize,
    max_len: usize,
    is_greedy: bool,
    drafts: Vec<Draft>,
    /// For each draft token, the chance that it and all before it are accepted.
    chances: Vec<f64>,
}

impl Chain {
    fn end(&self) -> usize {
        self.position + self.drafts.len()
    }

    fn chance(&self) -> f64 {
        self.chances.last().copied().unwrap_or(1.0)
    }

    fn candidates(&self) -> impl Iterator<Item = Candidate> {
        let request = self.request;
        (self.position..).zip(&self.chances).map(move |(position, &chance)| Candidate { request, position, chance })
    }
}

fn is_greedy(sequence: &SequenceView) -> bool {
    sequence.sampling.temperature == 0.0
}

impl LearnedDrafter {
    pub(crate) fn extend(
        &mut self,
        step: &mut Step,
        mut planning: Planning,
        max_drafts: usize,
        allowed: impl Fn(RequestId) -> DraftsAllowed,
    ) -> Result<(), ExecutorError> {
        for chain in self.pending.drain(..) {
            if let Some(sequence) = planning.scheduler.view(chain.request) {
                self.rates.learn(chain.is_greedy, &chain.drafts, &sequence.tokens[chain.position..]);
            }
        }
        if self.feeding.is_on() {
            self.add_drafts(step, &mut planning, max_drafts, allowed)?;
        }
        self.feed(step, &planning);
        Ok(())
    }

    fn add_drafts(
        &mut self,
        step: &mut Step,
        planning: &mut Planning,
        max_drafts: usize,
        allowed: impl Fn(RequestId) -> DraftsAllowed,
    ) -> Result<(), ExecutorError> {
        let scheduler = &*planning.scheduler;
        let mut sequences = Vec::from_iter(step.sampling_requests().filter_map(|id| scheduler.view(id)));
        let streams = sequences.len() as f64;
        let mut payoff =
            Payoff::new(step.work(), &sequences, planning.times, scheduler.capacity(), planning.step_target);
        payoff.seconds_per_token /= 1.0 + self.gain;
        sequences.retain(|own| own.tokens.len() > own.prompt_len && allowed(own.id) != DraftsAllowed::None);
        let needs_values = |own: &SequenceView| own.needs_draft_values || allowed(own.id) == DraftsAllowed::Known;
        let waits = !scheduler.capacity().runs_ahead || sequences.iter().any(needs_values);
        let chain = |sequence: &SequenceView| Chain {
            request: sequence.id,
            position: sequence.tokens.len(),
            max_len: max_drafts.min(sequence.max_drafts()),
            is_greedy: is_greedy(sequence),
            drafts: Vec::new(),
            chances: Vec::new(),
        };
        let mut chains = Vec::from_iter(sequences.iter().map(chain));
        if chains.is_empty() {
            return Ok(());
        }
        let mode = self.trials.mode(chains.len());
        let drafting_seconds = self.run_rounds(&mut chains, planning, &mut payoff, waits, mode)?;

        let counts =
            (waits && mode != Mode::Probe).then(|| payoff.choose(chains.iter().flat_map(Chain::candidates).collect()));
        let mut chains: HashMap<_, _> = chains.into_iter().map(|chain| (chain.request, chain)).collect();
        let mut expected_tokens = 0.0;
        for span in &mut step.spans {
            let Some(mut chain) = chains.remove(&span.request) else { continue };
            let count = counts.as_ref().map_or(usize::MAX, |counts| counts.get(&span.request).copied().unwrap_or(0));
            let ids = Vec::from_iter(chain.drafts.iter().take(count).map(|draft| draft.id));
            let rows = planning.scheduler.add_drafts(span.request, &ids);
            let added = rows.as_ref().map_or(0, |rows| rows.tokens.len());
            rows.into_iter().for_each(|rows| span.append(rows));
            expected_tokens += chain.chances[..added].iter().sum::<f64>();
            chain.drafts.truncate(if waits { usize::MAX } else { added });
            self.pending.push(chain);
        }
        self.trials.end_step(mode, expected_tokens > 0.0);
        let slowdown = (planning.times.seconds(step.work()) + drafting_seconds) / payoff.step_seconds();
        let gain = ((1.0 + expected_tokens / streams) / slowdown - 1.0).max(0.0);
        self.gain += (gain - self.gain) / AVERAGED_STEPS;
        Ok(())
    }

    /// Lengthens the chains while that pays. Returns the seconds that the host has waited for that.
    fn run_rounds(
        &mut self,
        chains: &mut [Chain],
        Planning { scheduler, executor, times, .. }: &mut Planning,
        payoff: &mut Payoff,
        waits: bool,
        mode: Mode,
    ) -> Result<f64, ExecutorError> {
        let depths = if matches!(mode, Mode::Shallow | Mode::Probe) { 1 } else { usize::MAX };
        let mut work = payoff.work;
        let mut waited = 0.0;
        let mut live = Vec::from_iter(chains);
        for depth in 0..depths {
            live.retain(|chain| depth < chain.max_len);
            live.truncate(scheduler.capacity().max_step_tokens.saturating_sub(work.rows + work.encoded));
            let rows = |live: &[&mut Chain]| live.iter().map(|chain| Work::of_draft(chain.end())).sum::<Work>();
            let row_seconds = (times.seconds(work + rows(&live)) - times.seconds(work)) / live.len() as f64;
            let saving = |chain: &Chain| match mode {
                Mode::Probe => f64::INFINITY,
                Mode::Deep => HOPED_RATE.powi(depth as i32 + 1) * payoff.seconds_per_token - row_seconds,
                Mode::Usual | Mode::Shallow => {
                    let worth = chain.chance() * payoff.seconds_per_token;
                    self.rates.at(chain.is_greedy, depth).saving(worth, row_seconds, waits)
                }
            };
            live.retain(|chain| saving(chain) > 0.0);
            let seconds = self.round_seconds(depth, live.len(), waits, times);
            work = work + rows(&live) + Work { draft_rounds: usize::from(!waits), ..Work::default() };
            let extra = times.seconds(work) - payoff.step_seconds() + if waits { seconds } else { 0.0 };
            // An executor that runs ahead has run the first round in any case.
            let cost = if depth == 0 && !waits || mode == Mode::Deep { 0.0 } else { seconds };
            if live.iter().map(|chain| saving(chain)).sum::<f64>() <= cost || extra > payoff.spare_seconds() {
                break;
            }

            let start = Instant::now();
            let mut round = DraftRound { rows: Vec::new(), waits };
            live.retain(|chain| {
                let position = chain.end();
                let tables =
                    if depth == 0 { Some(Vec::new()) } else { scheduler.lend_blocks(chain.request, position - 1) };
                tables.map(|tables| round.rows.push(DraftRow { request: chain.request, position, tables })).is_some()
            });
            let mut drafts = executor.draft(&round)?.into_iter();
            live.retain_mut(|chain| {
                let Some(draft) = drafts.next().flatten() else { return false };
                chain.chances.push(chain.chance() * self.rates.at(chain.is_greedy, depth).of(draft));
                chain.drafts.push(draft);
                true
            });
            if waits {
                let seconds = start.elapsed().as_secs_f64();
                payoff.spend(seconds);
                waited += seconds;
                if !live.is_empty() {
                    self.round_times.observe(depth, live.len(), seconds);
                }
            }
        }
        Ok(waited)
    }

    /// Predicts the time of a round. One that is not waited for shows only in the time of the target's step.
    fn round_seconds(&self, depth: usize, rows: usize, waits: bool, step_times: &StepTimes) -> f64 {
        if waits {
            return self.round_times.seconds(depth, rows);
        }
        step_times.seconds(Work { draft_rounds: 1, ..Work::default() }) - step_times.seconds(Work::default())
    }
}
