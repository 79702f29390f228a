//! Calibrates to a simulated server whose constants are known.

use flowrig_planner::fit::{Figure, Measured, Probe, calibrate};

use super::*;

fn with(setup: Setup, constants: Constants) -> Deployment {
    let replica = Replica::with_constants(&llama(), setup, constants).unwrap();
    Deployment::of_one_pool(Group { replica, count: 1 }, None, POLICY)
}

fn slower() -> Constants {
    let mut constants = Constants::GPU_GUESS;
    constants[Constant::WeightReadShare] = 0.5;
    constants[Constant::ProductShare] = 0.3;
    constants[Constant::TokenUs] = 60.0;
    constants
}

#[test]
fn a_probe_predicts_the_runs_of_other_constants() {
    let deployment = with(setup("H100"), Constants::GPU_GUESS);
    let workload = clients(24, 900, 120);
    let run = Simulation { logs_steps: true, ..Simulation::new(&deployment, &workload) }.run();
    for (constants, tolerance) in [(Constants::GPU_GUESS, 1e-9), (slower(), 0.1)] {
        let truth = predict(&llama(), &with(setup("H100"), constants), &workload);
        for (figure, seconds) in [
            (Figure::Duration, truth.seconds),
            (Figure::MeanTtft, truth.ttft.mean()),
            (Figure::MeanTpot, truth.tpot.mean()),
        ] {
            let probe = Probe::new(figure, &run, &workload, &deployment.pools[0].workers.replica).unwrap();
            assert_within(probe.seconds(&constants) / seconds, 1.0 - tolerance..1.0 + tolerance);
        }
    }
}

#[test]
fn a_calibration_predicts_other_traffic_and_admits_flowrig_to_a_gpu() {
    let setup = Setup { engine: Engine::Flowrig, ..setup("H100") };
    assert!(matches!(Replica::new(&llama(), setup.clone()), Err(Unfit::NotCalibrated { .. })));
    let measure = |workload: Workload| {
        let truth = predict(&llama(), &with(setup.clone(), slower()), &workload);
        Measured { workload, duration: truth.seconds, mean_ttft: truth.ttft.mean(), mean_tpot: truth.tpot.mean() }
    };
    let runs = [clients(32, 256, 128), clients(2, 4096, 32), clients(1, 32, 192)].map(measure);
    let calibration = calibrate("llama", &llama(), &setup, &runs).unwrap();
    assert!(calibration.residual < 0.02, "{calibration:?}");

    let catalog = Catalog::new(&with_calibration("", "H100", Engine::Flowrig, &calibration).unwrap()).unwrap();
    let calibrated = Setup { device: catalog.device("H100").unwrap().clone(), ..setup.clone() };
    let other = measure(clients(12, 1500, 200));
    let prediction = predict(&llama(), &alone(&llama(), calibrated), &other.workload);
    assert_within(prediction.seconds / other.duration, 0.95..1.05);
    assert!(prediction.confidence.outside.is_empty());
}
