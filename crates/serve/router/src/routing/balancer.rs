//! The policies. DualMap gives each prefix two workers by hashing, which every router does alike.

use std::collections::HashMap;
use std::time::Duration;

use super::Prompt;
use super::load::Load;
use super::prefixes::{Prefix, Prefixes};

/// Shares of the traffic are taken over about this many requests for each worker.
const WINDOW_PER_WORKER: f64 = 64.0;
/// With fewer, a prefix's share says little.
const HOT_BRANCHES: u8 = 8;
/// A conversation has one request at a time, so this many on its worker show that there are others.
const CROWD: usize = 2;
/// An idle worker keeps even a hot prefix if another would need this part of the target to compute it.
const DEAR_PREFIX: f64 = 0.1;
/// Differences below these do not override the hash, so that routers which see different traffic mostly agree.
const LOAD_SLACK: Slack = Slack { factor: 1.25, requests: 0.5 };
const SHARE_SLACK: Slack = Slack { factor: 1.1, requests: 2.0 };

struct Slack {
    factor: f64,
    requests: f64,
}

impl Slack {
    fn exceeds(&self, one: f64, other: f64) -> bool {
        one > self.factor * other + self.requests
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    DualMap { first_token_target: Duration },
    RoundRobin,
    LeastLoaded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkerId {
    /// Which prefixes hash to it.
    place: u64,
    life: u32,
}

impl WorkerId {
    /// All routers must know a worker by one `name`. `life` differs between workers, and once a cache is lost.
    pub fn new(name: &str, life: u32) -> Self {
        let hash = blake3::hash(name.as_bytes());
        Self { place: u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer")), life }
    }

    /// Rendezvous hashing: a worker that comes or goes changes no order among the others.
    fn score(self, key: u64) -> u64 {
        let mix = |bits: u64, (shift, factor): (u32, u64)| (bits ^ bits >> shift).wrapping_mul(factor);
        [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)].into_iter().fold(self.place ^ key, mix)
    }
}

/// A request at its worker, which counts as load until it is handed back.
#[derive(Debug)]
#[must_use]
pub struct Ticket {
    pub worker: WorkerId,
    queued_tokens: usize,
    /// Its own, and those that were before it.
    awaited_tokens: Option<usize>,
}

pub struct Balancer {
    policy: Policy,
    loads: HashMap<u32, Load>,
    prefixes: Prefixes,
    requests: u32,
    /// How many requests are in the window.
    recent: f64,
}

/// One request's view of the fleet.
struct Choice<'a> {
    loads: &'a HashMap<u32, Load>,
    workers: &'a [WorkerId],
    prompt: &'a Prompt,
    known: &'a [Prefix],
    /// The blocks that so many prompts begin with that every worker should have them.
    hot: usize,
}

impl Balancer {
    pub fn new(policy: Policy) -> Self {
        Self { policy, loads: HashMap::new(), prefixes: Prefixes::default(), requests: 0, recent: 0.0 }
    }

    /// `None` if there are no workers.
    pub fn choose(&mut self, prompt: &Prompt, workers: &[WorkerId]) -> Option<Ticket> {
        let window = WINDOW_PER_WORKER * workers.len() as f64;
        let (turn, fading) = ((self.requests as usize).checked_rem(workers.len())?, (-window.recip()).exp());
        // A new worker has no share to catch up on.
        let fresh = || Load::new(self.recent / workers.len() as f64);
        workers.iter().for_each(|worker| self.loads.entry(worker.life).or_insert_with(fresh).recent *= fading);
        (self.requests, self.recent) = (self.requests.wrapping_add(1), self.recent * fading + 1.0);

        let known = self.prefixes.find(prompt);
        let fair_share = self.recent / workers.len() as f64;
        let is_hot =
            |prefix: &Prefix| prefix.branches >= HOT_BRANCHES && prefix.passes(self.requests, window) >= fair_share;
        let hot = known.iter().rposition(is_hot).map_or(0, |index| index + 1);
        let choice = Choice { loads: &self.loads, workers, prompt, known: &known, hot };
        let worker = match self.policy {
            Policy::RoundRobin => workers[turn],
            Policy::LeastLoaded => choice.least_loaded(workers.iter().copied())?,
            Policy::DualMap { first_token_target } => choice.dual_map(first_token_target.as_secs_f64(), fair_share)?,
        };

        let queued_tokens = choice.uncached_tokens(worker);
        let load = self.loads.get_mut(&worker.life)?;
        self.prefixes.record(prompt, &known, load.requests >= CROWD, worker.life, self.requests, window);
        load.requests += 1;
        load.queued_tokens += queued_tokens;
        load.recent += 1.0;
        Some(Ticket { worker, queued_tokens, awaited_tokens: Some(load.queued_tokens) })
    }

    /// The request's prompt is done, after `time` if that is known. Only the first call counts.
    pub fn start(&mut self, ticket: &mut Ticket, time: Option<Duration>) {
        let Some((tokens, load)) = ticket.awaited_tokens.take().zip(self.loads.get_mut(&ticket.worker.life)) else {
            return;
        };
        load.queued_tokens = load.queued_tokens.saturating_sub(ticket.queued_tokens);
        time.into_iter().for_each(|time| load.observe(tokens, time));
    }

    pub fn end(&mut self, mut ticket: Ticket) {
        self.start(&mut ticket, None);
        self.loads
            .get_mut(&ticket.worker.life)
            .into_iter()
            .for_each(|load| load.requests = load.requests.saturating_sub(1));
    }

    /// Forgets a worker that has gone. Its tickets may still be handed back.
    pub fn retire(&mut self, worker: WorkerId) {
        self.loads.remove(&worker.life);
    }
}

impl Choice<'_> {
    fn load(&self, worker: WorkerId) -> &Load {
        &self.loads[&worker.life]
    }

    fn least_loaded(&self, workers: impl Iterator<Item = WorkerId>) -> Option<WorkerId> {
        workers.min_by(|&one, &other| {
            let (one, other) = (self.load(one), self.load(other));
            one.weight().total_cmp(&other.weight()).then(one.recent.total_cmp(&other.recent))
        })
    }

    fn uncached_tokens(&self, worker: WorkerId) -> usize {
        let held = self.known.iter().rposition(|prefix| prefix.holders.contains(&Some(worker.life)));
        let last = held.max(self.hot.checked_sub(1));
        self.prompt.tokens - last.map_or(0, |index| self.prompt.blocks[index].end)
    }

    fn seconds(&self, worker: WorkerId) -> f64 {
        self.load(worker).seconds_to_first_token(self.uncached_tokens(worker))
    }

    fn soonest(&self, workers: impl Iterator<Item = WorkerId>) -> Option<WorkerId> {
        workers.min_by(|&one, &other| self.seconds(one).total_cmp(&self.seconds(other)))
    }

    fn dual_map(&self, target: f64, fair_share: f64) -> Option<WorkerId> {
        if let Some(holder) = self.idle_holder(DEAR_PREFIX * target) {
            return Some(holder);
        }
        // The first block that is not hot is the key, so the prompts behind a hot prefix spread over all workers.
        let Some(key) = self.prompt.blocks.get(self.hot) else {
            return self.least_loaded(self.workers.iter().copied());
        };
        let best_but = |taken| {
            self.workers
                .iter()
                .copied()
                .filter(|&worker| Some(worker) != taken)
                .max_by_key(|worker| worker.score(key.hash))
        };
        let first = best_but(None)?;
        let second = best_but(Some(first)).unwrap_or(first);
        let favourite = self.cached(fair_share).unwrap_or_else(|| self.lighter(first, second));
        let meets_target = |&worker: &WorkerId| self.seconds(worker) <= target;
        if meets_target(&favourite) {
            return Some(favourite);
        }
        // A worker beyond these gets the request only if that saves the target, or overload would scatter all caches.
        let nearest = self.soonest([favourite, first, second].into_iter());
        nearest
            .filter(meets_target)
            .or_else(|| self.soonest(self.workers.iter().copied()).filter(meets_target))
            .or(nearest)
    }

    /// One that has all that is known of the prompt, if that would take `seconds` to compute.
    fn idle_holder(&self, seconds: f64) -> Option<WorkerId> {
        let (prefix, block) = self.known.iter().zip(&self.prompt.blocks).next_back()?;
        self.workers.iter().copied().find(|&worker| {
            let load = self.load(worker);
            prefix.holders.contains(&Some(worker.life))
                && load.requests == 0
                && load.seconds_to_first_token(block.end) > seconds
        })
    }

    /// The worker with the longest prefix. It is one of the two candidates unless the fleet or the key has changed.
    fn cached(&self, fair_share: f64) -> Option<WorkerId> {
        let (prefix, holder) = self.known[self.hot..].iter().rev().find_map(|prefix| {
            let holders = self.workers.iter().copied().filter(|worker| prefix.holders.contains(&Some(worker.life)));
            Some((prefix, self.least_loaded(holders)?))
        })?;
        // A shared prefix must not draw ever more conversations to one worker.
        let is_crowded = prefix.branches > 0 && SHARE_SLACK.exceeds(self.load(holder).recent, fair_share);
        (!is_crowded).then_some(holder)
    }

    fn lighter(&self, first: WorkerId, second: WorkerId) -> WorkerId {
        let (one, other) = (self.load(first), self.load(second));
        let is_busier = LOAD_SLACK.exceeds(one.weight(), other.weight());
        let has_had_more = SHARE_SLACK.exceeds(one.recent, other.recent);
        if is_busier || has_had_more && !LOAD_SLACK.exceeds(other.weight(), one.weight()) { second } else { first }
    }
}
