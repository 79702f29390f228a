//! The policy: each step spends a token budget on the gaps between what is known and what is computed, oldest first.

use std::collections::{HashMap, VecDeque};

use crate::blocks::BlockPool;
use crate::sequence::Sequence;
use crate::{Capacity, Event, Finish, Limits, Outcome, Pick, Refusal, Request, RequestId, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub max_model_len: usize,
    pub max_running: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    pub held_blocks: usize,
    /// Since the start.
    pub preemptions: u64,
}

pub struct Scheduler {
    config: Config,
    capacity: Capacity,
    pool: BlockPool,
    sequences: HashMap<RequestId, Sequence>,
    /// Oldest first. A request starts only when all before it have no prefill left, so decodes come first too.
    running: Vec<RequestId>,
    waiting: VecDeque<RequestId>,
    events: Vec<(RequestId, Event)>,
    preemptions: u64,
}

impl Scheduler {
    pub fn new(config: Config, capacity: Capacity) -> Self {
        assert!(config.max_running > 0 && capacity.max_step_tokens > 0 && capacity.block_size > 0);
        let (sequences, running, waiting, events) = Default::default();
        let pool = BlockPool::new(capacity.blocks);
        Self { config, capacity, pool, sequences, running, waiting, events, preemptions: 0 }
    }

    pub fn limits(&self) -> Limits {
        Limits {
            max_model_len: self.config.max_model_len,
            cache_tokens: self.capacity.blocks * self.capacity.block_size,
            vocab_size: self.capacity.vocab_size,
        }
    }

    pub fn load(&self) -> Load {
        Load {
            waiting: self.waiting.len(),
            running: self.running.len(),
            held_blocks: self.pool.held(),
            preemptions: self.preemptions,
        }
    }

    /// Queues a request, unless it could never finish. An id must never be used twice.
    pub fn add(&mut self, id: RequestId, request: Request) -> Result<(), Refusal> {
        self.limits().check(&request)?;
        let sequence = Sequence::new(request, self.capacity.block_size);
        if sequence.ends_before(1) {
            self.events.push((id, Event::Finished(Finish::Length)));
        } else {
            assert!(self.sequences.insert(id, sequence).is_none(), "{id:?} is in use");
            self.waiting.push_back(id);
        }
        Ok(())
    }

    /// Does nothing if the request has ended.
    pub fn cancel(&mut self, id: RequestId) {
        if self.sequences.contains_key(&id) {
            self.report(id, Event::Finished(Finish::Cancelled));
        }
    }

    /// Plans the next step, which must then be run. `None` means that nothing can run until a request or an outcome
    /// arrives.
    pub fn schedule(&mut self) -> Option<Step> {
        let (mut step, mut budget) = (Step::default(), self.capacity.max_step_tokens);
        let mut next = 0;
        while budget > 0 && (next < self.running.len() || self.admit()) {
            let id = self.running[next];
            next += 1;
            if self.sequences[&id].uncomputed() == 0 {
                continue;
            }
            if !self.make_room(id) {
                break;
            }
            let span = sequence(&mut self.sequences, id).advance(id, budget, &mut self.pool);
            budget -= span.tokens.len();
            step.spans.push(span);
        }
        (!step.spans.is_empty()).then_some(step)
    }

    /// Starts the first waiting request, if all its known tokens fit.
    fn admit(&mut self) -> bool {
        let Some(&id) = self.waiting.front().filter(|_| self.running.len() < self.config.max_running) else {
            return false;
        };
        let sequence = sequence(&mut self.sequences, id);
        let prefix = sequence.cached_prefix(&self.pool);
        let needed = sequence.missing_blocks() - prefix.iter().filter(|&&block| self.pool.is_held(block)).count();
        // A spare block for each running request keeps a newcomer from being preempted right after its prefill.
        if needed + self.running.len() > self.pool.available() {
            return false;
        }
        sequence.start_from(prefix, &mut self.pool);
        if !std::mem::replace(&mut sequence.has_started, true) {
            self.events.push((id, Event::Started { cached_tokens: sequence.computed() }));
        }
        self.waiting.pop_front();
        self.running.push(id);
        true
    }

    /// Preempts the youngest requests until `id` can have its blocks. Returns false if that took `id` itself.
    ///
    /// The oldest request is never preempted, since it fits alone, so there is always progress.
    fn make_room(&mut self, id: RequestId) -> bool {
        while self.sequences[&id].missing_blocks() > self.pool.available() {
            let youngest = self.running.pop().expect("`id` is running");
            sequence(&mut self.sequences, youngest).release(&mut self.pool);
            self.waiting.push_front(youngest);
            self.preemptions += 1;
            if youngest == id {
                return false;
            }
        }
        true
    }

    /// Takes in the outcome of the oldest step in flight.
    pub fn apply(&mut self, outcome: Outcome) {
        for Pick { request: id, position, token } in outcome.picks {
            let Some(sequence) = self.sequences.get_mut(&id) else { continue };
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
                    let finish = sequence.push(token.id);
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
            match self.running.iter().position(|&running| running == id) {
                Some(index) => drop(self.running.remove(index)),
                None => self.waiting.retain(|&waiting| waiting != id),
            }
        }
        self.events.push((id, event));
    }

    /// What has happened since the last call, in order.
    pub fn take_events(&mut self) -> impl Iterator<Item = (RequestId, Event)> {
        self.events.drain(..)
    }

    /// Checks that each block is empty, cached or held, and that the counts match the block tables.
    pub fn audit(&self) -> Result<(), String> {
        if self.sequences.len() != self.running.len() + self.waiting.len() {
            return Err("a request is not exactly one of running and waiting".into());
        }
        if self.waiting.iter().any(|id| !self.sequences[id].blocks().is_empty()) {
            return Err("a waiting request holds blocks".into());
        }
        self.pool.audit(self.sequences.values().flat_map(|sequence| sequence.blocks().iter().copied()))
    }
}

fn sequence(sequences: &mut HashMap<RequestId, Sequence>, id: RequestId) -> &mut Sequence {
    sequences.get_mut(&id).expect("every queued request has a sequence")
}
