//! The cheapest deployment on one kind of device.

use std::sync::Arc;

use super::Question;
use super::estimate::{Duty, Shortfall};
use super::sizing::{Sketch, Trial, cost};
use super::traffic::Traffic;
use crate::{Deployment, Device, Group, Replica, Unfit};

/// Of a device's sketches, so many are simulated, in the order of their estimates.
const TRIED: usize = 14;
/// For each of the two parts of split serving.
const SPLIT_CHOICES: usize = 2;
/// A sketch whose estimate does not beat the best deployment by this factor is not worth a run.
const OPTIMISM: f64 = 1.05;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Obstacle {
    NoPrice,
    Unfit(Unfit),
    /// With the setup that comes closest.
    Short(Shortfall, String),
    /// The devices that would be needed at least.
    Supply(usize),
    /// The largest deployment that was tried.
    Bursts(String),
}

impl Obstacle {
    /// From meeting the target. Its whole part is by the kind, and the rest by the size.
    pub fn distance(&self) -> f64 {
        let (kind, size) = match *self {
            Self::Supply(needed) => (0, needed as f64),
            Self::Bursts(_) => (1, 0.0),
            Self::Short(Shortfall::Ttft(seconds), _) => (2, seconds),
            Self::Short(Shortfall::Tpot(seconds), _) => (3, seconds),
            Self::Short(Shortfall::CacheTokens(tokens), _) => (4, (1.0 + tokens as f64).recip()),
            Self::NoPrice => (5, 0.0),
            Self::Unfit(_) => (6, 0.0),
        };
        f64::from(kind) + size / (1.0 + size)
    }
}

pub(super) struct Search {
    pub device: Arc<Device>,
    /// Each layout with each of its batch limits, whether or not it can serve all requests.
    pub replicas: Vec<Replica>,
    /// The most promising first.
    pub sketches: Vec<Sketch>,
    /// What has passed the sample, the cheapest last.
    pub passed: Vec<(Sketch, Deployment)>,
    /// The replica of the cheapest of those that is not split, or of what would be if there were more of the device.
    pub proven: Option<Replica>,
    pub obstacle: Option<Obstacle>,
}

impl Search {
    pub fn new(question: &Question, traffic: &Traffic, device: &Arc<Device>) -> Self {
        let (replicas, sketches, passed) = Default::default();
        let mut search = Self { device: Arc::clone(device), replicas, sketches, passed, proven: None, obstacle: None };
        search.obstacle = search.sketch(question, traffic).err();
        search
    }

    fn sketch(&mut self, question: &Question, traffic: &Traffic) -> Result<(), Obstacle> {
        self.device.usd_per_hour.ok_or(Obstacle::NoPrice)?;
        let mut layouts = question.layouts(&self.device).map_err(Obstacle::Unfit)?;
        let too_large =
            layouts.extract_if(.., |layout| self.device.supply.is_some_and(|all| layout.setup.devices() > all));
        let next_size = too_large.map(|layout| layout.setup.devices()).min();
        let limited = |duty| layouts.iter().flat_map(move |layout| question.with_limits(layout, &traffic.all, duty));
        let load = |replica: &Replica, duty| replica.sustains(&traffic.all, &question.target, duty).map(f64::recip);
        let group = |replica: &Replica| Group { replica: replica.clone(), count: 1 };
        self.replicas = limited(Duty::Both).collect();
        let mut shortfalls = Vec::new();
        for replica in &self.replicas {
            match load(replica, Duty::Both) {
                Ok(load) => {
                    let deployment = Deployment::of_one_pool(group(replica), None, question.policy);
                    self.sketches.push(Sketch { deployment, loads: vec![load] });
                }
                Err(shortfall) => shortfalls.push(Obstacle::Short(shortfall, replica.setup.to_string())),
            }
        }
        let rate = Trial::whole(question, traffic).peak_rate();
        let best_for = |duty| {
            let mut able =
                Vec::from_iter(limited(duty).filter_map(|replica| Some((load(&replica, duty).ok()?, replica))));
            // flowrig's ranks cannot take a role.
            able.retain(|(_, replica)| replica.setup.engine != crate::Engine::Flowrig || replica.setup.devices() == 1);
            let price = |(load, replica): &(f64, Replica)| (load * rate + 0.5) * replica.setup.devices() as f64;
            able.sort_by(|one, other| price(one).total_cmp(&price(other)));
            able.truncate(if question.allows_split { SPLIT_CHOICES } else { 0 });
            able
        };
        let prefills = best_for(Duty::Prefill);
        for (decode_load, decode) in best_for(Duty::Decode) {
            for (prefill_load, prefill) in
                prefills.iter().filter(|(_, prefill)| prefill.setup.weights == decode.setup.weights)
            {
                let deployment = Deployment::of_one_pool(group(&decode), Some(group(prefill)), question.policy);
                self.sketches.push(Sketch { deployment, loads: vec![decode_load, *prefill_load] });
            }
        }
        // Between the cost with and without rounding, since bursts will ask for some more.
        let promise = |sketch: &Sketch| (cost(&sketch.at(rate)) + sketch.cost_at(rate)) * sketch.handicap();
        self.sketches.sort_by(|one, other| promise(one).total_cmp(&promise(other)));
        let closest = shortfalls.into_iter().min_by(|one, other| one.distance().total_cmp(&other.distance()));
        if self.sketches.is_empty() { Err(closest.unwrap_or(Obstacle::Supply(next_size.unwrap_or(1)))) } else { Ok(()) }
    }

    /// No deployment of this device costs much less.
    pub fn least_cost(&self, trial: &Trial) -> f64 {
        self.sketches.iter().map(|sketch| cost(&sketch.at(trial.least_rate()))).fold(f64::INFINITY, f64::min)
    }

    pub fn best_cost(&self) -> f64 {
        self.passed.last().map_or(f64::INFINITY, |(_, deployment)| cost(deployment))
    }

    pub fn screen(&mut self, trial: &Trial, ceiling: f64) {
        let unsplit = |passed: &[(Sketch, Deployment)]| {
            let mut pools = passed.iter().map(|(_, deployment)| &deployment.pools[0]);
            pools.rfind(|pool| pool.prefill.is_none()).map(|pool| pool.workers.replica.clone())
        };
        self.passed = self.passing(trial, ceiling);
        self.proven = unsplit(&self.passed)
            .or_else(|| self.device.supply.and_then(|_| unsplit(&self.passing(&trial.with_any_supply(), ceiling))));
    }

    /// Each sketch only has to beat the best before it, which most fail to do in one short run.
    fn passing(&self, trial: &Trial, ceiling: f64) -> Vec<(Sketch, Deployment)> {
        let (rate, mut tried, mut passed) = (trial.peak_rate(), 0, Vec::new());
        for sketch in &self.sketches {
            let bound = passed.last().map_or(ceiling, |(_, best)| cost(best));
            if tried == TRIED || sketch.cost_at(rate) > OPTIMISM * bound || trial.ladder(sketch, bound).is_empty() {
                continue;
            }
            tried += 1;
            let guess = if bound.is_finite() { bound } else { cost(&sketch.at(1.2 * rate)) };
            passed.extend(trial.on_sample().size(sketch, guess, bound).map(|found| (sketch.clone(), found)));
        }
        passed
    }

    /// On the whole workload.
    pub fn confirm(&self, trial: &Trial) -> Option<Deployment> {
        let guesses = self.passed.iter().rev().map(|(sketch, deployment)| (sketch, cost(deployment)));
        guesses.take(2).find_map(|(sketch, guess)| trial.size(sketch, guess, f64::INFINITY))
    }

    /// For a device that has given no deployment.
    pub fn explain(&self, trial: &Trial) -> Obstacle {
        self.obstacle.clone().unwrap_or_else(|| {
            let devices = |deployment: Deployment| deployment.groups().map(Group::devices).sum::<usize>();
            let needed = self.sketches.iter().map(|sketch| devices(sketch.at(trial.peak_rate()))).min().unwrap_or(1);
            let largest =
                |sketch: &Sketch| Some(sketch.deployment.with_counts(&trial.ladder(sketch, f64::INFINITY).pop()?));
            match self.sketches.iter().find_map(largest) {
                Some(largest) if self.device.supply.is_none_or(|supply| needed <= supply) => {
                    Obstacle::Bursts(largest.to_string())
                }
                _ => Obstacle::Supply(needed),
            }
        })
    }
}
