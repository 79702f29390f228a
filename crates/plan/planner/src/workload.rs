//! The requests of a simulation, each of which is a [`Call`], and when they are sent.

use std::sync::OnceLock;

use flowrig_router::routing::{Prompt, PromptHasher};
use flowrig_trace::{BLOCK_TOKENS, Call};
use rand::prelude::*;
use serde::Serialize;

use crate::replica::LEAST_BLOCK_TOKENS;

/// The simulated KV block size is chosen to give the mean prompt about this many blocks. Larger blocks are quicker to
/// simulate, and this many waste about 1% of the cache.
const BLOCKS_PER_PROMPT: usize = 32;
const MINUTE: f64 = 60.0;

pub struct Workload {
    /// There is at least one call, and they are in order of arrival.
    pub calls: Vec<Call>,
    /// With clients, each sends its next call when its last has ended, and the calls' arrival times are ignored.
    pub clients: Option<usize>,
    /// If the calls are a sample of traffic that goes on, this is its rate in requests a second.
    pub(crate) steady_rate: Option<f64>,
    pub(crate) has_shared_prefixes: bool,
    pub(crate) block_size: usize,
    /// The number of calls with more than one token of output, and so with a time for each further token.
    pub(crate) streams: usize,
    prompts: OnceLock<Vec<Prompt>>,
}

/// The figures by which a report says what traffic it is for. Rates are in requests a second, and lengths in tokens.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TrafficSummary {
    pub requests: usize,
    /// The time from the first arrival to the last.
    pub seconds: f64,
    /// Whether the requests are a sample of traffic that goes on at this rate.
    pub is_steady: bool,
    /// There is no rate if all requests arrive at once.
    pub rate: Option<f64>,
    /// Only a trace of more than two minutes has this.
    pub busiest_minute_rate: Option<f64>,
    pub mean_input: f64,
    pub mean_output: f64,
}

/// Describes made-up requests of similar lengths.
#[derive(Clone, Copy, Debug)]
pub struct Synthetic {
    pub requests: usize,
    pub input: u32,
    pub output: u32,
    /// How far a reply's length may be from `output`, relative to it. Equal ones would keep clients in lockstep.
    pub output_spread: f64,
    /// The mean number of requests a second, which arrive as a Poisson process.
    pub rate: Option<f64>,
    pub clients: Option<usize>,
    pub seed: u64,
}

impl Synthetic {
    pub const DEFAULT_SPREAD: f64 = 0.1;
    pub const REQUESTS_PER_CLIENT: usize = 10;
    /// A run must last this many times as long as a request to show that a deployment falls behind.
    pub const LIFETIMES: f64 = 10.0;

    /// Generates the requests. The mean reply has exactly `output` tokens, and no request has more than `max_len`.
    pub fn workload(&self, max_len: usize) -> Workload {
        let room = max_len.saturating_sub(self.input as usize + self.output as usize) as f64;
        let reach = (self.output_spread * f64::from(self.output)).min(room).min(f64::from(self.output - 1)) as i32;
        let mut random = StdRng::seed_from_u64(self.seed);
        let mut arrival = 0.0;
        let mut offset = 0;
        let call = |index: usize| {
            offset = match index % 2 {
                1 => -offset,
                _ if index + 1 == self.requests => 0,
                _ => random.random_range(-reach..=reach),
            };
            let output = self.output.saturating_add_signed(offset);
            let call = Call { arrival, input: self.input, output, blocks: Vec::new() };
            arrival += self.rate.map_or(0.0, |rate| -(1.0 - random.random::<f64>()).ln() / rate);
            call
        };
        let steady_rate = self.rate.filter(|_| self.clients.is_none());
        Workload { steady_rate, ..Workload::new((0..self.requests).map(call).collect(), self.clients) }
    }
}

impl Workload {
    pub fn new(calls: Vec<Call>, clients: Option<usize>) -> Self {
        let mean_input = calls.iter().map(|call| call.input as usize).sum::<usize>() / calls.len();
        Self {
            has_shared_prefixes: calls.iter().any(|call| !call.blocks.is_empty()),
            block_size: 1 << (mean_input / BLOCKS_PER_PROMPT).clamp(LEAST_BLOCK_TOKENS, BLOCK_TOKENS).ilog2(),
            streams: calls.iter().filter(|call| call.output > 1).count(),
            calls,
            clients,
            steady_rate: None,
            prompts: OnceLock::new(),
        }
    }

    /// Returns the time from the first arrival to the last.
    pub fn seconds(&self) -> f64 {
        self.calls[self.calls.len() - 1].arrival - self.calls[0].arrival
    }

    pub fn summary(&self) -> TrafficSummary {
        let calls = &self.calls;
        let seconds = self.seconds();
        let count = calls.len() as f64;
        let is_steady = self.steady_rate.is_some();
        let mean = |part: fn(&Call) -> u32| calls.iter().map(|call| f64::from(part(call))).sum::<f64>() / count;
        let in_minute_from =
            |first: usize| calls[first..].partition_point(|call| call.arrival < calls[first].arrival + MINUTE);
        let busiest = (0..calls.len()).map(in_minute_from).max().filter(|_| !is_steady && seconds > 2.0 * MINUTE);
        TrafficSummary {
            requests: calls.len(),
            seconds,
            is_steady,
            rate: self.steady_rate.or((seconds > 0.0).then(|| count / seconds)),
            busiest_minute_rate: busiest.map(|requests| requests as f64 / MINUTE),
            mean_input: mean(|call| call.input),
            mean_output: mean(|call| call.output),
        }
    }

    /// Makes up a call's prompt. Two calls have the same tokens where the trace gives them the same blocks.
    pub(crate) fn tokens(&self, index: usize) -> Vec<u32> {
        let Call { input, blocks, .. } = &self.calls[index];
        let mut tokens = vec![0; *input as usize];
        if self.has_shared_prefixes {
            for (place, block) in tokens.chunks_mut(BLOCK_TOKENS).enumerate() {
                let mark = blocks.get(place).map_or([index as u32, 0, 1], |&id| [id as u32, (id >> 32) as u32, 0]);
                block.iter_mut().zip(mark).for_each(|(token, part)| *token = part);
            }
        }
        tokens
    }

    /// Returns a call's prompt as the router hashes it.
    pub(crate) fn prompt(&self, index: usize) -> &Prompt {
        let prompt = |(index, call): (usize, &Call)| {
            if call.blocks.is_empty() {
                return Prompt::unique(index as u64, call.input as usize);
            }
            let mut hasher = PromptHasher::new("");
            hasher.push_tokens(self.tokens(index).into_iter());
            hasher.finish()
        };
        &self.prompts.get_or_init(|| self.calls.iter().enumerate().map(prompt).collect())[index]
    }
}
