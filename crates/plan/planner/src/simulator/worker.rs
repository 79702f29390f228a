//! One replica on a virtual clock: the real scheduler, with the cost model as its executor.

use std::collections::VecDeque;

use bytes::Bytes;
use flowrig_scheduler::{Outcome, Pick, Request, RequestId, Scheduler, Step, StepTimes, Token, Transfer};

use crate::batch::Batch;
use crate::{Engine, Replica, Workload};

const DRAWN: u32 = 0;

/// Steps that follow each other at once, with their mean batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stretch {
    pub start: f64,
    pub end: f64,
    pub batch: Batch,
}

/// Steady steps, each of which takes a little longer than the last.
struct Cruise {
    start: f64,
    steps: usize,
    first: Batch,
    growth: Batch,
    first_seconds: f64,
    growth_seconds: f64,
}

impl Cruise {
    fn end_of(&self, steps: usize) -> f64 {
        self.start + steps as f64 * (self.first_seconds + self.growth_seconds * (steps as f64 - 1.0) / 2.0)
    }

    fn seconds_of(&self, step: usize) -> f64 {
        self.first_seconds + self.growth_seconds * step as f64
    }

    /// Without its last.
    fn steps_ended_by(&self, now: f64) -> usize {
        let mut steps = (((now - self.start) / self.first_seconds) as usize).min(self.steps - 1);
        while steps > 0 && self.end_of(steps) > now {
            steps -= 1;
        }
        steps
    }

    fn stretch(&self) -> Stretch {
        let batch = self.first + self.growth * ((self.steps as f64 - 1.0) / 2.0);
        Stretch { start: self.start, end: self.end_of(self.steps), batch }
    }
}

pub(super) struct Worker<'a> {
    pub replica: &'a Replica,
    workload: &'a Workload,
    pub scheduler: Scheduler,
    max_sequence_len: usize,
    /// The end of a long queue, whose prompts would fill the memory. Each has its call, output and part in a transfer.
    backlog: VecDeque<(usize, usize, Transfer)>,
    /// No latency target is set, so it stays empty.
    times: StepTimes,
    tables: usize,
    may_cruise: bool,
    cruise: Option<Cruise>,
    in_flight: VecDeque<(Outcome, Stretch)>,
    stages_free_at: Vec<f64>,
    /// The time of the latest step without prompts.
    pace: f64,
}

impl<'a> Worker<'a> {
    pub fn new(replica: &'a Replica, workload: &'a Workload, may_cruise: bool) -> Self {
        let scheduler = replica.scheduler(workload.block_size, workload.has_shared_prefixes);
        Self {
            replica,
            workload,
            max_sequence_len: scheduler.limits().max_sequence_len(),
            scheduler,
            backlog: VecDeque::new(),
            times: StepTimes::default(),
            tables: replica.capacity(workload.block_size).windows.len(),
            may_cruise,
            cruise: None,
            in_flight: VecDeque::new(),
            pace: 0.0,
            stages_free_at: vec![0.0; replica.setup.steps_in_flight()],
        }
    }

    /// Returns whether it fits.
    pub fn add(&mut self, call: usize, max_tokens: usize, transfer: Transfer) -> bool {
        let fits = self.workload.calls[call].input as usize + max_tokens <= self.max_sequence_len;
        self.backlog.extend(fits.then_some((call, max_tokens, transfer)));
        fits
    }

    /// When [`finish`](Self::finish) is due.
    pub fn due(&self) -> Option<f64> {
        let step = self.in_flight.front().map(|(_, stretch)| stretch.end);
        self.cruise.as_ref().map(|cruise| cruise.end_of(cruise.steps)).or(step)
    }

    /// Of a request that is sent now.
    pub fn delay(&self, prompt_tokens: u32, now: f64) -> f64 {
        let pace = self.cruise.as_ref().map_or(self.pace, |cruise| cruise.seconds_of(cruise.steps_ended_by(now)));
        Replica::delay(&self.replica.constants, prompt_tokens.into(), self.due().map_or(0.0, |_| pace))
    }

    /// Of the rows that another worker has exported.
    pub fn transfer_seconds(&self, rows: &Bytes) -> f64 {
        let (setup, tokens) = (&self.replica.setup, rows.len() / self.tables * self.workload.block_size);
        tokens as f64 * self.replica.transfer_bytes / (setup.device.network_gb_s * 1e9 * setup.devices() as f64)
    }

    /// Follows every change to the scheduler, and starts what can start.
    pub fn wake(&mut self, now: f64) {
        while self.scheduler.load().waiting <= self.replica.setup.max_running
            && let Some((call, max_tokens, transfer)) = self.backlog.pop_front()
        {
            let request = Request { prompt: self.workload.tokens(call), max_tokens, transfer, ..Request::default() };
            self.scheduler.add(RequestId(call as u64), request).expect("it fits");
        }
        if let Some(cruise) = &mut self.cruise {
            // The step that is under way is the last.
            cruise.steps = cruise.steps_ended_by(now) + 1;
            return;
        }
        if self.may_cruise && self.in_flight.is_empty() {
            let steps = self.scheduler.steady_steps();
            if steps > 0 {
                self.cruise = Some(self.plan_cruise(now, steps));
                return;
            }
        }
        while self.in_flight.len() < self.stages_free_at.len()
            && let Some(step) = self.scheduler.schedule(&self.times)
        {
            self.submit(&step, now);
        }
    }

    /// flowrig reads a prefix that streams share only once.
    fn share_reads(&self, mut batch: Batch, more_tokens: f64) -> Batch {
        if self.replica.setup.engine == Engine::Flowrig {
            let held = (self.scheduler.load().held_blocks * self.workload.block_size) as f64;
            batch.attention[0].reads = batch.attention[0].reads.min(held + more_tokens);
        }
        batch
    }

    fn plan_cruise(&self, start: f64, steps: usize) -> Cruise {
        let (window, later) = (self.replica.cost.window, steps - 1);
        let (mut first, mut last) = (Batch::default(), Batch::default());
        for (_, len) in self.scheduler.streams() {
            (first, last) = (first + Batch::of_decode(len, window), last + Batch::of_decode(len + later, window));
        }
        let (first, last) = (self.share_reads(first, 0.0), self.share_reads(last, last.rows * later as f64));
        let (first_seconds, per_step) = (self.replica.seconds(&first), (later.max(1) as f64).recip());
        let growth_seconds = (self.replica.seconds(&last) - first_seconds) * per_step;
        Cruise { start, steps, first, growth: (last + first * -1.0) * per_step, first_seconds, growth_seconds }
    }

    fn submit(&mut self, step: &Step, now: f64) {
        let window = self.replica.cost.window;
        let batch = step.spans.iter().map(|span| Batch::of_span(span.positions(), span.queries.len(), window)).sum();
        let batch = self.share_reads(batch, 0.0);
        let seconds = self.replica.seconds(&batch);
        if batch.prefill_rows == 0.0 && batch.rows > 0.0 {
            self.pace = seconds;
        }
        let stage_seconds = seconds / self.stages_free_at.len() as f64;
        let end = self.stages_free_at.iter_mut().fold(now, |ready, free_at| {
            *free_at = ready.max(*free_at) + stage_seconds;
            *free_at
        });
        let mut picks = Vec::with_capacity(step.spans.len());
        for span in &step.spans {
            let token = || Ok(Token { id: DRAWN, logprobs: None });
            picks.extend(span.queries.iter().map(|query| Pick {
                request: span.request,
                position: query.position,
                token: token(),
            }));
        }
        let exports =
            step.exports.iter().map(|export| (export.request, vec![0; export.entries.len()].into())).collect();
        self.in_flight.push_back((Outcome { picks, exports }, Stretch { start: now, end, batch }));
    }

    /// Hands the scheduler the outcome of what was due.
    pub fn finish(&mut self) -> Option<Stretch> {
        if let Some(cruise) = self.cruise.take() {
            self.scheduler.skip(cruise.steps, DRAWN);
            self.pace = cruise.seconds_of(cruise.steps - 1);
            return Some(cruise.stretch());
        }
        let (outcome, stretch) = self.in_flight.pop_front()?;
        self.scheduler.apply(outcome);
        Some(stretch)
    }

    /// If a cruise is due: the end of its first step, and how many steps it has.
    pub fn cruised(&self) -> Option<(f64, usize)> {
        self.cruise.as_ref().map(|cruise| (cruise.end_of(1), cruise.steps))
    }
}
