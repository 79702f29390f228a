//! Reads published measurements, each as a simulation to run and the figure of it that was measured.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use flowrig_planner::fit::Figure;
use flowrig_planner::*;
use flowrig_router::routing::Policy;
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Deserialize)]
struct Row {
    source: String,
    engine: String,
    model: String,
    gpu: String,
    tp: usize,
    pp: usize,
    precision: String,
    batch: Option<usize>,
    input_tokens: u32,
    output_tokens: u32,
    metric: String,
    value: f64,
}

/// The software whose overheads a measurement includes. Old releases tell of the device, but not of today's engines.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Software {
    Current(Engine),
    Old(String),
}

pub struct Case {
    pub model: String,
    pub shape: Shape,
    pub setup: Setup,
    pub software: Software,
    pub named_engine: Option<Engine>,
    pub requests: Synthetic,
    /// The measured figures, in seconds. A figure may have been measured several times.
    pub measured: Vec<(Figure, f64)>,
}

impl Case {
    pub fn pair(&self) -> (&str, &str) {
        (&self.model, &self.setup.device.name)
    }

    /// Whether clients of a server have timed its tokens.
    pub fn is_served(&self) -> bool {
        self.measured[0].0 != Figure::Duration
    }

    /// Returns `None` if the model or a request does not fit, according to the cost model.
    pub fn simulate(&self, constants: Constants, logs_steps: bool) -> Option<(Deployment, Workload, Run)> {
        let replica = Replica::with_constants(&self.shape, self.setup.clone(), constants).ok()?;
        let workload = self.requests.workload(usize::MAX);
        let deployment = Deployment::of_one_pool(Group { replica, count: 1 }, None, Policy::RoundRobin);
        let run = Simulation { logs_steps, ..Simulation::new(&deployment, &workload) }.run();
        run.timings.iter().all(|timing| timing.first.is_some()).then_some((deployment, workload, run))
    }
}

fn shape(sizes: &Value) -> Shape {
    let size = |value: &Value| value.as_u64().unwrap_or(0) as usize;
    let layers = size(&sizes["layers"]);
    let mla = &sizes["mla"];
    let has_experts = size(&sizes["experts"]) > 0;
    let window = |layer| (layer < size(&sizes["sliding_layers"])).then(|| size(&sizes["sliding_window"]));
    let sizes = Sizes {
        windows: (0..layers).map(window).collect(),
        hidden_size: size(&sizes["hidden"]),
        heads: size(&sizes["heads"]),
        kv_heads: size(&sizes["kv_heads"]),
        head_size: size(&sizes["head_dim"]),
        latent: mla.is_object().then(|| Latent {
            kv_rank: size(&mla["kv_lora_rank"]),
            query_rank: Some(size(&mla["q_lora_rank"])),
            plain_size: size(&mla["qk_nope_head_dim"]),
            rope_size: size(&mla["qk_rope_head_dim"]),
        }),
        feed_forward_size: size(&sizes[if has_experts { "dense_ffn" } else { "ffn" }]),
        is_gated: sizes["gated_ffn"] == true,
        experts: has_experts.then(|| Experts {
            layers: (size(&sizes["dense_layers"])..layers).collect(),
            count: size(&sizes["experts"]),
            chosen: size(&sizes["experts_per_token"]),
            size: size(&sizes["ffn"]),
            shared_size: size(&sizes["shared_experts"]) * size(&sizes["ffn"]),
        }),
        vocab_size: size(&sizes["vocab"]),
        tied_embeddings: false,
        max_positions: None,
    };
    sizes.shape()
}

/// Returns a row's requests, its figure and that figure's seconds, or `None` if no simulation gives the figure.
fn requests(row: &Row) -> Result<Option<(Synthetic, Figure, f64)>> {
    let clients = row.batch.unwrap_or(0);
    let input = row.input_tokens;
    let output = row.output_tokens;
    let at_once =
        Synthetic { requests: clients, input, output, output_spread: 0.0, rate: None, clients: None, seed: 0 };
    // These are the requests that `flowrig simulate --concurrency` makes.
    let served = Synthetic {
        requests: Synthetic::REQUESTS_PER_CLIENT * clients,
        output_spread: Synthetic::DEFAULT_SPREAD,
        clients: Some(clients),
        ..at_once
    };
    let tokens = |requests: usize| (requests * output as usize) as f64;
    Ok(Some(match &*row.metric {
        "ttft" => (served, Figure::MeanTtft, row.value / 1e3),
        "tpot" => (served, Figure::MeanTpot, row.value / 1e3),
        "batch_e2e_latency" => (at_once, Figure::Duration, row.value / 1e3),
        "batch_prefill_latency" => (Synthetic { output: 1, ..at_once }, Figure::Duration, row.value / 1e3),
        "batch_output_throughput_per_gpu" => {
            (at_once, Figure::Duration, tokens(clients) / row.value / (row.tp * row.pp) as f64)
        }
        "max_output_throughput" => {
            let requests = (8_000_000 / (input + output) as usize).clamp(1000, 10_000);
            (Synthetic { requests, ..at_once }, Figure::Duration, tokens(requests) / row.value)
        }
        // The same batch's whole time is there too.
        "decode_step_latency" => return Ok(None),
        other => bail!("the metric {other:?} is unknown"),
    }))
}

pub fn read(folder: &Path) -> Result<Vec<Case>> {
    let models: Value = serde_json::from_slice(&std::fs::read(folder.join("models.json")).context("models.json")?)?;
    let catalog = Catalog::new("")?;
    let mut cases = BTreeMap::new();
    for row in csv::Reader::from_path(folder.join("measurements.csv")).context("measurements.csv")?.deserialize() {
        let row: Row = row?;
        let Some((requests, figure, seconds)) = requests(&row)?.filter(|&(.., seconds)| seconds > 0.0) else {
            continue;
        };
        let named = row.engine.split(['-', '+']).next().and_then(|name| name.parse::<Engine>().ok());
        let is_current = row.source.starts_with("aic") || row.source == "trtllm-1.0-docs";
        let software = match named.filter(|_| is_current) {
            Some(engine) => Software::Current(engine),
            None => Software::Old(format!("{} {}", row.source, row.engine)),
        };
        let weights = row.precision.parse().map_err(anyhow::Error::msg)?;
        let setup = Setup {
            tensor_parallel: row.tp,
            pipeline_parallel: row.pp,
            expert_parallel: row.engine.contains("+ep"),
            ..Setup::new(catalog.device(&row.gpu)?, named.unwrap_or(Engine::Vllm), weights)
        };
        let shape = shape(models.get(&row.model).with_context(|| format!("{} is not in models.json", row.model))?);
        let key = format!("{} {setup} {software:?} {requests:?}", row.model);
        let case =
            Case { model: row.model, shape, setup, software, named_engine: named, requests, measured: Vec::new() };
        cases.entry(key).or_insert(case).measured.push((figure, seconds));
    }
    Ok(cases.into_values().collect())
}
