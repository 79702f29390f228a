//! Searches for the cheapest deployment on one type of device. The *sample* is the busiest part of the workload, the
//! *supply* is the number of devices that can be had, and to *size* a candidate is to find how many replicas it needs.

use std::sync::Arc;

use super::Question;
use super::estimate::{Duty, Shortfall};
use super::sizing::{Candidate, Trial, cost};
use super::traffic::Traffic;
use crate::{Deployment, Device, Group, Replica, Unfit};

/// At most this many of a device's candidates are simulated, in the order of their estimates.
const TRIED: usize = 14;
/// This many setups are tried for each of the two roles in split serving.
const SPLIT_CHOICES: usize = 2;
/// A candidate is not simulated if its estimated cost exceeds the best so far by more than this factor.
const OPTIMISM: f64 = 1.05;

/// The reasons why a device gives no deployment.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Obstacle {
    NoPrice,
    Unfit(Unfit),
    /// Even an idle replica misses the target. The text names the setup that comes closest.
    Short(Shortfall, String),
    /// At least this many devices would be needed.
    Supply(usize),
    /// Bursts make every size miss the target. The text names the largest that was tried.
    Bursts(String),
}

impl Obstacle {
    /// Returns how far this is from meeting the target, for sorting: first by the kind of obstacle, and then by its
    /// size.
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

pub(super) struct DeviceSearch {
    pub device: Arc<Device>,
    /// These are all layouts with each of their batch limits, whether or not they can serve all requests.
    pub replicas: Vec<Replica>,
    /// The most promising candidate is first.
    pub candidates: Vec<Candidate>,
    /// These have met the target on the traffic's sample, and the cheapest is last.
    pub passed: Vec<(Candidate, Deployment)>,
    /// The replica of the cheapest unsplit deployment that has passed, or that would pass with an unlimited supply.
    pub proven: Option<Replica>,
    pub obstacle: Option<Obstacle>,
}

impl DeviceSearch {
    pub fn new(question: &Question, traffic: &Traffic, device: &Arc<Device>) -> Self {
        let mut search = Self {
            device: Arc::clone(device),
            replicas: Vec::new(),
            candidates: Vec::new(),
            passed: Vec::new(),
            proven: None,
            obstacle: None,
        };
        search.obstacle = search.find_candidates(question, traffic).err();
        search
    }

    fn find_candidates(&mut self, question: &Question, traffic: &Traffic) -> Result<(), Obstacle> {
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
                    self.candidates.push(Candidate { deployment, loads: vec![load] });
                }
                Err(shortfall) => shortfalls.push(Obstacle::Short(shortfall, replica.setup.to_string())),
            }
        }
        let rate = Trial::whole(question, traffic).peak_rate();
        let best_for = |duty| {
            let mut usable =
                Vec::from_iter(limited(duty).filter_map(|replica| Some((load(&replica, duty).ok()?, replica))));
            // flowrig's ranks split only between equal layouts, and the two roles get their layouts separately here.
            usable
                .retain(|(_, replica)| replica.setup.engine != crate::Engine::Flowrig || replica.setup.devices() == 1);
            let price = |(load, replica): &(f64, Replica)| (load * rate + 0.5) * replica.setup.devices() as f64;
            usable.sort_by(|one, other| price(one).total_cmp(&price(other)));
            usable.truncate(if question.allows_split { SPLIT_CHOICES } else { 0 });
            usable
        };
        let prefills = best_for(Duty::Prefill);
        for (decode_load, decode) in best_for(Duty::Decode) {
            for (prefill_load, prefill) in
                prefills.iter().filter(|(_, prefill)| prefill.setup.weights == decode.setup.weights)
            {
                let deployment = Deployment::of_one_pool(group(&decode), Some(group(prefill)), question.policy);
                self.candidates.push(Candidate { deployment, loads: vec![decode_load, *prefill_load] });
            }
        }
        // The true cost lies between those of whole and of fractional replicas, since bursts need some spare room.
        let promise =
            |candidate: &Candidate| (cost(&candidate.at(rate)) + candidate.cost_at(rate)) * candidate.handicap();
        self.candidates.sort_by(|one, other| promise(one).total_cmp(&promise(other)));
        let closest = shortfalls.into_iter().min_by(|one, other| one.distance().total_cmp(&other.distance()));
        if self.candidates.is_empty() {
            Err(closest.unwrap_or(Obstacle::Supply(next_size.unwrap_or(1))))
        } else {
            Ok(())
        }
    }

    /// Returns an estimate that no deployment on this device is much cheaper than.
    pub fn least_cost(&self, trial: &Trial) -> f64 {
        self.candidates.iter().map(|candidate| cost(&candidate.at(trial.least_rate()))).fold(f64::INFINITY, f64::min)
    }

    pub fn best_cost(&self) -> f64 {
        self.passed.last().map_or(f64::INFINITY, |(_, deployment)| cost(deployment))
    }

    pub fn screen(&mut self, trial: &Trial, ceiling: f64) {
        let unsplit = |passed: &[(Candidate, Deployment)]| {
            let mut pools = passed.iter().map(|(_, deployment)| &deployment.pools[0]);
            pools.rfind(|pool| pool.prefill.is_none()).map(|pool| pool.workers.replica.clone())
        };
        self.passed = self.passing(trial, ceiling);
        self.proven = unsplit(&self.passed)
            .or_else(|| self.device.supply.and_then(|_| unsplit(&self.passing(&trial.with_any_supply(), ceiling))));
    }

    /// Sizes the candidates on the sample. Each only has to beat the best before it, which most fail to do in one short
    /// run.
    fn passing(&self, trial: &Trial, ceiling: f64) -> Vec<(Candidate, Deployment)> {
        let rate = trial.peak_rate();
        let mut tried = 0;
        let mut passed = Vec::new();
        for candidate in &self.candidates {
            let bound = passed.last().map_or(ceiling, |(_, best)| cost(best));
            if tried == TRIED
                || candidate.cost_at(rate) > OPTIMISM * bound
                || trial.sizes_below(candidate, bound).is_empty()
            {
                continue;
            }
            tried += 1;
            let start_cost = if bound.is_finite() { bound } else { cost(&candidate.at(1.2 * rate)) };
            passed.extend(trial.on_sample().size(candidate, start_cost, bound).map(|found| (candidate.clone(), found)));
        }
        passed
    }

    /// Sizes the best candidate on the whole workload, or else the second best.
    pub fn confirm(&self, trial: &Trial) -> Option<Deployment> {
        let start_costs = self.passed.iter().rev().map(|(candidate, deployment)| (candidate, cost(deployment)));
        start_costs.take(2).find_map(|(candidate, start_cost)| trial.size(candidate, start_cost, f64::INFINITY))
    }

    /// Says why this device has given no deployment.
    pub fn explain(&self, trial: &Trial) -> Obstacle {
        self.obstacle.clone().unwrap_or_else(|| {
            let devices = |deployment: Deployment| deployment.groups().map(Group::devices).sum::<usize>();
            let needed =
                self.candidates.iter().map(|candidate| devices(candidate.at(trial.peak_rate()))).min().unwrap_or(1);
            let largest = |candidate: &Candidate| {
                Some(candidate.deployment.with_counts(&trial.sizes_below(candidate, f64::INFINITY).pop()?))
            };
            match self.candidates.iter().find_map(largest) {
                Some(largest) if self.device.supply.is_none_or(|supply| needed <= supply) => {
                    Obstacle::Bursts(largest.to_string())
                }
                _ => Obstacle::Supply(needed),
            }
        })
    }
}
