//! Fits the constants of one engine on one device to the workloads that `flowrig bench` has run there.

use flowrig_router::routing::Policy;

use super::{Factor, Figure, Observation, Probe, Problem, constants_with};
use crate::{
    Calibration, Constant, Constants, Deployment, Group, Replica, Setup, Shape, Simulation, Unfit, Workload, fitted,
};

/// New constants may change which steps run, so simulating and fitting take turns this many times.
const ROUNDS: usize = 3;
/// A workload's figures are means of many requests, so in the fit they count as this many single observations.
const DURATION_WEIGHT: f64 = 20.0;
const LATENCY_WEIGHT: f64 = 2.0;
/// How far the fit is expected to move each constant from its prior, on the scale of [`Constants::to_free`].
const SPREAD: f64 = 0.8;
/// These constants are neither times nor speeds, so `slowed` leaves them alone.
const RATIOS: [Constant; 3] = [Constant::RoutingShare, Constant::LaunchFactor, Constant::RequestSteps];

/// The measured times of one workload, in seconds.
pub struct Measured {
    pub workload: Workload,
    pub duration: f64,
    pub mean_ttft: f64,
    pub mean_tpot: f64,
}

/// Returns for each measured figure the [`Probe`] that predicts it, its measured seconds, and its weight in the fit.
fn probes(replica: &Replica, measured: &Measured) -> Vec<(Probe, f64, f64)> {
    let Measured { workload, duration, mean_ttft, mean_tpot } = measured;
    let deployment = Deployment::of_one_pool(Group { replica: replica.clone(), count: 1 }, None, Policy::RoundRobin);
    let run = Simulation { logs_steps: true, ..Simulation::new(&deployment, workload) }.run();
    let figures = [
        (Figure::Duration, *duration, DURATION_WEIGHT),
        (Figure::MeanTtft, *mean_ttft, LATENCY_WEIGHT),
        (Figure::MeanTpot, *mean_tpot, LATENCY_WEIGHT),
    ];
    let probe = |(figure, seconds, weight)| Some((Probe::new(figure, &run, workload, replica)?, seconds, weight));
    figures.into_iter().filter(|&(_, seconds, _)| seconds > 0.0).filter_map(probe).collect()
}

/// Stretches all times by one factor, so that a server far from the prior is not taken for a set of outliers.
fn slowed(mut constants: Constants, factor: f64) -> Constants {
    for name in Constant::ALL.into_iter().filter(|name| !RATIOS.contains(name)) {
        constants[name] = if name.is_share() { (constants[name] / factor).min(0.97) } else { constants[name] * factor };
    }
    constants
}

pub fn calibrate(model: &str, shape: &Shape, setup: &Setup, runs: &[Measured]) -> Result<Calibration, Unfit> {
    let generation = setup.device.generation;
    let prior = fitted::constants(setup.engine, generation).unwrap_or(if setup.device.is_cpu() {
        Constants::CPU_GUESS
    } else {
        Constants::GPU_GUESS
    });
    let mut replica = Replica::with_constants(shape, setup.clone(), prior)?;
    let ratios = |replica: &Replica| {
        let ratio =
            |run| probes(replica, run).first().map(|(probe, seconds, _)| seconds / probe.seconds(&replica.constants));
        Vec::from_iter(runs.iter().filter_map(ratio))
    };
    let mean_log_ratio = ratios(&replica).iter().map(|ratio| ratio.ln()).sum::<f64>() / runs.len() as f64;
    let prior = slowed(prior, mean_log_ratio.exp());
    replica.constants = prior;
    for _ in 0..ROUNDS {
        let probes = Vec::from_iter(runs.iter().flat_map(|run| probes(&replica, run)));
        let observations = Vec::from_iter(probes.iter().map(|&(ref probe, seconds, weight)| Observation {
            probe,
            seconds,
            weight,
            factors: &[0],
        }));
        let spreads: [Factor; 1] = [[SPREAD; super::COUNT]];
        let factors = Problem { prior, spreads: &spreads, observations: &observations }.solve();
        replica.constants = constants_with(&prior, factors.into_iter()).rounded();
    }
    let calls = || runs.iter().flat_map(|run| &run.workload.calls);
    let residual = ratios(&replica).iter().map(|ratio| (ratio - 1.0).abs()).fold(0.0, f64::max);
    Ok(Calibration {
        model: model.into(),
        precision: setup.weights,
        active_weights: shape.active_weights() as u64,
        has_experts: shape.has_experts(),
        devices: setup.devices(),
        max_clients: runs.iter().filter_map(|run| run.workload.clients).max().unwrap_or(1),
        max_sequence_len: calls().map(|call| (call.input + call.output) as usize).max().unwrap_or(0),
        residual: (residual * 1e3).round() / 1e3,
        constants: replica.constants,
    })
}
