//! Bounds the number of requests that are running or waiting, and the memory that they hold.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::ApiError;

/// The share of the queue that requests take: their choices (`n` for each prompt), and their bytes of memory.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub choices: usize,
    pub bytes: usize,
}

pub struct Admission {
    limits: Usage,
    /// This holds the usage of each API key that has requests in progress, by the key's index.
    clients: Mutex<HashMap<u32, Usage>>,
}

/// A request counts against the limits until its permit is dropped.
pub struct Permit {
    admission: Arc<Admission>,
    client: u32,
    usage: Usage,
}

fn queue_is_full(cause: String) -> ApiError {
    ApiError::unavailable(format!("The queue is full: {cause}. Try again later."))
}

fn too_many_bytes(limit: usize) -> String {
    format!("its requests hold {} MiB of prompts, pictures, tools and grammars", limit >> 20)
}

impl Admission {
    pub fn new(limits: Usage) -> Arc<Self> {
        Arc::new(Self { limits, clients: Mutex::default() })
    }

    fn clients(&self) -> MutexGuard<'_, HashMap<u32, Usage>> {
        self.clients.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if the queue is full, unless `client` holds less than an equal share of it among the keys that are using
    /// it.
    fn has_room(&self, clients: &HashMap<u32, Usage>, client: u32) -> Result<(), ApiError> {
        let Some(own) = clients.get(&client) else { return Ok(()) };
        let is_over = |measure: fn(&Usage) -> usize| {
            let limit = measure(&self.limits);
            clients.values().map(measure).sum::<usize>() >= limit && measure(own) >= limit.div_ceil(clients.len())
        };
        let cause = if is_over(|usage| usage.choices) {
            format!("--max-num-queued-reqs allows {} requests to run or wait", self.limits.choices)
        } else if is_over(|usage| usage.bytes) {
            too_many_bytes(self.limits.bytes)
        } else {
            return Ok(());
        };
        Err(queue_is_full(cause))
    }

    /// Fails if `admit` would, so that a request can be refused before it is parsed.
    pub fn check(&self, client: u32) -> Result<(), ApiError> {
        self.has_room(&self.clients(), client)
    }

    pub fn admit(self: &Arc<Self>, client: u32, usage: Usage) -> Result<Permit, ApiError> {
        let mut clients = self.clients();
        self.has_room(&clients, client)?;
        let own = clients.entry(client).or_default();
        *own = Usage { choices: own.choices + usage.choices, bytes: own.bytes + usage.bytes };
        Ok(Permit { admission: Arc::clone(self), client, usage })
    }
}

impl Permit {
    /// Counts `bytes` more for this request. It fails if other requests have used up the memory meanwhile.
    pub fn grow(&mut self, bytes: usize) -> Result<(), ApiError> {
        let mut clients = self.admission.clients();
        let limit = self.admission.limits.bytes;
        let others = clients.values().map(|usage| usage.bytes).sum::<usize>() - self.usage.bytes;
        let share = limit.div_ceil(clients.len());
        let own = clients.get_mut(&self.client).expect("a permit's usage is counted");
        if others >= limit && own.bytes >= share {
            return Err(queue_is_full(too_many_bytes(limit)));
        }
        own.bytes += bytes;
        self.usage.bytes += bytes;
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut clients = self.admission.clients();
        let own = clients.remove(&self.client).expect("a permit's usage is counted");
        if own.choices > self.usage.choices {
            let rest = Usage { choices: own.choices - self.usage.choices, bytes: own.bytes - self.usage.bytes };
            clients.insert(self.client, rest);
        }
    }
}
