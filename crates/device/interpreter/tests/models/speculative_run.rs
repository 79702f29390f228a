//! Adds the real speculator to a [`Run`], and keeps the draft tokens that were verified.

use std::time::Duration;

use flowrig_scheduler::StepTimes;
use flowrig_speculation::{Drafter, DraftsAllowed, Planning, Speculator};
use flowrig_step::{AWAITED, Executor, Mask, Masks, Work};

use crate::run::Run;

pub const DEPTH: usize = 3;

#[derive(Debug)]
pub struct Verified {
    pub request: usize,
    /// The request's output before the draft tokens.
    pub output: Vec<u32>,
    pub drafts: Vec<u32>,
}

pub struct SpeculativeRun {
    pub run: Run,
    pub verified: Vec<Verified>,
    /// Whether every fourth step has a grammar, which allows any token but rules out all draft tokens after the first.
    pub has_guided_steps: bool,
    steps: usize,
    speculator: Speculator,
    times: StepTimes,
}

impl SpeculativeRun {
    pub fn new(run: Run) -> Self {
        // A step counts as so slow, whatever its rows, that drafting always pays.
        let mut times = StepTimes::default();
        times.observe(Work::default(), Duration::from_secs(1 << 40));
        Self {
            run,
            verified: Vec::new(),
            has_guided_steps: false,
            steps: 0,
            speculator: Speculator::new(Drafter::learned(), DEPTH),
            times,
        }
    }

    /// Runs one step, and returns false if there was nothing to do. Unless it `feeds`, the drafter misses the step.
    pub fn step(&mut self, feeds: bool) -> bool {
        let Self { run, verified, has_guided_steps, steps, speculator, times } = self;
        let Some(mut step) = run.scheduler.schedule(&StepTimes::default()) else { return false };
        *steps += 1;
        step.is_guided = *has_guided_steps && steps.is_multiple_of(4);
        let allowed = if step.is_guided { DraftsAllowed::Known } else { DraftsAllowed::Any };
        if feeds && !step.spans.is_empty() {
            let planning =
                Planning { scheduler: &mut run.scheduler, executor: &mut run.executor, times, step_target: None };
            speculator.extend(&mut step, planning, |_| allowed).unwrap();
        }
        let known = step.spans.iter().filter_map(|span| Some((span.request, span.draft_tokens()?.to_vec())));
        let known = Vec::from_iter(known.filter(|(_, drafts)| drafts.first().is_some_and(|&id| id != AWAITED)));
        let guided = step.sampling_requests().filter(|_| step.is_guided);
        let masks = Masks::from_iter(guided.map(|id| (id, vec![Mask([u32::MAX; 16].into()); 2])));
        run.executor.submit(step).unwrap();
        let outcome = run.executor.wait(masks).unwrap();
        for (id, drafts) in known.into_iter().chain(outcome.drafts.clone()) {
            let request = id.0 as usize;
            verified.push(Verified {
                request,
                output: run.tokens[request].iter().map(|token| token.id).collect(),
                drafts,
            });
        }
        run.scheduler.apply(outcome);
        run.take_events();
        true
    }
}
