//! The engine's thread: take in commands, keep the executor busy, hand out events.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use bytes::Bytes;
use flowrig_profile::Phase;
use flowrig_scheduler::{
    Capacity, Event, Executor, ExecutorError, Masks, Request, RequestId, Scheduler, Step, StepTimes, Transfer, Work,
};
use flowrig_speculation::{Bounds, Speculator};
use tokio::sync::watch;

use crate::entry::{Entry, Guidance};
use crate::generation::Outbox;
use crate::guides::{Masked, Workers};
use crate::{Failure, Guide, Report, Status};

/// How long a finished forward pass waits for masks. A request whose mask is later draws again in another step.
const MASK_GRACE: Duration = Duration::from_millis(10);

pub(crate) enum Command {
    /// The requests take consecutive ids.
    Add {
        first_id: u64,
        requests: Vec<Request>,
        guide: Option<Arc<dyn Guide>>,
        outbox: Outbox,
    },
    Cancel(RequestId),
    /// The reader of these ids has caught up.
    Resume(Range<u64>),
    Masked(Masked),
    /// `None` ends the import.
    Import(RequestId, Option<Bytes>),
    Stop,
}

struct InFlight {
    drawing: Vec<RequestId>,
    is_guided: bool,
    work: Work,
    submitted_at: Instant,
}

pub(crate) struct Loop {
    // First, so that the engine counts as stopped before any reader learns of it.
    status: watch::Sender<Status>,
    scheduler: Scheduler,
    speculator: Option<Speculator>,
    bounds: Bounds,
    times: StepTimes,
    commands: Receiver<Command>,
    entries: HashMap<RequestId, Entry>,
    workers: Workers,
    is_stopping: bool,
}

impl Loop {
    pub fn new(
        scheduler: Scheduler,
        speculator: Option<Speculator>,
        bounds: Bounds,
        commands: Receiver<Command>,
        status: watch::Sender<Status>,
        workers: Workers,
    ) -> Self {
        let (times, entries) = Default::default();
        Self { status, scheduler, speculator, bounds, times, commands, entries, workers, is_stopping: false }
    }

    pub fn run(&mut self, mut executor: Box<dyn Executor>) -> Result<(), ExecutorError> {
        let (mut in_flight, capacity) = (VecDeque::new(), executor.capacity());
        let mut last_end = Instant::now();
        while !self.is_stopping {
            let mut turn = Phase::Step.span();
            while let Ok(command) = self.commands.try_recv() {
                self.obey(command)?;
            }
            while let Some(step) = self.plan_step(&in_flight, &capacity)? {
                let (drawing, submitted_at) = (step.drawing().collect(), Instant::now());
                in_flight.push_back(InFlight { drawing, is_guided: step.is_guided, work: step.work(), submitted_at });
                executor.submit(step)?;
            }
            if let Some(InFlight { drawing, work, submitted_at, .. }) = in_flight.pop_front() {
                turn.rows = work.rows;
                self.finish_step(&mut *executor, &drawing)?;
                self.publish(true);
                let start = submitted_at.max(std::mem::replace(&mut last_end, Instant::now()));
                if work.rows > 0 && (self.speculator.is_some() || self.bounds.time.is_some()) {
                    self.times.observe(work, last_end - start);
                }
            } else if !self.is_stopping && !self.publish(false) {
                drop(turn);
                self.obey(self.commands.recv()?)?;
            }
        }
        Ok(())
    }

    fn plan_step(
        &mut self,
        in_flight: &VecDeque<InFlight>,
        capacity: &Capacity,
    ) -> Result<Option<Step>, ExecutorError> {
        // Guesses, like masks, depend on the last token.
        let may_run_ahead = capacity.runs_ahead && self.speculator.is_none();
        let schedule = match in_flight.len() {
            steps if steps < capacity.steps_in_flight => Scheduler::schedule,
            1 if may_run_ahead && !in_flight[0].is_guided => Scheduler::schedule_ahead,
            _ => return Ok(None),
        };
        let Some(mut step) = Phase::Scheduling.time(|| schedule(&mut self.scheduler, &self.times)) else {
            return Ok(None);
        };
        self.publish(true);
        if let Some(speculator) = self.speculator.as_mut().filter(|_| !step.spans.is_empty()) {
            let (_span, may_guess) = (Phase::Drafting.span(), |id| self.entries[&id].may_guess());
            speculator.extend(&mut step, &mut self.scheduler, &self.times, self.bounds, may_guess)?;
        }
        for span in &step.spans {
            if let Some((guesses, entry)) = span.guesses().zip(self.entries.get_mut(&span.request)) {
                entry.ask_for_masks(span.request, guesses, &self.workers);
                step.is_guided |= !matches!(entry.guidance, Guidance::Free);
            }
        }
        Ok(Some(step))
    }

    fn finish_step(&mut self, executor: &mut dyn Executor, drawing: &[RequestId]) -> Result<(), ExecutorError> {
        let deadline = Instant::now() + MASK_GRACE;
        for id in drawing {
            while self.entries.get(id).is_some_and(Entry::is_computing)
                && let Ok(command) = self.commands.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            {
                self.obey(command)?;
            }
        }
        let (mut masks, mut late) = (Masks::new(), Vec::new());
        for &id in drawing {
            match self.entries.get(&id).map(|entry| &entry.guidance) {
                Some(Guidance::Ready(_, ready)) => drop(masks.insert(id, ready.clone())),
                Some(Guidance::Computing | Guidance::Waiting(..) | Guidance::Behind(..)) => late.push(id),
                Some(Guidance::Free) | None => {}
            }
        }
        let mut outcome = executor.wait(masks)?;
        for id in late {
            self.scheduler.retract(id, &mut outcome);
            self.change(id, |entry| entry.has_slow_masks = true);
        }
        Phase::Scheduling.time(|| self.scheduler.apply(outcome));
        Ok(())
    }

    fn obey(&mut self, command: Command) -> Result<(), ExecutorError> {
        match command {
            Command::Add { first_id, requests, guide, outbox } => self.add(first_id, requests, guide, &outbox)?,
            Command::Import(id, rows) => self.scheduler.import(id, rows),
            Command::Cancel(id) => self.scheduler.cancel(id),
            Command::Resume(ids) => {
                ids.for_each(|id| self.change(RequestId(id), |entry| entry.is_reader_behind = false));
            }
            Command::Masked(Masked { id, asked_at, result: Ok((guide, masks)) }) => self.change(id, |entry| {
                entry.guidance = if guide.has_ended() { Guidance::Free } else { Guidance::Ready(guide, masks) };
                entry.has_slow_masks &= asked_at.elapsed() > MASK_GRACE;
            }),
            Command::Masked(Masked { id, result: Err(reason), .. }) => {
                self.change(id, |entry| {
                    entry.outbox.send(Err(Failure::Guide(reason)));
                    entry.guidance = Guidance::Free;
                });
                self.scheduler.cancel(id);
            }
            Command::Stop => self.is_stopping = true,
        }
        Ok(())
    }

    fn add(
        &mut self,
        first_id: u64,
        requests: Vec<Request>,
        guide: Option<Arc<dyn Guide>>,
        outbox: &Outbox,
    ) -> Result<(), ExecutorError> {
        let shares_import = |first: &Request, next: &Request| {
            matches!(first.transfer, Transfer::Import { .. }) && first.prompt == next.prompt
        };
        let groups = Vec::from_iter(requests.chunk_by(shares_import).map(<[_]>::len));
        let places = groups.into_iter().flat_map(|len| (0..len).map(move |place| (place, len)));
        for (index, (request, (place, len))) in requests.into_iter().zip(places).enumerate() {
            let id = RequestId(first_id + index as u64);
            let entry = Entry {
                index,
                outbox: outbox.clone(),
                guidance: guide
                    .clone()
                    .map_or(Guidance::Free, |guide| Guidance::Waiting(guide, request.generated.clone())),
                is_reader_behind: false,
                has_slow_masks: false,
                is_follower: place > 0,
                followers: if place == 0 { len as u64 - 1 } else { 0 },
            };
            // `submit` has checked the same limits.
            self.scheduler.add(id, request)?;
            self.scheduler.set_pause(id, entry.pause());
            self.entries.insert(id, entry);
        }
        Ok(())
    }

    /// Does nothing if the request has ended.
    fn change(&mut self, id: RequestId, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.entries.get_mut(&id) {
            change(entry);
            self.scheduler.set_pause(id, entry.pause());
        }
    }

    /// Returns whether that has let requests go on.
    fn publish(&mut self, is_busy: bool) -> bool {
        let mut has_released = false;
        let (_span, at) = (Phase::Scheduling.span(), Instant::now());
        self.status.send_replace(Status { load: self.scheduler.load(), busy_since: is_busy.then_some(at) });
        let mut events = Vec::from_iter(self.scheduler.take_events()).into_iter().peekable();
        while let Some((id, event)) = events.next() {
            let entry = self.entries.get_mut(&id).expect("nothing follows a request's end");
            entry.note(id, &event, &self.workers);
            if entry.has_slow_masks && events.peek().is_none_or(|(next, _)| *next != id) {
                entry.ask_for_masks(id, &[], &self.workers);
            }
            let is_last = event.finish().is_some();
            let has_its_prompt = matches!(event, Event::Sampled(..) | Event::Finished(_));
            let followers = if has_its_prompt { std::mem::take(&mut entry.followers) } else { 0 };
            entry.is_reader_behind |= entry.outbox.send(Ok(Report { index: entry.index, event, at }));
            if is_last {
                self.entries.remove(&id);
                self.speculator.iter_mut().for_each(|speculator| speculator.forget(id));
            } else {
                self.scheduler.set_pause(id, entry.pause());
            }
            (1..=followers).for_each(|offset| self.change(RequestId(id.0 + offset), |entry| entry.is_follower = false));
            has_released |= followers > 0;
        }
        has_released
    }
}
