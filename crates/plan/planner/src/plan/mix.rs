//! Searches for a mix of device types as Mélange does: slices of the traffic are packed onto several kinds of replica.
//!
//! Requests are sorted into *buckets* by the length of their prompts alone, since a router does not know a reply's
//! length. Each bucket is cut into equal *slices*, and [`crate::packing`] assigns each slice to one kind of replica.

use flowrig_router::routing::SizeRoute;

use super::Question;
use super::estimate::Duty;
use super::single::DeviceSearch;
use super::sizing::{Candidate, Trial, cost, is_cheaper};
use super::traffic::{MeanRequest, Traffic};
use crate::packing::{Kind, Problem, QUICK, Solution};
use crate::{Deployment, Group, Pool, Replica};

/// The buckets share this many slices, but each has at least `LEAST_SLICES`.
const ALL_SLICES: u32 = 64;
const LEAST_SLICES: u32 = 8;
const MAX_KINDS: usize = 10;
const KINDS_PER_DEVICE: usize = 3;
/// The problem is first solved for this share of the peak rate, and then for rates that grow by `RATE_STEP`.
const FIRST_RATE: f64 = 0.8;
const RATE_STEP: f64 = 1.12;
const RATES: i32 = 28;
const REBALANCING_STEP: f64 = 1.03;
/// Rebalancing gives up after this many mixes have missed the target.
const REBALANCINGS: usize = 60;

struct Bucket {
    min_tokens: usize,
    mean: MeanRequest,
}

/// A kind of replica, with how many of it each bucket keeps busy when the whole traffic is one request a second.
#[derive(Clone)]
struct Column<'a> {
    search: usize,
    replica: &'a Replica,
    loads: Vec<Option<f64>>,
}

impl Column<'_> {
    fn price(&self) -> f64 {
        self.replica.usd_per_hour().unwrap_or_default()
    }

    fn cost(&self, bucket: usize) -> f64 {
        self.loads[bucket].map_or(f64::INFINITY, |load| load * self.price())
    }
}

/// Sorts the requests into buckets, each of which covers the prompts from one power of two to the next.
fn buckets(traffic: &Traffic) -> Vec<Bucket> {
    let mut sizes = traffic.sizes.clone();
    sizes.sort_by_key(|size| size.input);
    let class = |input: usize| input.max(64).ilog2();
    let bucket = |sizes: &[super::traffic::RequestSize]| {
        Some(Bucket { min_tokens: 1 << class(sizes[0].input), mean: traffic.mean_of(sizes.to_vec())? })
    };
    sizes.chunk_by(|one, other| class(one.input) == class(other.input)).filter_map(bucket).collect()
}

/// Picks the kinds of replica to mix. For each device, they are the one that has met the target by itself, the smallest
/// (to fill gaps), and the cheapest for each bucket.
fn columns<'a>(
    question: &Question,
    traffic: &Traffic,
    searches: &'a [DeviceSearch],
    buckets: &[Bucket],
) -> Vec<Column<'a>> {
    let mut columns = Vec::new();
    for (index, search) in searches.iter().enumerate() {
        let column = |replica: &'a Replica| {
            let load = |Bucket { mean, .. }: &Bucket| {
                let share = mean.requests as f64 / traffic.all.requests as f64;
                Some(share / replica.sustains(mean, &question.target, Duty::Both).ok()?)
            };
            Column { search: index, replica, loads: buckets.iter().map(load).collect() }
        };
        // Of a layout's batch limits, the first that serves a bucket has the smallest steps, and so the most even
        // latency.
        let layouts = search.replicas.chunk_by(|one, other| one.setup.to_string() == other.setup.to_string());
        let all = Vec::from_iter(layouts.flat_map(|limits| {
            let mut limits = Vec::from_iter(limits.iter().map(column));
            limits.dedup_by_key(|column| column.loads.iter().flatten().count());
            limits
        }));
        let able = || all.iter().filter(|column| column.loads.iter().any(Option::is_some));
        let best = |bucket: usize| able().min_by(|one, other| one.cost(bucket).total_cmp(&other.cost(bucket)));
        let smallest = able().min_by_key(|column| column.replica.setup.devices());
        let others = smallest.into_iter().chain((0..buckets.len()).rev().filter_map(best)).cloned();
        let mut own: Vec<Column> = Vec::new();
        for column in search.proven.iter().map(column).chain(others) {
            if own.len() < KINDS_PER_DEVICE
                && own.iter().all(|known| known.replica.setup.to_string() != column.replica.setup.to_string())
            {
                own.push(column);
            }
        }
        columns.extend(own);
    }
    let least = Vec::from_iter(
        (0..buckets.len()).map(|bucket| columns.iter().map(|column| column.cost(bucket)).fold(f64::MAX, f64::min)),
    );
    let excess =
        |column: &Column| (0..buckets.len()).map(|bucket| column.cost(bucket) / least[bucket]).fold(f64::MAX, f64::min);
    columns.sort_by(|one, other| excess(one).total_cmp(&excess(other)));
    // Devices of limited supply do not count towards `MAX_KINDS`, so that they cannot crowd out their substitutes.
    let mut plentiful = 0;
    columns.retain(|column| {
        plentiful += usize::from(column.replica.setup.device.supply.is_none());
        plentiful <= MAX_KINDS
    });
    columns.truncate(2 * MAX_KINDS);
    columns
}

struct MixProblem<'a> {
    question: &'a Question<'a>,
    buckets: Vec<Bucket>,
    columns: Vec<Column<'a>>,
    supplies: Vec<u64>,
    slices: u32,
}

/// A solution of the packing problem, as a deployment.
struct Mix {
    candidate: Candidate,
    /// The index of each pool's column.
    columns: Vec<usize>,
}

impl Mix {
    fn name(&self) -> (String, Vec<SizeRoute>) {
        (self.candidate.deployment.to_string(), self.candidate.deployment.routes.clone())
    }
}

impl MixProblem<'_> {
    /// Solves the problem with each column sized for its own rate. Returns `None` if nothing costs less than `bound`.
    fn solve(&self, rates: &[f64], bound: f64) -> Option<Mix> {
        let kind = |(column, rate): (&Column, &f64)| Kind {
            cost: column.price(),
            loads: column.loads.iter().map(|load| Some((*load)? * rate)).collect(),
            takes: column.replica.setup.device.supply.map(|_| (column.search, column.replica.setup.devices() as u64)),
        };
        let kinds = self.columns.iter().zip(rates).map(kind).collect();
        let solution = Problem { kinds, slices: self.slices, supplies: self.supplies.clone() }.solve(QUICK)?;
        Some(self.mix(&solution)).filter(|mix| is_cheaper(&mix.candidate.deployment, bound))
    }

    fn mix(&self, solution: &Solution) -> Mix {
        let Self { question, buckets, columns, .. } = self;
        let used =
            Vec::from_iter((0..columns.len()).filter(|&kind| solution.slices.iter().any(|slices| slices[kind] > 0)));
        let mut pools: Vec<Pool> = Vec::new();
        for &kind in &used {
            let replica = columns[kind].replica.clone();
            let device =
                replica.setup.device.name.to_lowercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
            let device = format!("{device:.12}").trim_end_matches('-').to_owned();
            let mut names = (1..).map(|number| if number == 1 { device.clone() } else { format!("{device}-{number}") });
            let name = names.find(|name| pools.iter().all(|pool| pool.name != *name)).unwrap_or_default();
            pools.push(Pool { name, workers: Group { replica, count: solution.counts[kind] as usize }, prefill: None });
        }
        let route = |(index, (bucket, slices)): (usize, (&Bucket, &Vec<u32>))| {
            let shares = used.iter().zip(&pools).map(|(&kind, pool)| (pool.name.clone(), slices[kind]));
            SizeRoute {
                min_tokens: if index == 0 { 0 } else { bucket.min_tokens },
                pools: shares.filter(|&(_, share)| share > 0).collect(),
            }
        };
        let mut routes = Vec::from_iter(buckets.iter().zip(&solution.slices).enumerate().map(route));
        routes.dedup_by(|next, last| next.pools == last.pools);
        let load = |&kind: &usize| {
            let parts = columns[kind].loads.iter().zip(&solution.slices);
            parts
                .map(|(load, slices)| load.unwrap_or_default() * f64::from(slices[kind]) / f64::from(self.slices))
                .sum()
        };

        let deployment = Deployment { pools, routes, policy: question.policy };
        let loads = used.iter().map(load).collect();
        Mix { candidate: Candidate { deployment, loads }, columns: used }
    }

    /// Returns the cheapest mix found for less than `bound`. The packing problem ignores bursts, so it is solved for
    /// ever higher rates, and each mix gets more replicas until it meets the target in a simulation.
    fn grow(&self, trial: &Trial, mut bound: f64) -> Option<Deployment> {
        let mut best = None;
        let mut tried = Vec::new();
        for rate in (0..RATES).map(|step| FIRST_RATE * RATE_STEP.powi(step) * trial.peak_rate()) {
            let Some(mix) = self.solve(&vec![rate; self.columns.len()], bound) else { break };
            if mix.columns.len() < 2 || tried.contains(&mix.name()) {
                continue;
            }
            tried.push(mix.name());
            let least = cost(&mix.candidate.deployment);
            let found = trial.on_sample().size(&mix.candidate, bound.min(1.3 * least), bound.min(1.5 * least));
            if let Some(found) = found.and_then(|found| trial.size(&mix.candidate, cost(&found), bound)) {
                (bound, best) = (cost(&found), Some(found));
            }
        }
        best
    }

    /// Searches for a mix when some devices are in limited supply, so that adding replicas may be impossible. It sizes
    /// the pool with the most misses for a higher rate and solves again, which moves traffic off that pool.
    fn rebalance(&self, trial: &Trial, bound: f64) -> Option<Deployment> {
        let mut rates = vec![FIRST_RATE * trial.peak_rate(); self.columns.len()];
        let mut culprits = Vec::new();
        while culprits.len() < REBALANCINGS {
            let mix = self.solve(&rates, bound)?;
            let deployment = &mix.candidate.deployment;
            let name = mix.name();
            let culprit = match culprits.iter().find(|(known, _)| *known == name) {
                Some(&(_, culprit)) => culprit,
                None => {
                    // A single kind has already been searched, so it needs no simulation here.
                    let pool = match mix.columns.len() {
                        1 => Some(0),
                        _ => trial.on_sample().culprit(deployment).or_else(|| trial.culprit(deployment)),
                    };
                    let Some(pool) = pool else { return Some(mix.candidate.deployment) };
                    culprits.push((name, mix.columns[pool]));
                    mix.columns[pool]
                }
            };
            rates[culprit] *= REBALANCING_STEP;
        }
        None
    }
}

/// Returns the cheapest mix that it finds for less than `bound`.
pub(super) fn search(
    question: &Question,
    traffic: &Traffic,
    searches: &[DeviceSearch],
    trial: &Trial,
    bound: f64,
) -> Option<Deployment> {
    let buckets = buckets(traffic);
    let problem = MixProblem {
        question,
        columns: columns(question, traffic, searches, &buckets),
        supplies: searches.iter().map(|search| search.device.supply.unwrap_or(0) as u64).collect(),
        slices: (ALL_SLICES / buckets.len() as u32).max(LEAST_SLICES),
        buckets,
    };
    let grown = problem.grow(trial, bound);
    let is_scarce = problem.columns.iter().any(|column| column.replica.setup.device.supply.is_some());
    is_scarce.then(|| problem.rebalance(trial, grown.as_ref().map_or(bound, cost))).flatten().or(grown)
}
