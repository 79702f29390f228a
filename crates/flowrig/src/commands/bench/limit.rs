//! The least time that a workload can take on this machine.

use std::collections::BTreeMap;

use flowrig_cpu::Peaks;
use flowrig_model::{LinearWeights, Weights};
use flowrig_profile::Phase;
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_spec::AttentionSpec;

use super::workloads::Workload;

/// Without an instruction for int8 products, the best that a CPU does is about this many times its f32 rate.
const INT8_STAND_IN: f64 = 2.0;

/// What a token takes of one linear layer.
struct Product {
    phase: Phase,
    weights: f64,
    bytes: f64,
    format: WeightFormat,
}

pub struct Costs {
    products: Vec<Product>,
    attention: Vec<AttentionSpec>,
    cache: CacheFormat,
}

pub struct Limit {
    pub bound_by: &'static str,
    pub seconds: BTreeMap<Phase, f64>,
}

impl Limit {
    pub fn total(&self) -> f64 {
        self.seconds.values().sum()
    }
}

impl Costs {
    pub fn new(weights: &Weights, format: Option<WeightFormat>, cache: CacheFormat) -> Self {
        let product = |phase, linear: &LinearWeights, count: usize| Product {
            phase,
            weights: (count * linear.weight_count()) as f64,
            bytes: (count * linear.bytes(format)) as f64,
            format: linear.format(format),
        };
        let mut products = vec![product(Phase::Logits, &weights.output, 1)];
        for (layer, spec) in weights.layers.iter().zip(&weights.spec.layers) {
            let (expert, chosen) =
                (&layer.feed_forwards[0], spec.feed_forward.routing.map_or(1, |routing| routing.chosen));
            products.extend([
                product(Phase::Qkv, &layer.qkv, 1),
                product(Phase::AttentionOutput, &layer.attention_output, 1),
                product(Phase::FeedForward, &expert.gate_up, chosen),
                product(Phase::FeedForward, &expert.down, chosen),
            ]);
        }
        Self { products, attention: weights.spec.layers.iter().map(|layer| layer.attention.clone()).collect(), cache }
    }

    /// The longer of the time for the arithmetic, with a shared prefix counted once, and that for reading the weights
    /// once for each round of the clients.
    pub fn limit(&self, workload: &Workload, read_bytes: f64, rate: impl Fn(WeightFormat) -> f64) -> Limit {
        let shared = workload.shared_prefix;
        let own = workload.lengths().map(|(prompt, output)| shared..prompt + output);
        let spans = Vec::from_iter(own.chain(std::iter::once(0..shared)));
        let tokens = spans.iter().map(|span| span.len()).sum::<usize>() as f64;
        let outputs = workload.lengths().map(|(_, output)| output).sum::<usize>() as f64;

        let mut arithmetic = Limit { bound_by: "arithmetic", seconds: BTreeMap::new() };
        let mut memory = Limit { bound_by: "memory", seconds: BTreeMap::new() };
        for &Product { phase, weights, bytes, format } in &self.products {
            let rows = if phase == Phase::Logits { outputs } else { tokens };
            *arithmetic.seconds.entry(phase).or_default() += 2.0 * weights * rows / rate(format);
            *memory.seconds.entry(phase).or_default() += bytes * outputs / workload.clients as f64 / read_bytes;
        }
        let operations = |layer: &AttentionSpec| {
            let pairs = spans.iter().map(|span| pairs_before(span.end, layer) - pairs_before(span.start, layer));
            4.0 * layer.query_size() as f64 * pairs.sum::<f64>()
        };
        let format = if let CacheFormat::Float(format) = self.cache { format } else { FloatFormat::Bf16 };
        let attention = self.attention.iter().map(operations).sum::<f64>() / rate(WeightFormat::Float(format));
        arithmetic.seconds.insert(Phase::Attention, attention);
        if memory.total() > arithmetic.total() { memory } else { arithmetic }
    }
}

/// Of a query and a key that it sees, among the first `len` positions.
fn pairs_before(len: usize, layer: &AttentionSpec) -> f64 {
    let beyond = len.saturating_sub(layer.window.unwrap_or(usize::MAX));
    ((len as f64).powi(2) - (beyond as f64).powi(2)) / 2.0
}

pub fn rate(peaks: &Peaks, format: WeightFormat) -> f64 {
    match format {
        WeightFormat::Float(FloatFormat::F16 | FloatFormat::F32) => peaks.f32_operations,
        WeightFormat::Float(FloatFormat::Bf16) | WeightFormat::Mxfp4 => {
            peaks.bf16_operations.unwrap_or(peaks.f32_operations)
        }
        WeightFormat::Int8 | WeightFormat::Int4 | WeightFormat::Groups(_) => {
            peaks.int8_operations.unwrap_or(INT8_STAND_IN * peaks.f32_operations)
        }
    }
}
