//! What the workers have said in one search for a request's next worker.

use std::sync::Arc;

use crate::attempt::Answer;
use crate::fleet::Candidate;
use crate::worker::Worker;

#[derive(Default)]
pub(crate) struct Search {
    /// These workers are asked again after a pause.
    pub busy: Vec<Arc<Worker>>,
    /// These workers have refused for good.
    pub unfit: Vec<Arc<Worker>>,
    /// A worker with this `max_model_len` has called the request bad, so only those with a longer one are tried.
    pub refused_len: Option<u64>,
    /// This counts the refusals that were the worker's fault.
    pub faults: usize,
    pub refusal: Option<Answer>,
}

impl Search {
    pub fn allows(&self, one: &Candidate) -> bool {
        !one.is_among(&self.busy) && !one.is_among(&self.unfit) && Some(one.profile.max_model_len()) > self.refused_len
    }
}
