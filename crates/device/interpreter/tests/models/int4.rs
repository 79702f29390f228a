//! `serve -q int4` finds the inputs that need more bits. The fixtures are too narrow to have any wide blocks.

use std::path::Path;

use flowrig_emulation::is_exhaustive;
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_spec::{Layout, ModelSpec, Role};
use flowrig_weights::{Weights, dummy};
use serde_json::{Value, json};

use crate::conformance;
use crate::fixtures::Model;
use crate::generated::random_llama;
use crate::hardware::Hardware;
use crate::shards::{outputs, random_residual, relative_error};

const INT4: Option<WeightFormat> = Some(WeightFormat::Int4);
const WIDTH: usize = 256;

fn config(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "vocab_size": 40, "hidden_size": WIDTH,
        "intermediate_size": WIDTH, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn ordered<'a>(weights: &Weights<'a>, threads: usize) -> Weights<'a> {
    weights.ordered_for_int4(Some(threads), &0.into()).unwrap()
}

/// Returns the output of each sublayer, summed over so many ranks.
fn sublayer_outputs(model: &Model, tensor: usize, run: impl Fn(&Weights) -> Vec<Vec<f32>>) -> Vec<Vec<f32>> {
    let mut sums = vec![vec![0.0; WIDTH]; model.spec.sublayers.len()];
    for rank in 0..tensor {
        let mut shard = model.spec.shard(Layout { tensor, ..Layout::SINGLE }, rank, None).unwrap();
        // A single rank has to leave its terms too.
        shard.layout.tensor = tensor.max(2);
        let terms = run(&model.weights().cut(&shard))[1..].concat();
        sums.iter_mut().flatten().zip(terms).for_each(|(sum, term)| *sum += term);
    }
    sums
}

#[test]
fn huge_inputs_are_found_by_their_weights() {
    const HUGE_CHANNELS: [usize; 3] = [70, 150, 255];
    const HUGE_NEURON: usize = 200;
    let plant = |name: &str, weights: &mut [f32]| {
        for (index, weight) in weights.iter_mut().enumerate() {
            let (row, column) = (index / WIDTH, index % WIDTH);
            let is_opening = ["v_proj", "gate_proj", "up_proj"].iter().any(|module| name.contains(module));
            *weight *= match (is_opening, name.contains("down_proj")) {
                (true, _) if HUGE_CHANNELS.contains(&column) => 0.02,
                (true, _) if row == HUGE_NEURON && name.contains("mlp") => 10.0,
                (_, true) if column == HUGE_NEURON && row != 9 => 0.02,
                _ => 1.0,
            };
        }
    };
    let (_folder, model) = random_llama("planted", ModelSpec::from_config(&config(json!({}))).unwrap(), plant);
    // The second layer of the network gets its inputs in their order, so a device need not move them.
    let weights = ordered(&model.weights(), 1);
    let order_of = |role| {
        weights.linear(weights.program.linears.iter().position(|own| own.name.role == role).unwrap()).scheme().order
    };
    assert!(order_of(Role::Qkv).unwrap()[..3].iter().all(|&input| HUGE_CHANNELS.contains(&(input as usize))));
    assert_eq!(order_of(Role::Down), None);

    let mut residual = random_residual(WIDTH);
    HUGE_CHANNELS.into_iter().for_each(|channel| residual[channel] = 30.0);

    let exact = sublayer_outputs(&model, 1, |weights| outputs(weights, None, &residual).0);
    let plain = sublayer_outputs(&model, 1, |weights| outputs(weights, INT4, &residual).0);
    let [found, again] = [1, 3]
        .map(|threads| sublayer_outputs(&model, 1, |weights| outputs(&ordered(weights, threads), INT4, &residual).0));
    assert_eq!(found, again);
    for ((exact, plain), found) in exact.iter().zip(&plain).zip(&found) {
        let [plain, found] = [plain, found].map(|actual| relative_error(actual, exact));
        assert!(found < 0.6 * plain, "{found} against {plain}");
    }
}

#[test]
fn an_ordered_model_is_the_same_model_on_ranks_and_on_every_device() {
    // Experts have biases in the first, and are stored by columns. The second has a shared expert.
    let oss =
        json!({"model_type": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 400});
    let glm = json!({
        "model_type": "glm4_moe", "first_k_dense_replace": 0, "n_routed_experts": 2, "num_experts_per_tok": 2,
        "n_group": 1, "topk_group": 1, "moe_intermediate_size": 200,
    });
    for (tensor, config) in [(2, oss), (1, glm)].map(|(tensor, changes)| (tensor, config(changes))) {
        let spec = ModelSpec::from_config(&config).unwrap();
        let encoding = dummy::read_encoding(&config, &spec).unwrap();
        let tensors = dummy::tensors(Path::new("dummy"), &spec, FloatFormat::Bf16, &encoding).unwrap();
        let model = Model { name: config["model_type"].to_string(), spec, tensors };
        let residual = random_residual(WIDTH);
        let exact = sublayer_outputs(&model, 1, |weights| outputs(weights, None, &residual).0);
        let rounded = sublayer_outputs(&model, tensor, |weights| outputs(&ordered(weights, 2), INT4, &residual).0);
        // Each of up to three products in a row is off by 8%. A wrong order would give more than 100%.
        let errors = Vec::from_iter(rounded.iter().zip(&exact).map(|(actual, exact)| relative_error(actual, exact)));
        assert!(errors.iter().all(|&error| error < 0.2), "{}: {errors:?}", model.name);

        let weights = ordered(&model.weights(), 2);
        assert_eq!(weights.bytes(INT4), model.weights().bytes(INT4));
        assert_eq!(weights.weights_opened(), 0);
        // GPUs take long to compile their kernels, and meet the same layouts in calibrated models.
        let gpus = [Hardware::gpus, Hardware::cuda].into_iter().filter(|_| is_exhaustive());
        for hardware in gpus.filter_map(|all| all().into_iter().next()).chain([Hardware::fastest_cpu()]) {
            conformance::check(&hardware, &model.name, &weights, hardware.formats(&weights, INT4, None));
        }
        assert_eq!(weights.weights_opened(), weights.linears().map(|linear| linear.weight_count()).sum::<usize>());
    }
}
