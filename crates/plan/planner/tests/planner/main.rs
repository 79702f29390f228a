//! Checks the cost model, the simulator and the search against physical limits and against each other.

mod advice;
mod calibration;
mod catalog;
mod cost;
mod packing;
mod plans;
mod quantized;
mod simulation;

use std::time::Duration;

use flowrig_planner::*;
use flowrig_router::routing::Policy;
use flowrig_trace::Call;
use rand::prelude::*;
use serde_json::{Value, json};

const POLICY: Policy = Policy::DualMap { first_token_target: Duration::from_secs(2) };

/// Returns the shape of Llama 3 8B, with `changes` to its config.
fn shape(changes: Value) -> Shape {
    let mut config = json!({
        "model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8,
        "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128_256, "max_position_embeddings": 131_072,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Shape::from_config(&config).unwrap()
}

fn llama() -> Shape {
    shape(json!({}))
}

/// Returns the shape of LFM2 1.2B, of whose 16 layers 10 have a convolution in place of attention.
fn lfm2() -> Shape {
    let kind = |layer| if [2, 5, 8, 10, 12, 14].contains(&layer) { "full_attention" } else { "conv" };
    shape(json!({
        "model_type": "lfm2", "hidden_size": 2048, "intermediate_size": 8192, "block_auto_adjust_ff_dim": false,
        "num_hidden_layers": 16, "layer_types": Vec::from_iter((0..16).map(kind)), "vocab_size": 65536, "conv_L_cache": 3,
    }))
}

fn setup(device: &str) -> Setup {
    Setup::new(Catalog::new("").unwrap().device(device).unwrap(), Engine::Vllm, Precision::Bf16)
}

fn group(shape: &Shape, setup: Setup, count: usize) -> Group {
    Group { replica: Replica::new(shape, setup).unwrap(), count }
}

fn alone(shape: &Shape, setup: Setup) -> Deployment {
    Deployment::of_one_pool(group(shape, setup, 1), None, POLICY)
}

fn clients(clients: usize, input: u32, output: u32) -> Workload {
    let requests = 3 * clients;
    let output_spread = Synthetic::DEFAULT_SPREAD;
    Synthetic { requests, input, output, output_spread, rate: None, clients: Some(clients), seed: 0 }
        .workload(usize::MAX)
}

/// Returns requests at random times, whose lengths go from a sixteenth of `most` up to it.
fn traffic(requests: usize, rate: f64, most: [f64; 2]) -> Workload {
    let mut random = StdRng::seed_from_u64(1);
    let mut arrival = 0.0;
    let call = |_| {
        arrival -= random.random::<f64>().ln() / rate;
        let [input, output] = most.map(|most| (most / 16f64.powf(random.random())) as u32 + 1);
        Call { arrival, input, output, blocks: Vec::new() }
    };
    Workload::new((0..requests).map(call).collect(), None)
}

fn predict(shape: &Shape, deployment: &Deployment, workload: &Workload) -> Prediction {
    Prediction::new(shape, deployment, workload, &Simulation::new(deployment, workload).run())
}

#[track_caller]
fn assert_within(value: f64, range: std::ops::Range<f64>) {
    assert!(range.contains(&value), "{value} is not in {range:?}");
}
