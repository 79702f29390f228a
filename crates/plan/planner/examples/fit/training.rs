//! One fit over many cases. Each has the constants that all share, moved for its software and for its generation.

use std::collections::BTreeMap;

use flowrig_planner::Constant::*;
use flowrig_planner::fit::{Factor, Figure, Observation, Probe, Problem, constants_with};
use flowrig_planner::{Constant, Constants, Generation};
use rayon::prelude::*;

use crate::cases::{Case, Software};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    All,
    Software(Software),
    Generation(Generation),
}

impl Cause {
    /// Hosts' overheads follow the software, and shares of a peak mostly the device.
    fn spread(&self, constant: Constant) -> f64 {
        let is_on_host = matches!(constant, LaunchFactor | StepUs | TokenUs | RequestUs | PromptTokenUs | RequestSteps);
        match (self, constant) {
            (Self::All, _) => 0.5,
            (_, RoutingShare) => 0.0,
            (Self::Software(Software::Old(_)), _) if !constant.is_share() => 0.5,
            (Self::Software(_), RequestSteps) => 0.6,
            (Self::Software(_), _) if is_on_host => 0.3,
            (Self::Software(_), _) => 0.1,
            (Self::Generation(_), _) if is_on_host => 0.0,
            (Self::Generation(_), _) => 0.12,
        }
    }
}

pub struct Fit(BTreeMap<Cause, Factor>);

impl Fit {
    pub fn constants(&self, software: &Software, generation: Generation) -> Constants {
        let factors = causes(software, generation).map(|cause| self.0.get(&cause).copied());
        constants_with(&Constants::GPU_GUESS, factors.into_iter().flatten()).rounded()
    }

    pub fn of(&self, case: &Case) -> Constants {
        self.constants(&case.software, case.setup.device.generation)
    }
}

fn causes(software: &Software, generation: Generation) -> [Cause; 3] {
    [Cause::All, Cause::Software(software.clone()), Cause::Generation(generation)]
}

pub struct Training<'a> {
    /// Each case has a probe for each of its measurements.
    pub cases: Vec<(&'a Case, Vec<Probe>)>,
}

impl<'a> Training<'a> {
    pub fn new(cases: &'a [Case]) -> Self {
        let probed = |case: &'a Case| {
            let (deployment, workload, run) = case.simulate(Constants::GPU_GUESS, true)?;
            let replica = &deployment.pools[0].workers.replica;
            let probes = case.measured.iter().map(|&(figure, _)| Probe::new(figure, &run, &workload, replica));
            Some((case, probes.collect::<Option<_>>()?))
        };
        Self { cases: cases.par_iter().filter_map(probed).collect() }
    }

    pub fn fit(&self, is_used: impl Fn(&Case) -> bool) -> Fit {
        let used = Vec::from_iter(self.cases.iter().filter(|(case, _)| is_used(case)));
        let mut places = BTreeMap::new();
        let mut counts = BTreeMap::<_, f64>::new();
        let mut place = |cause| {
            let next = places.len();
            *places.entry(cause).or_insert(next)
        };
        let factors = Vec::from_iter(
            used.iter().map(|(case, _)| causes(&case.software, case.setup.device.generation).map(&mut place)),
        );
        used.iter().for_each(|(case, probes)| {
            *counts.entry((case.pair(), &case.software)).or_default() += probes.len() as f64
        });
        let mut observations = Vec::new();
        for ((case, probes), factors) in used.iter().zip(&factors) {
            for (probe, &(figure, seconds)) in probes.iter().zip(&case.measured) {
                let weight = match figure {
                    Figure::MeanTpot => 4.0,
                    Figure::MeanTtft | Figure::Duration => 1.5,
                };
                // The runs of one model on one machine share their errors.
                let weight = weight / counts[&(case.pair(), &case.software)].sqrt();
                observations.push(Observation { probe, seconds, weight, factors });
            }
        }
        let mut causes = Vec::from_iter(places);
        causes.sort_by_key(|&(_, place)| place);
        let spreads =
            Vec::from_iter(causes.iter().map(|(cause, _)| Constant::ALL.map(|constant| cause.spread(constant))));
        let factors = Problem { prior: Constants::GPU_GUESS, spreads: &spreads, observations: &observations }.solve();
        Fit(causes.into_iter().map(|(cause, _)| cause).zip(factors).collect())
    }
}
