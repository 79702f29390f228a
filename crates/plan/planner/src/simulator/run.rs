//! The record of a simulation: each request's times, each group's load, and whether the target was missed.

use super::LoggedSteps;
use crate::Workload;
use crate::statistics::{Histogram, rank};

/// The limits on latencies in seconds. Each must hold for `share` of the requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub ttft: f64,
    pub tpot: f64,
    pub share: f64,
}

impl Target {
    /// Returns how long a request may take in all.
    pub fn lifetime(&self, output_tokens: f64) -> f64 {
        self.ttft + output_tokens * self.tpot
    }

    fn allowed_misses(&self, requests: usize) -> usize {
        requests - 1 - rank(self.share, requests)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    FirstToken,
    PerToken,
    /// A request does not fit.
    Refusal,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub sent: f64,
    /// The time at which the request reached a scheduler.
    pub received: f64,
    /// The time of the first token, or `None` if the request was refused.
    pub first: Option<f64>,
    pub last: f64,
}

impl Timing {
    pub fn ttft(&self) -> Option<f64> {
        Some(self.first? - self.sent)
    }

    /// Returns the mean time for each token after the first, or `None` for a reply of one token.
    pub fn tpot(&self, output: u32) -> Option<f64> {
        self.first.filter(|_| output > 1).map(|first| (self.last - first) / f64::from(output - 1))
    }
}

/// The load of one group of replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// The time that the group's replicas have spent on steps, summed over them.
    pub busy_seconds: f64,
    pub requests: usize,
    pub input_tokens: usize,
    pub output_tokens: usize,
    pub peak_running: usize,
    /// The number of times that a request has missed the run's target here.
    pub misses: usize,
}

impl Usage {
    pub(super) fn count(&mut self, input: u32, output: u32) {
        self.requests += 1;
        self.input_tokens += input as usize;
        self.output_tokens += output as usize;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Run {
    /// There is one entry for each call that was sent.
    pub timings: Vec<Timing>,
    /// There is one entry for each of the deployment's groups.
    pub usage: Vec<Usage>,
    pub cached_tokens: usize,
    pub preemptions: u64,
    /// The reason why the run has ended early, if it has.
    pub miss: Option<Miss>,
    pub(crate) gaps: Histogram,
    pub(crate) steps: Vec<LoggedSteps>,
    target: Option<Target>,
    /// How many more requests may miss the TTFT target, and how many the TPOT target, before the run ends as a miss.
    late_starts_left: usize,
    slow_replies_left: usize,
}

impl Run {
    pub(super) fn new(groups: usize, target: Option<Target>, workload: &Workload) -> Self {
        let [late_starts_left, slow_replies_left] = [workload.calls.len(), workload.streams]
            .map(|count| target.map_or(0, |target| target.allowed_misses(count.max(1))));
        Self { usage: vec![Usage::default(); groups], target, late_starts_left, slow_replies_left, ..Self::default() }
    }

    fn note_miss(&mut self, miss: Miss, group: usize) {
        self.usage[group].misses += 1;
        let left = if miss == Miss::FirstToken { &mut self.late_starts_left } else { &mut self.slow_replies_left };
        match left.checked_sub(1) {
            Some(fewer) => *left = fewer,
            None => self.miss = Some(miss),
        }
    }

    /// Returns the time from the first request to the last token.
    pub fn seconds(&self) -> f64 {
        self.timings.iter().map(|timing| timing.last).fold(0.0, f64::max)
    }

    /// Records a call's first token, and returns how long the call has waited for it.
    pub(super) fn note_first_token(&mut self, call: usize, group: usize, now: f64) -> f64 {
        let timing = &mut self.timings[call];
        timing.first = Some(now);
        timing.last = now;
        let wait = now - timing.sent;
        if self.target.is_some_and(|target| wait > target.ttft) {
            self.note_miss(Miss::FirstToken, group);
        }
        wait
    }

    pub(super) fn note_token(&mut self, call: usize, now: f64) {
        self.gaps.add(now - std::mem::replace(&mut self.timings[call].last, now), 1);
    }

    /// Records that each of the calls got `steps` tokens, at even intervals from `first` to `last`.
    pub(super) fn note_tokens(&mut self, calls: impl Iterator<Item = usize>, first: f64, last: f64, steps: usize) {
        let mut count = 0;
        for call in calls {
            self.note_token(call, first);
            (self.timings[call].last, count) = (last, count + 1);
        }
        if steps > 1 {
            self.gaps.add((last - first) / (steps - 1) as f64, count * (steps - 1));
        }
    }

    pub(super) fn note_end(&mut self, call: usize, group: usize, workload: &Workload) {
        self.usage[group].count(workload.calls[call].input, workload.calls[call].output);
        let tpot = self.timings[call].tpot(workload.calls[call].output);
        if self.target.zip(tpot).is_some_and(|(target, tpot)| tpot > target.tpot) {
            self.note_miss(Miss::PerToken, group);
        }
    }
}
