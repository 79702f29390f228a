//! `flowrig bench` runs the standard workloads on a server, and compares a local one with the limits of its hardware.

mod calibration;
mod drive;
mod figures;
mod limit;
mod local;
mod replay;
mod tables;
mod timeline;
pub(super) mod workloads;

use std::io::Write;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use calibration::Calibrator;
use drive::Run;
use flowrig_server::upstream::Upstream;
use local::Local;
use rand::prelude::*;
use serde_json::{Value, json};
use timeline::Timeline;
use tokio::runtime::Runtime;
use tracing::{info, warn};
use workloads::{Call, Workload};

use crate::cli::BenchOptions;

/// The kernels of a long workload are timed for this part of its duration, but at least for this long.
const SAMPLES_IN_RUN: u32 = 16;
const MIN_SAMPLE: Duration = Duration::from_secs(3);

struct Bench<'a, 'b> {
    options: &'a BenchOptions,
    runtime: &'b Runtime,
    server: Upstream,
    /// This is `None` with `--url`.
    local: Option<Local>,
    /// Prompts are made of these token ids.
    ids: Range<u32>,
    random: StdRng,
    calibrator: Option<Calibrator<'a>>,
}

pub fn run(options: &BenchOptions) -> Result<()> {
    let in_trace = || format!("--trace-out {:?}", options.trace_out.clone().unwrap_or_default());
    let runtime = super::network_runtime()?;
    let report = Bench::start(options, &runtime).and_then(|mut bench| {
        let mut timeline = options.trace_out.as_deref().map(Timeline::create).transpose().with_context(in_trace)?;
        let report = bench.run(timeline.as_mut());
        timeline.map(Timeline::finish).transpose().with_context(in_trace)?;
        Ok((report?, bench.local.as_ref().and_then(calibration::catalog_entry), bench.calibrator))
    });
    runtime.shutdown_background();
    let (report, machine, calibrator) = report?;
    if options.json {
        writeln!(std::io::stdout(), "{report:#}")?;
    }
    let has_run = |figures: &Value| figures["skipped"].is_null();
    ensure!(report["workloads"].as_array().is_some_and(|all| all.iter().any(has_run)), "no workload fits the context");
    calibrator.map_or(Ok(()), |calibrator| calibrator.finish(machine)).with_context(|| in_catalog(options))
}

fn in_catalog(options: &BenchOptions) -> String {
    format!("--catalog {:?}", options.calibration.catalog.clone().unwrap_or_default())
}

impl<'a, 'b> Bench<'a, 'b> {
    fn start(options: &'a BenchOptions, runtime: &'b Runtime) -> Result<Self> {
        let model = &options.model;
        let (server, local) = match &options.url {
            Some(url) => {
                let connecting = Upstream::connect(url, options.api_key.as_deref(), model.name());
                (runtime.block_on(connecting).map_err(Error::msg)?, None)
            }
            None => local::serve(options, runtime).map(|(server, local)| (server, Some(local)))?,
        };
        if model.speculative_config.is_some() {
            warn!(
                "replies to random prompts tend to loop, so guesses do better than on real text, and may beat the limit"
            );
        }
        let calibrator =
            options.calibration.catalog.as_deref().map(|path| Calibrator::new(options, path, server.model()));
        let calibrator = calibrator.transpose().with_context(|| in_catalog(options))?;
        let ids = runtime.block_on(drive::warm_up(&server)).map_err(Error::msg)?;
        // Each run has new prompts, since a server would find repeated prompts in its cache.
        let random = StdRng::seed_from_u64(model.seed().unwrap_or_else(rand::random));
        Ok(Self { options, runtime, server, local, ids, random, calibrator })
    }

    /// Runs all workloads, and returns the report in JSON.
    fn run(&mut self, mut timeline: Option<&mut Timeline>) -> Result<Value> {
        let prints_tables = !self.options.json;
        let mut out = std::io::stdout();
        let mut all = Vec::new();
        if self.options.replay_threads.is_none() {
            self.local.iter_mut().try_for_each(|local| local.meter.measure())?;
        }
        if let Some(machine) = self.machine_figures().filter(|_| prints_tables) {
            tables::machine(&mut out, &machine)?;
        }
        for workload in Workload::all(self.options) {
            let figures = match self.server.max_model_len().filter(|&len| len < workload.longest()) {
                Some(len) => {
                    let reason =
                        format!("it needs a context of {} tokens, and the model has {len}", workload.longest());
                    json!({"name": workload.name, "skipped": reason})
                }
                None if self.options.replay_threads.is_some() => self.replay(&workload)?,
                None => self.measure(&workload, timeline.as_deref_mut()).context(workload.name.clone())?,
            };
            if prints_tables {
                tables::workload(&mut out, &figures)?;
            }
            all.push(figures);
        }
        let version = env!("CARGO_PKG_VERSION");
        Ok(
            json!({"flowrig": version, "model": self.server.model(), "machine": self.machine_figures(), "workloads": all}),
        )
    }

    fn machine_figures(&self) -> Option<Value> {
        self.local.as_ref().filter(|_| self.options.replay_threads.is_none()).map(|local| local.meter.figures())
    }

    fn calls(&mut self, workload: &Workload) -> Vec<Call> {
        workload.calls(self.ids.clone(), &mut self.random).collect()
    }

    fn drive(&self, calls: Vec<Call>, clients: usize) -> Result<Run> {
        self.runtime.block_on(drive::run(&self.server, calls.into_iter(), clients)).map_err(Error::msg)
    }

    /// Runs a workload again with new `calls`. Of a long one, it runs only a sample of the steady state.
    fn repeat(&self, workload: &Workload, first: &Run, first_calls: &[Call], calls: Vec<Call>) -> Result<()> {
        let duration = first.end - first.start;
        if duration < 2 * MIN_SAMPLE || workload.clients == 1 || workload.requests == workload.clients {
            return self.drive(calls, workload.clients).map(drop);
        }
        let calls = workloads::resume(first_calls, workload.clients).chain(calls);
        let sample = async {
            let run = drive::run(&self.server, calls, workload.clients);
            tokio::time::timeout(MIN_SAMPLE.max(duration / SAMPLES_IN_RUN), run).await.ok().transpose()?;
            // The requests have been dropped, and this one ends after the last step that has any of them.
            drive::warm_up(&self.server).await
        };
        self.runtime.block_on(sample).map(drop).map_err(Error::msg)
    }

    /// Runs one workload to time its tasks, and returns the prediction for the pool's threads.
    fn replay(&mut self, workload: &Workload) -> Result<Value> {
        let threads = self.local.as_ref().and_then(|local| local.meter.cpu_threads());
        let threads = threads.context("--replay-threads is about the CPU; add --device cpu")?;
        let calls = self.calls(workload);
        flowrig_profile::replay::start();
        let run = self.drive(calls, workload.clients);
        let steps = flowrig_profile::replay::stop();
        run.context(workload.name.clone())?;
        Ok(json!({"name": workload.name, "replay": replay::figures(steps, threads, workload.clients)}))
    }

    /// Runs one workload, and returns its figures.
    fn measure(&mut self, workload: &Workload, timeline: Option<&mut Timeline>) -> Result<Value> {
        if self.options.json {
            info!("running {}", workload.name);
        }
        if self.local.as_ref().is_some_and(|local| local.meter.cpu_threads().is_none()) {
            let calls = self.calls(&workload.warm_up());
            self.drive(calls, workload.clients)?;
        }
        let calls = self.calls(workload);
        flowrig_profile::start();
        let run = self.drive(calls.clone(), workload.clients)?;
        let records = flowrig_profile::stop();
        if run.replies.iter().any(|reply| reply.output_tokens != reply.asked_tokens) {
            warn!("{}: replies have other lengths than were asked for, so the server did other work", workload.name);
        }
        let mut figures = figures::of_run(workload, &run);
        if self.options.json {
            let rate = figures["total_token_throughput"].as_f64().unwrap_or_default();
            info!("{}: {rate:.1} tokens/s in {:.2} s", workload.name, run.seconds());
        }
        self.calibrator.iter_mut().for_each(|calibrator| calibrator.add(workload, &figures));
        self.local.iter_mut().try_for_each(|local| local.meter.measure())?;
        let mut new_calls = self.calls(workload);
        if let Some(Local { meter, costs, .. }) = &self.local {
            let limit = costs.limit(workload, &**meter);
            figures::add_limit(&mut figures, &run, &limit);
            // The bound does not hold where a shared prefix spares tokens their arithmetic.
            if workload.shared_prefix == 0 {
                figures::add_nanoflow_bound(&mut figures, costs.nanoflow_bound(&**meter));
            }
            // Kernels are timed in a second run, since that slows the steps. On a CPU, the profile has the same detail.
            let mut second_run = Ok(());
            let mut repeat = || second_run = self.repeat(workload, &run, &calls, std::mem::take(&mut new_calls));
            match meter.time_kernels(&mut repeat) {
                Some(kernels) => figures["kernels"] = kernels,
                None => figures::add_phases(&mut figures, &run, &records, &limit),
            }
            second_run?;
        }
        timeline.map(|timeline| timeline.add(&workload.name, &run, &records)).transpose().context("--trace-out")?;
        Ok(figures)
    }
}
