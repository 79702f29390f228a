//! A workload's *limit* is its roofline: the least time that it can take on some hardware, from the arithmetic and the
//! bytes of the model's program.

use std::collections::BTreeMap;

use flowrig_device::backend::{Hardware, Meter};
use flowrig_device::phase_of_role;
use flowrig_profile::Phase;
use flowrig_program::{AttentionCost, Cost, LinearCost};
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_spec::Role;
use flowrig_weights::Weights;

use super::workloads::Workload;

/// A limit uses the mean of this many measurements of the hardware's peak rates: one before the workload, and one
/// after.
const MEASUREMENTS: usize = 2;

/// What one token costs in one linear layer, or in the experts that it chooses.
struct Product {
    phase: Phase,
    operations: f64,
    bytes: f64,
    format: WeightFormat,
    /// The weights that count among the active parameters of the model, which those of an embedding table do too.
    parameters: f64,
}

pub struct Costs {
    products: Vec<Product>,
    attention: Vec<AttentionCost>,
    /// Attention multiplies at the rate of weights in this format.
    attention_format: WeightFormat,
    /// A token takes so many operations in `f32` in all recurrent sublayers.
    recurrent_operations: f64,
}

pub struct Limit {
    /// This is "arithmetic" or "memory".
    pub bound_by: &'static str,
    pub seconds: BTreeMap<Phase, f64>,
}

impl Limit {
    pub fn total(&self) -> f64 {
        self.seconds.values().sum()
    }
}

impl Costs {
    pub fn new(hardware: &dyn Hardware, weights: &Weights, wanted: Option<WeightFormat>, cache: CacheFormat) -> Self {
        let cost = weights.program.cost();
        let product = |&LinearCost { linear, role, weights: count, met, .. }: &LinearCost| Product {
            phase: phase_of_role(role),
            operations: 2.0 * count * met as f64,
            bytes: (met * weights.linear(linear).bytes(wanted)) as f64,
            format: match weights.served_format(linear, wanted) {
                WeightFormat::Groups(_) => hardware.layer_format(weights.linear(linear), wanted),
                format => format,
            },
            parameters: count * met.max(1) as f64,
        };
        // Routers are too small to count.
        let products = cost.linears.iter().filter(|linear| linear.role != Role::Router).map(product).collect();
        let float = if let CacheFormat::Float(format) = cache { format } else { FloatFormat::Bf16 };
        let Cost { attention, recurrent_operations, .. } = cost;
        Self { products, attention, attention_format: WeightFormat::Float(float), recurrent_operations }
    }

    /// Returns NanoFlow's bound on the total tokens per second: the peak operations over twice the active parameters.
    pub fn nanoflow_bound(&self, meter: &dyn Meter) -> f64 {
        let seconds = |own: &Product| 2.0 * own.parameters / meter.arithmetic_rate(own.format, MEASUREMENTS);
        self.products.iter().map(seconds).sum::<f64>().recip()
    }

    /// Returns the longer of two times: that for the arithmetic, with a shared prefix counted once, and that for
    /// reading the weights once for each token that all the clients get.
    pub fn limit(&self, workload: &Workload, meter: &dyn Meter) -> Limit {
        let shared = workload.shared_prefix;
        let own = workload.lengths().map(|(prompt, output)| shared..prompt + output);
        let spans = Vec::from_iter(own.chain(std::iter::once(0..shared)));
        let tokens = spans.iter().map(|span| span.len()).sum::<usize>() as f64;
        let outputs = workload.lengths().map(|(_, output)| output).sum::<usize>() as f64;
        let decode_steps = outputs / workload.clients as f64;
        let rate = |format| meter.arithmetic_rate(format, MEASUREMENTS);

        let mut arithmetic = Limit { bound_by: "arithmetic", seconds: BTreeMap::new() };
        let mut memory = Limit { bound_by: "memory", seconds: BTreeMap::new() };
        for &Product { phase, operations, bytes, format, .. } in &self.products {
            let rows = if phase == Phase::Logits { outputs } else { tokens };
            *arithmetic.seconds.entry(phase).or_default() += operations * rows / rate(format);
            *memory.seconds.entry(phase).or_default() += bytes * decode_steps / meter.read_rate(MEASUREMENTS);
        }
        let operations = |layer: &AttentionCost| {
            let window = layer.limit();
            let pairs = spans.iter().map(|span| pairs_before(span.end, window) - pairs_before(span.start, window));
            layer.pair_operations * pairs.sum::<f64>()
        };
        let attention = self.attention.iter().map(operations).sum::<f64>() / rate(self.attention_format);
        let recurrence = self.recurrent_operations * tokens / rate(WeightFormat::Float(FloatFormat::F32));
        arithmetic.seconds.insert(Phase::Attention, attention + recurrence);
        if memory.total() > arithmetic.total() { memory } else { arithmetic }
    }
}

/// Returns the number of pairs of a query and a key that it sees, among the first `len` positions.
fn pairs_before(len: usize, window: Option<usize>) -> f64 {
    let beyond = len.saturating_sub(window.unwrap_or(usize::MAX));
    ((len as f64).powi(2) - (beyond as f64).powi(2)) / 2.0
}
