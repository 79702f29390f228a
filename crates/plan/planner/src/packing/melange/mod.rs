//! Reads problems and writes answers in the format of the Mélange paper's solver.
//!
//! Shares are used as they are, as that solver does: if they sum to 0.5, half of `total_request_rate` is served. A
//! bucket with a share of 0 needs nobody, and a GPU with a throughput of 0 cannot serve that bucket. Unknown keys are
//! ignored. The limits are 64 GPUs, 1024 buckets, a `slice_factor` of 1024, a `cost` of 10^6, and 10^9 instances for
//! one bucket.

mod field;
mod input;

use serde_json::{Map, Value};

use crate::packing::THOROUGH;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not valid JSON")]
    Json(#[from] serde_json::Error),
    #[error("it must hold a JSON object with `gpu_info`, `workload_distribution` and `total_request_rate`")]
    NotAnObject,
    #[error("`{field}` is missing; add it")]
    Missing { field: String },
    #[error("`{field}` is {value}, but must be {expected}")]
    Invalid { field: String, value: String, expected: String },
    #[error("`gpu_info` has a GPU named `cost`, which is the answer's key for the total; rename it")]
    GpuNamedCost,
    #[error("`{field}` has requests, but every GPU's `tputs` is 0 there; add a GPU that serves them, or make it 0")]
    Unserved { field: String },
    #[error("`{field}` would need over a billion instances of any GPU; lower `total_request_rate`, or raise `tputs`")]
    Overloaded { field: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// Every GPU is listed, in the file's order.
    pub counts: Vec<(String, u64)>,
    pub cost: f64,
    /// No answer is cheaper than this. It equals `cost` if optimality was proved.
    pub lower_bound: f64,
}

impl Answer {
    /// Returns the flat object that the paper's solver prints: each GPU's count, and then `cost`.
    pub fn to_json(&self) -> Value {
        let mut object: Map<_, _> = self.counts.iter().map(|(name, count)| (name.clone(), (*count).into())).collect();
        object.insert("cost".into(), rounded(self.cost).into());
        object.into()
    }
}

/// Solves the input object in `text`, which may be wrapped in `"input"`.
pub fn answer(text: &str) -> Result<Answer, Error> {
    let (names, problem) = input::read(&serde_json::from_str(text)?)?;
    let solution = problem.solve(THOROUGH).expect("every bucket is served, and no supply can run out");
    Ok(Answer {
        counts: names.into_iter().zip(solution.counts).collect(),
        cost: rounded(solution.cost),
        lower_bound: rounded(solution.lower_bound),
    })
}

/// Keeps 14 digits, so that 3 × 0.7 is 2.1.
fn rounded(cost: f64) -> f64 {
    format!("{cost:.13e}").parse().unwrap_or(cost)
}
