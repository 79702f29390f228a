//! The engine's thread, which takes in commands, keeps the executor busy and hands out events.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use flowrig_profile::Phase;
use flowrig_scheduler::{
    Event, Executor, ExecutorError, Load, Masks, PlacedCrop, Request, RequestId, Scheduler, Step, StepTimes, Transfer,
    Work,
};
use flowrig_speculation::{Planning, Speculator};
use tokio::sync::watch;

use crate::command::{Command, Failure, Outbox, Report};
use crate::entry::{Entry, Guidance};
use crate::guides::{Guide, MaskResult, MaskThreads};

/// How long a finished forward pass waits for masks. The sample of a request whose mask comes later is retracted and
/// repeated in another step, so that other requests do not wait for a slow grammar.
const MASK_GRACE: Duration = Duration::from_millis(10);

/// What the engine's thread publishes for health checks and metrics.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    pub load: Load,
    /// The prompt tokens that finished steps have computed. Those that are computed again after a preemption count
    /// again, and cached ones do not count.
    pub prefill_tokens: u64,
    /// When the engine last made progress, or `None` while it has nothing to do.
    busy_since: Option<Instant>,
}

impl Status {
    /// Returns how long the current step has taken so far.
    pub fn step_time(&self) -> Duration {
        self.busy_since.map_or(Duration::ZERO, |start| start.elapsed())
    }
}

/// What the loop remembers of a step that it has submitted.
struct InFlight {
    sampling: Vec<RequestId>,
    lets_next_run_ahead: bool,
    work: Work,
    prefill_tokens: usize,
    submitted_at: Instant,
}

pub(crate) struct EventLoop {
    // This field is dropped first, so that the engine counts as stopped before any reader learns of it.
    status: watch::Sender<Status>,
    scheduler: Scheduler,
    speculator: Option<Speculator>,
    step_target: Option<Duration>,
    times: StepTimes,
    commands: Receiver<Command>,
    entries: HashMap<RequestId, Entry>,
    /// The requests that are paused since their readers are behind, which may be few of a reader's thousands.
    stalled: BTreeSet<RequestId>,
    mask_threads: MaskThreads,
    prefill_tokens: u64,
    is_stopping: bool,
}

impl EventLoop {
    pub fn new(
        scheduler: Scheduler,
        speculator: Option<Speculator>,
        step_target: Option<Duration>,
        commands: Receiver<Command>,
        status: watch::Sender<Status>,
        mask_threads: MaskThreads,
    ) -> Self {
        Self {
            status,
            scheduler,
            speculator,
            step_target,
            times: StepTimes::default(),
            commands,
            entries: HashMap::new(),
            stalled: BTreeSet::new(),
            mask_threads,
            prefill_tokens: 0,
            is_stopping: false,
        }
    }

    pub fn run(&mut self, mut executor: Box<dyn Executor>) -> Result<(), ExecutorError> {
        let mut in_flight = VecDeque::new();
        let mut last_end = Instant::now();
        while !self.is_stopping {
            let mut turn = Phase::Step.span();
            while let Ok(command) = self.commands.try_recv() {
                self.handle(command)?;
            }
            while let Some(step) = self.plan_step(&mut *executor, &in_flight)? {
                let sampling = step.sampling_requests().collect();
                let submitted_at = Instant::now();
                let lets_next_run_ahead = step.lets_next_run_ahead();
                let work = step.work();
                let prefill_tokens = self.prefill_tokens_of(&step);
                in_flight.push_back(InFlight { sampling, lets_next_run_ahead, work, prefill_tokens, submitted_at });
                executor.submit(step)?;
            }
            if let Some(InFlight { sampling, work, prefill_tokens, submitted_at, .. }) = in_flight.pop_front() {
                turn.rows = work.rows;
                self.finish_step(&mut *executor, &sampling)?;
                self.prefill_tokens += prefill_tokens as u64;
                self.publish(true);
                let start = submitted_at.max(std::mem::replace(&mut last_end, Instant::now()));
                if work.rows + work.encoded > 0 && (self.speculator.is_some() || self.step_target.is_some()) {
                    self.times.observe(work, last_end - start);
                }
            } else if !self.is_stopping && !self.publish(false) {
                drop(turn);
                self.handle(self.commands.recv()?)?;
            }
        }
        Ok(())
    }

    /// Plans a step with its draft tokens and asks for its masks, if the executor has room for one more.
    fn plan_step(
        &mut self,
        executor: &mut dyn Executor,
        in_flight: &VecDeque<InFlight>,
    ) -> Result<Option<Step>, ExecutorError> {
        let capacity = self.scheduler.capacity();
        let may_run_ahead = capacity.runs_ahead && self.speculator.as_ref().is_none_or(Speculator::can_run_ahead);
        let schedule = match in_flight.len() {
            steps if steps < capacity.steps_in_flight => Scheduler::schedule,
            1 if may_run_ahead && in_flight[0].lets_next_run_ahead => Scheduler::schedule_ahead,
            _ => return Ok(None),
        };
        let Some(mut step) = Phase::Scheduling.time(|| schedule(&mut self.scheduler, &self.times)) else {
            return Ok(None);
        };
        self.publish(true);
        if let Some(speculator) = self.speculator.as_mut().filter(|_| !step.spans.is_empty()) {
            let _timer = Phase::Drafting.span();
            let planning = Planning {
                scheduler: &mut self.scheduler,
                executor,
                times: &self.times,
                step_target: self.step_target,
            };
            speculator.extend(&mut step, planning, |id| self.entries[&id].drafts_allowed())?;
        }
        for span in &step.spans {
            if let Some((drafts, entry)) = span.draft_tokens().zip(self.entries.get_mut(&span.request)) {
                entry.ask_for_masks(span.request, drafts, &self.mask_threads);
                step.is_guided |= !matches!(entry.guidance, Guidance::Unguided);
            }
        }
        Ok(Some(step))
    }

    fn prefill_tokens_of(&self, step: &Step) -> usize {
        let in_prompts = step.spans.iter().filter_map(|span| {
            let prompt_len = self.entries.get(&span.request)?.prompt_len;
            Some(prompt_len.saturating_sub(span.start).min(span.tokens.len()))
        });
        in_prompts.sum()
    }

    /// Waits for the oldest step's masks and outcome, and applies the outcome.
    fn finish_step(&mut self, executor: &mut dyn Executor, sampling: &[RequestId]) -> Result<(), ExecutorError> {
        let deadline = Instant::now() + MASK_GRACE;
        for id in sampling {
            while self.entries.get(id).is_some_and(Entry::awaits_masks)
                && let Ok(command) = self.commands.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            {
                self.handle(command)?;
            }
        }
        let mut masks = Masks::new();
        let mut late = Vec::new();
        for &id in sampling {
            match self.entries.get(&id).map(|entry| &entry.guidance) {
                Some(Guidance::Ready(_, ready)) => drop(masks.insert(id, ready.clone())),
                Some(Guidance::Computing | Guidance::NotStarted(..) | Guidance::Behind(..)) => late.push(id),
                Some(Guidance::Unguided) | None => {}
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

    fn handle(&mut self, command: Command) -> Result<(), ExecutorError> {
        match command {
            Command::Add { first_id, requests, guide, outbox } => self.add(first_id, requests, guide, &outbox)?,
            Command::Import(id, piece) => self.scheduler.import(id, piece),
            Command::Cancel(id) => self.scheduler.cancel(id),
            Command::Resume(ids) => {
                for id in Vec::from_iter(self.stalled.range(RequestId(ids.start)..RequestId(ids.end)).copied()) {
                    self.stalled.remove(&id);
                    self.change(id, |entry| entry.is_reader_behind = false);
                }
            }
            Command::Masks(MaskResult { id, asked_at, result: Ok((guide, masks)) }) => self.change(id, |entry| {
                entry.guidance = if guide.has_ended() { Guidance::Unguided } else { Guidance::Ready(guide, masks) };
                entry.has_slow_masks &= asked_at.elapsed() > MASK_GRACE;
            }),
            Command::Masks(MaskResult { id, result: Err(reason), .. }) => {
                self.change(id, |entry| {
                    entry.outbox.send(Err(Failure::Guide(reason)));
                    entry.guidance = Guidance::Unguided;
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
        // Of consecutive requests with one prompt, only the first imports it. The others then find it in the cache.
        let shares_import = |first: &Request, next: &Request| {
            let hash = |placed: &PlacedCrop| placed.crop.hash;
            matches!(first.transfer, Transfer::Import { .. })
                && first.prompt == next.prompt
                && first.crops.iter().map(hash).eq(next.crops.iter().map(hash))
        };
        let groups = Vec::from_iter(requests.chunk_by(shares_import).map(<[_]>::len));
        let places = groups.into_iter().flat_map(|len| (0..len).map(move |place| (place, len)));
        for (index, (request, (place, len))) in requests.into_iter().zip(places).enumerate() {
            let id = RequestId(first_id + index as u64);
            let entry = Entry {
                index,
                prompt_len: request.prompt.len(),
                outbox: outbox.clone(),
                guidance: guide
                    .clone()
                    .map_or(Guidance::Unguided, |guide| Guidance::NotStarted(guide, request.generated.clone())),
                is_reader_behind: false,
                has_slow_masks: false,
                is_follower: place > 0,
                followers: if place == 0 { len as u64 - 1 } else { 0 },
            };
            // `submit` has checked the same limits.
            self.scheduler.add(id, Request { may_retract: guide.is_some(), ..request })?;
            self.scheduler.set_pause(id, entry.pause());
            self.entries.insert(id, entry);
        }
        Ok(())
    }

    /// Changes a request's entry, and pauses or resumes it accordingly. Does nothing if the request has ended.
    fn change(&mut self, id: RequestId, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.entries.get_mut(&id) {
            change(entry);
            self.scheduler.set_pause(id, entry.pause());
        }
    }

    /// Publishes the status and sends out the scheduler's events. Returns whether that has resumed any followers.
    fn publish(&mut self, is_busy: bool) -> bool {
        let mut has_resumed = false;
        let _timer = Phase::Scheduling.span();
        let at = Instant::now();
        self.status.send_replace(Status {
            load: self.scheduler.load(),
            prefill_tokens: self.prefill_tokens,
            busy_since: is_busy.then_some(at),
        });
        let mut events = Vec::from_iter(self.scheduler.take_events()).into_iter().peekable();
        while let Some((id, event)) = events.next() {
            let entry = self.entries.get_mut(&id).expect("nothing follows a request's end");
            entry.observe(id, &event, &self.mask_threads);
            if entry.has_slow_masks && events.peek().is_none_or(|(next, _)| *next != id) {
                entry.ask_for_masks(id, &[], &self.mask_threads);
            }
            let is_last = event.finish().is_some();
            let has_its_prompt = matches!(event, Event::Sampled(..)) || is_last;
            let followers = if has_its_prompt { std::mem::take(&mut entry.followers) } else { 0 };
            entry.is_reader_behind |= entry.outbox.send(Ok(Report { index: entry.index, event, at }));
            if is_last {
                self.entries.remove(&id);
                self.stalled.remove(&id);
                self.speculator.iter_mut().for_each(|speculator| speculator.forget(id));
            } else {
                self.stalled.extend(entry.is_reader_behind.then_some(id));
                self.scheduler.set_pause(id, entry.pause());
            }
            (1..=followers).for_each(|offset| self.change(RequestId(id.0 + offset), |entry| entry.is_follower = false));
            has_resumed |= followers > 0;
        }
        has_resumed
    }
}
