//! The standard workloads. Prompts are random token ids and requests set `ignore_eos`, so all servers do the same work.

use std::ops::{Range, RangeInclusive};

use rand::prelude::*;

use crate::cli::WorkloadName;

pub struct Workload {
    pub name: &'static str,
    pub requests: usize,
    pub clients: usize,
    pub shared_prefix: usize,
    prompt: RangeInclusive<usize>,
    output: RangeInclusive<usize>,
}

pub struct Call {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
}

impl Workload {
    pub fn new(name: WorkloadName, count: Option<usize>) -> Self {
        let (name, requests, clients, shared_prefix, prompt, output) = match name {
            WorkloadName::Batch => ("batch", 64, 32, 0, 128..=384, 64..=192),
            WorkloadName::Prefix => ("prefix", 32, 32, 2048, 16..=48, 64..=64),
            WorkloadName::Long => ("long", 2, 2, 0, 4096..=4096, 32..=32),
            WorkloadName::Single => ("single", 2, 1, 0, 32..=32, 192..=192),
        };
        let requests = count.unwrap_or(requests);
        Self { name, requests, clients: requests.min(clients), shared_prefix, prompt, output }
    }

    /// Returns the context that the workload needs.
    pub fn longest(&self) -> usize {
        self.shared_prefix + self.prompt.end() + self.output.end()
    }

    /// Returns the lengths of each request's prompt, with the shared prefix, and of its output. Irrational strides
    /// spread them evenly over their ranges.
    pub fn lengths(&self) -> impl Iterator<Item = (usize, usize)> {
        let spread = |range: &RangeInclusive<usize>, index: usize, stride: f64| {
            range.start() + ((0.5 + index as f64 * stride).fract() * range.clone().count() as f64) as usize
        };
        (0..self.requests).map(move |index| {
            let prompt = self.shared_prefix + spread(&self.prompt, index, 3f64.sqrt());
            (prompt, spread(&self.output, index, 2f64.sqrt()))
        })
    }

    pub fn calls(&self, ids: Range<u32>, random: &mut StdRng) -> impl Iterator<Item = Call> {
        let mut token = move || random.random_range(ids.clone());
        let prefix = Vec::from_iter(std::iter::repeat_with(&mut token).take(self.shared_prefix));
        self.lengths().map(move |(len, max_tokens)| {
            let prompt = prefix.iter().copied().chain(std::iter::repeat_with(&mut token)).take(len).collect();
            Call { prompt, max_tokens }
        })
    }
}
