//! The search for the cheapest deployment that meets a target.
//!
//! An estimate ranks the setups of each device. The best are sized on the busiest part of the workload, and then on all
//! of it. Mixes of them must beat the cheapest. Nothing is offered that has not passed the whole workload. The cheapest
//! wins, unless it is on an unmeasured device and saves less than its error over a measured one.

mod estimate;
pub mod map;
mod mix;
mod refine;
mod risk;
mod setups;
mod single;
mod sizing;
mod traffic;

use std::sync::Arc;

use estimate::Shortfall;
use flowrig_router::routing::Policy;
use rayon::prelude::*;
pub use risk::Risk;
use single::{DeviceSearch, Obstacle};
use sizing::{Trial, cost, is_cheaper};
use traffic::Traffic;

use crate::confidence::is_measured;
use crate::{
    Deployment, Device, Engine, Precision, Prediction, Shape, Simulation, Target, TrafficSummary, Unfit, Workload,
};

/// The search finds a deployment for this many types of device, if it can.
const FINALISTS: usize = 4;
/// The report's chart also shows each finalist with its replicas multiplied by these factors.
const FRONTIER_SCALES: [f64; 4] = [0.7, 0.85, 1.4, 2.0];

/// Everything that a plan is asked for.
pub struct Question<'a> {
    pub shape: &'a Shape,
    /// The workload must have arrival times, and no request that is longer than the model allows.
    pub workload: &'a Workload,
    pub devices: Vec<Arc<Device>>,
    /// The engine on GPUs. A CPU runs flowrig, unless this engine has been calibrated on it.
    pub engine: Engine,
    /// These are tried besides the checkpoint's own precision.
    pub lower_precisions: Vec<Precision>,
    pub allows_split: bool,
    pub target: Target,
    /// The target must also hold with this much more traffic.
    pub spare: f64,
    pub policy: Policy,
    pub wants_frontier: bool,
}

pub struct Plan {
    /// These deployments all meet the target. The winner is first, and the others follow from the cheapest on.
    pub ranking: Vec<Prediction>,
    /// What the expected error could do to the winner.
    pub risk: Option<Risk>,
    pub traffic: TrafficSummary,
    /// The devices that give no deployment by themselves, each with the reason, the nearest miss first.
    pub obstacles: Vec<(String, String)>,
    /// Larger and smaller deployments, whether or not they meet the target.
    pub neighbours: Vec<Prediction>,
    pub cells: Vec<map::Cell>,
}

impl Plan {
    /// Returns the cheapest deployment if it has lost to one on measured devices.
    pub fn passed_over(&self) -> Option<&Prediction> {
        self.ranking.get(1).filter(|second| is_cheaper(&second.deployment, cost(&self.ranking[0].deployment)))
    }

    pub fn best_single_type(&self) -> Option<&Prediction> {
        self.ranking.iter().find(|prediction| prediction.deployment.sole_device().is_some())
    }

    /// Returns what the winner saves, as a share of the cost of the best single type of device.
    pub fn saving(&self) -> Option<f64> {
        Some(1.0 - cost(&self.ranking.first()?.deployment) / cost(&self.best_single_type()?.deployment))
    }
}

impl Question<'_> {
    pub fn answer(&self) -> Plan {
        let traffic = Traffic::new(self.workload, self.shape.window(), self.target);
        let trial = Trial::whole(self, &traffic);
        let mut searches: Vec<_> =
            self.devices.par_iter().map(|device| DeviceSearch::new(self, &traffic, device)).collect();
        searches.sort_by(|one, other| one.least_cost(&trial).total_cmp(&other.least_cost(&trial)));
        screen(&mut searches, &trial);

        let mut found = Vec::new();
        let mut failed = Vec::new();
        let mut waiting = &searches[..];
        while let Some(batch) =
            waiting.split_off(..(FINALISTS - found.len()).min(waiting.len())).filter(|batch| !batch.is_empty())
        {
            let confirmed: Vec<_> = batch.par_iter().map(|search| search.confirm(&trial).ok_or(search)).collect();
            for result in confirmed {
                result.map_or_else(|search| failed.push(search), |one| found.push(one));
            }
        }
        failed.extend(waiting.iter().filter(|search| search.obstacle.is_some()));
        let bound = |found: &[Deployment]| found.iter().map(cost).fold(f64::INFINITY, f64::min);
        let (overlooked, mixed) = rayon::join(
            || refine::search(self, &traffic, &Vec::from_iter(&searches), &trial, bound(&found)),
            || mix::search(self, &traffic, &searches, &trial, bound(&found)),
        );
        found.extend(overlooked.into_iter().chain(mixed));
        found.sort_by(|one, other| cost(one).total_cmp(&cost(other)));

        let mut ranking: Vec<_> =
            found.par_iter().filter_map(|deployment| self.at_its_own_rate(deployment, &trial)).collect();
        ranking.sort_by(|one, other| cost(&one.deployment).total_cmp(&cost(&other.deployment)));
        self.prefer_measured(&mut ranking, &traffic, &searches, &trial);
        found.extend(ranking.first().map(|winner| winner.deployment.clone()));
        let is_offered = |search: &DeviceSearch| found.iter().any(|one| one.sole_device() == Some(&search.device));
        failed.retain(|search| !is_offered(search));
        let mut failed = Vec::from_iter(failed.iter().map(|search| (search.explain(&trial), &search.device)));
        failed.sort_by(|(one, _), (other, _)| one.distance().total_cmp(&other.distance()));
        let explain =
            |(obstacle, device): (_, &Arc<Device>)| (device.name.clone(), self.describe(obstacle, &traffic, device));
        let scarce = failed.iter().filter(|(obstacle, _)| matches!(obstacle, Obstacle::Supply(_))).count();
        let together = (ranking.is_empty() && scarce > 1)
            .then(|| ("all together".into(), "no mix within the supply was found to meet the target".into()));
        Plan {
            obstacles: together.into_iter().chain(failed.into_iter().map(explain)).collect(),
            neighbours: if self.wants_frontier { self.neighbours(&ranking) } else { Vec::new() },
            cells: map::cells(self, &traffic, &searches),
            risk: ranking.first().map(|winner| self.risk(winner, &trial)),
            traffic: self.workload.summary(),
            ranking,
        }
    }

    /// Puts a deployment on measured devices first, if the cheapest is not and saves less than its expected error.
    fn prefer_measured(
        &self,
        ranking: &mut Vec<Prediction>,
        traffic: &Traffic,
        searches: &[DeviceSearch],
        trial: &Trial,
    ) {
        let Some(cheapest) = ranking.first().filter(|cheapest| !cheapest.deployment.is_measured()) else { return };
        let limit = cost(&cheapest.deployment) / (1.0 - cheapest.confidence.errors.tpot[0]).max(0.0);
        let known = ranking.iter().position(|one| one.deployment.is_measured() && is_cheaper(&one.deployment, limit));
        let bound = known.map_or(limit, |place| cost(&ranking[place].deployment));
        // So far, a measured device was dropped as soon as others were cheaper, so it gets another search.
        let measured = searches.iter().filter(|search| is_measured(&search.device, self.engine_on(&search.device)));
        let better = refine::search(self, traffic, &Vec::from_iter(measured), trial, bound)
            .and_then(|deployment| self.at_its_own_rate(&deployment, trial))
            .filter(|better| is_cheaper(&better.deployment, bound));
        if let Some(winner) = better.or_else(|| known.map(|place| ranking.remove(place))) {
            ranking.insert(0, winner);
        }
    }

    fn predict(&self, deployment: &Deployment) -> Prediction {
        Prediction::new(self.shape, deployment, self.workload, &Simulation::new(deployment, self.workload).run())
    }

    /// Simulates a deployment without the spare traffic. If that makes it miss the target, which is rare, it is
    /// enlarged.
    fn at_its_own_rate(&self, deployment: &Deployment, trial: &Trial) -> Option<Prediction> {
        let prediction = self.predict(deployment);
        if prediction.meets(&self.target) {
            return Some(prediction);
        }
        trial
            .enlargements(deployment)
            .into_iter()
            .find(|larger| trial.without_spare().passes(larger) && trial.passes(larger))
            .map(|larger| self.predict(&larger))
    }

    fn neighbours(&self, ranking: &[Prediction]) -> Vec<Prediction> {
        let mut all = Vec::new();
        for Prediction { deployment, .. } in ranking.iter().take(FINALISTS) {
            let scaled = |scale: f64| {
                let round = if scale < 1.0 { f64::floor } else { f64::ceil };
                Vec::from_iter(deployment.counts().iter().map(|&count| (round(count as f64 * scale) as usize).max(1)))
            };
            let mut sizes =
                Vec::from_iter(FRONTIER_SCALES.map(scaled).into_iter().filter(|counts| *counts != deployment.counts()));
            sizes.dedup();
            all.extend(sizes.iter().map(|counts| deployment.with_counts(counts)).filter(Deployment::is_within_supply));
        }
        all.par_iter().map(|deployment| self.predict(deployment)).collect()
    }

    fn describe(&self, obstacle: Obstacle, traffic: &Traffic, device: &Device) -> String {
        let Target { ttft, tpot, share } = self.target;
        match obstacle {
            Obstacle::NoPrice => {
                "it has no price; give it `usd_per_hour`, or `purchase_usd` and `watts`, in the catalog".into()
            }
            Obstacle::Unfit(Unfit::Memory { setup, .. }) => {
                format!(
                    "the weights do not fit into its memory, even as {setup}; --allow-quantization makes them smaller"
                )
            }
            Obstacle::Unfit(unfit) => unfit.to_string(),
            Obstacle::Short(Shortfall::CacheTokens(tokens), setup) => {
                format!(
                    "the longest request has {} tokens, and the KV cache of {setup} holds {tokens}",
                    traffic.all.longest
                )
            }
            Obstacle::Short(Shortfall::Tpot(least), setup) => {
                format!(
                    "a token takes {:.1} ms even for a lone request ({setup}), and --tpot-ms is {}",
                    1e3 * least,
                    milliseconds(tpot)
                )
            }
            Obstacle::Short(Shortfall::Ttft(least), setup) => format!(
                "a prompt of {} tokens (p{}) takes {:.0} ms even alone ({setup}), and --ttft-ms is {}",
                traffic.all.long_prompt_tokens,
                milliseconds(share / 10.0),
                1e3 * least,
                milliseconds(ttft)
            ),
            Obstacle::Supply(needed) => match device.supply {
                Some(supply) => format!("it takes at least {needed} of them, and the supply is {supply}"),
                None => format!(
                    "the traffic needs {needed} of them, and at most {} replicas are planned",
                    sizing::MAX_REPLICAS
                ),
            },
            Obstacle::Bursts(largest) => {
                let limit = device.supply.map_or(String::new(), |supply| format!(", and the supply is {supply}"));
                format!("bursts and long prompts make even {largest} miss the target{limit}")
            }
        }
    }
}

/// Converts seconds to milliseconds, rounding off the error of the multiplication.
pub(crate) fn milliseconds(seconds: f64) -> f64 {
    (seconds * 1e9).round() / 1e6
}

/// Sizes each device on the traffic's sample, and sorts the searches by their cost. The most promising devices go
/// first, and the others only have to beat the dearest of those.
fn screen(searches: &mut [DeviceSearch], trial: &Trial) {
    let (first, rest) = searches.split_at_mut(FINALISTS.min(searches.len()));
    first.par_iter_mut().with_max_len(1).for_each(|search| search.screen(trial, f64::INFINITY));
    let ceiling = first.iter().map(DeviceSearch::best_cost).fold(0.0, f64::max);
    rest.par_iter_mut().with_max_len(1).for_each(|search| search.screen(trial, ceiling));
    searches.sort_by(|one, other| one.best_cost().total_cmp(&other.best_cost()));
}
