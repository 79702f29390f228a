//! Measures the errors of predictions for cases that were left out of the fit.

use std::collections::{BTreeMap, BTreeSet};

use flowrig_planner::fit::{Errors, Figure, Probe};
use flowrig_planner::{Generation, Prediction};
use rayon::prelude::*;

use crate::cases::Case;
use crate::training::Training;

pub struct Miss<'a> {
    pub case: &'a Case,
    pub figure: Figure,
    /// The error relative to the measurement, which is above zero if the prediction is slower.
    pub error: f64,
}

/// Returns a quantile of weighted values, rounded to three decimals.
pub fn quantile(mut values: Vec<(f64, f64)>, share: f64) -> f64 {
    values.sort_by(|one, other| one.0.total_cmp(&other.0));
    let mut left = share * values.iter().map(|(_, weight)| weight).sum::<f64>();
    let found = values.iter().find(|(_, weight)| {
        left -= weight;
        left < 0.0
    });
    found.map_or(f64::NAN, |(value, _)| (value * 1e3).round() / 1e3)
}

/// Returns the median size of the errors, and their 90th percentile.
pub fn sizes<'a>(misses: impl Iterator<Item = &'a Miss<'a>>, weight: impl Fn(&Miss) -> f64) -> [f64; 2] {
    let values = Vec::from_iter(misses.map(|miss| (miss.error.abs(), weight(miss))));
    [0.5, 0.9].map(|share| quantile(values.clone(), share))
}

fn probed<'a>(case: &'a Case, probes: &[Probe], constants: &flowrig_planner::Constants) -> Vec<Miss<'a>> {
    let miss = |(probe, &(figure, seconds)): (&Probe, _)| Miss {
        case,
        figure,
        error: probe.seconds(constants) / seconds - 1.0,
    };
    probes.iter().zip(&case.measured).map(miss).collect()
}

/// Each pair of a model and a GPU is left out in turn. What clients have timed is then simulated as a user would.
pub fn by_pair<'a>(training: &Training<'a>) -> Vec<Miss<'a>> {
    let pairs = BTreeSet::from_iter(training.cases.iter().map(|(case, _)| case.pair()));
    let fits: BTreeMap<_, _> =
        pairs.into_par_iter().map(|pair| (pair, training.fit(|case| case.pair() != pair))).collect();
    let misses = |&(case, ref probes): &(&'a Case, Vec<Probe>)| {
        let constants = fits[&case.pair()].of(case);
        let Some((deployment, workload, run)) = case.is_served().then(|| case.simulate(constants, false)).flatten()
        else {
            return probed(case, probes, &constants);
        };
        let Prediction { ttft, tpot, .. } = Prediction::new(&case.shape, &deployment, &workload, &run);
        let predicted = |figure| if figure == Figure::MeanTtft { ttft.mean() } else { tpot.mean() };
        case.measured
            .iter()
            .map(|&(figure, seconds)| Miss { case, figure, error: predicted(figure) / seconds - 1.0 })
            .collect()
    };
    training.cases.par_iter().flat_map_iter(misses).collect()
}

/// Each generation is left out in turn, and all count alike. Where only whole batches were timed, those stand in.
pub fn by_generation(training: &Training) -> Errors {
    let of = |case: &Case| case.setup.device.generation;
    let generations = BTreeSet::from_iter(training.cases.iter().map(|(case, _)| of(case)));
    let left_out = |generation: Generation| {
        let fit = training.fit(|case| of(case) != generation);
        let own = || training.cases.iter().filter(|(case, _)| of(case) == generation);
        let is_served = own().any(|(case, _)| case.is_served());
        let best = own().filter(|(case, _)| case.is_served() == is_served);
        Vec::from_iter(best.flat_map(|(case, probes)| probed(case, probes, &fit.of(case))))
    };
    let misses: Vec<_> = generations.into_par_iter().flat_map_iter(left_out).collect();
    let [tpot, ttft] = [Figure::MeanTtft, Figure::MeanTpot].map(|other| {
        let counted = || misses.iter().filter(|miss| miss.figure != other);
        let mut counts = BTreeMap::<_, f64>::new();
        counted().for_each(|miss| *counts.entry(of(miss.case)).or_default() += 1.0);
        sizes(counted(), |miss| counts[&of(miss.case)].recip())
    });
    Errors { tpot, ttft }
}
