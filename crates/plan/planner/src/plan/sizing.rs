//! Finds how many replicas a deployment needs, by simulating it in several sizes.

use super::Question;
use super::traffic::Traffic;
use crate::{Deployment, Run, Simulation, Target, Workload};

/// Neighbouring sizes differ by this share, and by at least one replica.
const SIZE_STEP: f64 = 0.02;
/// Sizes go up to this many times the estimate for the peak rate. More replicas would not mend what fails there.
const MAX_OVERSIZE: f64 = 30.0;
const MAX_EXTRA_REPLICAS: f64 = 8.0;
const COMPLEXITY_PENALTY: f64 = 1.1;
pub(super) const MAX_REPLICAS: usize = 4096;

/// A deployment whose numbers of replicas are still open.
#[derive(Clone)]
pub(super) struct Candidate {
    pub deployment: Deployment,
    /// For each group, this is the number of replicas that one request a second keeps busy.
    pub loads: Vec<f64>,
}

pub(super) fn cost(deployment: &Deployment) -> f64 {
    deployment.usd_per_hour().expect("only devices with a price are tried")
}

/// Returns whether the deployment costs less than `than`, by more than the rounding error of a sum of prices.
pub(super) fn is_cheaper(deployment: &Deployment, than: f64) -> bool {
    cost(deployment) < than * (1.0 - 1e-9)
}

impl Candidate {
    fn counts_at(&self, rate: f64) -> Vec<usize> {
        self.loads.iter().map(|load| ((load * rate).ceil() as usize).clamp(1, MAX_REPLICAS + 1)).collect()
    }

    pub fn at(&self, rate: f64) -> Deployment {
        self.deployment.with_counts(&self.counts_at(rate))
    }

    /// Returns a factor on the cost by which candidates are ranked. Pipelines and split serving are harder to run and
    /// less measured, so plain replicas go first, and win at an equal cost.
    pub fn handicap(&self) -> f64 {
        if self.deployment.is_plain() { 1.0 } else { COMPLEXITY_PENALTY }
    }

    /// Returns the rate that these numbers of replicas are estimated to sustain.
    pub fn rate_of(&self, counts: &[usize]) -> f64 {
        counts.iter().zip(&self.loads).map(|(&count, load)| count as f64 / load).fold(f64::INFINITY, f64::min)
    }

    /// Returns the cost at a rate if there could be fractions of replicas.
    pub fn cost_at(&self, rate: f64) -> f64 {
        let prices = self.deployment.groups().map(|group| group.replica.usd_per_hour().unwrap_or_default());
        prices.zip(&self.loads).map(|(price, load)| price * load * rate).sum()
    }
}

/// A workload, at some speed, on which deployments must meet a target.
#[derive(Clone, Copy)]
pub(super) struct Trial<'a> {
    workload: &'a Workload,
    target: Target,
    speed: f64,
    minds_supply: bool,
    traffic: &'a Traffic,
}

impl<'a> Trial<'a> {
    pub fn whole(question: &Question<'a>, traffic: &'a Traffic) -> Self {
        Self {
            workload: question.workload,
            target: question.target,
            speed: 1.0 + question.spare,
            minds_supply: true,
            traffic,
        }
    }

    pub fn on_sample(self) -> Self {
        self.traffic.sample.as_ref().map_or(self, |(workload, target)| Self { workload, target: *target, ..self })
    }

    pub fn without_spare(self) -> Self {
        Self { speed: 1.0, ..self }
    }

    pub fn with_target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    pub fn with_any_supply(self) -> Self {
        Self { minds_supply: false, ..self }
    }

    pub fn peak_rate(&self) -> f64 {
        self.traffic.peak_rate * self.speed
    }

    pub fn least_rate(&self) -> f64 {
        self.traffic.least_rate * self.speed
    }

    pub fn mean_rate(&self) -> f64 {
        self.traffic.mean_rate * self.speed
    }

    pub fn run(&self, deployment: &Deployment) -> Run {
        let speed = self.speed;
        let target = Some(self.target);
        Simulation { speed, target, ..Simulation::new(deployment, self.workload) }.run()
    }

    pub fn passes(&self, deployment: &Deployment) -> bool {
        self.run(deployment).miss.is_none()
    }

    /// Returns the group with the most misses, or `None` if the deployment passes.
    pub fn culprit(&self, deployment: &Deployment) -> Option<usize> {
        let Run { miss, usage, .. } = self.run(deployment);
        miss.and((0..usage.len()).max_by_key(|&group| usage[group].misses))
    }

    /// Lists the sizes worth simulating that cost less than `bound`, smallest first. A size is a count for each group.
    pub fn sizes_below(&self, candidate: &Candidate, bound: f64) -> Vec<Vec<usize>> {
        let mut counts = candidate.counts_at(self.least_rate());
        let mut sizes = Vec::new();
        let most =
            (candidate.loads.iter().sum::<f64>() * self.peak_rate() * MAX_OVERSIZE + MAX_EXTRA_REPLICAS) as usize;
        loop {
            let deployment = candidate.deployment.with_counts(&counts);
            let is_too_large = counts.iter().sum::<usize>() > most.min(MAX_REPLICAS);
            if is_too_large || !is_cheaper(&deployment, bound) || self.minds_supply && !deployment.is_within_supply() {
                return sizes;
            }
            sizes.push(counts.clone());
            let strain = |group: usize| candidate.loads[group] / counts[group] as f64;
            let busiest = (0..counts.len()).max_by(|&one, &other| strain(one).total_cmp(&strain(other))).unwrap_or(0);
            counts[busiest] += ((counts[busiest] as f64 * SIZE_STEP) as usize).max(1);
        }
    }

    /// Lists the deployment with ever more replicas in about the same proportions, up to twice its cost.
    pub fn enlargements(&self, deployment: &Deployment) -> Vec<Deployment> {
        // Each load is a little short of its count, so that a rounding error cannot skip the next size.
        let loads = deployment.counts().iter().map(|&count| (count as f64 - 1e-6) / self.least_rate()).collect();
        let candidate = Candidate { deployment: deployment.clone(), loads };
        let sizes = self.sizes_below(&candidate, 2.0 * cost(deployment) + 1e-6);
        sizes.iter().skip(1).map(|counts| deployment.with_counts(counts)).collect()
    }

    /// Returns the smallest size that meets the target and costs less than `bound`. The search starts near
    /// `start_cost`.
    pub fn size(&self, candidate: &Candidate, start_cost: f64, bound: f64) -> Option<Deployment> {
        let sizes = Vec::from_iter(
            self.sizes_below(candidate, bound).iter().map(|counts| candidate.deployment.with_counts(counts)),
        );
        let start = sizes.partition_point(|size| is_cheaper(size, start_cost)).min(sizes.len().checked_sub(1)?);
        let mut found = sizes.get(first_passing(sizes.len(), start, |size| self.passes(&sizes[size])))?.clone();
        // The estimated ratio between the groups may be off, so each group is also shrunk by itself.
        for group in (0..candidate.loads.len()).filter(|_| candidate.loads.len() > 1) {
            let mut counts = found.counts();
            let fewer = counts[group] - 1;
            let mut with = |count| {
                counts[group] = count;
                candidate.deployment.with_counts(&counts)
            };
            let least = first_passing(fewer, fewer.saturating_sub(1), |index| self.passes(&with(index + 1)));
            found = with(least + 1);
        }
        Some(found)
    }
}

/// Returns the first index that passes, or else `len`. It takes doubling strides from `start`, and then bisects.
pub(super) fn first_passing(len: usize, start: usize, mut passes: impl FnMut(usize) -> bool) -> usize {
    let mut low = 0;
    let mut high = len;
    let mut next = start;
    let mut stride = 1;
    while low < high {
        if passes(next) {
            high = next;
        } else {
            low = next + 1;
        }
        next = match (low, len - high) {
            (0, _) => high.saturating_sub(stride),
            (_, 0) => (low + stride - 1).min(len - 1),
            _ => (low + high) / 2,
        };
        stride *= 2;
    }
    high
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_that_passes_is_found_from_any_start() {
        for len in 0..20_usize {
            for (first, start) in (0..=len).flat_map(|first| (0..len.max(1)).map(move |start| (first, start))) {
                assert_eq!(super::first_passing(len, start, |index| (first..len).contains(&index)), first);
            }
        }
    }
}
