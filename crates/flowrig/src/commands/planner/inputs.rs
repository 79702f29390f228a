//! Reads what the planner works from: the model's shape, the catalog of devices, and the traffic.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flowrig_checkpoint::{Hub, read_text};
use flowrig_planner::{Catalog, Shape, Synthetic, Target, Workload};
use flowrig_trace::{BLOCK_TOKENS, Call};
use tracing::info;

use crate::cli::{CommonOptions, TrafficOptions};
use crate::commands::bench::workloads;

const MAX_CATALOG_BYTES: u64 = 1 << 20;
/// Traffic with more tokens than this, in prompts and replies, would take hours to simulate.
const MAX_TOKENS: f64 = 5e10;
/// Synthetic traffic at a rate lasts at least this long.
const MIN_SECONDS: f64 = 120.0;
const DEFAULT_REQUESTS: std::ops::RangeInclusive<usize> = 1000..=100_000;

pub fn read_shape(hub: &Hub, model: &str, revision: Option<&str>) -> Result<Shape> {
    Shape::from_config(&hub.read_config(model, revision)?).with_context(|| format!("the config of {model}"))
}

/// Reads the model's shape, with the context that `--max-model-len` sets.
pub(super) fn read_model(model: &str, options: &CommonOptions) -> Result<Shape> {
    let mut shape = read_shape(&Hub::default(), model, options.revision.as_deref())?;
    shape.max_positions = options.max_model_len.or(shape.max_positions);
    Ok(shape)
}

pub(super) fn read_small_file(path: &Path, max_bytes: u64) -> Result<String> {
    ensure!(path.metadata()?.len() <= max_bytes, "it is larger than {} MiB", max_bytes >> 20);
    Ok(read_text(path)?)
}

pub fn read_catalog_text(path: &Path) -> Result<String> {
    read_small_file(path, MAX_CATALOG_BYTES)
}

pub(super) fn read_catalog(options: &CommonOptions) -> Result<Catalog> {
    let Some(path) = &options.catalog else { return Ok(Catalog::new("")?) };
    read_catalog_text(path).and_then(|text| Ok(Catalog::new(&text)?)).with_context(|| format!("--catalog {path:?}"))
}

/// Converts one of the workloads of `flowrig bench` for the simulator.
pub fn standard_workload(workload: &workloads::Workload) -> Workload {
    let blocks = Vec::from_iter(0..(workload.shared_prefix / BLOCK_TOKENS) as u64);
    let call =
        |(input, output)| Call { arrival: 0.0, input: input as u32, output: output as u32, blocks: blocks.clone() };
    Workload::new(workload.lengths().map(call).collect(), Some(workload.clients))
}

fn check_size(tokens: f64) -> Result<()> {
    ensure!(
        tokens <= MAX_TOKENS,
        "the traffic has {tokens:.1e} tokens, and the most is {MAX_TOKENS:e}; lower --num-prompts"
    );
    Ok(())
}

pub(super) fn read_workload(
    options: &TrafficOptions,
    clients: Option<usize>,
    max_len: Option<usize>,
    target: Target,
) -> Result<Workload> {
    let Some(path) = &options.trace else { return synthetic(options, clients, max_len.unwrap_or(usize::MAX), target) };
    let reading = flowrig_trace::Options {
        time_column: options.time_column.clone(),
        input_column: options.input_column.clone(),
        output_column: options.output_column.clone(),
        time_unit: options.time_unit,
        date_order: options.date_order,
    };
    let flowrig_trace::Trace { mut calls, notes } = flowrig_trace::read(path, &reading)?;
    notes.iter().for_each(|note| info!("{note}"));
    ensure!(!calls.is_empty(), "{path:?} has no requests");
    calls.truncate(options.num_prompts.unwrap_or(usize::MAX));
    check_size(calls.iter().map(|call| f64::from(call.input) + f64::from(call.output)).sum())?;
    for call in &mut calls {
        call.arrival = if clients.is_some() { 0.0 } else { call.arrival / options.speed_up.unwrap_or(1.0) };
    }
    Ok(Workload::new(calls, clients))
}

fn synthetic(options: &TrafficOptions, clients: Option<usize>, max_len: usize, target: Target) -> Result<Workload> {
    let (input, output) =
        options.input_len.zip(options.output_len).context("--input-len and --output-len are missing")?;
    ensure!(
        input + output <= max_len,
        "a request has {} tokens, and the model's context is {max_len}; shorten it, or raise --max-model-len",
        input + output
    );
    let requests = match (options.rate, clients) {
        (Some(rate), _) => {
            let seconds = MIN_SECONDS.max(Synthetic::LIFETIMES * target.lifetime(output as f64));
            ((rate * seconds) as usize).clamp(*DEFAULT_REQUESTS.start(), *DEFAULT_REQUESTS.end())
        }
        (None, Some(clients)) => clients * Synthetic::REQUESTS_PER_CLIENT,
        (None, None) => bail!("--input-len needs --rate, or for `simulate` --concurrency"),
    };
    let requests = options.num_prompts.unwrap_or(requests);
    check_size(requests as f64 * (input + output) as f64)?;
    let &TrafficOptions { output_spread, rate, seed, .. } = options;
    let traffic =
        Synthetic { requests, input: input as u32, output: output as u32, output_spread, rate, clients, seed };
    Ok(traffic.workload(max_len))
}
