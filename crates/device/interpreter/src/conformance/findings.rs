//! What the conformance check collects about an operation over all its steps.

use super::tolerance::{Value, WORST_UNITS, judge};
use crate::selection::{self, Score};

/// What one of the program's device operations has done so far.
#[derive(Default)]
pub(super) struct Findings {
    pub values: Vec<Value>,
    /// This describes its first write outside its rows.
    pub stray_write: Option<String>,
    /// An indexer has these in place of values.
    pub choices: Vec<Choice>,
}

/// One row of the device's selection, with the interpreter's scores.
pub(super) struct Choice {
    pub step: usize,
    pub row: usize,
    pub groups: Vec<f32>,
    pub scores: Vec<Score>,
}

impl Findings {
    pub fn judge(&self, unit: f64) -> Result<(), String> {
        for Choice { step, row, groups, scores } in &self.choices {
            selection::judge(groups, scores, (WORST_UNITS * unit) as f32)
                .map_err(|problem| format!("in step {step}, row {row}, {problem}"))?;
        }
        judge(&self.values, unit)
    }
}
