//! `flowrig bench` runs the standard workloads on a server, and compares a local one with the limits of its hardware.

mod calibration;
mod drive;
mod figures;
mod limit;
mod local;
mod tables;
mod timeline;
pub(super) mod workloads;

use std::io::Write;
use std::ops::Range;

use anyhow::{Context, Error, Result, ensure};
use calibration::Calibrator;
use flowrig_server::upstream::Upstream;
use local::Local;
use rand::prelude::*;
use serde_json::{Value, json};
use timeline::Timeline;
use tokio::runtime::Runtime;
use tracing::{info, warn};
use workloads::Workload;

use crate::cli::BenchOptions;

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
        self.local.iter_mut().try_for_each(|local| local.meter.measure())?;
        if let Some(machine) = self.machine_figures().filter(|_| prints_tables) {
            tables::machine(&mut out, &machine)?;
        }
        for &name in &self.options.workload {
            let workload = Workload::new(name, self.options.requests);
            let figures = match self.server.max_model_len().filter(|&len| len < workload.longest()) {
                Some(len) => {
                    let reason =
                        format!("it needs a context of {} tokens, and the model has {len}", workload.longest());
                    json!({"name": workload.name, "skipped": reason})
                }
                None => self.measure(&workload, timeline.as_deref_mut()).context(workload.name)?,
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
        self.local.as_ref().map(|local| local.meter.figures())
    }

    /// Runs one workload, and returns its figures.
    fn measure(&mut self, workload: &Workload, timeline: Option<&mut Timeline>) -> Result<Value> {
        if self.options.json {
            info!("running {}", workload.name);
        }
        flowrig_profile::start();
        let mut drive = || {
            let calls = workload.calls(self.ids.clone(), &mut self.random);
            self.runtime.block_on(drive::run(&self.server, calls, workload.clients)).map_err(Error::msg)
        };
        let run = drive()?;
        let records = flowrig_profile::stop();
        if run.replies.iter().any(|reply| reply.output_tokens != reply.asked_tokens) {
            warn!("{}: replies have other lengths than were asked for, so the server did other work", workload.name);
        }
        let mut figures = figures::of_run(workload, &run);
        self.calibrator.iter_mut().for_each(|calibrator| calibrator.add(workload, &figures));
        if let Some(Local { meter, costs, .. }) = &mut self.local {
            meter.measure()?;
            let limit = costs.limit(workload, &**meter);
            figures::add_limit(&mut figures, &run, &limit);
            // Kernels are timed in a second run, since that slows the steps. On a CPU, the profile has the same detail.
            let mut second_run = Ok(());
            match meter.time_kernels(&mut || second_run = drive().map(drop)) {
                Some(kernels) => figures["kernels"] = kernels,
                None => figures::add_phases(&mut figures, &run, &records, &limit),
            }
            second_run?;
        }
        timeline.map(|timeline| timeline.add(workload.name, &run, &records)).transpose().context("--trace-out")?;
        Ok(figures)
    }
}
