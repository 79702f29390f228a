//! Chooses a worker by one of the policies, and tracks the load that it has sent to each.
//!
//! The default policy follows the DualMap paper. Every router hashes a prefix to the same two workers, and prefers the
//! one that has the prefix cached as long as that meets the target for the first token. A *hot* prefix, such as a
//! common system prompt, begins so many prompts that every worker should cache it, so the hash is taken from the block
//! after it. A *block* is a hashed run of a [`Prompt`], and a *holder* is a worker that was recently sent a prefix.

use std::collections::HashMap;
use std::time::Duration;

use super::Prompt;
use super::load::Load;
use super::prefixes::{Prefix, Prefixes};

/// Shares of the traffic are measured over a window of about this many requests for each worker.
const WINDOW_PER_WORKER: f64 = 64.0;
/// A prefix is hot only if this many prompts diverge after it. By traffic alone, one busy conversation would be hot.
const HOT_BRANCHES: u8 = 8;
/// A conversation has one request at a time, so this many on its worker show that it is not alone there.
const CROWDED_REQUESTS: usize = 2;
/// A request goes to an idle holder of its prefix, even a hot one, if computing the prefix again would take more than
/// this fraction of the target for the first token.
const COSTLY_PREFIX: f64 = 0.1;
/// Differences in load or in share of the traffic that are within these margins do not override the hash, so that
/// routers which see different traffic mostly agree.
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
    /// This decides which prefixes hash to the worker.
    name_hash: u64,
    incarnation: u32,
}

impl WorkerId {
    /// All routers must know a worker by the same `name`. The `incarnation` must be unique within this router, and must
    /// change whenever the worker loses its cache.
    pub fn new(name: &str, incarnation: u32) -> Self {
        let hash = blake3::hash(name.as_bytes());
        Self { name_hash: u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer")), incarnation }
    }

    /// Ranks the worker for `key` by rendezvous hashing. That moves as few prefixes as the paper's two rings when a
    /// worker comes or goes, and is even without virtual nodes.
    fn score(self, key: u64) -> u64 {
        let mix = |bits: u64, (shift, factor): (u32, u64)| (bits ^ bits >> shift).wrapping_mul(factor);
        [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)].into_iter().fold(self.name_hash ^ key, mix)
    }
}

/// A request counts as load on its worker until its ticket is handed back to [`Balancer::end`].
#[derive(Debug)]
#[must_use]
pub struct Ticket {
    pub worker: WorkerId,
    /// This is the request's own number of uncached prompt tokens.
    queued_tokens: usize,
    /// These are its own tokens and those queued before it. It is `None` once the prompt has been computed.
    awaited_tokens: Option<usize>,
}

pub struct Balancer {
    policy: Policy,
    /// This holds the load of each worker, by its incarnation.
    loads: HashMap<u32, Load>,
    prefixes: Prefixes,
    /// This counts all requests, and serves as the clock.
    requests: u32,
    /// This counts the requests in the window, with older ones decayed.
    recent: f64,
}

/// Everything that the choice of a worker for one request depends on.
struct Decision<'a> {
    loads: &'a HashMap<u32, Load>,
    workers: &'a [WorkerId],
    prompt: &'a Prompt,
    /// These are the records of the prompt's first blocks, as far as it has been seen before.
    known: &'a [Prefix],
    /// This many of the prompt's first blocks are hot.
    hot_blocks: usize,
}

impl Balancer {
    pub fn new(policy: Policy) -> Self {
        Self { policy, loads: HashMap::new(), prefixes: Prefixes::default(), requests: 0, recent: 0.0 }
    }

    /// Chooses one of `workers` for the prompt, and counts the request as its load. Returns `None` if there is none.
    pub fn choose(&mut self, prompt: &Prompt, workers: &[WorkerId]) -> Option<Ticket> {
        let window = WINDOW_PER_WORKER * workers.len() as f64;
        let turn = (self.requests as usize).checked_rem(workers.len())?;
        let decay = (-window.recip()).exp();
        // A new worker starts with an equal share, so that it is not flooded until it has caught up.
        let new_load = || Load::new(self.recent / workers.len() as f64);
        workers.iter().for_each(|worker| self.loads.entry(worker.incarnation).or_insert_with(new_load).recent *= decay);
        self.requests = self.requests.wrapping_add(1);
        self.recent = self.recent * decay + 1.0;

        let known = self.prefixes.find(prompt);
        let fair_share = self.recent / workers.len() as f64;
        let is_hot = |prefix: &Prefix| {
            prefix.branches >= HOT_BRANCHES && prefix.recent_uses(self.requests, window) >= fair_share
        };
        let hot_blocks = known.iter().rposition(is_hot).map_or(0, |index| index + 1);
        let decision = Decision { loads: &self.loads, workers, prompt, known: &known, hot_blocks };
        let worker = match self.policy {
            Policy::RoundRobin => workers[turn],
            Policy::LeastLoaded => decision.least_loaded(workers.iter().copied())?,
            Policy::DualMap { first_token_target } => {
                decision.dual_map(first_token_target.as_secs_f64(), fair_share)?
            }
        };

        let queued_tokens = decision.uncached_tokens(worker);
        let load = self.loads.get_mut(&worker.incarnation)?;
        self.prefixes.record(
            prompt,
            &known,
            load.requests >= CROWDED_REQUESTS,
            worker.incarnation,
            self.requests,
            window,
        );
        load.requests += 1;
        load.queued_tokens += queued_tokens;
        load.recent += 1.0;
        Some(Ticket { worker, queued_tokens, awaited_tokens: Some(load.queued_tokens) })
    }

    /// Records that the request's prompt has been computed, after `time` if that is known. Only the first call counts.
    pub fn start(&mut self, ticket: &mut Ticket, time: Option<Duration>) {
        let Some((tokens, load)) = ticket.awaited_tokens.take().zip(self.loads.get_mut(&ticket.worker.incarnation))
        else {
            return;
        };
        load.queued_tokens = load.queued_tokens.saturating_sub(ticket.queued_tokens);
        time.into_iter().for_each(|time| load.observe(tokens, time));
    }

    pub fn end(&mut self, mut ticket: Ticket) {
        self.start(&mut ticket, None);
        if let Some(load) = self.loads.get_mut(&ticket.worker.incarnation) {
            load.requests = load.requests.saturating_sub(1);
        }
    }

    /// Forgets a worker that has gone. Its tickets may still be handed back.
    pub fn retire(&mut self, worker: WorkerId) {
        self.loads.remove(&worker.incarnation);
    }
}

impl Decision<'_> {
    fn load(&self, worker: WorkerId) -> &Load {
        &self.loads[&worker.incarnation]
    }

    fn least_loaded(&self, workers: impl Iterator<Item = WorkerId>) -> Option<WorkerId> {
        let order = |one: &Load, other: &Load| {
            one.weight().total_cmp(&other.weight()).then(one.recent.total_cmp(&other.recent))
        };
        workers.min_by(|&one, &other| order(self.load(one), self.load(other)))
    }

    fn uncached_tokens(&self, worker: WorkerId) -> usize {
        let held = self.known.iter().rposition(|prefix| prefix.holders.contains(&Some(worker.incarnation)));
        let last = held.max(self.hot_blocks.checked_sub(1));
        self.prompt.tokens - last.map_or(0, |index| self.prompt.blocks[index].end)
    }

    /// Estimates the time to the request's first token on `worker`.
    fn seconds(&self, worker: WorkerId) -> f64 {
        self.load(worker).seconds_to_first_token(self.uncached_tokens(worker))
    }

    fn soonest(&self, workers: impl Iterator<Item = WorkerId>) -> Option<WorkerId> {
        workers.min_by(|&one, &other| self.seconds(one).total_cmp(&self.seconds(other)))
    }

    fn dual_map(&self, target: f64, fair_share: f64) -> Option<WorkerId> {
        if let Some(holder) = self.idle_holder(COSTLY_PREFIX * target) {
            return Some(holder);
        }
        // The first block that is not hot is the key, so the prompts behind a hot prefix spread over all workers.
        let Some(key) = self.prompt.blocks.get(self.hot_blocks) else {
            return self.least_loaded(self.workers.iter().copied());
        };
        let best_except = |taken| {
            let others = self.workers.iter().copied().filter(|&worker| Some(worker) != taken);
            others.max_by_key(|worker| worker.score(key.hash))
        };
        let first = best_except(None)?;
        let second = best_except(Some(first)).unwrap_or(first);
        let favourite = self.best_holder(fair_share).unwrap_or_else(|| self.lighter(first, second));
        let meets_target = |&worker: &WorkerId| self.seconds(worker) <= target;
        if meets_target(&favourite) {
            return Some(favourite);
        }
        // Any other worker gets the request only if that meets the target. Otherwise overload would scatter all caches.
        let nearest = self.soonest([favourite, first, second].into_iter());
        nearest
            .filter(meets_target)
            .or_else(|| self.soonest(self.workers.iter().copied()).filter(meets_target))
            .or(nearest)
    }

    /// Returns an idle holder of the prompt's longest known prefix, if that prefix would take over `seconds` to
    /// compute.
    fn idle_holder(&self, seconds: f64) -> Option<WorkerId> {
        let (prefix, block) = self.known.iter().zip(&self.prompt.blocks).next_back()?;
        self.workers.iter().copied().find(|&worker| {
            let load = self.load(worker);
            prefix.holders.contains(&Some(worker.incarnation))
                && load.requests == 0
                && load.seconds_to_first_token(block.end) > seconds
        })
    }

    /// Returns the holder of the longest prefix beyond the hot blocks, unless that prefix is shared and the worker has
    /// clearly more than its share of the traffic. It is one of the two hashed workers, unless the fleet or the key has
    /// changed.
    fn best_holder(&self, fair_share: f64) -> Option<WorkerId> {
        let (prefix, holder) = self.known[self.hot_blocks..].iter().rev().find_map(|prefix| {
            let holders =
                self.workers.iter().copied().filter(|worker| prefix.holders.contains(&Some(worker.incarnation)));
            Some((prefix, self.least_loaded(holders)?))
        })?;
        // A shared prefix must not draw ever more conversations to one worker.
        let is_crowded = prefix.branches > 0 && SHARE_SLACK.exceeds(self.load(holder).recent, fair_share);
        (!is_crowded).then_some(holder)
    }

    /// Returns `first`, unless it has clearly more load or clearly more of the recent traffic than `second`.
    fn lighter(&self, first: WorkerId, second: WorkerId) -> WorkerId {
        let [one, other] = [first, second].map(|worker| self.load(worker));
        let is_busier = LOAD_SLACK.exceeds(one.weight(), other.weight());
        let has_had_more = SHARE_SLACK.exceeds(one.recent, other.recent);
        if is_busier || has_had_more && !LOAD_SLACK.exceeds(other.weight(), one.weight()) { second } else { first }
    }
}
