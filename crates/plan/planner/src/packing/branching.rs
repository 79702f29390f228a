//! Chooses the variable on which a node of the branch and bound is split. A variable is a *count* of instances, or a
//! *route*: the number of slices of some traffic that go to one kind of instance (see [`super::linear_program`]).

use super::linear_program::{Bounds, LinearProgram};

/// One side of a split.
#[derive(Clone, Copy)]
pub struct Branch {
    pub variable: usize,
    pub bounds: Bounds,
}

/// Returns the side nearer to a relaxation's `values` and then the other, or `None` if nothing is left to decide.
///
/// Of the variables with fractional values, it splits the one whose unit costs most. That is a count while slices are
/// smaller than instances. Where one slice fills several instances it is a route, since a fraction of a slice would
/// then make up for any change of a count.
pub fn split(program: &LinearProgram, bounds: &[Bounds], values: &[f64]) -> Option<[Branch; 2]> {
    let urgency = |variable: usize| {
        let fraction = values[variable] - values[variable] as i64 as f64;
        let is_whole = !(1e-7..1.0 - 1e-7).contains(&fraction);
        match variable.checked_sub(program.count(0)) {
            None if !is_whole => Some(program.price(variable)),
            Some(kind) if !is_whole => Some(program.cost(kind)),
            // If all look whole, some load is too small for the relaxation to see. It may hide just above a count.
            Some(_) => (values[variable] == 0.0 || (fraction > 0.0 && fraction < 0.5)).then_some(-1.0),
            None => Some(-2.0),
        }
    };
    let open = (0..program.slack(0)).filter(|&variable| bounds[variable].low < bounds[variable].high);
    let urgencies = open.filter_map(|variable| Some((variable, urgency(variable)?)));
    let (variable, _) = urgencies.max_by(|a, b| a.1.total_cmp(&b.1))?;
    let Bounds { low, high } = bounds[variable];
    let below = values[variable].floor().min(high - 1.0);
    let down = Branch { variable, bounds: Bounds { low, high: below } };
    let up = Branch { variable, bounds: Bounds { low: below + 1.0, high } };
    Some(if values[variable] - below < 0.5 { [down, up] } else { [up, down] })
}
