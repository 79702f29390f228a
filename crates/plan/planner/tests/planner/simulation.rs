//! Checks the simulator: skipping steady steps, queueing, and deployments of several replicas.

use super::*;

fn small_cache() -> Setup {
    Setup { memory_share: 0.22, step_tokens: 512, ..setup("H100") }
}

fn conversations() -> Workload {
    let mut calls = traffic(240, 20.0, [1.0, 60.0]).calls;
    for (index, call) in (0..).zip(&mut calls) {
        call.blocks = (0..=index / 60).map(|turn| 100 * (index % 60) + turn).collect();
        call.input = 512 * call.blocks.len() as u32 + 30;
    }
    Workload::new(calls, None)
}

#[test]
fn skipping_steady_steps_changes_no_request() {
    let windowed = shape(json!({"model_type": "gemma2", "head_dim": 128, "sliding_window": 4096}));
    let split =
        Deployment::of_one_pool(group(&llama(), setup("H100"), 2), Some(group(&llama(), setup("H100"), 1)), POLICY);
    let recurrent = || group(&lfm2(), setup("L4"), 1);
    let mut preemptions = 0;
    for (deployment, workload) in [
        (alone(&llama(), setup("H100")), traffic(150, 8.0, [2000.0, 200.0])),
        (alone(&llama(), small_cache()), traffic(80, 30.0, [400.0, 900.0])),
        (alone(&llama(), Setup { max_running: 3, ..setup("H100") }), clients(8, 100, 80)),
        (alone(&windowed, setup("H100")), traffic(60, 8.0, [2000.0, 200.0])),
        (Deployment::of_one_pool(group(&llama(), setup("H100"), 3), None, POLICY), conversations()),
        (split, traffic(100, 10.0, [3000.0, 100.0])),
        (Deployment::of_one_pool(recurrent(), None, POLICY), conversations()),
        (Deployment::of_one_pool(recurrent(), Some(recurrent()), POLICY), traffic(40, 10.0, [3000.0, 100.0])),
    ] {
        let [quick, slow] = [false, true]
            .map(|takes_every_step| Simulation { takes_every_step, ..Simulation::new(&deployment, &workload) }.run());
        assert_eq!((quick.preemptions, quick.cached_tokens), (slow.preemptions, slow.cached_tokens));
        let differences =
            quick.timings.iter().zip(&slow.timings).map(|(quick, slow)| {
                (quick.first.unwrap() - slow.first.unwrap()).abs() + (quick.last - slow.last).abs()
            });
        // Within a run of steps, their times are taken to grow evenly.
        assert_within(differences.sum::<f64>() / workload.calls.len() as f64, 0.0..0.002);
        preemptions += slow.preemptions;
    }
    assert!(preemptions > 0);
}

#[test]
fn the_figures_agree_with_each_other() {
    let figures = predict(&llama(), &alone(&llama(), setup("H100")), &clients(16, 300, 101)).to_json();
    let number = |key: &str| figures[key].as_f64().unwrap();
    assert_eq!(
        [number("completed"), number("total_input_tokens"), number("total_output_tokens")],
        [48.0, 48.0 * 300.0, 48.0 * 101.0]
    );
    assert_within(
        number("mean_e2el_ms") / (number("mean_ttft_ms") + 100.0 * number("mean_itl_ms")),
        0.999_999..1.000_001,
    );
    // Little's law, but for the clients that end early.
    assert_within(number("request_throughput") * number("mean_e2el_ms") / 1e3, 14.0..16.0);
    assert_within(number("usd_per_million_output_tokens") * number("output_throughput") * 3600.0 / 1e6, 3.949..3.95);
    assert_within(number("mean_watts"), 650.0..700.0);
}

#[test]
fn a_long_queue_is_served_in_order() {
    let deployment = alone(&llama(), Setup { max_running: 2, ..setup("H100") });
    let run = Simulation::new(&deployment, &traffic(60, 1e4, [1.0, 40.0])).run();
    assert!(run.timings.iter().all(|timing| timing.first.is_some()) && run.usage[0].peak_running == 2);
    assert!(run.timings[10..].is_sorted_by_key(|timing| timing.first));
}

#[test]
fn the_router_finds_the_caches_that_round_robin_misses() {
    let cached = |policy| {
        let deployment = Deployment::of_one_pool(group(&llama(), setup("H100"), 7), None, policy);
        Simulation::new(&deployment, &conversations()).run().cached_tokens
    };
    assert_eq!((cached(POLICY), cached(Policy::RoundRobin)), (60 * 512 * (1 + 2 + 3), 0));
}

#[test]
fn split_serving_steadies_the_streams_and_waits_for_the_network() {
    let workload = traffic(150, 8.0, [8000.0, 200.0]);
    let workers = |count| group(&llama(), setup("H100"), count);
    let [whole, split] = [(workers(2), None), (workers(1), Some(workers(1)))]
        .map(|(workers, prefill)| predict(&llama(), &Deployment::of_one_pool(workers, prefill, POLICY), &workload));
    assert!(split.itl.at(0.99) < whole.itl.at(0.99) / 2.0 && split.completed == 150);
    let slow = Catalog::new("devices.H100.network_gb_s = 1").unwrap();
    let prefill = group(&llama(), Setup { device: slow.device("H100").unwrap().clone(), ..setup("H100") }, 1);
    let [slow, fast] = [prefill, workers(1)].map(|prefill| {
        predict(&llama(), &Deployment::of_one_pool(workers(1), Some(prefill), POLICY), &clients(1, 4097, 2)).ttft.mean()
    });
    assert_within((slow - fast) / (4096.0 * 131_072.0 * (1.0 - 1.0 / 50.0) / 1e9), 0.99..1.01);
}

#[test]
fn prompts_go_to_the_pools_for_their_size() {
    let pool = |name: &str| Pool { name: name.into(), workers: group(&llama(), setup("H100"), 1), prefill: None };
    let routes = ["0:small", "500:small=1,large=3"].map(|route| route.parse().unwrap()).into();
    let deployment = Deployment { pools: vec![pool("small"), pool("large")], routes, policy: POLICY };
    let workload = traffic(100, 9.0, [2000.0, 9.0]);
    let long = workload.calls.iter().filter(|call| call.input >= 500).count() as f64;
    assert_within(Simulation::new(&deployment, &workload).run().usage[1].requests as f64 - 0.75 * long, -1.0..1.0);
}

#[test]
fn a_run_gives_up_exactly_when_a_percentile_misses() {
    let deployment = alone(&llama(), setup("H100"));
    let workload = traffic(120, 20.0, [4000.0, 30.0]);
    let prediction = predict(&llama(), &deployment, &workload);
    for share in [0.5, 0.9, 0.99, 1.0] {
        let met = Target { ttft: prediction.ttft.at(share), tpot: prediction.tpot.at(share), share };
        let miss = |target| Simulation { target: Some(target), ..Simulation::new(&deployment, &workload) }.run().miss;
        assert_eq!(miss(met), None);
        assert_eq!(miss(Target { ttft: met.ttft.next_down(), ..met }), Some(Miss::FirstToken));
        assert_eq!(miss(Target { tpot: met.tpot.next_down(), ..met }), Some(Miss::PerToken));
    }
}

#[test]
fn what_no_cache_holds_is_refused_and_the_rest_goes_on() {
    let deployment = alone(&llama(), small_cache());
    let longest = deployment.pools[0].workers.replica.max_sequence_len() as u32;
    let mut calls = clients(2, 100, 10).calls;
    calls[1].input = longest;
    let prediction = predict(&llama(), &deployment, &Workload::new(calls, Some(2)));
    assert_eq!((prediction.completed, prediction.refused), (5, 1));
}
