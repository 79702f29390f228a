//! Turns the steps of `--replay-threads` into a predicted efficiency, and into what each phase loses of it.

use std::collections::BTreeMap;
use std::io::{Result, Write};

use flowrig_profile::Phase;
use flowrig_profile::replay::{Account, ReplayedStep};
use serde_json::{Value, json};

use super::tables::{MIN_SHOWN_SHARE, number};

/// Starting and ending a job is assumed to take this long, beside its tasks.
const JOB_SECONDS: f64 = 2e-6;

/// Some work, and the parts of its predicted time. All are in seconds.
#[derive(Clone, Copy, Default)]
struct Prediction {
    work: f64,
    /// The time for which the other threads wait for the engine's.
    serial: f64,
    /// The time by which jobs are longer than an even spread of their tasks.
    imbalance: f64,
    job_costs: f64,
    total: f64,
}

impl Prediction {
    fn add(&mut self, account: &Account, threads: f64) {
        let [serial, tasks, elapsed] = [account.serial, account.tasks, account.elapsed].map(|time| time.as_secs_f64());
        let job_costs = f64::from(account.jobs) * JOB_SECONDS;
        self.work += serial + tasks;
        self.serial += serial - serial / threads;
        self.imbalance += elapsed - tasks / threads;
        self.job_costs += job_costs;
        self.total += serial + elapsed + job_costs;
    }

    /// Returns the milliseconds for each of so many `steps`.
    fn figures(self, name: &str, steps: usize) -> Value {
        let each = |seconds: f64| 1e3 * seconds / steps as f64;
        json!({
            "name": name, "work_ms": each(self.work), "predicted_ms": each(self.total), "serial_ms": each(self.serial),
            "imbalance_ms": each(self.imbalance), "job_costs_ms": each(self.job_costs),
        })
    }
}

/// Returns a prediction for the decode steps, which have at most a row for each client, and one for the others.
pub fn figures(steps: &[ReplayedStep], threads: usize, clients: usize) -> Value {
    let (decode, prompt): (Vec<_>, Vec<_>) = steps.iter().partition(|step| step.rows <= clients);
    let kinds = [("prompt", prompt), ("decode", decode)].into_iter().filter(|(_, steps)| !steps.is_empty());
    let kinds = Vec::from_iter(kinds.map(|(name, steps)| predict(name, &steps, threads as f64)));
    json!({"threads": threads, "job_cost_us": 1e6 * JOB_SECONDS, "steps": kinds})
}

fn predict(name: &str, steps: &[&ReplayedStep], threads: f64) -> Value {
    let mut whole = Prediction::default();
    let mut phases: BTreeMap<Phase, Prediction> = BTreeMap::new();
    for (&phase, account) in steps.iter().flat_map(|step| &step.phases) {
        whole.add(account, threads);
        phases.entry(if phase == Phase::Step { Phase::Scheduling } else { phase }).or_default().add(account, threads);
    }
    let mut phases = Vec::from_iter(phases);
    let loss = |own: &Prediction| own.total - own.work / threads;
    phases.sort_by(|a, b| loss(&b.1).total_cmp(&loss(&a.1)));
    let mut figures = whole.figures(name, steps.len());
    figures["count"] = steps.len().into();
    figures["efficiency"] = (whole.work / threads / whole.total).into();
    figures["phases"] = phases.into_iter().map(|(phase, own)| own.figures(phase.name(), steps.len())).collect();
    figures
}

pub fn print(out: &mut impl Write, workload: &str, replay: &Value) -> Result<()> {
    writeln!(out, "\n{workload}: replayed on {} threads, at {} us a job", replay["threads"], replay["job_cost_us"])?;
    for steps in replay["steps"].as_array().into_iter().flatten() {
        let [work, total, efficiency] = ["work_ms", "predicted_ms", "efficiency"].map(|key| number(steps, key));
        let kind = steps["name"].as_str().unwrap_or_default();
        write!(out, "  {} {kind} steps: {work:.2} ms of work each would take {total:.3} ms", steps["count"])?;
        writeln!(out, ", an efficiency of {:.0}%", 100.0 * efficiency)?;
        writeln!(out, "    {:<28}{:>10}{:>10}{:>10}{:>10}", "Share of that time", "spent", "serial", "uneven", "jobs")?;
        for phase in steps["phases"].as_array().into_iter().flatten() {
            let keys = ["predicted_ms", "serial_ms", "imbalance_ms", "job_costs_ms"];
            let shares = keys.map(|key| number(phase, key) / total);
            if shares[0] >= MIN_SHOWN_SHARE {
                let cells = shares.map(|share| format!("{:>9.1}%", 100.0 * share)).concat();
                writeln!(out, "    {:<28}{cells}", phase["name"].as_str().unwrap_or_default())?;
            }
        }
    }
    Ok(())
}
