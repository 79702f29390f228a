//! The answer to `/workers`.
//!
//! It holds no credentials: a worker's URL cannot have any, and the reason why a worker is down is only logged, since
//! it may quote the worker, and the worker may quote its key.

use serde_json::{Value, json};

use crate::fleet::Fleet;
use crate::worker::{Health, Worker};

pub(crate) fn workers(fleet: &Fleet) -> Value {
    let entries = Vec::from_iter(fleet.workers().iter().map(|worker| entry(fleet, worker)));
    json!({"object": "list", "data": entries})
}

fn entry(fleet: &Fleet, worker: &Worker) -> Value {
    let state = match worker.health() {
        Health::Closed => "down",
        Health::Silent => "silent",
        Health::Up | Health::Slow if worker.is_failing() => "failing",
        Health::Slow => "slow",
        Health::Up => "up",
    };
    let profile = worker.profile();
    let profile = profile.as_deref();
    json!({
        "url": worker.url,
        "state": state,
        "models": Vec::from_iter(profile.into_iter().flat_map(|profile| profile.names())),
        "pools": fleet.pools_of(worker),
        "role": profile.and_then(|profile| profile.role()),
        "continues_replies": profile.is_some_and(|profile| profile.card.is_some()),
        "num_requests_waiting": profile.map_or(0, |profile| profile.series.waiting.get()),
        "num_requests_running": profile.map_or(0, |profile| profile.series.running.get()),
    })
}
