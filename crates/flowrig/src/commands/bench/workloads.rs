//! The standard workloads. Prompts are random token ids and requests set `ignore_eos`, so all servers do the same work.

use std::ops::{Range, RangeInclusive};

use rand::prelude::*;

use crate::cli::{BenchOptions, WorkloadChoice, WorkloadName};

/// The prompts of a warm-up have about this many tokens together, which fills a GPU's largest steps.
const WARM_UP_TOKENS: usize = 4096;
/// Its replies have up to this many tokens, so that the steps shrink through several sizes.
const WARM_UP_STEPS: usize = 8;

pub struct Workload {
    pub name: String,
    pub requests: usize,
    pub clients: usize,
    pub shared_prefix: usize,
    prompt: RangeInclusive<usize>,
    output: RangeInclusive<usize>,
}

#[derive(Clone)]
pub struct Call {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
}

impl Workload {
    /// `clients` and `requests` replace the workload's own numbers.
    pub fn new(name: WorkloadName, clients: Option<usize>, requests: Option<usize>) -> Self {
        let (name, requests_each, own_clients, shared_prefix, prompt, output) = match name {
            WorkloadName::Batch => ("batch", 2, 32, 0, 128..=384, 64..=192),
            WorkloadName::Prefix => ("prefix", 1, 32, 2048, 16..=48, 64..=64),
            WorkloadName::Long => ("long", 1, 2, 0, 4096..=4096, 32..=32),
            WorkloadName::Single => ("single", 2, 1, 0, 32..=32, 192..=192),
            WorkloadName::Saturate => ("saturate", 4, 1024, 0, 128..=384, 64..=192),
        };
        let name = clients.map_or(name.into(), |clients| format!("{name}:{clients}"));
        let clients = clients.unwrap_or(own_clients);
        let requests = requests.unwrap_or(requests_each * clients);
        Self { name, requests, clients: requests.min(clients), shared_prefix, prompt, output }
    }

    pub fn all(options: &BenchOptions) -> impl Iterator<Item = Self> {
        options.workload.iter().map(|&WorkloadChoice { name, clients }| {
            let own = Self::new(name, clients, options.requests);
            let prompt = options.input_len.map_or(own.prompt, |len| len..=len);
            let output = options.output_len.map_or(own.output, |len| len..=len);
            Self { prompt, output, ..own }
        })
    }

    /// Returns a short workload with the same clients. It opens their connections, and lets a GPU meet the kernels that
    /// it makes on first use.
    pub fn warm_up(&self) -> Self {
        let len = WARM_UP_TOKENS.div_ceil(self.clients).min(self.shared_prefix + self.prompt.end());
        let name = self.name.clone();
        Self { name, requests: self.clients, shared_prefix: 0, prompt: len..=len, output: 1..=WARM_UP_STEPS, ..*self }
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

/// Returns calls that take `clients` clients straight into the steady state of a run of `earlier` calls. The last
/// prompts of that run are still in the prefix cache, and their replies are cut so that they end one after the other.
pub fn resume(earlier: &[Call], clients: usize) -> impl Iterator<Item = Call> {
    let cut = move |(index, call): (usize, &Call)| Call {
        prompt: call.prompt.clone(),
        max_tokens: (call.max_tokens * (index + 1)).div_ceil(clients),
    };
    earlier.iter().rev().take(clients).enumerate().map(cut)
}
