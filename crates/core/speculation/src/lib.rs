//! Guesses the next tokens, and adds to a step those guesses that are worth their rows. Internal to flowrig: nothing
//! here is a stable API.
//!
//! This crate decides only speed. The scheduler makes sure that no guess changes an output.

mod draft;
mod ngram;
mod odds;
mod worth;

use std::collections::HashMap;
use std::time::{Duration, Instant};

pub use draft::Draft;
use flowrig_scheduler::{ExecutorError, Known, RequestId, Scheduler, Step, StepTimes};
pub use ngram::Ngram;
use odds::{Guess, Odds};
use worth::{Candidate, Worth};

pub enum Guesser {
    Ngram(Ngram),
    Draft(Box<Draft>),
}

pub struct Speculator {
    guesser: Guesser,
    max_guesses: usize,
    odds: Odds,
    /// Each request's last guesses, with the position of the first. Those that got no row teach as much as the rest.
    pending: HashMap<RequestId, (usize, Vec<Guess>)>,
}

/// What a step with guesses must stay within.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub tokens: usize,
    pub time: Option<Duration>,
}

impl Speculator {
    pub fn new(guesser: Guesser, max_guesses: usize) -> Self {
        Self { guesser, max_guesses, odds: Odds::default(), pending: HashMap::new() }
    }

    /// Adds guesses to the step that `scheduler` has just planned, for the requests that `may_guess` names.
    pub fn extend(
        &mut self,
        step: &mut Step,
        scheduler: &mut Scheduler,
        times: &StepTimes,
        bounds: Bounds,
        may_guess: impl Fn(RequestId) -> bool,
    ) -> Result<(), ExecutorError> {
        let (start, mut requests) =
            (Instant::now(), Vec::from_iter(step.drawing().filter_map(|id| scheduler.known(id))));
        let mut worth = Worth::new(step.work(), &requests, times, bounds);
        requests.iter().for_each(|known| self.learn(known));
        requests.retain(|known| known.room() > 0 && may_guess(known.id));
        let all = match &mut self.guesser {
            Guesser::Ngram(ngram) => {
                requests.iter().map(|known| ngram.guess(known.tokens, self.max_guesses.min(known.room()))).collect()
            }
            Guesser::Draft(draft) => {
                let all = draft.guess(&requests, self.max_guesses, &self.odds, &worth)?;
                worth.spend(start.elapsed().as_secs_f64());
                all
            }
        };
        let mut candidates = Vec::new();
        for (known, guesses) in requests.iter().zip(all) {
            let positions = (known.tokens.len()..).zip(self.odds.chances(&guesses));
            candidates.extend(positions.map(|(position, chance)| Candidate { id: known.id, position, chance }));
            self.pending.insert(known.id, (known.tokens.len(), guesses));
        }
        let counts = worth.choose(candidates);
        for span in &mut step.spans {
            let Some(&count) = counts.get(&span.request) else { continue };
            let guesses = Vec::from_iter(self.pending[&span.request].1[..count].iter().map(|guess| guess.token));
            scheduler.guess(span.request, &guesses).into_iter().for_each(|rows| span.append(rows));
        }
        Ok(())
    }

    fn learn(&mut self, known: &Known) {
        if let Some((position, guesses)) = self.pending.remove(&known.id) {
            self.odds.learn(&guesses, &known.tokens[position..]);
        }
    }

    /// The request has ended.
    pub fn forget(&mut self, id: RequestId) {
        self.pending.remove(&id);
        if let Guesser::Draft(draft) = &mut self.guesser {
            draft.forget(id);
        }
    }
}
