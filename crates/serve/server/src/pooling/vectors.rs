//! Starts a [`PoolingJob`], and finishes the vectors that the engine reports. Nothing here knows a wire format.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use flowrig_engine::{Generation, Report};
use flowrig_protocol::admission::{Permit, Usage};
use flowrig_protocol::{ApiError, Caller, REQUEST_LOG};
use flowrig_scheduler::{Claim, Event, Request};

use super::PoolingJob;
use super::finishing::{Finishing, cosine};
use super::job::{Inputs, PooledPrompt, pooler};
use crate::Service;
use crate::error::{from_failure, not_finite};
use crate::metrics::Timeline;

/// Prompts go to the engine whenever this many tokens are ready, so that it works while the rest is tokenized.
const GROUP_TOKENS: usize = 4096;
/// A byte of text may become a token, and a number of a vector may take this many bytes of the reply.
const BYTES_PER_TEXT_BYTE: usize = 1 + size_of::<u32>();
const BYTES_PER_NUMBER: usize = 16;

/// A running job, which is cancelled when this is dropped.
pub struct Vectors {
    pub(super) service: Arc<Service>,
    /// Each group of prompts comes with the index of its first.
    groups: VecDeque<(usize, Generation)>,
    /// Each prompt has its length and its times.
    prompts: Vec<(usize, Timeline)>,
    finishing: Finishing,
    /// If the results are cosines, this many of the first prompts are the queries.
    queries: Option<usize>,
    caller: Caller,
    cached_tokens: usize,
    /// The log gets this when the job is dropped.
    outcome: &'static str,
    _permit: Permit,
    pub(super) id: String,
}

impl Vectors {
    /// Submits a job to the engine. This blocks for as long as its texts take to tokenize.
    pub fn start(service: &Arc<Service>, job: PoolingJob, caller: Caller) -> Result<Self, ApiError> {
        Self::start_unless(service, job, caller, &AtomicBool::new(false))
    }

    /// Works as `start` does, but gives up once `is_cancelled` is set.
    pub(super) fn start_unless(
        service: &Arc<Service>,
        job: PoolingJob,
        caller: Caller,
        is_cancelled: &AtomicBool,
    ) -> Result<Self, ApiError> {
        let count = job.prompt_count();
        let bytes = job.text_bytes() * BYTES_PER_TEXT_BYTE + count * pooler(&service.model).width * BYTES_PER_NUMBER;
        let mut vectors = Self {
            _permit: service.admission.admit(caller.client, Usage { choices: count, bytes })?,
            service: Arc::clone(service),
            groups: VecDeque::new(),
            prompts: Vec::with_capacity(count),
            finishing: job.finishing,
            queries: if let Inputs::Cosines { queries, .. } = &job.inputs { Some(queries.items.len()) } else { None },
            caller,
            cached_tokens: 0,
            outcome: "abandoned",
            id: format!("{:032x}", rand::random::<u128>()),
        };
        let cache_salt = caller.tenant.salt(&job.cache_salt);
        let claim = service.claim(caller, job.priority);
        let common = Request { cache_salt, ..Request::default() };
        let mut group = Vec::new();
        let mut group_tokens = 0;
        job.tokenize(&service.model, |PooledPrompt { tokens, pooling }| {
            if is_cancelled.load(Ordering::Relaxed) {
                return Err(ApiError::unavailable("The request was cancelled."));
            }
            let index = vectors.prompts.len() + group.len();
            let claim = Claim { sibling: index as u32, ..claim };
            group_tokens += tokens.len();
            group.push(Request { prompt: tokens, pooling: Some(pooling), claim, ..common.clone() });
            if group_tokens >= GROUP_TOKENS || index + 1 == count {
                group_tokens = 0;
                vectors.submit(std::mem::take(&mut group))?;
            }
            Ok(())
        })?;
        Ok(vectors)
    }

    fn submit(&mut self, requests: Vec<Request>) -> Result<(), ApiError> {
        let lens = Vec::from_iter(requests.iter().map(|request| request.prompt.len()));
        let generation = self.service.engine.submit(requests, None).map_err(ApiError::bad_request)?;
        self.groups.push_back((self.prompts.len(), generation));
        self.prompts.extend(lens.into_iter().map(|len| (len, Timeline::new(self.caller.arrived, len))));
        Ok(())
    }

    pub(super) fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|(len, _)| len).sum()
    }

    async fn receive(&mut self) -> Result<Option<(usize, Vec<f32>)>, ApiError> {
        let metrics = &self.service.metrics;
        while let Some((first, generation)) = self.groups.front_mut() {
            let Some(Report { index, event, at }) = generation.next().await.map_err(from_failure)? else {
                self.groups.pop_front();
                continue;
            };
            let index = *first + index;
            let (len, timeline) = &mut self.prompts[index];
            match event {
                Event::Started { cached_tokens } => {
                    timeline.start(metrics, at);
                    metrics.count_prompt(*len, cached_tokens.min(*len));
                    self.cached_tokens += cached_tokens.min(*len);
                }
                Event::Pooled(values) => {
                    timeline.end(metrics, "stop", at);
                    return Ok(Some((index, self.finishing.apply(values))));
                }
                Event::Finished(_) => return Err(not_finite()),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Waits for all prompts, and returns what `convert` has made of each one's vector, in order. A vector is converted
    /// as it comes, while the engine works on later ones.
    pub(super) async fn map<T>(&mut self, mut convert: impl FnMut(usize, Vec<f32>) -> T) -> Result<Vec<T>, ApiError> {
        let mut results = Vec::from_iter(self.prompts.iter().map(|_| None));
        while let Some((index, vector)) = self.receive().await.inspect_err(|_| self.outcome = "failed")? {
            results[index] = Some(convert(index, vector));
        }
        self.outcome = "done";
        Ok(results.into_iter().map(|result| result.expect("each prompt has ended with a vector")).collect())
    }

    /// Waits for the end, and returns the embedding or the probabilities of each text.
    pub async fn collect(&mut self) -> Result<Vec<Vec<f32>>, ApiError> {
        self.map(|_, vector| vector).await
    }

    /// Waits for the end of a job that scores, and returns the score of each document.
    pub async fn scores(&mut self) -> Result<Vec<f32>, ApiError> {
        let vectors = self.collect().await?;
        let Some(count) = self.queries else { return Ok(vectors.concat()) };
        let (queries, documents) = vectors.split_at(count);
        Ok(documents.iter().zip(queries.iter().cycle()).map(|(document, query)| cosine(query, document)).collect())
    }
}

impl Drop for Vectors {
    fn drop(&mut self) {
        let now = Instant::now();
        let reason = if self.outcome == "failed" { "error" } else { "abort" };
        self.prompts.iter_mut().for_each(|(_, timeline)| timeline.end(&self.service.metrics, reason, now));
        // A job that was refused at once has its line in the log as a refusal.
        if !self.prompts.is_empty() {
            tracing::info!(
                target: REQUEST_LOG,
                id = self.id,
                key = self.caller.client,
                outcome = self.outcome,
                inputs = self.prompts.len(),
                prompt_tokens = self.prompt_tokens(),
                cached_tokens = self.cached_tokens,
                total_ms = self.caller.arrived.elapsed().as_millis() as u64,
                "request"
            );
        }
    }
}
