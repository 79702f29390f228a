//! Summarises a workload for the search: its mean request, its rates, and a sample that is quick to simulate.

use std::collections::HashSet;

use flowrig_trace::{BLOCK_TOKENS, Call};

use crate::batch::Batch;
use crate::statistics::rank;
use crate::{Synthetic, Target, Workload};

/// The sample is the busiest twelfth of the workload, but has at least `LEAST_SAMPLE` requests.
const SAMPLE_PART: usize = 12;
const LEAST_SAMPLE: usize = 1500;
/// The sample also lasts about this many times as long as a request, so that the replicas fill up.
const SAMPLE_LIFETIMES: f64 = 4.0;
/// Sizing starts at this share of the size that is estimated for the mean rate, since that estimate is seldom too high.
const LEAST_SHARE: f64 = 0.7;
/// The sample is harder than the whole, so it may have this many times its share of the misses.
const SAMPLE_LENIENCE: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct RequestSize {
    pub input: usize,
    /// The tokens of the prompt that would be cached if nothing were ever evicted.
    cached: usize,
    pub output: usize,
}

/// The mean work of some requests, and the extremes that a replica must also cope with.
#[derive(Clone, Debug)]
pub(super) struct MeanRequest {
    pub requests: usize,
    pub prompt: Batch,
    /// The number of decode steps after the first token.
    pub steps: f64,
    pub decode: Batch,
    /// The prompt at the target's percentile, which must still get its first token in time.
    pub long_prompt: Batch,
    pub long_prompt_tokens: usize,
    pub longest: usize,
}

impl MeanRequest {
    /// Returns `None` if there are no requests.
    pub fn of(mut sizes: Vec<RequestSize>, window: usize, share: f64) -> Option<Self> {
        sizes.sort_unstable_by_key(|size| (size.input - size.cached, size.input));
        let long = *sizes.get(rank(share, sizes.len()))?;
        let count = sizes.len() as f64;
        let prompt = |size: &RequestSize| Batch::of_span(size.cached..size.input, 1, window);
        let steps = sizes.iter().map(|size| (size.output - 1) as f64).sum::<f64>();
        let decode =
            |size: &RequestSize| Batch::of_decode(size.input + size.output / 2, window) * (size.output - 1) as f64;
        Some(Self {
            requests: sizes.len(),
            prompt: sizes.iter().map(prompt).sum::<Batch>() * count.recip(),
            steps: steps / count,
            decode: sizes.iter().map(decode).sum::<Batch>() * steps.max(1.0).recip(),
            long_prompt: prompt(&long),
            long_prompt_tokens: long.input,
            longest: sizes.iter().map(|size| size.input + size.output).max()?,
        })
    }
}

pub(super) struct Traffic {
    pub sizes: Vec<RequestSize>,
    window: usize,
    share: f64,
    pub all: MeanRequest,
    /// The sample and the target for it. A short workload has none.
    pub sample: Option<(Workload, Target)>,
    /// Rates are in requests a second.
    pub mean_rate: f64,
    pub peak_rate: f64,
    /// No size is tried that is estimated to sustain less than this rate.
    pub least_rate: f64,
}

impl Traffic {
    pub fn new(workload: &Workload, window: usize, target: Target) -> Self {
        let mut seen = HashSet::new();
        let size = |call: &Call| {
            let known = call.blocks.iter().take_while(|&block| seen.contains(block)).count();
            seen.extend(call.blocks.iter().copied());
            let input = call.input as usize;
            RequestSize { input, cached: (known * BLOCK_TOKENS).min(input - 1), output: call.output as usize }
        };
        let sizes = Vec::from_iter(workload.calls.iter().map(size));
        let all = MeanRequest::of(sizes.clone(), window, target.share).expect("a workload is not empty");
        let mean_rate = sizes.len() as f64 / (workload.seconds() + target.ttft);
        let lifetime = target.lifetime(all.steps);
        let least_len = LEAST_SAMPLE.max((SAMPLE_LIFETIMES * lifetime * mean_rate) as usize);
        let (busiest, peak_rate) = busiest(&workload.calls, least_len, target.ttft);
        // A short run cannot show that a deployment keeps up, so there the estimate must.
        let is_short = |rate: &f64| (sizes.len() + 1) as f64 / rate < Synthetic::LIFETIMES * lifetime;
        let least_rate = workload.steady_rate.filter(is_short).unwrap_or(LEAST_SHARE * mean_rate);
        let peak_rate = peak_rate.max(mean_rate).max(least_rate);
        let share = (1.0 - SAMPLE_LENIENCE * (1.0 - target.share)).max(target.share / 2.0);
        let sample = (2 * busiest.len() <= sizes.len())
            .then(|| (Workload::new(busiest.to_vec(), None), Target { share, ..target }));
        Self { sizes, window, share: target.share, all, sample, mean_rate, peak_rate, least_rate }
    }

    pub fn mean_of(&self, sizes: Vec<RequestSize>) -> Option<MeanRequest> {
        MeanRequest::of(sizes, self.window, self.share)
    }
}

/// Returns the run of calls with the most work a second, and the rate at which average calls would bring as much.
fn busiest(calls: &[Call], least_len: usize, grace: f64) -> (&[Call], f64) {
    let len = (calls.len() / SAMPLE_PART).max(least_len).min(calls.len());
    let mean =
        |part: fn(&Call) -> u32| calls.iter().map(|call| f64::from(part(call))).sum::<f64>() / calls.len() as f64;
    let input = mean(|call| call.input);
    let output = mean(|call| call.output);
    let add = |sum: &mut f64, call: &Call| {
        *sum += (f64::from(call.input) / input + f64::from(call.output) / output) / 2.0;
        Some(*sum)
    };
    let before = Vec::from_iter(std::iter::once(0.0).chain(calls.iter().scan(0.0, add)));
    let rate = |start: usize| {
        (before[start + len] - before[start]) / (calls[start + len - 1].arrival - calls[start].arrival + grace)
    };
    let start = (0..=calls.len() - len).max_by(|&one, &other| rate(one).total_cmp(&rate(other))).unwrap_or(0);
    (&calls[start..start + len], rate(start))
}
