//! A model with its running engine, and the limits and metrics that all its requests share.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use flowrig_engine::Engine;
use flowrig_protocol::admission::{Admission, Usage};
use flowrig_protocol::{ApiError, Caller};
use flowrig_scheduler::Claim;
use rand::prelude::*;
use tokio::sync::Semaphore;

use crate::ServedModel;
use crate::background::Background;
use crate::metrics::Metrics;

#[derive(Clone, Copy)]
pub struct ServiceOptions {
    /// This many choices may run or wait.
    pub max_queued: usize,
    /// The prompts, tools and grammars of all requests in progress may take this much memory.
    pub max_queued_bytes: usize,
    pub honours_priority: bool,
    /// This seeds the generator that gives seeds to requests that have none.
    pub seed: Option<u64>,
    /// One API key may have this many grammars and large bodies worked on at once.
    pub compilers: usize,
    /// An engine step that takes longer than this counts as hung.
    pub step_timeout: Duration,
}

impl Default for ServiceOptions {
    fn default() -> Self {
        Self {
            max_queued: usize::MAX,
            max_queued_bytes: usize::MAX,
            honours_priority: true,
            seed: None,
            compilers: Semaphore::MAX_PERMITS,
            step_timeout: Duration::MAX,
        }
    }
}

pub struct Service {
    pub model: ServedModel,
    pub(crate) engine: Engine,
    pub(crate) metrics: Metrics,
    pub(crate) admission: Arc<Admission>,
    pub(crate) background: Background,
    options: ServiceOptions,
    seeds: Mutex<StdRng>,
}

impl Service {
    pub fn new(model: ServedModel, engine: Engine, options: ServiceOptions) -> Arc<Self> {
        Arc::new(Self {
            metrics: Metrics::new(model.name(), engine.capacity()),
            admission: Admission::new(Usage { choices: options.max_queued, bytes: options.max_queued_bytes }),
            background: Background::new(options.compilers),
            seeds: Mutex::new(StdRng::seed_from_u64(options.seed.unwrap_or_else(rand::random))),
            model,
            engine,
            options,
        })
    }

    /// Returns a new seed for a request that has none.
    pub(crate) fn next_seed(&self) -> u64 {
        self.seeds.lock().unwrap_or_else(PoisonError::into_inner).random()
    }

    /// Returns what decides the place of a caller's request in the scheduler's queue.
    pub(crate) fn claim(&self, caller: Caller, priority: i64) -> Claim {
        Claim { client: caller.client, priority: if self.options.honours_priority { priority } else { 0 }, sibling: 0 }
    }

    /// Fails if the engine has stopped or seems to hang.
    pub(crate) fn health(&self) -> Result<(), ApiError> {
        let time = self.engine.status().map_err(ApiError::unavailable)?.step_time();
        if time > self.options.step_timeout {
            let message =
                format!("The engine seems to hang: a step has taken {time:.1?}, which is over --step-timeout.");
            return Err(ApiError::unavailable(message));
        }
        Ok(())
    }
}
