//! Checks that plans meet their targets, and compares the search with trying everything.

use flowrig_planner::plan::{Plan, Question};
use flowrig_planner::present::Answer;

use super::*;

pub(super) const TARGET: Target = Target { ttft: 1.0, tpot: 0.04, share: 0.95 };

pub(super) fn question<'a>(shape: &'a Shape, workload: &'a Workload, catalog: &str, devices: &[&str]) -> Question<'a> {
    let catalog = Catalog::new(catalog).unwrap();
    Question {
        shape,
        workload,
        devices: devices.iter().map(|name| catalog.device(name).unwrap().clone()).collect(),
        engine: Engine::Vllm,
        lower_precisions: Vec::new(),
        allows_split: true,
        target: TARGET,
        spare: 0.0,
        policy: POLICY,
        wants_frontier: false,
    }
}

/// Returns the least cost that the search has found.
pub(super) fn cost(plan: &Plan) -> f64 {
    plan.passed_over().unwrap_or(&plan.ranking[0]).deployment.usd_per_hour().unwrap()
}

pub(super) fn answer<'a>(model: &'a str, question: &Question<'a>, plan: &'a Plan) -> Answer<'a> {
    let Question { shape, target, spare, .. } = *question;
    Answer { model, served_as: model, revision: None, max_model_len: None, shape, left_out: 0, target, spare, plan }
}

#[test]
fn the_winner_meets_the_target_and_no_plain_deployment_is_cheaper() {
    let shape = llama();
    let workload = traffic(400, 30.0, [4000.0, 60.0]);
    let devices = ["L40S", "A100-40GB", "H100"];
    let plan = question(&shape, &workload, "", &devices).answer();
    assert!(plan.ranking.len() >= 3 && plan.ranking[1..].is_sorted_by_key(|one| one.deployment.usd_per_hour()));
    assert!(plan.ranking.iter().all(|one| predict(&shape, &one.deployment, &workload).meets(&TARGET)));
    assert_eq!(plan.cells.iter().map(|cell| cell.requests).sum::<usize>(), 400);
    let mut tried = 0;
    for (device, tensor_parallel, step_tokens) in
        devices.iter().flat_map(|device| [(device, 1, 512), (device, 1, 2048), (device, 2, 2048)])
    {
        let with = |count| {
            Deployment::of_one_pool(
                group(&shape, Setup { tensor_parallel, step_tokens, ..setup(device) }, count),
                None,
                POLICY,
            )
        };
        if let Some(cheaper) = (1..).map(with).take_while(|one| one.usd_per_hour().unwrap() < cost(&plan) - 1e-6).last()
        {
            assert!(!predict(&shape, &cheaper, &workload).meets(&TARGET), "{cheaper} is cheaper");
            tried += 1;
        }
    }
    assert!(tried > 3);
}

#[test]
fn bursts_and_spare_capacity_cost_more_and_lower_precision_less() {
    let shape = llama();
    let even = traffic(300, 30.0, [3000.0, 40.0]);
    let plain = || Question { allows_split: false, ..question(&shape, &even, "", &["RTX4090"]) };
    let plan = plain().answer();
    let bunched = even.calls.iter().map(|call| Call { arrival: (call.arrival / 3.0).floor() * 3.0, ..call.clone() });
    assert_eq!(plan.ranking[0].deployment.pools[0].workers.replica.setup.weights, Precision::Bf16);
    assert!(
        cost(&Question { workload: &Workload::new(bunched.collect(), None), ..plain() }.answer()) > 1.3 * cost(&plan)
    );
    assert!(cost(&Question { spare: 1.0, ..plain() }.answer()) > 1.3 * cost(&plan));
    assert!(cost(&Question { lower_precisions: vec![Precision::Fp8], ..plain() }.answer()) < cost(&plan));
}

#[test]
fn a_mix_sends_only_the_long_prompts_to_the_dear_device() {
    let mut calls = traffic(1000, 120.0, [2400.0, 30.0]).calls;
    calls.iter_mut().step_by(400).for_each(|call| call.input = 40_000);
    let shape = llama();
    let workload = Workload::new(calls, None);
    let catalog = "devices.small = {like = 'RTX4090', usd_per_hour = 0.2, per_node = 1, network_gb_s = 0.05}";
    let target = Target { ttft: 2.5, share: 1.0, ..TARGET };
    let question = Question {
        target,
        allows_split: false,
        wants_frontier: true,
        ..question(&shape, &workload, catalog, &["small", "B200"])
    };
    let plan = question.answer();
    let best = &plan.ranking[0];
    let figures = answer("a/b", &question, &plan).to_json();
    assert!(
        best.meets(&target) && best.deployment.sole_device().is_none() && plan.saving().unwrap() > 0.1,
        "{figures:#}"
    );
    assert_eq!(best.deployment.routes.last().unwrap().pools[0].0, "b200");
    let router = figures["commands"].as_array().unwrap().last().unwrap().as_str().unwrap();
    assert!(router.contains("--size-route 0:") && router.contains("b200=http://b200-"), "{router}");
    assert!(!plan.neighbours.is_empty());
}

#[test]
fn a_scarce_device_is_used_up_and_another_takes_the_rest() {
    let shape = llama();
    let workload = traffic(400, 40.0, [3000.0, 40.0]);
    let catalog = "devices.RTX4090 = {supply = 3}\ndevices.dear = {like = 'RTX4090', usd_per_hour = 3, supply = 100}";
    let plan = question(&shape, &workload, catalog, &["RTX4090", "dear"]).answer();
    let cheap = plan.ranking[0].deployment.groups().filter(|group| group.replica.setup.device.name == "RTX4090");
    assert_eq!(cheap.map(Group::devices).sum::<usize>(), 3);
    assert!(plan.ranking[0].meets(&TARGET) && plan.saving().unwrap() > 0.0);
    assert!(plan.obstacles[0].1.contains("the supply is 3"), "{:?}", plan.obstacles);
}

#[test]
fn what_stands_in_the_way_is_named() {
    let llama = llama();
    let huge = shape(json!({"num_hidden_layers": 4000}));
    let workload = traffic(50, 5.0, [30_000.0, 40.0]);
    let unpriced = "devices.own = {fp16_tflops = 100, memory_gib = 80, bandwidth_gb_s = 1000}";
    let loose = Target { ttft: 100.0, tpot: 1.0, ..TARGET };
    for (question, words) in [
        (
            Question { target: Target { tpot: 1e-3, ..loose }, ..question(&llama, &workload, "", &["H100"]) },
            "even for a lone request",
        ),
        (
            Question { target: Target { ttft: 0.02, ..loose }, ..question(&llama, &workload, "", &["H100"]) },
            "even alone",
        ),
        (question(&huge, &workload, "", &["T4"]), "do not fit into its memory"),
        (
            question(&llama, &workload, "devices.L4 = {supply = 1, memory_gib = 20}", &["L4"]),
            "the KV cache of L4 bf16 holds",
        ),
        (question(&llama, &workload, "devices.H100.supply = 0", &["H100"]), "the supply is 0"),
        (question(&llama, &workload, unpriced, &["own"]), "no price"),
        (Question { engine: Engine::Flowrig, ..question(&llama, &workload, "", &["H100"]) }, "calibrate it"),
    ] {
        let plan = question.answer();
        let text = answer("a/b", &question, &plan).to_text();
        assert!(plan.ranking.is_empty() && text.contains(words), "{text}");
    }
}

#[test]
fn names_stay_text_in_the_page_and_in_the_commands() {
    let shape = llama();
    let workload = traffic(30, 1.0, [500.0, 40.0]);
    let question = question(&shape, &workload, "devices.H100.price_source = '<img src=x>'", &["H100"]);
    let plan = question.answer();
    let answer = answer("<script>a</script>; $(b)\nc", &question, &plan);
    let page = answer.to_page();
    assert!(
        page.contains("&lt;script&gt;")
            && page.contains("&lt;img")
            && !page.contains("<script")
            && !page.contains("<img")
    );
    assert!(
        answer.to_json()["commands"][1].as_str().unwrap().starts_with("vllm serve '<script>a</script>; $(b) c' --")
    );
}

#[test]
fn a_plan_for_a_rate_keeps_up_for_longer_than_its_run() {
    let steady = |requests| {
        Synthetic { requests, input: 500, output: 1000, output_spread: 0.1, rate: Some(10.0), clients: None, seed: 0 }
            .workload(usize::MAX)
    };
    let shape = llama();
    let short = steady(400);
    let target = Target { ttft: 30.0, tpot: 0.1, ..TARGET };
    let plan = Question { target, allows_split: false, ..question(&shape, &short, "", &["A100-40GB"]) }.answer();
    assert!(predict(&shape, &plan.ranking[0].deployment, &steady(6000)).meets(&target));
}

#[test]
fn a_pipeline_may_have_three_stages() {
    let shape = shape(json!({"num_hidden_layers": 400}));
    let workload = traffic(30, 0.2, [500.0, 20.0]);
    let target = Target { ttft: 10.0, tpot: 0.5, ..TARGET };
    let plan = |catalog| Question { target, ..question(&shape, &workload, catalog, &["H100"]) }.answer();
    assert_eq!(plan("devices.H100.supply = 3").ranking[0].deployment.to_string(), "1 x H100 pp3 bf16");
    assert_eq!(plan("devices.H100.supply = 2").obstacles[0].1, "it takes at least 3 of them, and the supply is 2");
}
