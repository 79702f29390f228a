//! Checks what a plan tells its reader: what to rent, how safe that is, and how to start it.

use flowrig_planner::plan::Question;

use super::plans::{TARGET, answer, cost, question};
use super::*;

fn llama_70b() -> Shape {
    shape(json!({"hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 28672, "num_hidden_layers": 80}))
}

fn steady(requests: usize, rate: f64) -> Workload {
    Synthetic { requests, input: 1000, output: 30, output_spread: 0.1, rate: Some(rate), clients: None, seed: 0 }
        .workload(usize::MAX)
}

/// Returns a catalog in which flowrig was calibrated on one such device.
fn calibrated(device: &str) -> String {
    let calibration = Calibration {
        model: "llama".into(),
        precision: Precision::Bf16,
        active_weights: 70_000_000_000,
        has_experts: false,
        devices: 1,
        max_clients: 32,
        max_sequence_len: 4096,
        residual: 0.01,
        constants: Constants::GPU_GUESS,
    };
    with_calibration("", device, Engine::Flowrig, &calibration).unwrap()
}

#[test]
fn the_summary_counts_every_gpu_and_names_the_traffic() {
    let shape = llama_70b();
    let workload = steady(200, 20.0);
    let question = Question { allows_split: false, ..question(&shape, &workload, "", &["H100"]) };
    let plan = question.answer();
    let Group { replica, count } = &plan.ranking[0].deployment.pools[0].workers;
    let gpus = count * replica.setup.tensor_parallel * replica.setup.pipeline_parallel;
    assert!(gpus > *count);
    let answer = answer("a/b", &question, &plan);
    assert_eq!(answer.to_json()["device_counts"], json!({"H100": gpus}));
    for report in [answer.to_text(), answer.to_page()] {
        assert!(report.contains(&format!("Rent {gpus} H100 GPUs for $")), "{report}");
        assert!(report.contains("20.0 requests a second, at random times, with a mean of 1000 tokens"), "{report}");
    }
}

#[test]
fn a_trace_is_described_with_its_busiest_minute() {
    let call = |arrival: u32| Call { arrival: arrival.into(), input: 100, output: 10, blocks: Vec::new() };
    let arrivals = [0].into_iter().chain([300; 118]).chain([600]);
    let summary = Workload::new(arrivals.map(call).collect(), None).summary();
    assert_eq!((summary.rate, summary.busiest_minute_rate), (Some(0.2), Some(118.0 / 60.0)));
    assert_eq!(Workload::new(vec![call(5); 3], None).summary().rate, None);
}

#[test]
fn the_risk_tells_a_tight_plan_from_a_safe_one() {
    let shape = llama();
    let workload = steady(1500, 150.0);
    let tight = Question { allows_split: false, ..question(&shape, &workload, "", &["RTX4090"]) };
    let plan = tight.answer();
    let risk = plan.risk.as_ref().unwrap();
    let text = answer("a/b", &tight, &plan).to_text();
    assert!(risk.misses_at_median && text.contains("could miss the target") && text.contains("To cover it"), "{text}");

    // The covering deployment meets the target on devices that really are slower by the error, and the plan does not.
    let factor = 1.0 + plan.ranking[0].confidence.errors.tpot[0];
    let meets_when_slower = |deployment: &Deployment| {
        let Group { replica, count } = &deployment.pools[0].workers;
        let mut device = Device::clone(&replica.setup.device);
        device.fp16_tflops /= factor;
        device.bandwidth_gb_s /= factor;
        let slower = group(&shape, Setup { device: device.into(), ..replica.setup.clone() }, *count);
        predict(&shape, &Deployment::of_one_pool(slower, None, POLICY), &workload).meets(&TARGET)
    };
    assert!(meets_when_slower(risk.cover.as_ref().unwrap()) && !meets_when_slower(&plan.ranking[0].deployment));

    let light = steady(30, 0.5);
    let safe = question(&shape, &light, "", &["H100"]);
    let plan = safe.answer();
    let answer = answer("a/b", &safe, &plan);
    assert!(answer.to_text().contains("The target holds with the expected error"));
    let risk = answer.to_json()["risk"].take();
    assert!(risk["misses_with_p90_error"] == false && risk["cover"].is_null(), "{risk}");
}

#[test]
fn an_unmeasured_device_must_win_by_more_than_its_error() {
    let shape = llama();
    let workload = steady(30, 0.5);
    // Four cheaper copies would keep the measured device from being one of the search's finalists.
    let devices = ["a", "b", "c", "d", "H100"];
    for (price, winner) in [(0.9, "H100"), (0.7, "a")] {
        let copy = |name: &str| format!("devices.{name} = {{like = 'H100', usd_per_hour = {price}}}\n");
        let catalog = String::from_iter(["a", "b", "c", "d"].map(copy)) + "devices.H100.usd_per_hour = 1";
        let question = question(&shape, &workload, &catalog, &devices);
        let plan = question.answer();
        let answer = answer("a/b", &question, &plan);
        let text = answer.to_text();
        assert_eq!(plan.ranking[0].deployment.sole_device().unwrap().name, winner, "{text}");
        assert_eq!(cost(&plan), price);
        assert_eq!(text.contains("Renting 1 a GPU for $0.900 an hour would save 10.0%"), winner == "H100", "{text}");
        assert_eq!(answer.to_json()["passed_over"].is_object(), winner == "H100");
    }
}

#[test]
fn flowrig_gets_replicas_of_several_gpus_where_nccl_joins_them() {
    let workload = steady(30, 0.5);
    let figures = |shape: &Shape, catalog: &str, device: &str| {
        let target = Target { ttft: 5.0, tpot: 0.2, ..TARGET };
        let question = Question { engine: Engine::Flowrig, target, ..question(shape, &workload, catalog, &[device]) };
        answer("a/b", &question, &question.answer()).to_json()
    };
    let command =
        |figures: &Value| figures["commands"].as_array().unwrap().last().unwrap().as_str().unwrap().to_owned();
    let catalog = calibrated("H100");
    let one_node = figures(&llama_70b(), &catalog, "H100");
    assert_eq!(one_node["device_counts"], json!({"H100": 2}));
    assert!(command(&one_node).starts_with("flowrig serve a/b --tensor-parallel-size 2 "), "{one_node:#}");
    assert!(command(&one_node).ends_with("--device cuda") && one_node["helm_values"].is_null(), "{one_node:#}");
    assert!(one_node["outside_measurements"].to_string().contains("with 1 of them in a replica"));

    let apart = catalog + "\n[devices.apart]\nlike = 'H100'\nper_node = 1";
    let two_nodes = command(&figures(&llama_70b(), &apart, "apart"));
    assert!(two_nodes.contains(r#"-hosts "$HOSTS" -ppn 1 -n 2 flowrig serve a/b --pipeline-parallel-size 2"#));

    let values = figures(&llama(), &apart, "H100")["helm_values"].to_string();
    assert!(values.contains("cuda: true") && !values.contains("--device"), "{values}");
    let huge = shape(json!({"num_hidden_layers": 600}));
    assert_eq!(figures(&huge, &calibrated("MI300X"), "MI300X")["meets_target"], false);
}
