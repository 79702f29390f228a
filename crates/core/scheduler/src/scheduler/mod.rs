//! The scheduling policy: each step spends a token budget on the running sequences in order of priority and age, admits
//! waiting ones while they fit, and preempts from the end when blocks run out. A *place* is one of the `max_running`
//! openings for a running sequence, and a [`Ticket`] identifies a request and orders it among the others.

mod audit;
mod crops;
mod drafts;
mod encoder;
mod outcomes;
mod places;
mod pooling;
mod steady;
mod transfers;

use std::time::Duration;

use crops::CropTurns;
pub use drafts::DraftCounts;
use rustc_hash::FxHashMap;

use crate::budget::{Budget, Portion};
use crate::pool::Pool;
use crate::queue::{Queue, Ticket};
use crate::rows::RowCache;
use crate::sequence::{Caches, Sequence};
use crate::states::{self, StatePool};
use crate::status::{Transition, Wait};
use crate::{Capacity, Event, Finish, ImageEncoder, Limits, Pause, Refusal, Request, RequestId, Step, StepTimes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub max_model_len: usize,
    pub max_running: usize,
    pub prefix_caching: bool,
    /// The longest gap between the output tokens of an interactive request.
    pub target_gap: Option<Duration>,
}

impl Config {
    /// Returns the most sequences that run at once, which is less than `max_running` if there are too few state slots.
    /// A sequence that pools leaves after its last span, so such a model takes as many as fill a step.
    pub fn running_limit(&self, capacity: &Capacity) -> usize {
        let places = if capacity.pools { self.max_running.max(capacity.max_step_tokens) } else { self.max_running };
        match capacity.states {
            0 => places,
            slots => places.min(states::max_running(slots, self.prefix_caching)),
        }
    }

    /// Returns how long one step may take, given that a token waits for all the steps in flight. A model that pools has
    /// no output tokens, and so no target.
    pub fn step_target(&self, capacity: &Capacity) -> Option<Duration> {
        self.target_gap.filter(|_| !capacity.pools).map(|gap| gap / capacity.steps_in_flight as u32)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    pub held_blocks: usize,
    pub held_states: usize,
    /// The preemptions since the scheduler was made.
    pub preemptions: u64,
    pub drafts: DraftCounts,
}

pub struct Scheduler {
    config: Config,
    capacity: Capacity,
    caches: Caches,
    sequences: FxHashMap<RequestId, Sequence>,
    /// The running sequences by priority, then age. A request starts only when all before it have no prefill left, so
    /// decodes come first too. Those that wait for the rows of crops are passed, and later leave decodes their tokens.
    running: Vec<Ticket>,
    /// These two list the sequences whose status is [`Wait::Queued`] and [`Wait::Deferred`].
    queue: Queue,
    deferred: Vec<Ticket>,
    /// The number of sequences whose status is [`Wait::Pooling`].
    pooling: usize,
    crop_turns: CropTurns,
    events: Vec<(RequestId, Event)>,
    preemptions: u64,
    drafts: DraftCounts,
}

impl Scheduler {
    pub fn new(mut config: Config, capacity: Capacity) -> Self {
        assert!(config.max_running > 0 && capacity.max_step_tokens > 0 && capacity.block_size > 0);
        assert!(!capacity.windows.contains(&Some(0)));
        assert!(if capacity.takes_whole_prompts { capacity.pools } else { !capacity.windows.is_empty() });
        if capacity.takes_whole_prompts {
            config.prefix_caching = false;
            config.max_model_len = config.max_model_len.min(capacity.max_step_tokens);
        }
        config.max_running = config.running_limit(&capacity);
        Self {
            config,
            caches: Caches {
                blocks: Pool::new(capacity.blocks),
                states: StatePool::new(capacity.states, config.prefix_caching),
                rows: RowCache::new(capacity.image_encoder),
            },
            capacity,
            sequences: FxHashMap::default(),
            running: Vec::new(),
            queue: Queue::default(),
            deferred: Vec::new(),
            pooling: 0,
            crop_turns: CropTurns::default(),
            events: Vec::new(),
            preemptions: 0,
            drafts: DraftCounts::default(),
        }
    }

    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    pub fn limits(&self) -> Limits {
        // Spans must be able to end between crops, and a state is exported at a block's end, which may lie in one.
        let Capacity { takes_whole_prompts, states, .. } = self.capacity;
        let is_usable = |encoder: &ImageEncoder| !(takes_whole_prompts || encoder.is_bidirectional && states > 0);
        Limits {
            max_model_len: self.config.max_model_len,
            cache_tokens: self.capacity.max_tokens(),
            vocab_size: self.capacity.vocab_size,
            pools: self.capacity.pools,
            image_encoder: self.capacity.image_encoder.filter(is_usable),
            max_step_tokens: self.capacity.max_step_tokens,
        }
    }

    pub fn load(&self) -> Load {
        let running = self.running.len() + self.pooling;
        Load {
            waiting: self.sequences.len() - running - self.deferred.len(),
            running,
            held_blocks: self.caches.blocks.held(),
            held_states: self.caches.states.slots.held(),
            preemptions: self.preemptions,
            drafts: self.drafts,
        }
    }

    /// Queues a request, unless it could never finish. An id must never be used twice.
    pub fn add(&mut self, id: RequestId, request: Request) -> Result<(), Refusal> {
        self.limits().check(&request)?;
        let ticket = self.queue.ticket(id, request.claim, !request.generated.is_empty());
        let mut sequence = Sequence::new(request, ticket, &self.capacity, self.config.prefix_caching);
        if sequence.has_delivered_all().unwrap_or(sequence.ends_before(1)) {
            self.events.push((id, Event::Finished(Finish::Length)));
        } else {
            sequence.announce_demand(&mut self.caches.states);
            assert!(self.sequences.insert(id, sequence).is_none(), "{id:?} is in use");
            self.queue.insert(ticket);
        }
        Ok(())
    }

    /// Ends a request as cancelled. Does nothing if it has already ended.
    pub fn cancel(&mut self, id: RequestId) {
        if self.sequences.contains_key(&id) {
            self.report(id, Event::Finished(Finish::Cancelled));
        }
    }

    /// Pauses a request, or resumes it if `pause` is `None`. Does nothing if the request has ended.
    pub fn set_pause(&mut self, id: RequestId, pause: Option<Pause>) {
        if self.sequences.get(&id).is_some_and(|sequence| sequence.status.pause() != pause) {
            self.change(id, Transition::SetPause(pause));
        }
    }

    /// Makes a transition, and moves the sequence to the waiting list for its new status. The order of `running` is a
    /// matter of policy, so the caller edits that.
    fn change(&mut self, id: RequestId, transition: Transition) {
        let Sequence { status, ticket, .. } = sequence(&mut self.sequences, id);
        let ticket = *ticket;
        let before = status.wait();
        status.change(transition);
        let after = status.wait();
        self.unlist(ticket, before);
        match after {
            Some(Wait::Queued) => self.queue.insert(ticket),
            Some(Wait::Deferred) => self.deferred.push(ticket),
            Some(Wait::Pooling) => self.pooling += 1,
            Some(Wait::Paused) | None => {}
        }
    }

    fn unlist(&mut self, ticket: Ticket, wait: Option<Wait>) {
        match wait {
            Some(Wait::Queued) => self.queue.remove(&ticket),
            Some(Wait::Deferred) => self.deferred.retain(|&deferred| deferred != ticket),
            Some(Wait::Pooling) => self.pooling -= 1,
            Some(Wait::Paused) | None => {}
        }
    }

    fn running_sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().map(|ticket| &self.sequences[&ticket.id])
    }

    /// Plans the next step, which must then be run. `None` means that nothing can run until a request or an outcome
    /// arrives, or a request is resumed.
    pub fn schedule(&mut self, times: &StepTimes) -> Option<Step> {
        self.schedule_at_most(self.capacity.max_step_tokens, times)
    }

    /// Plans a step behind one in flight that has neither draft tokens nor masks, so that a device never waits for the
    /// host. Each sequence that samples in that step gets a row for [`AWAITED`](crate::AWAITED). If its reply turns out
    /// to have ended, that row is wasted.
    pub fn schedule_ahead(&mut self, times: &StepTimes) -> Option<Step> {
        for ticket in &self.running {
            let sequence = sequence(&mut self.sequences, ticket.id);
            if sequence.status.is_sampling() && sequence.status.pause().is_none() && sequence.tokens_left() > 1 {
                sequence.status.change(Transition::RunAhead);
            }
        }
        let step = self.schedule(times);
        for ticket in &self.running {
            let sequence = sequence(&mut self.sequences, ticket.id);
            if sequence.status.is_ahead() && sequence.uncomputed() > 0 {
                sequence.status.change(Transition::FallBack);
            }
        }
        step
    }

    /// Plans a step of at most `tokens` tokens.
    pub fn schedule_at_most(&mut self, tokens: usize, times: &StepTimes) -> Option<Step> {
        let preemptions = self.preemptions;
        self.end_failed_imports();
        self.recall_deferred();
        self.even_out_places();
        let mut step = Step { spans: Vec::with_capacity(self.running.len() + 1), ..Step::default() };
        let mut budget = self.budget(tokens.min(self.capacity.max_step_tokens), times);
        let mut importable_stripes = self.stripes_per_step();
        let mut first_waiting = self.first_waiting();
        self.give_crops_a_head_start(first_waiting, &mut budget, &mut step);
        // The running sequences before this index have had their turn.
        let mut next = 0;
        while budget.has_tokens() {
            let goes_next = |first: &Ticket| self.running.get(next).is_none_or(|running| first.outranks(running));
            let newcomer = first_waiting.take_if(|first| goes_next(first));
            let newcomer = newcomer.filter(|newcomer| self.offer(&self.sequences[&newcomer.id], &budget) > 0);
            let has_admitted = newcomer.is_some_and(|newcomer| self.admit(newcomer, &mut next));
            let Some(&ticket) = self.running.get(next) else { break };
            let current = &self.sequences[&ticket.id];
            if current.status.pause().is_none() {
                // A sequence that shares a snapshot from this very step takes its blocks now, and computes from the
                // next.
                let awaits_snapshot = has_admitted && current.awaits_snapshot(&self.caches.states);
                let is_importing = current.is_importing();
                let transfers = is_importing || current.is_exporting();
                let mut tokens = 0;
                if current.may_compute() && !awaits_snapshot {
                    if current.has_crops() && !current.is_decoding() {
                        tokens = self.spend_on_crops(next, &mut budget);
                    } else {
                        tokens = self.offer(current, &budget);
                        budget.spend(current, tokens, current.uncomputed());
                    }
                }
                let needs_blocks = tokens > 0 || has_admitted || is_importing;
                if needs_blocks && !self.take_blocks(ticket, &mut next) {
                    break;
                }
                if tokens > 0 {
                    self.queue.charge(&ticket, tokens);
                    step.spans.push(sequence(&mut self.sequences, ticket.id).advance(tokens, &mut self.caches));
                }
                if transfers {
                    self.plan_transfer(ticket, &mut importable_stripes, &mut step);
                }
            }
            next += 1;
            if has_admitted {
                first_waiting = self.first_waiting();
            }
        }
        self.encode(&mut budget, usize::MAX, 1.0, &mut step);
        self.caches.states.end_step();
        self.release_pooling();
        if step.is_empty() && self.preemptions > preemptions {
            // Those who are left may have waited for what the preempted sequences had, such as room for rows.
            return self.schedule_at_most(tokens, times);
        }
        (!step.is_empty()).then_some(step)
    }

    /// Returns a step's budget. It has a latency target only while an interactive request is first in the queue, or is
    /// running and not stalled by its reader.
    fn budget<'a>(&self, tokens: usize, times: &'a StepTimes) -> Budget<'a> {
        let free_places = self.config.max_running - self.running.len();
        let starting = self.queue.tickets().take(free_places).map(|ticket| &self.sequences[&ticket.id]);
        let portion = Portion::of(self.running_sequences().chain(starting), self.capacity.steps_in_flight);
        let budget = Budget::new(tokens, portion);
        let Some(target) = self.config.step_target(&self.capacity) else { return budget };
        let has_reader = |sequence: &Sequence| {
            sequence.ticket.is_interactive() && sequence.status.pause() != Some(Pause::Indefinite)
        };
        if !self.running_sequences().any(has_reader) && !self.queue.first().is_some_and(|first| first.is_interactive())
        {
            return budget;
        }
        let decodes = self
            .running_sequences()
            .filter(|sequence| sequence.is_interactive_decode() && sequence.status.pause().is_none())
            .map(|sequence| sequence.work(sequence.uncomputed()));
        budget.with_target(times, target, &Vec::from_iter(decodes.take(portion.decodes)))
    }
}

/// Borrows one sequence without borrowing the rest of the scheduler.
fn sequence(sequences: &mut FxHashMap<RequestId, Sequence>, id: RequestId) -> &mut Sequence {
    sequences.get_mut(&id).expect("every listed request has a sequence")
}
