//! Bounds the number of requests that are running or waiting.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::ApiError;

pub(crate) struct Admission {
    limit: usize,
    /// The choices in progress, for each client that has any.
    counts: Mutex<HashMap<u32, usize>>,
}

/// Holds places until it is dropped.
pub(crate) struct Permit {
    admission: Arc<Admission>,
    client: u32,
    places: usize,
}

impl Admission {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, counts: Mutex::default() })
    }

    fn counts(&self) -> MutexGuard<'_, HashMap<u32, usize>> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A client that has less than an equal share gets in even when others have filled the queue.
    fn has_room(&self, counts: &HashMap<u32, usize>, client: u32) -> Result<(), ApiError> {
        let (own, clients) = counts.get(&client).map_or((0, counts.len() + 1), |&own| (own, counts.len()));
        if counts.values().sum::<usize>() < self.limit || own < self.limit.div_ceil(clients) {
            return Ok(());
        }
        Err(ApiError::unavailable(format!(
            "The queue is full: --max-num-queued-reqs allows {} requests to run or wait. Try again later.",
            self.limit
        )))
    }

    /// Lets a request be refused before it is read.
    pub fn check(&self, client: u32) -> Result<(), ApiError> {
        self.has_room(&self.counts(), client)
    }

    pub fn admit(self: &Arc<Self>, client: u32, places: usize) -> Result<Permit, ApiError> {
        let mut counts = self.counts();
        self.has_room(&counts, client)?;
        *counts.entry(client).or_default() += places;
        Ok(Permit { admission: Arc::clone(self), client, places })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.admission.counts().retain(|&client, count| {
            *count -= if client == self.client { self.places } else { 0 };
            *count > 0
        });
    }
}
