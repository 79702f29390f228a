//! Summarises a simulation as the latencies, throughputs and costs that users see.

use serde_json::{Value, json};

use crate::statistics::Latencies;
use crate::{Confidence, Deployment, Group, Run, Shape, Target, Usage, Workload};

/// An idle device is taken to draw this share of its rated power, and a busy one all of it.
const IDLE_POWER_SHARE: f64 = 0.2;

#[derive(Clone, Debug)]
pub struct Prediction {
    pub deployment: Deployment,
    pub confidence: Confidence,
    pub ttft: Latencies,
    pub tpot: Latencies,
    pub itl: Latencies,
    pub e2el: Latencies,
    pub seconds: f64,
    /// The time that the requests are charged for. In steady traffic, the last replies share theirs with later
    /// requests.
    paid_seconds: f64,
    pub completed: usize,
    pub refused: usize,
    pub input_tokens: usize,
    pub output_tokens: usize,
    cached_tokens: usize,
    preemptions: u64,
    /// There is one entry for each of the deployment's groups.
    pub usage: Vec<Usage>,
}

impl Prediction {
    pub fn new(shape: &Shape, deployment: &Deployment, workload: &Workload, run: &Run) -> Self {
        let served = || run.timings.iter().zip(&workload.calls).filter(|(timing, _)| timing.first.is_some());
        let last_start = served().filter_map(|(timing, _)| timing.first).fold(0.0, f64::max);
        let steady_seconds = workload.steady_rate.map(|rate| last_start.max(workload.calls.len() as f64 / rate));
        Self {
            deployment: deployment.clone(),
            confidence: Confidence::of(shape, deployment, workload, run),
            ttft: Latencies::of(served().filter_map(|(timing, _)| timing.ttft())),
            tpot: Latencies::of(served().filter_map(|(timing, call)| timing.tpot(call.output))),
            itl: run.gaps.sorted(),
            e2el: Latencies::of(served().map(|(timing, _)| timing.last - timing.sent)),
            seconds: run.seconds(),
            paid_seconds: steady_seconds.unwrap_or(run.seconds()),
            completed: served().count(),
            refused: run.timings.len() - served().count(),
            input_tokens: served().map(|(_, call)| call.input as usize).sum(),
            output_tokens: served().map(|(_, call)| call.output as usize).sum(),
            cached_tokens: run.cached_tokens,
            preemptions: run.preemptions,
            usage: run.usage.clone(),
        }
    }

    pub fn busy_share(&self, group: &Group, usage: &Usage) -> f64 {
        usage.busy_seconds / self.seconds / group.count as f64
    }

    /// Returns the mean power of the devices, without hosts and cooling, or `None` if one has no rated power.
    pub fn watts(&self) -> Option<f64> {
        let watts = |(group, usage): (&Group, &Usage)| {
            let share = IDLE_POWER_SHARE + (1.0 - IDLE_POWER_SHARE) * self.busy_share(group, usage);
            Some(group.replica.setup.device.watts? * group.devices() as f64 * share)
        };
        self.deployment.groups().zip(&self.usage).map(watts).sum()
    }

    /// Converts an hourly amount into the amount for a million tokens, where the run had `tokens` of them.
    pub fn per_million(&self, hourly: f64, tokens: usize) -> f64 {
        hourly * self.paid_seconds / 3600.0 / tokens as f64 * 1e6
    }

    pub fn meets(&self, target: &Target) -> bool {
        self.refused == 0 && self.ttft.at(target.share) <= target.ttft && self.tpot.at(target.share) <= target.tpot
    }

    pub fn all_tokens(&self) -> usize {
        self.input_tokens + self.output_tokens
    }

    pub fn to_json(&self) -> Value {
        let (usd, watts, rate) =
            (self.deployment.usd_per_hour(), self.watts(), |count: usize| count as f64 / self.seconds);
        let mut figures = json!({
            "deployment": self.deployment.to_string(), "duration": self.seconds, "completed": self.completed,
            "failed": self.refused, "total_input_tokens": self.input_tokens, "total_output_tokens": self.output_tokens,
            "request_throughput": rate(self.completed), "output_throughput": rate(self.output_tokens),
            "total_token_throughput": rate(self.all_tokens()),
        });
        for (name, times) in [("ttft", &self.ttft), ("tpot", &self.tpot), ("itl", &self.itl), ("e2el", &self.e2el)] {
            times.write(name, &mut figures);
        }
        figures["cached_input_tokens"] = self.cached_tokens.into();
        figures["preemptions"] = self.preemptions.into();
        figures["usd_per_hour"] = self.deployment.rounded_usd_per_hour().into();
        figures["device_counts"] = json!(self.deployment.device_counts());
        figures["usd_per_million_tokens"] = usd.map(|usd| self.per_million(usd, self.all_tokens())).into();
        figures["usd_per_million_output_tokens"] = usd.map(|usd| self.per_million(usd, self.output_tokens)).into();
        figures["mean_watts"] = watts.into();
        figures["kwh_per_million_tokens"] = watts.map(|watts| self.per_million(watts / 1e3, self.all_tokens())).into();
        self.confidence.write(&mut figures);
        let roles =
            self.deployment.pools.iter().flat_map(|pool| pool.roles().map(move |(role, group)| (pool, role, group)));
        let groups = roles.zip(&self.usage).map(|((pool, role, group), usage)| {
            let setup = &group.replica.setup;
            json!({
                "pool": pool.name, "role": role, "gpu": setup.device.name, "engine": setup.engine, "replicas": group.count,
                "devices": group.devices(), "tensor_parallel_size": setup.tensor_parallel,
                "pipeline_parallel_size": setup.pipeline_parallel, "enable_expert_parallel": setup.expert_parallel,
                "quantization": setup.weights, "kv_cache_dtype": setup.cache, "max_num_seqs": setup.max_running,
                "max_num_batched_tokens": setup.step_tokens, "kv_cache_tokens": group.replica.cache_tokens(),
                "weight_bytes_per_device": group.replica.weight_bytes as u64,
                "usd_per_device_hour": setup.device.usd_per_hour, "price": setup.device.price_note,
                "requests": usage.requests, "busy_share": self.busy_share(group, usage), "peak_running": usage.peak_running,
            })
        });
        figures["groups"] = groups.collect();
        figures["size_routes"] = self.deployment.routes.iter().map(ToString::to_string).collect();
        figures
    }
}
