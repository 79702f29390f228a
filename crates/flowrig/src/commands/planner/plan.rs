//! `flowrig plan` finds the cheapest deployment that meets a latency target.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flowrig_planner::packing::melange;
use flowrig_planner::plan::Question;
use flowrig_planner::present::Answer;
use flowrig_planner::{Catalog, Device, Target, Workload};
use tracing::warn;

use super::inputs::{read_catalog, read_model, read_small_file, read_workload};
use crate::cli::PlanOptions;
use crate::commands::replace::Replacement;

const MAX_PROBLEM_BYTES: u64 = 16 << 20;

pub fn run(options: &PlanOptions) -> Result<()> {
    let (Some(model), Some(ttft), Some(tpot)) = (&options.model, options.ttft_ms, options.tpot_ms) else {
        let path = options.melange.as_deref().expect("clap requires it");
        return solve_melange(path, options.common.json).with_context(|| format!("--melange {path:?}"));
    };
    let in_report = || format!("--report {:?}", options.report.clone().unwrap_or_default());
    let report = options.report.as_deref().map(Replacement::prepare).transpose().with_context(in_report)?;
    let devices = devices(&read_catalog(&options.common)?, options)?;
    let shape = read_model(model, &options.common)?;
    let target = Target { ttft: ttft.as_secs_f64(), tpot: tpot.as_secs_f64(), share: options.percentile / 100.0 };
    let workload = read_workload(&options.traffic, None, shape.max_positions, target)?;
    let (workload, left_out) = within_context(workload, shape.max_positions)?;
    let question = Question {
        shape: &shape,
        workload: &workload,
        devices,
        engine: options.engine,
        lower_precisions: options.allow_quantization.clone(),
        allows_split: !options.no_split,
        target,
        spare: options.spare,
        policy: options.common.policy.with_target(ttft),
        wants_frontier: report.is_some(),
    };
    let plan = question.answer();
    let answer = Answer {
        model,
        served_as: as_served(model),
        revision: options.common.revision.as_deref(),
        max_model_len: options.common.max_model_len,
        shape: &shape,
        left_out,
        target,
        spare: options.spare,
        plan: &plan,
    };
    match options.common.json {
        true => writeln!(std::io::stdout(), "{:#}", answer.to_json())?,
        false => write!(std::io::stdout(), "{}", answer.to_text())?,
    }
    report.map(|report| report.write(&answer.to_page())).transpose().with_context(in_report)?;
    ensure!(!plan.ranking.is_empty(), "no deployment meets the target; {}", answer.nearest_obstacle());
    Ok(())
}

/// Returns the model's name for the commands in the plan. A server takes the folder of a `config.json`, and a config by
/// another name does not say where the weights are.
fn as_served(model: &str) -> &str {
    let path = Path::new(model);
    match path.parent().and_then(Path::to_str).filter(|_| path.is_file()) {
        None => model,
        Some(_) if !path.ends_with("config.json") => "MODEL",
        Some("") => ".",
        Some(folder) => folder,
    }
}

/// Returns the devices that `--gpu` names, with its counts, or else all of the catalog.
fn devices(catalog: &Catalog, options: &PlanOptions) -> Result<Vec<Arc<Device>>> {
    let mut devices: Vec<Arc<Device>> = Vec::new();
    for (name, supply) in &options.gpu {
        let device = catalog.device(name)?;
        ensure!(devices.iter().all(|other| other.name != device.name), "--gpu names {} twice", device.name);
        devices.push(Arc::new(Device { supply: supply.or(device.supply), ..Device::clone(device) }));
    }
    Ok(if devices.is_empty() { catalog.devices.clone() } else { devices })
}

/// Leaves out the requests that no deployment could serve, and returns how many those are.
fn within_context(mut workload: Workload, context: Option<usize>) -> Result<(Workload, usize)> {
    let calls = &mut workload.calls;
    let context = context.unwrap_or(usize::MAX);
    let left_out = calls.extract_if(.., |call| call.input as usize + call.output as usize > context).count();
    let limit = format!("longer than the model's context of {context} tokens; --max-model-len changes that");
    ensure!(!calls.is_empty(), "every request is {limit}");
    if left_out == 0 {
        return Ok((workload, 0));
    }
    warn!("{left_out} requests are left out, since they are {limit}");
    Ok((Workload::new(workload.calls, None), left_out))
}

/// Answers `--melange`.
fn solve_melange(path: &Path, wants_json: bool) -> Result<()> {
    let answer = melange::answer(&read_small_file(path, MAX_PROBLEM_BYTES)?)?;
    let mut out = std::io::stdout();
    if answer.lower_bound < answer.cost * (1.0 - 1e-9) {
        warn!("this is the cheapest that was found; nothing costs less than {:.2}", answer.lower_bound);
    }
    if wants_json {
        return Ok(writeln!(out, "{}", answer.to_json())?);
    }
    for (name, count) in answer.counts.iter().filter(|(_, count)| *count > 0) {
        writeln!(out, "{count} x {}", crate::commands::printable(name))?;
    }
    Ok(writeln!(out, "Cost: {}", answer.to_json()["cost"])?)
}
