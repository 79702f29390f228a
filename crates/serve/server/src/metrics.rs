//! A worker's Prometheus metrics, under the names that vLLM's dashboards and autoscalers read.
//!
//! They are kept here and not in the engine, because only here is it known where a stop string ends a reply.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use axum::response::Response;
use flowrig_engine::Status;
use flowrig_protocol::metrics::{Registrar, scrape};
use flowrig_scheduler::Capacity;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

// These are vLLM's bucket bounds, so that histograms from both kinds of server can be summed.
const REQUEST_SECONDS: &[f64] = &[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0, 960.0,
    1920.0, 7680.0,
];
const TOKENS: &[f64] = &[1., 2., 5., 10., 20., 50., 100., 200., 500., 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5];

pub(crate) struct Metrics {
    registry: Registry,
    blocks: usize,
    waiting: Gauge,
    running: Gauge,
    cache_usage: Gauge<f64, AtomicU64>,
    preemptions: Counter,
    drafts: Counter,
    draft_tokens: Counter,
    accepted_draft_tokens: Counter,
    prompt_tokens: Counter,
    prefill_tokens: Counter,
    output_tokens: Counter,
    cache_hits: Counter,
    ended: Family<[(&'static str, &'static str); 1], Counter>,
    queue_time: Histogram,
    first_token_time: Histogram,
    token_gap: Histogram,
    prefill_time: Histogram,
    decode_time: Histogram,
    total_time: Histogram,
    prompt_sizes: Histogram,
    output_sizes: Histogram,
    pub imported_tokens: Counter,
    pub exported_tokens: Counter,
    pub failed_transfers: Counter,
}

impl Metrics {
    pub fn new(model: &str, &Capacity { blocks, block_size, .. }: &Capacity) -> Self {
        let mut registry = Registry::with_labels([("model_name".into(), model.to_owned().into())].into_iter());
        let mut vllm = Registrar { registry: &mut registry, prefix: "vllm:" };
        let cache = Family::<[(&str, usize); 2], Gauge>::default();
        cache.get_or_create(&[("block_size", block_size), ("num_gpu_blocks", blocks)]).set(1);
        vllm.register("cache_config_info", "The KV cache's block size and number of blocks", cache);
        let ended = Family::<_, Counter>::default();
        // A series that appears only at its first event loses that event from its rate.
        for reason in ["stop", "length", "abort", "error"] {
            _ = ended.get_or_create(&[("finished_reason", reason)]);
        }
        let prompt_tokens: Counter = vllm.add("prompt_tokens", "Prompt tokens, cached ones included");
        vllm.register("prefix_cache_queries", "Prompt tokens looked for in the cache", prompt_tokens.clone());
        let mut own = Registrar { registry: vllm.registry, prefix: "flowrig_" };
        let prefill_tokens = own.add("prefill_tokens", "Prompt tokens, counted as each step computes them");
        let imported_tokens = own.add("kv_imported_tokens", "Tokens whose KV has come from a prefill worker");
        let exported_tokens = own.add("kv_exported_tokens", "Tokens whose KV was sent to a decode worker");
        let failed_transfers = own.add("kv_failed_transfers", "Transfers of KV that did not reach their end");
        Self {
            prefill_tokens,
            imported_tokens,
            exported_tokens,
            failed_transfers,
            waiting: vllm.add("num_requests_waiting", "Requests in the queue"),
            running: vllm.add("num_requests_running", "Requests that hold KV blocks"),
            cache_usage: vllm.add("kv_cache_usage_perc", "KV blocks held by requests, 0 to 1"),
            preemptions: vllm.add("num_preemptions", "Requests that gave up their blocks"),
            drafts: vllm.add("spec_decode_num_drafts", "Steps of a request that had guessed tokens"),
            draft_tokens: vllm.add("spec_decode_num_draft_tokens", "Guessed tokens that were checked"),
            accepted_draft_tokens: vllm.add("spec_decode_num_accepted_tokens", "Guessed tokens that were right"),
            output_tokens: vllm.add("generation_tokens", "Output tokens"),
            cache_hits: vllm.add("prefix_cache_hits", "Prompt tokens found in the cache"),
            ended: vllm.register("request_success", "Requests that have ended, by reason", ended),
            queue_time: vllm.histogram("request_queue_time_seconds", "From arrival to start", REQUEST_SECONDS),
            first_token_time: vllm.time_to_first_token(),
            token_gap: vllm.inter_token_latency(),
            prefill_time: vllm.histogram("request_prefill_time_seconds", "From start to first token", REQUEST_SECONDS),
            decode_time: vllm.histogram("request_decode_time_seconds", "From first token to last", REQUEST_SECONDS),
            total_time: vllm.histogram("e2e_request_latency_seconds", "From arrival to last token", REQUEST_SECONDS),
            prompt_sizes: vllm.histogram("request_prompt_tokens", "Tokens in a request's prompt", TOKENS),
            output_sizes: vllm.histogram("request_generation_tokens", "Tokens in a request's output", TOKENS),
            prompt_tokens,
            blocks,
            registry,
        }
    }

    pub fn count_prompt(&self, tokens: usize, cached: usize) {
        self.prompt_tokens.inc_by(tokens as u64);
        self.cache_hits.inc_by(cached as u64);
    }

    pub fn render(&self, Status { load, prefill_tokens, .. }: Status) -> Response {
        self.waiting.set(load.waiting as i64);
        self.running.set(load.running as i64);
        self.cache_usage.set(load.held_blocks as f64 / self.blocks.max(1) as f64);
        for (counter, count) in [
            (&self.prefill_tokens, prefill_tokens),
            (&self.preemptions, load.preemptions),
            (&self.drafts, load.drafts.rounds),
            (&self.draft_tokens, load.drafts.tried),
            (&self.accepted_draft_tokens, load.drafts.accepted),
        ] {
            counter.inner().fetch_max(count, Ordering::Relaxed);
        }
        scrape(&self.registry)
    }
}

/// Records one choice's latencies. The times are the engine's, so that a slow reader does not distort them.
pub(crate) struct Timeline {
    arrived: Instant,
    started: Instant,
    first_token: Option<Instant>,
    last_token: Instant,
    prompt_tokens: usize,
    tokens: usize,
    has_ended: bool,
}

impl Timeline {
    pub fn new(arrived: Instant, prompt_tokens: usize) -> Self {
        Self {
            arrived,
            started: arrived,
            first_token: None,
            last_token: arrived,
            prompt_tokens,
            tokens: 0,
            has_ended: false,
        }
    }

    /// Leaves out a choice that has ended on another worker, since it was counted there.
    pub fn skip_metrics(&mut self) {
        self.has_ended = true;
    }

    pub fn time_to_first_token(&self) -> Option<Duration> {
        self.first_token.map(|first| first - self.arrived)
    }

    pub fn start(&mut self, metrics: &Metrics, at: Instant) {
        self.started = at;
        metrics.queue_time.observe((at - self.arrived).as_secs_f64());
    }

    pub fn add_token(&mut self, metrics: &Metrics, at: Instant) {
        let histogram = if self.tokens == 0 { &metrics.first_token_time } else { &metrics.token_gap };
        histogram.observe((at - self.last_token).as_secs_f64());
        metrics.output_tokens.inc();
        self.first_token.get_or_insert(at);
        self.last_token = at;
        self.tokens += 1;
    }

    /// Records the end of the choice. Only the first call counts.
    pub fn end(&mut self, metrics: &Metrics, reason: &'static str, at: Instant) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        metrics.ended.get_or_create(&[("finished_reason", reason)]).inc();
        metrics.total_time.observe((at - self.arrived).as_secs_f64());
        metrics.prompt_sizes.observe(self.prompt_tokens as f64);
        metrics.output_sizes.observe(self.tokens as f64);
        if let Some(first) = self.first_token {
            metrics.prefill_time.observe((first - self.started).as_secs_f64());
            metrics.decode_time.observe((self.last_token - first).as_secs_f64());
        }
    }
}
