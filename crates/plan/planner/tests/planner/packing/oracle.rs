//! Works out what a right solution is, without the solver.

use flowrig_planner::packing::{Problem, Solution};

/// Returns the instances that `slices[bucket][kind]` need, if the kinds can serve them and the supplies suffice.
fn counts(problem: &Problem, slices: &[Vec<u32>]) -> Option<Vec<u64>> {
    let mut left = problem.supplies.clone();
    let counts = problem.kinds.iter().enumerate().map(|(index, kind)| {
        let mut load = None;
        for (slices, whole) in slices.iter().zip(&kind.loads).filter(|(slices, _)| slices[index] > 0) {
            *load.get_or_insert(0.0) += (*whole)? * f64::from(slices[index]) / f64::from(problem.slices);
        }
        let count = load.map_or(0, |load: f64| ((load * (1.0 - 1e-11)).ceil() as u64).max(1));
        if let Some((supply, units)) = kind.takes {
            left[supply] = left[supply].checked_sub(count.checked_mul(units)?)?;
        }
        Some(count)
    });
    counts.collect()
}

fn cost(problem: &Problem, counts: &[u64]) -> f64 {
    problem.kinds.iter().zip(counts).map(|(kind, &count)| kind.cost * count as f64).sum()
}

pub fn assert_valid(problem: &Problem, solution: &Solution) {
    assert_eq!(solution.slices.len(), problem.kinds[0].loads.len());
    assert!(solution.slices.iter().all(|slices| slices.iter().sum::<u32>() == problem.slices), "{problem:?}");
    assert_eq!(counts(problem, &solution.slices).as_ref(), Some(&solution.counts), "{problem:?}");
    assert_eq!(cost(problem, &solution.counts), solution.cost);
    assert!((0.0..=solution.cost).contains(&solution.lower_bound));
}

/// Tries every assignment.
pub fn least_cost(problem: &Problem) -> Option<f64> {
    let mut slices = vec![vec![0; problem.kinds.len()]; problem.kinds[0].loads.len()];
    complete(problem, &mut slices, 0, 0)
}

fn complete(problem: &Problem, slices: &mut [Vec<u32>], bucket: usize, first_kind: usize) -> Option<f64> {
    if bucket == slices.len() {
        return Some(cost(problem, &counts(problem, slices)?));
    }
    if slices[bucket].iter().sum::<u32>() == problem.slices {
        return complete(problem, slices, bucket + 1, 0);
    }
    let costs = (first_kind..problem.kinds.len()).filter_map(|kind| {
        slices[bucket][kind] += 1;
        let cost = complete(problem, slices, bucket, kind);
        slices[bucket][kind] -= 1;
        cost
    });
    costs.reduce(f64::min)
}
