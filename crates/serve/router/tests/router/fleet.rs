//! A simulated fleet on a virtual clock. Each worker computes its prompts in turn, and has an LRU cache of blocks.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use flowrig_router::routing::{Balancer, Policy, Prompt, PromptHasher, Ticket, WorkerId};

pub const BLOCK_TOKENS: usize = 512;
const SECONDS_PER_OUTPUT_TOKEN: f64 = 0.03;

pub struct Arrival {
    pub seconds: f64,
    /// Equal ids stand for equal tokens after equal prefixes.
    pub blocks: Vec<u32>,
    pub tokens: usize,
    pub output_tokens: usize,
}

impl Arrival {
    pub fn prompt(&self) -> Prompt {
        let mut hasher = PromptHasher::new("");
        for (start, id) in (0..self.tokens).step_by(BLOCK_TOKENS).zip(&self.blocks) {
            hasher.push_text(&id.to_le_bytes().repeat(BLOCK_TOKENS.min(self.tokens - start)));
        }
        hasher.finish()
    }
}

#[derive(Clone, Copy)]
pub struct Fleet {
    pub workers: usize,
    /// The routers take requests in turn, and know nothing of each other.
    pub routers: usize,
    pub cache_blocks: usize,
    pub tokens_per_second: f64,
}

#[derive(Debug)]
pub struct Figures {
    pub hit_rate: f64,
    /// These are the busiest worker's requests, computed prompt tokens and output tokens, each divided by the mean.
    pub peak_loads: [f64; 3],
    pub p90_first_token_seconds: f64,
}

#[derive(Default)]
struct Worker {
    last_uses: HashMap<u32, u64>,
    by_use: BTreeMap<u64, u32>,
    uses: u64,
    busy_until: f64,
    loads: [usize; 3],
}

impl Worker {
    /// Adds a prompt's blocks to the cache, and returns how many of the first ones were there already.
    fn cache(&mut self, blocks: &[u32], capacity: usize) -> usize {
        let hits = blocks.iter().take_while(|block| self.last_uses.contains_key(block)).count();
        for &block in blocks.iter().rev() {
            self.uses += 1;
            self.last_uses.insert(block, self.uses).map(|last| self.by_use.remove(&last));
            self.by_use.insert(self.uses, block);
        }
        while self.by_use.len() > capacity {
            self.last_uses.remove(&self.by_use.pop_first().unwrap().1);
        }
        hits
    }
}

pub fn ids(workers: usize) -> Vec<WorkerId> {
    (0..workers as u32).map(|index| WorkerId::new(&format!("worker {index}"), index)).collect()
}

impl Fleet {
    pub fn run(self, policy: Policy, arrivals: &[Arrival]) -> Figures {
        let ids = ids(self.workers);
        let time = Duration::from_secs_f64;
        let mut workers = Vec::from_iter(ids.iter().map(|_| Worker::default()));
        let mut routers = Vec::from_iter((0..self.routers).map(|_| Balancer::new(policy)));
        // Each request waits here for its first token and then for its end, by that time and its index.
        let mut pending = BTreeMap::<(Duration, usize), (Ticket, bool)>::new();
        let mut waits = Vec::new();
        for (index, arrival) in arrivals.iter().enumerate() {
            while let Some(due) = pending.first_entry().filter(|due| due.key().0 <= time(arrival.seconds)) {
                let ((at, index), (mut ticket, has_started)) = due.remove_entry();
                let router = &mut routers[index % self.routers];
                let Arrival { seconds, output_tokens, .. } = &arrivals[index];
                if has_started {
                    router.end(ticket);
                } else {
                    router.start(&mut ticket, Some(at.saturating_sub(time(*seconds))));
                    pending
                        .insert((at + time(*output_tokens as f64 * SECONDS_PER_OUTPUT_TOKEN), index), (ticket, true));
                }
            }
            let ticket = routers[index % self.routers].choose(&arrival.prompt(), &ids).unwrap();
            let worker = &mut workers[ids.iter().position(|&id| id == ticket.worker).unwrap()];
            let hits = worker.cache(&arrival.blocks[..arrival.tokens / BLOCK_TOKENS], self.cache_blocks);
            let computed = arrival.tokens - hits * BLOCK_TOKENS;
            worker.busy_until = worker.busy_until.max(arrival.seconds) + computed as f64 / self.tokens_per_second;
            worker.loads.iter_mut().zip([1, computed, arrival.output_tokens]).for_each(|(load, more)| *load += more);
            waits.push(worker.busy_until - arrival.seconds);
            pending.insert((time(worker.busy_until), index), (ticket, false));
        }
        waits.sort_by(f64::total_cmp);
        let loads = |kind: usize| workers.iter().map(move |worker| worker.loads[kind] as f64);
        Figures {
            hit_rate: 1.0 - loads(1).sum::<f64>() / arrivals.iter().map(|arrival| arrival.tokens as f64).sum::<f64>(),
            peak_loads: [0, 1, 2]
                .map(|kind| loads(kind).fold(0.0, f64::max) * self.workers as f64 / loads(kind).sum::<f64>()),
            p90_first_token_seconds: waits[waits.len() * 9 / 10],
        }
    }
}
