//! The simulator sends a workload through the real routing policy to workers with the real scheduler, on a virtual
//! clock. Split serving and pipelines go through the scheduler's own imports and steps in flight. A *call* is one
//! request of the workload, and is identified by its index there.

mod clock;
mod run;
mod worker;

use std::time::Duration;

use bytes::Bytes;
use clock::{Clock, Key};
use flowrig_router::routing::{Balancer, SizeRouter, Ticket, WorkerId};
use flowrig_scheduler::{Event, RequestId, Transfer};
pub use run::{Miss, Run, Target, Timing, Usage};
pub(crate) use worker::LoggedSteps;
use worker::Worker;

use crate::{Deployment, Group, Workload};

/// This is the default of `--split-min-tokens`.
pub(crate) const SPLIT_MIN_TOKENS: usize = 128;

#[derive(Clone, Copy)]
pub struct Simulation<'a> {
    pub deployment: &'a Deployment,
    pub workload: &'a Workload,
    /// The requests arrive this many times as fast as in the workload.
    pub speed: f64,
    /// With a target, the run ends as soon as it can no longer meet it.
    pub target: Option<Target>,
    /// Whether to simulate steps of only decodes one by one, and not in runs. The result is the same, but comes more
    /// slowly.
    pub takes_every_step: bool,
    pub logs_steps: bool,
}

impl<'a> Simulation<'a> {
    pub fn new(deployment: &'a Deployment, workload: &'a Workload) -> Self {
        Self { deployment, workload, speed: 1.0, target: None, takes_every_step: false, logs_steps: false }
    }

    pub fn run(self) -> Run {
        let mut simulator = Simulator::new(self);
        for _ in 0..self.workload.clients.unwrap_or(1) {
            simulator.send_next(0.0);
        }
        while simulator.run.miss.is_none()
            && let Some((now, occurrence)) = simulator.clock.next()
        {
            match occurrence {
                Occurrence::Sent(call) => simulator.route(call, now),
                Occurrence::Received(call) => simulator.receive(call, now),
                Occurrence::StepEnded(worker) => simulator.finish_step(worker, now),
                Occurrence::KvArrived(call, kv) => simulator.import(call, Some(kv), now),
            }
        }
        simulator.run.preemptions =
            simulator.workers.iter().map(|state| state.worker.scheduler.load().preemptions).sum();
        simulator.run
    }
}

/// The events on the clock. `StepEnded` holds the index of a worker, and the others that of a call.
enum Occurrence {
    Sent(usize),
    Received(usize),
    StepEnded(usize),
    KvArrived(usize, Bytes),
}

/// The workers of one of the deployment's groups, which have consecutive indices.
struct WorkerGroup {
    first_worker: usize,
    ids: Vec<WorkerId>,
    balancer: Balancer,
    prefill_group: Option<usize>,
}

struct WorkerState<'a> {
    worker: Worker<'a>,
    group: usize,
    due: Option<Key>,
    link_free_at: f64,
    busy_until: f64,
}

#[derive(Default)]
struct RequestState {
    worker: usize,
    ticket: Option<Ticket>,
    prefill_ticket: Option<(Ticket, f64)>,
}

struct Simulator<'a> {
    simulation: Simulation<'a>,
    clock: Clock<Occurrence>,
    sizes: SizeRouter,
    /// The index of each pool's first group, which its requests are routed to.
    first_groups: Vec<usize>,
    groups: Vec<WorkerGroup>,
    workers: Vec<WorkerState<'a>>,
    requests: Vec<RequestState>,
    events: Vec<(RequestId, Event)>,
    run: Run,
}

impl<'a> Simulator<'a> {
    fn new(simulation: Simulation<'a>) -> Self {
        let Simulation { deployment, workload, takes_every_step, .. } = simulation;
        let mut first_groups = Vec::new();
        let mut groups = Vec::new();
        let mut workers = Vec::new();
        for pool in &deployment.pools {
            first_groups.push(groups.len());
            let mut prefill_group = pool.prefill.as_ref().map(|_| groups.len() + 1);
            for Group { replica, count } in pool.groups() {
                let first_worker = workers.len();
                let group = groups.len();
                workers.extend((0..*count).map(|_| WorkerState {
                    worker: Worker::new(replica, workload, !takes_every_step),
                    group,
                    due: None,
                    link_free_at: 0.0,
                    busy_until: 0.0,
                }));
                let ids = (0..*count).map(|index| WorkerId::new(&index.to_string(), index as u32)).collect();
                let balancer = Balancer::new(deployment.policy);
                groups.push(WorkerGroup { first_worker, ids, balancer, prefill_group: prefill_group.take() });
            }
        }
        let run = Run::new(groups.len(), simulation.target, workload);
        let sizes = SizeRouter::new(&deployment.routes);
        Self {
            simulation,
            clock: Clock::new(),
            sizes,
            first_groups,
            groups,
            workers,
            requests: Vec::new(),
            events: Vec::new(),
            run,
        }
    }

    fn send_next(&mut self, now: f64) {
        let call = self.requests.len();
        let workload = self.simulation.workload;
        if let Some(next) = workload.calls.get(call) {
            let sent = now.max((next.arrival - workload.calls[0].arrival) / self.simulation.speed);
            self.requests.push(RequestState::default());
            self.run.timings.push(Timing { sent, received: sent, first: None, last: sent });
            self.clock.add(sent, Occurrence::Sent(call));
        }
    }

    fn choose(&mut self, group: usize, call: usize) -> (usize, Ticket) {
        let WorkerGroup { first_worker, ids, balancer, .. } = &mut self.groups[group];
        let ticket = balancer.choose(self.simulation.workload.prompt(call), ids).expect("a group has replicas");
        (*first_worker + ids.iter().take_while(|&&id| id != ticket.worker).count(), ticket)
    }

    fn route(&mut self, call: usize, now: f64) {
        let Simulation { deployment, workload, .. } = self.simulation;
        let input = workload.calls[call].input;
        let name = self.sizes.choose(input as usize);
        let pool = deployment.pools.iter().position(|pool| Some(&*pool.name) == name).unwrap_or(0);
        let (worker, ticket) = self.choose(self.first_groups[pool], call);
        self.requests[call] = RequestState { worker, ticket: Some(ticket), prefill_ticket: None };
        self.run.timings[call].received = now + self.workers[worker].worker.delay(input, now);
        self.clock.add(self.run.timings[call].received, Occurrence::Received(call));
        if workload.clients.is_none() {
            self.send_next(now);
        }
    }

    /// Gives a call to a worker, and returns whether it fits there.
    fn add(&mut self, worker: usize, call: usize, max_tokens: usize, transfer: Transfer, now: f64) -> bool {
        let is_taken = self.workers[worker].worker.add(call, max_tokens, transfer);
        self.wake(worker, now);
        is_taken
    }

    fn receive(&mut self, call: usize, now: f64) {
        let worker = self.requests[call].worker;
        let is_split = self.groups[self.workers[worker].group].prefill_group.is_some();
        let transfer = if is_split { Transfer::Import { min_tokens: SPLIT_MIN_TOKENS } } else { Transfer::None };
        if !self.add(worker, call, self.simulation.workload.calls[call].output as usize, transfer, now) {
            self.run.miss = self.simulation.target.map(|_| Miss::Refusal);
            self.run.usage[self.workers[worker].group].misses += 1;
            self.end(call, now);
        }
    }

    fn import(&mut self, call: usize, kv: Option<Bytes>, now: f64) {
        let worker = self.requests[call].worker;
        self.workers[worker].worker.scheduler.import(RequestId(call as u64), kv);
        self.wake(worker, now);
    }

    fn wake(&mut self, worker: usize, now: f64) {
        let state = &mut self.workers[worker];
        state.worker.wake(now);
        state.due.take().into_iter().for_each(|key| self.clock.remove(key));
        state.due = state.worker.due().map(|time| self.clock.add(time, Occurrence::StepEnded(worker)));
        self.take_events(worker, now);
    }

    fn finish_step(&mut self, worker: usize, now: f64) {
        let state = &mut self.workers[worker];
        if let Some((first, steps)) = state.worker.skipped_steps() {
            self.run.note_tokens(state.worker.scheduler.streams().map(|(id, _)| id.0 as usize), first, now, steps);
        }
        let running = state.worker.scheduler.load().running;
        let usage = &mut self.run.usage[state.group];
        let logged = state.worker.finish().expect("something was due");
        usage.busy_seconds += now - logged.start.max(std::mem::replace(&mut state.busy_until, now));
        usage.peak_running = usage.peak_running.max(running);
        self.run.steps.extend(Some(logged).filter(|_| self.simulation.logs_steps));
        self.wake(worker, now);
    }

    fn take_events(&mut self, worker: usize, now: f64) {
        let mut events = std::mem::take(&mut self.events);
        events.extend(self.workers[worker].worker.scheduler.take_events());
        for (RequestId(call), event) in events.drain(..) {
            match self.requests[call as usize].worker == worker {
                true => self.on_event_of_reply(call as usize, event, now),
                false => self.on_event_of_prefill(worker, call as usize, event, now),
            }
        }
        self.events = events;
    }

    fn on_event_of_reply(&mut self, call: usize, event: Event, now: f64) {
        let group = self.workers[self.requests[call].worker].group;
        match event {
            Event::Started { cached_tokens } => self.run.cached_tokens += cached_tokens,
            Event::Importing { start } => self.ask_for_kv(group, call, start, now),
            Event::Sampled(..) if self.run.timings[call].first.is_some() => self.run.note_token(call, now),
            Event::Sampled(..) => {
                let wait = self.run.note_first_token(call, group, now);
                let ticket = self.requests[call].ticket.as_mut().expect("it has not ended");
                self.groups[group].balancer.start(ticket, Duration::try_from_secs_f64(wait).ok());
            }
            Event::Exported(_) | Event::Scored(_) | Event::Pooled(_) | Event::Finished(_) => {}
        }
        if event.finish().is_some() {
            self.run.note_end(call, group, self.simulation.workload);
            self.end(call, now);
        }
    }

    fn end(&mut self, call: usize, now: f64) {
        let RequestState { worker, ticket, .. } = &mut self.requests[call];
        self.groups[self.workers[*worker].group].balancer.end(ticket.take().expect("a request ends once"));
        if self.simulation.workload.clients.is_some() {
            self.send_next(now);
        }
    }

    fn ask_for_kv(&mut self, group: usize, call: usize, start: usize, now: f64) {
        let group = self.groups[group].prefill_group.expect("only a split pool imports");
        let (worker, ticket) = self.choose(group, call);
        self.requests[call].prefill_ticket = Some((ticket, now));
        if !self.add(worker, call, 0, Transfer::Export { start }, now) {
            self.end_prefill(group, call, now);
            self.import(call, None, now);
        }
    }

    fn on_event_of_prefill(&mut self, worker: usize, call: usize, event: Event, now: f64) {
        let state = &mut self.workers[worker];
        match event {
            Event::Exported(kv) => {
                state.link_free_at = state.link_free_at.max(now) + state.worker.transfer_seconds(&kv);
                self.clock.add(state.link_free_at, Occurrence::KvArrived(call, kv));
            }
            Event::Finished(_) => self.end_prefill(self.workers[worker].group, call, now),
            _ => {}
        }
    }

    fn end_prefill(&mut self, group: usize, call: usize, now: f64) {
        let (mut ticket, since) = self.requests[call].prefill_ticket.take().expect("a prefill ends once");
        self.groups[group].balancer.start(&mut ticket, Duration::try_from_secs_f64(now - since).ok());
        self.groups[group].balancer.end(ticket);
        self.run.usage[group].count(self.simulation.workload.calls[call].input, 0);
    }
}
