//! A simulated replica is the real scheduler, with the cost model as its executor.
//!
//! *Steady* steps, which only give each decoding request (each *stream*) its next token, are skipped together. The time
//! of a simulation therefore grows with the number of requests, and not of tokens.

use std::collections::VecDeque;

use bytes::Bytes;
use flowrig_scheduler::{Outcome, Pick, Request, RequestId, Scheduler, Step, StepTimes, Token, Transfer};

use crate::batch::Batch;
use crate::{Engine, Replica, Workload};

const SAMPLED_TOKEN: u32 = 0;

/// One step, or several that follow each other without a pause, with their mean batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LoggedSteps {
    pub start: f64,
    pub end: f64,
    pub batch: Batch,
}

/// Decode steps that are skipped together. The contexts grow, so each takes `growth_seconds` longer than the one
/// before.
struct SteadySteps {
    start: f64,
    steps: usize,
    first: Batch,
    growth: Batch,
    first_seconds: f64,
    growth_seconds: f64,
}

impl SteadySteps {
    fn end_of(&self, steps: usize) -> f64 {
        self.start + steps as f64 * (self.first_seconds + self.growth_seconds * (steps as f64 - 1.0) / 2.0)
    }

    fn seconds_of(&self, step: usize) -> f64 {
        self.first_seconds + self.growth_seconds * step as f64
    }

    /// Returns how many of the steps have ended by `now`, not counting the last.
    fn steps_ended_by(&self, now: f64) -> usize {
        let mut steps = (((now - self.start) / self.first_seconds) as usize).min(self.steps - 1);
        while steps > 0 && self.end_of(steps) > now {
            steps -= 1;
        }
        steps
    }

    fn logged(&self) -> LoggedSteps {
        let batch = self.first + self.growth * ((self.steps as f64 - 1.0) / 2.0);
        LoggedSteps { start: self.start, end: self.end_of(self.steps), batch }
    }
}

pub(super) struct Worker<'a> {
    pub replica: &'a Replica,
    workload: &'a Workload,
    pub scheduler: Scheduler,
    max_sequence_len: usize,
    /// The end of a long queue waits here, as call, output length and transfer, since its prompts would fill the
    /// memory.
    backlog: VecDeque<(usize, usize, Transfer)>,
    /// The scheduler has no latency target here, so this stays empty.
    times: StepTimes,
    tables: usize,
    skips_steps: bool,
    steady: Option<SteadySteps>,
    in_flight: VecDeque<(Outcome, LoggedSteps)>,
    stages_free_at: Vec<f64>,
    /// The time of the latest step without prefill.
    decode_seconds: f64,
}

impl<'a> Worker<'a> {
    pub fn new(replica: &'a Replica, workload: &'a Workload, skips_steps: bool) -> Self {
        let scheduler = replica.scheduler(workload.block_size, workload.has_shared_prefixes);
        Self {
            replica,
            workload,
            max_sequence_len: scheduler.limits().max_sequence_len(),
            scheduler,
            backlog: VecDeque::new(),
            times: StepTimes::default(),
            tables: replica.capacity(workload.block_size).windows.len(),
            skips_steps,
            steady: None,
            in_flight: VecDeque::new(),
            decode_seconds: 0.0,
            stages_free_at: vec![0.0; replica.setup.steps_in_flight()],
        }
    }

    /// Queues a call, unless it could never fit. Returns whether it was queued.
    pub fn add(&mut self, call: usize, max_tokens: usize, transfer: Transfer) -> bool {
        let fits = self.workload.calls[call].input as usize + max_tokens <= self.max_sequence_len;
        self.backlog.extend(fits.then_some((call, max_tokens, transfer)));
        fits
    }

    /// Returns the time at which [`finish`](Self::finish) must be called.
    pub fn due(&self) -> Option<f64> {
        let step = self.in_flight.front().map(|(_, logged)| logged.end);
        self.steady.as_ref().map(|steady| steady.end_of(steady.steps)).or(step)
    }

    /// Returns how long a request that is sent now takes to reach the scheduler.
    pub fn delay(&self, prompt_tokens: u32, now: f64) -> f64 {
        let decode_seconds =
            self.steady.as_ref().map_or(self.decode_seconds, |steady| steady.seconds_of(steady.steps_ended_by(now)));
        Replica::delay(&self.replica.constants, prompt_tokens.into(), self.due().map_or(0.0, |_| decode_seconds))
    }

    /// Returns the time that exported KV takes on the network. It has a byte for each block, and a state counts as one.
    pub fn transfer_seconds(&self, kv: &Bytes) -> f64 {
        let setup = &self.replica.setup;
        let tokens = kv.len() / self.tables.max(1) * self.workload.block_size;
        tokens as f64 * self.replica.transfer_bytes / (setup.device.network_gb_s * 1e9 * setup.devices() as f64)
    }

    /// Starts whatever can start. It must be called after every change to the scheduler.
    pub fn wake(&mut self, now: f64) {
        while self.scheduler.load().waiting <= self.replica.setup.max_running
            && let Some((call, max_tokens, transfer)) = self.backlog.pop_front()
        {
            // All default `Arc`s of a slice share one reference count, which each step would make the threads fight over.
            let logprob_ids = Vec::new().into();
            let request =
                Request { prompt: self.workload.tokens(call), max_tokens, transfer, logprob_ids, ..Request::default() };
            self.scheduler.add(RequestId(call as u64), request).expect("it fits");
        }
        if let Some(steady) = &mut self.steady {
            // Something has changed, so the skipping ends with the step that is under way.
            steady.steps = steady.steps_ended_by(now) + 1;
            return;
        }
        if self.skips_steps && self.in_flight.is_empty() {
            let steps = self.scheduler.steady_steps();
            if steps > 0 {
                self.steady = Some(self.plan_steady_steps(now, steps));
                return;
            }
        }
        while self.in_flight.len() < self.stages_free_at.len()
            && let Some(step) = self.scheduler.schedule(&self.times)
        {
            self.submit(&step, now);
        }
    }

    /// Caps a batch's reads of the KV cache at the tokens that it holds, if the engine is flowrig, which reads a shared
    /// prefix only once.
    fn share_reads(&self, mut batch: Batch, more_tokens: f64) -> Batch {
        if self.replica.setup.engine == Engine::Flowrig {
            let held = (self.scheduler.load().held_blocks * self.workload.block_size) as f64;
            batch.attention[0].reads = batch.attention[0].reads.min(held + more_tokens);
        }
        batch
    }

    fn plan_steady_steps(&self, start: f64, steps: usize) -> SteadySteps {
        let window = self.replica.cost.window;
        let later = steps - 1;
        let mut first = Batch::default();
        let mut last = Batch::default();
        for (_, len) in self.scheduler.streams() {
            (first, last) = (first + Batch::of_decode(len, window), last + Batch::of_decode(len + later, window));
        }
        let first = self.share_reads(first, 0.0);
        let last = self.share_reads(last, last.rows * later as f64);
        let first_seconds = self.replica.seconds(&first);
        let per_step = (later.max(1) as f64).recip();
        let growth_seconds = (self.replica.seconds(&last) - first_seconds) * per_step;
        SteadySteps { start, steps, first, growth: (last + first * -1.0) * per_step, first_seconds, growth_seconds }
    }

    fn submit(&mut self, step: &Step, now: f64) {
        let window = self.replica.cost.window;
        let batch = step.spans.iter().map(|span| Batch::of_span(span.positions(), span.queries.len(), window)).sum();
        let batch = self.share_reads(batch, 0.0);
        let seconds = self.replica.seconds(&batch);
        if batch.prefill_rows == 0.0 && batch.rows > 0.0 {
            self.decode_seconds = seconds;
        }
        let stage_seconds = seconds / self.stages_free_at.len() as f64;
        let end = self.stages_free_at.iter_mut().fold(now, |ready, free_at| {
            *free_at = ready.max(*free_at) + stage_seconds;
            *free_at
        });
        let mut picks = Vec::with_capacity(step.spans.len());
        for span in &step.spans {
            let token = || Ok(Token { id: SAMPLED_TOKEN, logprobs: None });
            picks.extend(span.queries.iter().map(|query| Pick {
                request: span.request,
                position: query.position,
                token: token(),
            }));
        }
        let exports =
            step.exports.iter().map(|export| (export.request, vec![0; export.entries.len()].into())).collect();
        self.in_flight
            .push_back((Outcome { picks, exports, ..Outcome::default() }, LoggedSteps { start: now, end, batch }));
    }

    /// Hands the scheduler the outcome of what was due.
    pub fn finish(&mut self) -> Option<LoggedSteps> {
        if let Some(steady) = self.steady.take() {
            self.scheduler.skip(steady.steps, SAMPLED_TOKEN);
            self.decode_seconds = steady.seconds_of(steady.steps - 1);
            return Some(steady.logged());
        }
        let (outcome, logged) = self.in_flight.pop_front()?;
        self.scheduler.apply(outcome);
        Some(logged)
    }

    /// If steady steps are being skipped, returns the end of the first and their number.
    pub fn skipped_steps(&self) -> Option<(f64, usize)> {
        self.steady.as_ref().map(|steady| (steady.end_of(1), steady.steps))
    }
}
