//! The engine's thread: take in commands, keep the executor busy, hand out events.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use flowrig_scheduler::{Event, Executor, ExecutorError, Mask, Masks, Pause, Request, RequestId, Scheduler};
use tokio::sync::watch;

use crate::generation::Outbox;
use crate::guides::{Masked, Source, Workers};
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
    Stop,
}

enum Guidance {
    Free,
    /// With the output so far. A copy of a guide can be large, so a request gets its own only when it starts.
    Waiting(Arc<dyn Guide>, Vec<u32>),
    Computing,
    Ready(Box<dyn Guide>, Mask),
}

struct Entry {
    index: usize,
    outbox: Outbox,
    guidance: Guidance,
    is_reader_behind: bool,
    /// Such a request joins a step only once its mask is there, so that others do not wait for it.
    has_slow_masks: bool,
}

impl Entry {
    fn is_computing(&self) -> bool {
        matches!(self.guidance, Guidance::Computing)
    }

    fn pause(&self) -> Option<Pause> {
        let awaits_mask = self.has_slow_masks && self.is_computing();
        self.is_reader_behind.then_some(Pause::Indefinite).or(awaits_mask.then_some(Pause::Brief))
    }

    /// Asks for the mask that `event` calls for, if any.
    fn guide(&mut self, id: RequestId, event: &Event, workers: &Workers) {
        let generation = id.0 - self.index as u64;
        match (event, std::mem::replace(&mut self.guidance, Guidance::Computing)) {
            (Event::Started { .. }, Guidance::Waiting(guide, tokens)) => {
                workers.ask(id, generation, Source::Shared(guide), tokens)
            }
            (Event::Sampled(token, None), Guidance::Ready(guide, _)) => {
                workers.ask(id, generation, Source::Own(guide), vec![token.id])
            }
            (Event::Finished(_), Guidance::Computing) => workers.cancel(id),
            (_, unchanged) => self.guidance = unchanged,
        }
    }
}

pub(crate) struct Loop {
    // First, so that the engine counts as stopped before any reader learns of it.
    status: watch::Sender<Status>,
    scheduler: Scheduler,
    commands: Receiver<Command>,
    entries: HashMap<RequestId, Entry>,
    workers: Workers,
    is_stopping: bool,
}

impl Loop {
    pub fn new(
        scheduler: Scheduler,
        commands: Receiver<Command>,
        status: watch::Sender<Status>,
        workers: Workers,
    ) -> Self {
        Self { status, scheduler, commands, entries: HashMap::new(), workers, is_stopping: false }
    }

    pub fn run(mut self, mut executor: impl Executor) -> Result<(), ExecutorError> {
        // For each step in flight, the requests that draw in it.
        let (mut in_flight, max_in_flight) = (VecDeque::<Vec<RequestId>>::new(), executor.capacity().steps_in_flight);
        while !self.is_stopping {
            while let Ok(command) = self.commands.try_recv() {
                self.obey(command)?;
            }
            while in_flight.len() < max_in_flight
                && let Some(step) = self.scheduler.schedule()
            {
                self.publish(true);
                in_flight.push_back(step.drawing().collect());
                executor.submit(step)?;
            }
            if let Some(drawing) = in_flight.pop_front() {
                self.finish_step(&mut executor, &drawing)?;
                self.publish(true);
            } else if !self.is_stopping {
                self.publish(false);
                self.obey(self.commands.recv()?)?;
            }
        }
        Ok(())
    }

    fn finish_step(&mut self, executor: &mut impl Executor, drawing: &[RequestId]) -> Result<(), ExecutorError> {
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
                Some(Guidance::Ready(_, mask)) => drop(masks.insert(id, mask.clone())),
                Some(Guidance::Computing | Guidance::Waiting(..)) => late.push(id),
                Some(Guidance::Free) | None => {}
            }
        }
        let mut outcome = executor.wait(masks)?;
        for id in late {
            self.scheduler.retract(id, &mut outcome);
            self.change(id, |entry| entry.has_slow_masks = true);
        }
        self.scheduler.apply(outcome);
        Ok(())
    }

    fn obey(&mut self, command: Command) -> Result<(), ExecutorError> {
        match command {
            Command::Add { first_id, requests, guide, outbox } => {
                for (index, request) in requests.into_iter().enumerate() {
                    let id = RequestId(first_id + index as u64);
                    let waiting = |guide| Guidance::Waiting(guide, request.generated.clone());
                    let guidance = guide.clone().map_or(Guidance::Free, waiting);
                    let outbox = outbox.clone();
                    self.entries
                        .insert(id, Entry { index, outbox, guidance, is_reader_behind: false, has_slow_masks: false });
                    // `submit` has checked the same limits.
                    self.scheduler.add(id, request)?;
                }
            }
            Command::Cancel(id) => self.scheduler.cancel(id),
            Command::Resume(ids) => {
                ids.for_each(|id| self.change(RequestId(id), |entry| entry.is_reader_behind = false));
            }
            Command::Masked(Masked { id, asked_at, result: Ok((guide, mask)) }) => self.change(id, |entry| {
                entry.guidance = Guidance::Ready(guide, mask);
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

    /// Does nothing if the request has ended.
    fn change(&mut self, id: RequestId, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.entries.get_mut(&id) {
            change(entry);
            self.scheduler.set_pause(id, entry.pause());
        }
    }

    fn publish(&mut self, is_busy: bool) {
        let at = Instant::now();
        self.status.send_replace(Status { load: self.scheduler.load(), busy_since: is_busy.then_some(at) });
        for (id, event) in self.scheduler.take_events().collect::<Vec<_>>() {
            let entry = self.entries.get_mut(&id).expect("nothing follows a request's end");
            entry.guide(id, &event, &self.workers);
            let is_last = event.finish().is_some();
            entry.is_reader_behind |= entry.outbox.send(Ok(Report { index: entry.index, event, at }));
            if is_last {
                self.entries.remove(&id);
            } else {
                self.scheduler.set_pause(id, entry.pause());
            }
        }
    }
}
