//! A model with its running engine.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use flowrig_engine::Engine;
use flowrig_scheduler::Claim;
use rand::prelude::*;
use tokio::sync::Semaphore;

use crate::admission::{Admission, Usage};
use crate::background::Background;
use crate::job::Plan;
use crate::metrics::Metrics;
use crate::{ApiError, Job, Output, ServedModel, Tenant};

#[derive(Clone, Copy)]
pub struct ServiceOptions {
    /// Choices that may run or wait.
    pub max_queued: usize,
    /// What they may hold.
    pub max_queued_bytes: usize,
    pub honours_priority: bool,
    /// Of the seeds for requests that have none.
    pub seed: Option<u64>,
    /// How many grammars and large bodies are worked on at once for one API key.
    pub compilers: usize,
    /// A step that takes longer counts as hung.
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

/// Where a request comes from.
#[derive(Clone, Copy)]
pub struct Caller {
    /// The index of its API key.
    pub client: u32,
    pub tenant: Tenant,
    pub arrived: Instant,
    /// For a job that has none.
    pub(crate) seed: Option<u64>,
}

impl Caller {
    pub fn now() -> Self {
        Self { client: 0, tenant: Tenant::default(), arrived: Instant::now(), seed: None }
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

    /// Takes as long as the job's grammar takes to compile.
    pub fn start(self: &Arc<Self>, job: Job, caller: Caller) -> Result<Output, ApiError> {
        self.start_unless(job, caller, &AtomicBool::new(false))
    }

    /// Gives up compiling the job's grammar once `is_cancelled` is set.
    pub(crate) fn start_unless(
        self: &Arc<Self>,
        mut job: Job,
        caller: Caller,
        is_cancelled: &AtomicBool,
    ) -> Result<Output, ApiError> {
        job.cache_salt = caller.tenant.salt(&job.cache_salt);
        let seed = caller.seed.unwrap_or_else(|| self.seeds.lock().unwrap_or_else(PoisonError::into_inner).random());
        let Plan { requests, guide, bytes } = job.plan(&self.model, seed, self.claim(&job, caller), is_cancelled)?;
        let permit = self.admission.admit(caller.client, Usage { choices: requests.len(), bytes })?;
        let generation = self.engine.submit(requests, guide)?;
        Ok(Output::new(Arc::clone(self), job, caller, generation, permit))
    }

    pub(crate) fn claim(&self, job: &Job, caller: Caller) -> Claim {
        let priority = if self.options.honours_priority { job.priority } else { 0 };
        Claim { client: caller.client, priority, sibling: 0 }
    }

    pub(crate) fn health(&self) -> Result<(), ApiError> {
        let time = self.engine.status()?.step_time();
        if time > self.options.step_timeout {
            let message =
                format!("The engine seems to hang: a step has taken {time:.1?}, which is over --step-timeout.");
            return Err(ApiError::unavailable(message));
        }
        Ok(())
    }
}
