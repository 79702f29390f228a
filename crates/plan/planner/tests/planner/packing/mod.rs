//! Checks the packing solver against brute force and on edge cases.

mod melange;
mod oracle;

use flowrig_planner::packing::{Kind, Problem, QUICK, THOROUGH};
use oracle::{assert_valid, least_cost};
use rand::prelude::*;

fn kind(cost: f64, loads: &[f64]) -> Kind {
    Kind { cost, loads: loads.iter().copied().map(Some).collect(), takes: None }
}

fn unlimited(kinds: Vec<Kind>, slices: u32) -> Problem {
    Problem { kinds, slices, supplies: Vec::new() }
}

fn counts(problem: &Problem) -> Option<Vec<u64>> {
    problem.solve(QUICK).inspect(|solution| assert_valid(problem, solution)).map(|solution| solution.counts)
}

/// Returns a problem with ties, exact fits, free kinds, loads of very different sizes, and tight supplies.
fn small_problem(seed: u64) -> Problem {
    let random = &mut StdRng::seed_from_u64(seed);
    let shapes = [(1, 3, 2), (2, 8, 1), (2, 3, 6), (3, 6, 1), (3, 3, 3), (4, 5, 1), (4, 3, 2), (5, 2, 3)];
    let &(kinds, buckets, slices) = shapes.choose(random).unwrap();
    let supplies: Vec<u64> = (0..random.random_range(0..3)).map(|_| random.random_range(0..20)).collect();
    let kinds = (0..kinds).map(|_| Kind {
        cost: match seed % 3 {
            0 => f64::from(random.random_range(0..4)),
            1 => f64::from(random.random_range(50..900)) / 100.0,
            _ => random.random_range(0.5..9.0),
        },
        loads: (0..buckets)
            .map(|_| {
                let load = match seed % 4 {
                    0 => f64::from(random.random_range(0..25)) / 10.0,
                    1 => random.random_range(0.0..1.5),
                    2 => random.random_range(1.0..12.0),
                    _ => 10f64.powf(random.random_range(-14.0..6.0)),
                };
                random.random_bool(0.9).then_some(load)
            })
            .collect(),
        takes: Some((random.random_range(0..3), random.random_range(0..4))).filter(|takes| takes.0 < supplies.len()),
    });
    Problem { kinds: kinds.collect(), slices, supplies }
}

/// The kinds are about as good as each other for their cost, which makes it hard.
fn large_problem(seed: u64) -> Problem {
    let random = &mut StdRng::seed_from_u64(seed);
    let sizes: Vec<f64> = (0..30).map(|_| random.random_range(0.1..40.0)).collect();
    let kinds = [0.7, 1.01, 1.86, 3.67, 7.52, 8.9].map(|cost| {
        kind(cost, &sizes.iter().map(|size| size / cost * random.random_range(0.9..1.1)).collect::<Vec<_>>())
    });
    unlimited(kinds.into(), 4)
}

#[test]
fn agrees_with_brute_force() {
    for seed in 0..3000 {
        let problem = small_problem(seed);
        match (problem.solve(THOROUGH), least_cost(&problem)) {
            (Some(solution), Some(least)) => {
                assert_valid(&problem, &solution);
                assert!(solution.cost <= least * (1.0 + 1e-7), "seed {seed}: {solution:?}, not {least}");
                assert_eq!(solution.lower_bound, solution.cost, "seed {seed}");
            }
            (solution, least) => assert_eq!(solution.map(|solution| solution.cost), least, "seed {seed}"),
        }
    }
}

#[test]
fn a_search_cut_short_has_a_true_bound() {
    for seed in 0..500 {
        let problem = small_problem(seed);
        let least = least_cost(&problem);
        for solution in [0, 500, 2000].into_iter().filter_map(|effort| problem.solve(effort)) {
            assert_valid(&problem, &solution);
            assert!(solution.lower_bound <= least.unwrap() * (1.0 + 1e-7), "seed {seed}");
        }
    }
}

#[test]
fn more_effort_closes_the_gap_and_repeats_exactly() {
    for problem in (0..3).map(large_problem) {
        let [none, quick] = [0, QUICK].map(|effort| problem.solve(effort).unwrap());
        assert_valid(&problem, &none);
        assert_valid(&problem, &quick);
        assert!(none.lower_bound <= quick.lower_bound && quick.cost < none.cost);
        assert!(quick.cost < 1.005 * quick.lower_bound, "{quick:?}");
        assert_eq!(problem.solve(QUICK), Some(quick));
    }
}

#[test]
fn an_exact_fit_needs_no_extra_instance() {
    assert!([0.1; 30].iter().sum::<f64>() > 3.0);
    for slices in [1, 7] {
        assert_eq!(counts(&unlimited(vec![kind(1.0, &[0.1; 30])], slices)), Some(vec![3]));
        assert_eq!(counts(&unlimited(vec![kind(1.0, &[3.0, 1e-8])], slices)), Some(vec![4]));
    }
}

#[test]
fn any_slice_needs_an_instance() {
    for load in [0.0, 1e-300, 1e-12] {
        assert_eq!(counts(&unlimited(vec![kind(2.0, &[load; 40]), kind(1.0, &[0.01; 40])], 8)), Some(vec![0, 1]));
    }
}

#[test]
fn kinds_share_a_supply() {
    let kinds =
        vec![Kind { takes: Some((0, 1)), ..kind(1.0, &[6.0]) }, Kind { takes: Some((0, 2)), ..kind(4.0, &[2.0]) }];
    let with_supply = |supply| counts(&Problem { kinds: kinds.clone(), slices: 2, supplies: vec![supply] });
    assert_eq!([u64::MAX, 5, 4, 3].map(with_supply), [Some(vec![6, 0]), Some(vec![3, 1]), Some(vec![0, 2]), None]);
}

#[test]
fn no_buckets_cost_nothing() {
    assert_eq!(counts(&unlimited(vec![kind(1.0, &[])], 1)), Some(vec![0]));
    assert_eq!(unlimited(Vec::new(), 1).solve(QUICK).unwrap().cost, 0.0);
}

#[test]
fn a_malformed_problem_has_no_solution() {
    assert_eq!(counts(&unlimited(vec![kind(1.0, &[1.0])], 0)), None);
    assert_eq!(counts(&unlimited(vec![kind(1.0, &[1.0]), kind(1.0, &[])], 1)), None);
    assert_eq!(counts(&unlimited(vec![Kind { takes: Some((0, 1)), ..kind(1.0, &[1.0]) }], 1)), None);
    for bad in [-1.0, f64::NAN, f64::INFINITY] {
        assert_eq!(counts(&unlimited(vec![kind(bad, &[1.0])], 1)), None);
        assert_eq!(counts(&unlimited(vec![kind(1.0, &[bad]), kind(2.0, &[1.0])], 1)), Some(vec![0, 1]));
    }
}
