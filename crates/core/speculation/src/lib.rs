//! Speculative decoding: makes draft tokens, and adds to a step those that are likely to save more time than verifying
//! them costs. Internal to flowrig: nothing here is a stable API.
//!
//! This crate decides only speed. The scheduler makes sure that no draft token changes an output.

mod acceptance;
mod draft_model;
mod ngram;
mod payoff;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use acceptance::{AcceptanceRates, DraftToken};
pub use draft_model::DraftModel;
use flowrig_scheduler::{ExecutorError, RequestId, Scheduler, Step, StepTimes};
pub use ngram::Ngram;
use payoff::Payoff;

/// What makes the draft tokens.
pub enum Drafter {
    Ngram(Ngram),
    Model(Box<DraftModel>),
}

pub struct Speculator {
    drafter: Drafter,
    max_drafts: usize,
    rates: AcceptanceRates,
    /// Each request's last draft tokens, with the position of the first. Even those that were not verified are compared
    /// with the tokens that followed, to learn the acceptance rates.
    pending: HashMap<RequestId, (usize, Vec<DraftToken>)>,
}

impl Speculator {
    pub fn new(drafter: Drafter, max_drafts: usize) -> Self {
        Self { drafter, max_drafts, rates: AcceptanceRates::default(), pending: HashMap::new() }
    }

    /// Adds draft tokens to the step that `scheduler` has just planned, for the requests that `may_draft` allows, as
    /// far as the step stays within `step_target`.
    pub fn extend(
        &mut self,
        step: &mut Step,
        scheduler: &mut Scheduler,
        times: &StepTimes,
        step_target: Option<Duration>,
        may_draft: impl Fn(RequestId) -> bool,
    ) -> Result<(), ExecutorError> {
        let start = Instant::now();
        let mut sequences = Vec::from_iter(step.sampling_requests().filter_map(|id| scheduler.view(id)));
        let mut payoff = Payoff::new(step.work(), &sequences, times, scheduler.capacity(), step_target);
        for sequence in &sequences {
            if let Some((position, drafts)) = self.pending.remove(&sequence.id) {
                self.rates.learn(&drafts, &sequence.tokens[position..]);
            }
        }
        sequences.retain(|sequence| sequence.max_drafts() > 0 && may_draft(sequence.id));
        let drafts = match &mut self.drafter {
            Drafter::Ngram(ngram) => Vec::from_iter(
                sequences
                    .iter()
                    .map(|sequence| ngram.draft(sequence.tokens, self.max_drafts.min(sequence.max_drafts()))),
            ),
            Drafter::Model(model) => {
                let drafts = model.draft(&sequences, self.max_drafts, &self.rates, &payoff)?;
                payoff.spend(start.elapsed().as_secs_f64());
                drafts
            }
        };
        let counts = payoff.choose(payoff::candidates(&sequences, &drafts, &self.rates));
        for (sequence, drafts) in sequences.iter().zip(drafts) {
            self.pending.insert(sequence.id, (sequence.tokens.len(), drafts));
        }
        for span in &mut step.spans {
            let Some(&count) = counts.get(&span.request) else { continue };
            let (_, drafts) = &self.pending[&span.request];
            let drafts = Vec::from_iter(drafts[..count].iter().map(|draft| draft.id));
            scheduler.add_drafts(span.request, &drafts).into_iter().for_each(|rows| span.append(rows));
        }
        Ok(())
    }

    /// Drops what is kept for a request that has ended.
    pub fn forget(&mut self, id: RequestId) {
        self.pending.remove(&id);
        if let Drafter::Model(model) = &mut self.drafter {
            model.forget(id);
        }
    }
}
