//! How far a device's results may be from the interpreter's, which follows from the formats that the device rounds to.
//!
//! A *unit* is the most that rounding changes an operand by, relative to the operand's size. The errors of a sum's
//! terms are independent, so the sum is typically off by less than a unit of its own typical size, however many terms
//! it has.

use std::f64::consts::SQRT_2;

use flowrig_program::{LinearId, Operation};
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_spec::Role;
use flowrig_weights::Weights;

use crate::Formats;

/// The root mean square of an operation's errors may be this many units of that of its results.
const TYPICAL_UNITS: f64 = 1.0;
/// One value may be off by this many units of the typical result and its own together.
pub(super) const WORST_UNITS: f64 = 6.0;

/// An eight-bit code is off by at most 1/254 of the largest value of its group, which is up to four times a typical
/// one.
const INT8_UNIT: f64 = 4.0 / 254.0;

fn float_unit(format: FloatFormat) -> f64 {
    match format {
        FloatFormat::Bf16 => 2f64.powi(-8),
        FloatFormat::F16 => 2f64.powi(-11),
        // This format keeps 24 bits, but the sums are in it too, and a kernel's `exp` and `tanh` are approximations.
        FloatFormat::F32 => 2f64.powi(-20),
    }
}

impl Formats {
    /// Returns the unit of an operation's results, on a device that rounds all `operands` of products to that format.
    pub(super) fn unit(&self, operation: &Operation, weights: &Weights, operands: FloatFormat) -> f64 {
        let operands = float_unit(operands);
        // The interpreter rounds the weights too, so what differs is that a device rounds the inputs to match them.
        // Both round them to FP8, but a value near the middle of two codes may go to the other.
        let linear = |id: LinearId| {
            let inputs = match weights.served_format(id, self.weights) {
                WeightFormat::Float(format) => float_unit(format),
                _ => INT8_UNIT,
            };
            // A gate multiplies two sums, whose relative errors add, and so does a square.
            let sums = if weights.program.linears[id].activation.is_inner() { 2.0 } else { 1.0 };
            // A pooler's layers stay in f32 in the interpreter, so a GPU alone rounds their weights. That adds an error
            // as large as that of the inputs, and a single score has too few values to average them out.
            let is_pooler = matches!(weights.program.linears[id].name.role, Role::Head(_));
            let roundings = if is_pooler && inputs < operands { SQRT_2 } else { 1.0 };
            sums * roundings * inputs.max(operands)
        };
        // The interpreter quantizes the cache too, but a value near the middle of two codes may go to the other.
        let cache = if let CacheFormat::Float(format) = self.cache { float_unit(format) } else { INT8_UNIT };
        // There are two products, and the softmax turns a score's absolute error into a relative one. That error grows
        // with the size of the scores, which is one under the usual scale, and more under Granite's.
        let attention = |score_scale: f32, head_size: usize| {
            let score_size = (f64::from(score_scale) * (head_size as f64).sqrt()).max(1.0);
            (1.0 + score_size) * cache.max(operands)
        };
        match operation {
            Operation::Embed(embed) => match weights.served_format(embed.table, self.weights) {
                // Devices keep the scales of groups in f16.
                WeightFormat::Int4 | WeightFormat::Groups(_) => 2.0 * float_unit(FloatFormat::F16),
                _ => operands,
            },
            Operation::Project(project) => linear(project.linear),
            Operation::ProjectHeads(project) => linear(project.linear),
            Operation::Experts(experts) => {
                let mixture = &weights.program.mixtures[experts.mixture];
                linear(mixture.gate_up) + linear(mixture.down)
            }
            Operation::Attend(attend) => {
                attention(attend.score_scale, attend.query_size(&weights.program.paged_caches[attend.cache]))
            }
            // There is no cache here, so only the device rounds the keys and values.
            Operation::SelfAttend(attend) => SQRT_2 * attention(attend.score_scale, attend.head_size),
            // The state gathers the errors of earlier rows, and the norm magnifies those of a head with small results.
            Operation::Scan(_) => 16.0 * float_unit(FloatFormat::F32),
            Operation::Normalise(_) | Operation::SumSquares(_) | Operation::Convolve(_) | Operation::Gate(_) => {
                float_unit(FloatFormat::F32)
            }
            Operation::Streams(_) | Operation::Map(_) | Operation::Pool(_) => float_unit(FloatFormat::F32),
            // This is the unit of its scores.
            Operation::Index(_) => cache.max(operands),
            Operation::Select { .. } | Operation::Exchange(_) => 0.0,
        }
    }
}

/// One value that an operation has computed on both sides.
pub(super) struct Value {
    pub step: usize,
    pub row: usize,
    pub column: usize,
    pub actual: f32,
    pub expected: f32,
    /// What the output held before, if the result is added to it, and else zero.
    pub addend: f32,
}

impl Value {
    fn result(&self) -> f64 {
        f64::from(self.expected) - f64::from(self.addend)
    }

    /// Leaves out what the addition to the output has rounded away.
    fn error(&self) -> f64 {
        let addition = float_unit(FloatFormat::F32) * f64::from(self.addend.abs());
        let error = f64::from((self.actual - self.expected).abs());
        if error.is_nan() { f64::INFINITY } else { (error - addition).max(0.0) }
    }
}

/// Judges all the values of one operation, and says what is wrong with them.
pub(super) fn judge(values: &[Value], unit: f64) -> Result<(), String> {
    let rms = |of: fn(&Value) -> f64| {
        (values.iter().map(|value| of(value).powi(2)).sum::<f64>() / values.len() as f64).sqrt()
    };
    let typical_result = rms(Value::result);
    let bound_of = |value: &Value| WORST_UNITS * unit * (typical_result + value.result().abs());
    let wrong =
        Vec::from_iter(values.iter().filter(|value| value.error() > bound_of(value) || bound_of(value).is_nan()));
    if let Some(first @ Value { step, row, column, actual, expected, .. }) = wrong.first() {
        let mut steps = Vec::from_iter(wrong.iter().map(|value| value.step));
        steps.dedup();
        return Err(format!(
            "step {step}, row {row}, column {column} has {actual}, not {expected} ± {:.1e}; {} of {} values are \
             wrong, in the steps {steps:?}",
            bound_of(first),
            wrong.len(),
            values.len()
        ));
    }
    let (typical_error, bound) = (rms(Value::error), TYPICAL_UNITS * unit * typical_result);
    if typical_error > bound {
        return Err(format!("the root mean square of its errors is {typical_error:.1e}, and may be {bound:.1e}"));
    }
    Ok(())
}
