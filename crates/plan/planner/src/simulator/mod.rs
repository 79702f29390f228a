//! Sends a workload through the real routing policy to workers with the real scheduler, on a virtual clock.

mod agenda;
mod run;
mod worker;

use std::time::Duration;

use agenda::{Agenda, Key};
use bytes::Bytes;
use flowrig_router::routing::{Balancer, SizeRouter, Ticket, WorkerId};
use flowrig_scheduler::{Event, RequestId, Transfer};
pub use run::{Miss, Run, Target, Timing, Usage};
pub(crate) use worker::Stretch;
use worker::Worker;

use crate::{Deployment, Workload};

/// The default of `--split-min-tokens`.
pub(crate) const SPLIT_MIN_TOKENS: usize = 128;

#[derive(Clone, Copy)]
pub struct Simulation<'a> {
    pub deployment: &'a Deployment,
    pub workload: &'a Workload,
    /// How many times as fast as in the workload the requests arrive.
    pub speed: f64,
    /// The run ends as soon as it cannot meet this.
    pub target: Option<Target>,
    /// Takes no shortcut through steady steps, which gives the same run more slowly.
    pub takes_every_step: bool,
    pub logs_steps: bool,
}

impl<'a> Simulation<'a> {
    pub fn new(deployment: &'a Deployment, workload: &'a Workload) -> Self {
        Self { deployment, workload, speed: 1.0, target: None, takes_every_step: false, logs_steps: false }
    }

    pub fn run(self) -> Run {
        let mut world = World::new(self);
        for _ in 0..self.workload.clients.unwrap_or(1) {
            world.send_next(0.0);
        }
        while world.run.miss.is_none()
            && let Some((now, happening)) = world.agenda.next()
        {
            match happening {
                Happening::Sent(call) => world.route(call, now),
                Happening::Received(call) => world.receive(call, now),
                Happening::Due(worker) => world.finish_step(worker, now),
                Happening::Rows(call, rows) => world.import(call, Some(rows), now),
            }
        }
        world.run.preemptions = world.workers.iter().map(|post| post.worker.scheduler.load().preemptions).sum();
        world.run
    }
}

enum Happening {
    Sent(usize),
    Received(usize),
    Due(usize),
    Rows(usize, Bytes),
}

/// The workers of one of the deployment's groups, which have consecutive indices.
struct Team {
    first_worker: usize,
    ids: Vec<WorkerId>,
    balancer: Balancer,
    prefill_team: Option<usize>,
}

struct Post<'a> {
    worker: Worker<'a>,
    team: usize,
    due: Option<Key>,
    link_free_at: f64,
    busy_until: f64,
}

#[derive(Default)]
struct Flight {
    worker: usize,
    ticket: Option<Ticket>,
    prefill_ticket: Option<(Ticket, f64)>,
}

struct World<'a> {
    simulation: Simulation<'a>,
    agenda: Agenda<Happening>,
    sizes: SizeRouter,
    /// For each pool.
    entries: Vec<usize>,
    teams: Vec<Team>,
    workers: Vec<Post<'a>>,
    flights: Vec<Flight>,
    events: Vec<(RequestId, Event)>,
    run: Run,
}

impl<'a> World<'a> {
    fn new(simulation: Simulation<'a>) -> Self {
        let Simulation { deployment, workload, takes_every_step, .. } = simulation;
        let (mut entries, mut teams, mut workers) = (Vec::new(), Vec::new(), Vec::new());
        for pool in &deployment.pools {
            entries.push(teams.len());
            let mut prefill_team = pool.prefill.as_ref().map(|_| teams.len() + 1);
            for group in pool.groups() {
                let (first_worker, team) = (workers.len(), teams.len());
                workers.extend((0..group.count).map(|_| Post {
                    worker: Worker::new(&group.replica, workload, !takes_every_step),
                    team,
                    due: None,
                    link_free_at: 0.0,
                    busy_until: 0.0,
                }));
                let ids = (0..group.count).map(|index| WorkerId::new(&index.to_string(), index as u32)).collect();
                let balancer = Balancer::new(deployment.policy);
                teams.push(Team { first_worker, ids, balancer, prefill_team: prefill_team.take() });
            }
        }
        let (run, sizes) = (Run::new(teams.len()), SizeRouter::new(&deployment.routes));
        let (flights, events) = Default::default();
        Self { simulation, agenda: Agenda::new(), sizes, entries, teams, workers, flights, events, run }
    }

    fn send_next(&mut self, now: f64) {
        let (call, workload) = (self.flights.len(), self.simulation.workload);
        if let Some(next) = workload.calls.get(call) {
            let sent = now.max((next.arrival - workload.calls[0].arrival) / self.simulation.speed);
            self.flights.push(Flight::default());
            self.run.timings.push(Timing { sent, received: sent, first: None, last: sent });
            self.agenda.add(sent, Happening::Sent(call));
        }
    }

    fn choose(&mut self, team: usize, call: usize) -> (usize, Ticket) {
        let Team { first_worker, ids, balancer, .. } = &mut self.teams[team];
        let ticket = balancer.choose(self.simulation.workload.prompt(call), ids).expect("a group has replicas");
        (*first_worker + ids.iter().take_while(|&&id| id != ticket.worker).count(), ticket)
    }

    fn route(&mut self, call: usize, now: f64) {
        let Simulation { deployment, workload, .. } = self.simulation;
        let input = workload.calls[call].input;
        let name = self.sizes.choose(input as usize);
        let pool = deployment.pools.iter().position(|pool| Some(&*pool.name) == name).unwrap_or(0);
        let (worker, ticket) = self.choose(self.entries[pool], call);
        self.flights[call] = Flight { worker, ticket: Some(ticket), prefill_ticket: None };
        self.run.timings[call].received = now + self.workers[worker].worker.delay(input, now);
        self.agenda.add(self.run.timings[call].received, Happening::Received(call));
        if workload.clients.is_none() {
            self.send_next(now);
        }
    }

    /// Returns whether the worker has taken it.
    fn add(&mut self, worker: usize, call: usize, max_tokens: usize, transfer: Transfer, now: f64) -> bool {
        let is_taken = self.workers[worker].worker.add(call, max_tokens, transfer);
        self.wake(worker, now);
        is_taken
    }

    fn receive(&mut self, call: usize, now: f64) {
        let worker = self.flights[call].worker;
        let is_split = self.teams[self.workers[worker].team].prefill_team.is_some();
        let transfer = if is_split { Transfer::Import { min_tokens: SPLIT_MIN_TOKENS } } else { Transfer::None };
        if !self.add(worker, call, self.simulation.workload.calls[call].output as usize, transfer, now) {
            self.run.miss = self.simulation.target.map(|_| Miss::Refusal);
            self.run.usage[self.workers[worker].team].misses += 1;
            self.end(call, now);
        }
    }

    fn import(&mut self, call: usize, rows: Option<Bytes>, now: f64) {
        let worker = self.flights[call].worker;
        self.workers[worker].worker.scheduler.import(RequestId(call as u64), rows);
        self.wake(worker, now);
    }

    fn wake(&mut self, worker: usize, now: f64) {
        let post = &mut self.workers[worker];
        post.worker.wake(now);
        post.due.take().into_iter().for_each(|key| self.agenda.remove(key));
        post.due = post.worker.due().map(|time| self.agenda.add(time, Happening::Due(worker)));
        self.take_events(worker, now);
    }

    fn finish_step(&mut self, worker: usize, now: f64) {
        let post = &mut self.workers[worker];
        if let Some((first, steps)) = post.worker.cruised() {
            self.run.note_tokens(post.worker.scheduler.streams().map(|(id, _)| id.0 as usize), first, now, steps);
        }
        let (running, usage) = (post.worker.scheduler.load().running, &mut self.run.usage[post.team]);
        let stretch = post.worker.finish().expect("something was due");
        usage.busy_seconds += now - stretch.start.max(std::mem::replace(&mut post.busy_until, now));
        usage.peak_running = usage.peak_running.max(running);
        self.run.steps.extend(Some(stretch).filter(|_| self.simulation.logs_steps));
        self.wake(worker, now);
    }

    fn take_events(&mut self, worker: usize, now: f64) {
        let mut events = std::mem::take(&mut self.events);
        events.extend(self.workers[worker].worker.scheduler.take_events());
        for (RequestId(call), event) in events.drain(..) {
            match self.flights[call as usize].worker == worker {
                true => self.hear_of_reply(call as usize, event, now),
                false => self.hear_of_prefill(worker, call as usize, event, now),
            }
        }
        self.events = events;
    }

    fn hear_of_reply(&mut self, call: usize, event: Event, now: f64) {
        let team = self.workers[self.flights[call].worker].team;
        match event {
            Event::Started { cached_tokens } => self.run.cached_tokens += cached_tokens,
            Event::Importing { start } => self.ask_for_rows(team, call, start, now),
            Event::Sampled(..) if self.run.timings[call].first.is_some() => self.run.note_token(call, now),
            Event::Sampled(..) => {
                let wait = self.run.note_first_token(call, team, now, self.simulation.target, self.simulation.workload);
                let ticket = self.flights[call].ticket.as_mut().expect("it has not ended");
                self.teams[team].balancer.start(ticket, Duration::try_from_secs_f64(wait).ok());
            }
            Event::Exported(_) | Event::Scored(_) | Event::Finished(_) => {}
        }
        if event.finish().is_some() {
            self.run.note_end(call, team, self.simulation.target, self.simulation.workload);
            self.end(call, now);
        }
    }

    fn end(&mut self, call: usize, now: f64) {
        let Flight { worker, ticket, .. } = &mut self.flights[call];
        self.teams[self.workers[*worker].team].balancer.end(ticket.take().expect("a request ends once"));
        if self.simulation.workload.clients.is_some() {
            self.send_next(now);
        }
    }

    fn ask_for_rows(&mut self, team: usize, call: usize, start: usize, now: f64) {
        let team = self.teams[team].prefill_team.expect("only a split pool imports");
        let (worker, ticket) = self.choose(team, call);
        self.flights[call].prefill_ticket = Some((ticket, now));
        if !self.add(worker, call, 0, Transfer::Export { start }, now) {
            self.end_prefill(team, call, now);
            self.import(call, None, now);
        }
    }

    fn hear_of_prefill(&mut self, worker: usize, call: usize, event: Event, now: f64) {
        let post = &mut self.workers[worker];
        match event {
            Event::Exported(rows) => {
                post.link_free_at = post.link_free_at.max(now) + post.worker.transfer_seconds(&rows);
                self.agenda.add(post.link_free_at, Happening::Rows(call, rows));
            }
            Event::Finished(_) => self.end_prefill(self.workers[worker].team, call, now),
            _ => {}
        }
    }

    fn end_prefill(&mut self, team: usize, call: usize, now: f64) {
        let (mut ticket, since) = self.flights[call].prefill_ticket.take().expect("a prefill ends once");
        self.teams[team].balancer.start(&mut ticket, Duration::try_from_secs_f64(now - since).ok());
        self.teams[team].balancer.end(ticket);
        self.run.usage[team].count(self.simulation.workload.calls[call].input, 0);
    }
}
