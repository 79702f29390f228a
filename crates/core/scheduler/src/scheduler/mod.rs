//! The policy: each step spends a token budget on the gaps between what is known and what is computed, in rank order.

mod ahead;
mod guesses;
mod steady;
mod transfers;

use std::time::Duration;

pub use guesses::{GuessCounts, Known};
use rustc_hash::FxHashMap;

use crate::blocks::BlockPool;
use crate::budget::{Budget, Portion};
use crate::queue::{Queue, Ticket};
use crate::sequence::Sequence;
use crate::tables::Prefix;
use crate::{Capacity, Event, Finish, Limits, Outcome, Pick, Refusal, Request, RequestId, Step, StepTimes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub max_model_len: usize,
    pub max_running: usize,
    pub prefix_caching: bool,
    /// The longest gap between the tokens of an interactive stream.
    pub target_gap: Option<Duration>,
}

impl Config {
    /// A token waits for all the steps in flight.
    pub fn step_target(&self, capacity: &Capacity) -> Option<Duration> {
        self.target_gap.map(|gap| gap / capacity.steps_in_flight as u32)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    pub held_blocks: usize,
    /// Since the start.
    pub preemptions: u64,
    pub guesses: GuessCounts,
}

/// A paused request is left out of steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// It keeps its place and blocks.
    Brief,
    /// It keeps them only until another needs them.
    Indefinite,
}

pub struct Scheduler {
    config: Config,
    capacity: Capacity,
    pool: BlockPool,
    sequences: FxHashMap<RequestId, Sequence>,
    /// By priority, then age. A request starts only when all before it have no prefill left, so decodes come first too.
    running: Vec<Ticket>,
    /// Without those that are paused.
    waiting: Queue,
    /// They would import KV, and wait outside the queue until fewer others do.
    deferred: Vec<Ticket>,
    events: Vec<(RequestId, Event)>,
    preemptions: u64,
    guesses: GuessCounts,
}

impl Scheduler {
    pub fn new(config: Config, capacity: Capacity) -> Self {
        assert!(config.max_running > 0 && capacity.max_step_tokens > 0 && capacity.block_size > 0);
        assert!(!capacity.windows.is_empty() && !capacity.windows.contains(&Some(0)));
        let (sequences, running, waiting, deferred, events, guesses) = Default::default();
        let pool = BlockPool::new(capacity.blocks);
        Self { config, capacity, pool, sequences, running, waiting, deferred, events, preemptions: 0, guesses }
    }

    pub fn limits(&self) -> Limits {
        Limits {
            max_model_len: self.config.max_model_len,
            cache_tokens: self.capacity.max_tokens(),
            vocab_size: self.capacity.vocab_size,
        }
    }

    pub fn load(&self) -> Load {
        Load {
            waiting: self.sequences.len() - self.running.len() - self.deferred.len(),
            running: self.running.len(),
            held_blocks: self.pool.held(),
            preemptions: self.preemptions,
            guesses: self.guesses,
        }
    }

    /// Queues a request, unless it could never finish. An id must never be used twice.
    pub fn add(&mut self, id: RequestId, request: Request) -> Result<(), Refusal> {
        self.limits().check(&request)?;
        let ticket = self.waiting.ticket(id, request.claim, !request.generated.is_empty());
        let sequence = Sequence::new(request, ticket, &self.capacity, self.config.prefix_caching);
        if sequence.has_delivered_all().unwrap_or(sequence.ends_before(1)) {
            self.events.push((id, Event::Finished(Finish::Length)));
        } else {
            assert!(self.sequences.insert(id, sequence).is_none(), "{id:?} is in use");
            self.waiting.insert(ticket);
        }
        Ok(())
    }

    /// Does nothing if the request has ended.
    pub fn cancel(&mut self, id: RequestId) {
        if self.sequences.contains_key(&id) {
            self.report(id, Event::Finished(Finish::Cancelled));
        }
    }

    pub fn set_pause(&mut self, id: RequestId, pause: Option<Pause>) {
        let Some(sequence) = self.sequences.get_mut(&id).filter(|sequence| sequence.pause != pause) else { return };
        sequence.pause = pause;
        self.deferred.retain(|deferred| deferred.id != id);
        if pause.is_some() {
            self.waiting.remove(&sequence.ticket);
        } else if !self.running.contains(&sequence.ticket) {
            self.waiting.insert(sequence.ticket);
        }
    }

    /// Takes a request's draw out of an outcome, so that a later step draws that token again.
    pub fn retract(&mut self, id: RequestId, outcome: &mut Outcome) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            outcome.picks.retain(|pick| pick.request != id || sequence.is_in_prompt(pick.position));
            sequence.retract_draw();
        }
    }

    /// Plans the next step, which must then be run. `None` means that nothing can run until a request or an outcome
    /// arrives, or one is resumed.
    pub fn schedule(&mut self, times: &StepTimes) -> Option<Step> {
        self.schedule_at_most(self.capacity.max_step_tokens, times)
    }

    pub fn schedule_at_most(&mut self, tokens: usize, times: &StepTimes) -> Option<Step> {
        self.give_up_imports();
        self.recall_deferred();
        self.even_out_places();
        let mut importable_rows = self.rows_per_step();
        let (mut step, mut budget) = (Step::default(), self.budget(tokens.min(self.capacity.max_step_tokens), times));
        // Those before `next` are in the step, unless they are paused or in flight.
        let (mut next, mut first_waiting) = (0, self.first_waiting());
        while budget.has_tokens() {
            let goes_next = |first: &Ticket| self.running.get(next).is_none_or(|running| first.outranks(running));
            let newcomer = first_waiting.take_if(|first| goes_next(first));
            let newcomer = newcomer.filter(|newcomer| budget.offer(&self.sequences[&newcomer.id]) > 0);
            let has_admitted = newcomer.is_some_and(|newcomer| self.admit(newcomer, &mut next));
            let Some(&ticket) = self.running.get(next) else { break };
            let current = &self.sequences[&ticket.id];
            if current.pause.is_none() {
                let mut tokens = 0;
                if current.may_compute() {
                    tokens = budget.offer(current);
                    budget.spend(current, tokens);
                }
                if tokens > 0 || current.is_importing() {
                    sequence(&mut self.sequences, ticket.id).slide_windows(&mut self.pool);
                    if !self.make_room(ticket, &mut next) {
                        break;
                    }
                }
                if tokens > 0 {
                    self.waiting.charge(&ticket, tokens);
                    step.spans.push(sequence(&mut self.sequences, ticket.id).advance(tokens, &mut self.pool));
                }
                self.plan_transfer(ticket, &mut importable_rows, &mut step);
            }
            next += 1;
            if has_admitted {
                first_waiting = self.first_waiting();
            }
        }
        (!step.is_empty()).then_some(step)
    }

    /// The target holds while there is an interactive request that is not stalled by its reader.
    fn budget<'a>(&self, tokens: usize, times: &'a StepTimes) -> Budget<'a> {
        let running = || self.running.iter().map(|ticket| &self.sequences[&ticket.id]);
        let (steps, places) = (self.capacity.steps_in_flight, self.config.max_running - self.running.len());
        let next = self.waiting.tickets().take(places).map(|ticket| &self.sequences[&ticket.id]);
        let portion = if steps > 1 { Portion::of(running().chain(next), steps) } else { Portion::ALL };
        let budget = Budget::new(tokens, portion);
        let Some(target) = self.config.step_target(&self.capacity) else { return budget };
        let is_awaited =
            |sequence: &Sequence| sequence.ticket.is_interactive() && sequence.pause != Some(Pause::Indefinite);
        if !running().any(is_awaited) && !self.waiting.first().is_some_and(|first| first.is_interactive()) {
            return budget;
        }
        let streams = running().filter(|sequence| sequence.is_interactive_stream() && sequence.pause.is_none());
        budget.with_target(
            times,
            target,
            &Vec::from_iter(streams.take(portion.streams).map(|sequence| sequence.work(1))),
        )
    }

    /// A client whose turn it is does not wait for the end of another's long requests, if that one has more running.
    fn even_out_places(&mut self) {
        let Some(first) = self.first_waiting().filter(|_| self.waiting.has_several_clients()) else { return };
        while let Some(victim) = self.waiting.overserved(&first, &self.running)
            && self.prefix_if_fits(first).is_none()
        {
            self.preempt(self.last_paused().unwrap_or(victim), &mut 0);
        }
    }

    /// Starts a request at `next`, if it fits once those that are paused or that it outranks are gone.
    fn admit(&mut self, newcomer: Ticket, next: &mut usize) -> bool {
        loop {
            if let Some(prefix) = self.prefix_if_fits(newcomer) {
                self.start(newcomer, prefix, *next);
                return true;
            }
            let outranked = (*next..self.running.len()).rfind(|&index| newcomer.outranks(&self.running[index]));
            let Some(victim) = self.last_paused().or(outranked) else { return false };
            self.preempt(victim, next);
        }
    }

    /// Its cached blocks, if there is a place for it and room for all its known tokens.
    fn prefix_if_fits(&mut self, ticket: Ticket) -> Option<Prefix> {
        if self.running.len() >= self.config.max_running {
            return None;
        }
        let sequence = sequence(&mut self.sequences, ticket.id);
        let prefix = sequence.cached_prefix(&self.pool);
        // A spare block for each running table keeps a newcomer from being preempted right after its prefill.
        let spare = self.running.len() * self.capacity.windows.len();
        (sequence.blocks_needed_from(&prefix, &self.pool) + spare <= self.pool.available()).then_some(prefix)
    }

    fn start(&mut self, ticket: Ticket, prefix: Prefix, index: usize) {
        let sequence = sequence(&mut self.sequences, ticket.id);
        sequence.start_from(prefix, &mut self.pool);
        if !std::mem::replace(&mut sequence.has_started, true) {
            self.events.push((ticket.id, Event::Started { cached_tokens: sequence.computed() }));
        }
        if sequence.begin_import() {
            self.events.push((ticket.id, Event::Importing { start: sequence.computed() }));
        }
        self.waiting.start(&ticket);
        self.running.insert(index, ticket);
    }

    /// Preempts from the end until the request at `next` can have its blocks. Returns false if that took itself.
    ///
    /// The first request is never preempted here, since it fits alone, so there is always progress.
    fn make_room(&mut self, ticket: Ticket, next: &mut usize) -> bool {
        while self.sequences[&ticket.id].missing_blocks() > self.pool.available() {
            if self.preempt(self.last_paused().unwrap_or(self.running.len() - 1), next) == ticket {
                return false;
            }
        }
        true
    }

    fn last_paused(&self) -> Option<usize> {
        self.running.iter().rposition(|ticket| self.sequences[&ticket.id].pause == Some(Pause::Indefinite))
    }

    fn preempt(&mut self, index: usize, next: &mut usize) -> Ticket {
        let ticket = self.running.remove(index);
        *next -= usize::from(index < *next);
        let sequence = sequence(&mut self.sequences, ticket.id);
        sequence.release(&mut self.pool);
        if sequence.pause.is_none() {
            self.waiting.insert(ticket);
        }
        self.preemptions += 1;
        ticket
    }

    /// Takes in the outcome of the oldest step in flight.
    pub fn apply(&mut self, outcome: Outcome) {
        outcome.exports.into_iter().for_each(|(id, rows)| self.deliver(id, rows));
        for Pick { request: id, position, token } in outcome.picks {
            let Some(sequence) = self.sequences.get_mut(&id) else { continue };
            if !sequence.has_asked_for(position) {
                if !sequence.confirm_guess(&mut self.pool) {
                    continue;
                }
                self.guesses.accepted += 1;
            }
            match token {
                Err(_) => self.report(id, Event::Finished(Finish::NotFinite)),
                Ok(token) if sequence.is_in_prompt(position) => {
                    let is_done = sequence.ends_before(position + 1);
                    self.report(id, Event::Scored(token));
                    if is_done {
                        self.report(id, Event::Finished(Finish::Length));
                    }
                }
                Ok(token) => {
                    let finish = sequence.take_drawn(token.id, &mut self.pool);
                    self.report(id, Event::Sampled(token, finish));
                }
            }
        }
    }

    fn report(&mut self, id: RequestId, event: Event) {
        if event.finish().is_some()
            && let Some(mut sequence) = self.sequences.remove(&id)
        {
            sequence.release(&mut self.pool);
            self.running.retain(|running| running.id != id);
            self.waiting.remove(&sequence.ticket);
            self.deferred.retain(|deferred| deferred.id != id);
        }
        self.events.push((id, event));
    }

    /// What has happened since the last call, in order.
    pub fn take_events(&mut self) -> impl Iterator<Item = (RequestId, Event)> {
        self.events.drain(..)
    }

    /// Checks that each block is empty, cached or held, and that the counts match the block tables.
    pub fn audit(&self) -> Result<(), String> {
        for Sequence { ticket, pause, .. } in self.sequences.values() {
            let is_running = self.running.contains(ticket);
            let is_deferred = self.deferred.contains(ticket);
            let is_set_aside = is_running || pause.is_some();
            if is_deferred && is_set_aside
                || self.waiting.tickets().any(|waiting| waiting == ticket) == (is_set_aside || is_deferred)
            {
                return Err("a request is not exactly one of running, waiting and set aside".into());
            }
            if !is_running && self.sequences[&ticket.id].blocks().next().is_some() {
                return Err("a request that is not running holds blocks".into());
            }
        }
        if self
            .running
            .iter()
            .chain(self.waiting.tickets())
            .chain(&self.deferred)
            .any(|ticket| !self.sequences.contains_key(&ticket.id))
        {
            return Err("a request is queued after its end".into());
        }
        self.pool.audit(self.sequences.values().flat_map(Sequence::blocks))
    }
}

fn sequence(sequences: &mut FxHashMap<RequestId, Sequence>, id: RequestId) -> &mut Sequence {
    sequences.get_mut(&id).expect("every queued request has a sequence")
}
