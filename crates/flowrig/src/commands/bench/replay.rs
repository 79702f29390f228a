//! Turns the steps of `--replay-threads` into a predicted efficiency, and into what each phase loses of it.

use std::collections::BTreeMap;
use std::io::{Result, Write};
use std::time::Duration;

use flowrig_cpu::Playback;
use flowrig_profile::Phase;
use flowrig_profile::replay::{RecordedStep, Stretch};
use serde_json::{Value, json};

use super::tables::{MIN_SHOWN_SHARE, number};

/// Starting and ending a job is assumed to take this long, beside its tasks.
const JOB_SECONDS: f64 = 2e-6;
/// Medians are taken over up to this many steps, which are few enough that their contexts have about one length.
const MEDIAN_STEPS: usize = 15;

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
    /// `elapsed` is the time of the stretch's job on so many `threads`.
    fn add(&mut self, stretch: &Stretch, elapsed: f64, threads: f64) {
        let serial = 1e-9 * f64::from(stretch.serial);
        let tasks = 1e-9 * stretch.tasks.iter().copied().map(f64::from).sum::<f64>();
        let job_costs = if stretch.tasks.is_empty() { 0.0 } else { JOB_SECONDS };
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
pub fn figures(steps: Vec<RecordedStep>, threads: usize, clients: usize) -> Value {
    let (decode, prompt): (Vec<_>, Vec<_>) = steps.into_iter().partition(|step| step.rows <= clients);
    let kinds = [("prompt", prompt), ("decode", decode)].into_iter().filter(|(_, steps)| !steps.is_empty());
    let kinds = kinds.map(|(name, steps)| {
        let mut figures = predict(name, &without_noise(&steps), threads);
        figures["with_noise"] = predict(name, &steps, threads);
        figures
    });
    json!({"threads": threads, "job_cost_us": 1e6 * JOB_SECONDS, "steps": Vec::from_iter(kinds)})
}

/// Replaces each time by its median over neighbouring steps of the same shape. A job takes as long as its slowest
/// thread, so on a shared host the interrupts and other tenants' memory traffic would hide everything else.
fn without_noise(steps: &[RecordedStep]) -> Vec<RecordedStep> {
    let phases = |step: &RecordedStep| Vec::from_iter(step.stretches.iter().map(|stretch| stretch.phase));
    let runs = steps.chunk_by(|a, b| a.rows == b.rows && phases(a) == phases(b));
    let mut typical = Vec::new();
    for group in runs.flat_map(|run| run.chunks(run.len().div_ceil(run.len().div_ceil(MEDIAN_STEPS)))) {
        let stretch = |(index, own): (usize, &Stretch)| {
            let peers = group.iter().map(|step| &step.stretches[index]);
            let alike = Vec::from_iter(peers.clone().filter(|peer| peer.tasks.len() == own.tasks.len()));
            let tasks = (0..own.tasks.len()).map(|task| median(alike.iter().map(|peer| peer.tasks[task])));
            Stretch { phase: own.phase, serial: median(peers.map(|peer| peer.serial)), tasks: tasks.collect() }
        };
        for RecordedStep { rows, stretches } in group {
            typical.push(RecordedStep { rows: *rows, stretches: stretches.iter().enumerate().map(stretch).collect() });
        }
    }
    typical
}

fn median(times: impl Iterator<Item = u32>) -> u32 {
    let mut times = Vec::from_iter(times);
    times.sort_unstable();
    times[(times.len() - 1) / 2].midpoint(times[times.len() / 2])
}

fn predict(name: &str, steps: &[RecordedStep], threads: usize) -> Value {
    let mut playback = Playback::new(threads);
    let threads = threads as f64;
    let mut whole = Prediction::default();
    let mut phases: BTreeMap<Phase, Prediction> = BTreeMap::new();
    for stretch in steps.iter().flat_map(|step| &step.stretches) {
        let elapsed = playback.play(Duration::from_nanos(stretch.serial.into()), &stretch.tasks).as_secs_f64();
        whole.add(stretch, elapsed, threads);
        phases.entry(stretch.phase).or_default().add(stretch, elapsed, threads);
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
        writeln!(out, "  {} {kind} steps: {work:.2} ms of work each would take {total:.3} ms", steps["count"])?;
        let noisy = 100.0 * number(&steps["with_noise"], "efficiency");
        writeln!(
            out,
            "    {:.0}% efficient, or {noisy:.0}% with this machine's noise on every core",
            100.0 * efficiency
        )?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_that_is_always_slow_counts_and_one_interrupt_only_with_the_noise() {
        let step = |tasks: [u32; 4]| RecordedStep {
            rows: 1,
            stretches: vec![Stretch {
                phase: Phase::Qkv,
                serial: 8000,
                tasks: tasks.map(|micros| 1000 * micros).into(),
            }],
        };
        let steps = [[10, 10, 10, 40], [10, 130, 10, 40], [10, 10, 10, 40]].map(step);
        let decode = &figures(steps.into(), 4, 1)["steps"][0];
        let micros = |figures: &Value, key| (1e3 * number(figures, key)).round();
        assert_eq!(["work_ms", "serial_ms", "predicted_ms"].map(|key| micros(decode, key)), [78.0, 6.0, 50.0]);
        assert_eq!(micros(&decode["with_noise"], "predicted_ms"), 80.0);
    }
}
