//! Checks predictions against what the data sheets allow, and against how sizes must move them.

use super::*;

fn tpot(shape: &Shape, setup: Setup, streams: usize) -> f64 {
    predict(shape, &alone(shape, setup), &clients(streams, 16, 100)).tpot.mean()
}

fn deepseek() -> Shape {
    deepseek_with(json!({}))
}

fn deepseek_with(changes: Value) -> Shape {
    let mut config = json!({
        "model_type": "deepseek_v3", "hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128,
        "intermediate_size": 18432, "moe_intermediate_size": 2048, "num_hidden_layers": 61, "vocab_size": 129_280,
        "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "first_k_dense_replace": 3,
        "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "quantization_config": {"quant_method": "fp8"},
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    shape(config)
}

#[test]
fn no_device_beats_its_data_sheet_or_is_far_from_it() {
    for device in Catalog::new("").unwrap().devices.iter().filter(|device| device.memory_gib > 20.0) {
        for engine in [Engine::Vllm, Engine::Sglang, Engine::Trtllm] {
            let setup = Setup::new(device, engine, Precision::Bf16);
            let reading = 2.0 * 7.5e9 / (device.bandwidth_gb_s * 1e9);
            assert_within(tpot(&llama(), setup.clone(), 1) / reading, 1.0..4.0);
            let arithmetic = 2.0 * 7e9 * 4096.0 / (device.fp16_tflops * 1e12);
            assert_within(
                predict(&llama(), &alone(&llama(), setup), &clients(1, 4096, 1)).ttft.mean() / arithmetic,
                1.0..4.0,
            );
        }
    }
}

#[test]
fn ranks_and_smaller_weights_help_by_less_than_their_share() {
    let plain = tpot(&llama(), setup("H100"), 8);
    assert_within(tpot(&llama(), Setup { tensor_parallel: 2, ..setup("H100") }, 8) / plain, 0.5..0.9);
    assert_within(tpot(&llama(), Setup { weights: Precision::Fp8, ..setup("H100") }, 8) / plain, 0.5..0.9);
    assert_within(tpot(&llama(), Setup { pipeline_parallel: 2, ..setup("H100") }, 8) / plain, 0.9..1.1);
    let prefill = |device| {
        let [one, four] = [1, 4].map(|tensor_parallel| alone(&llama(), Setup { tensor_parallel, ..setup(device) }));
        let [one, four] =
            [one, four].map(|deployment| predict(&llama(), &deployment, &clients(1, 8000, 1)).ttft.mean());
        one / four
    };
    assert!(prefill("A100-80GB") > 1.5 * prefill("L40S"), "all-reduces over PCIe cost much more");
}

#[test]
fn a_step_reads_only_the_experts_that_it_touches() {
    let mixtral = shape(json!({"model_type": "mixtral", "vocab_size": 32000}));
    let [one, many, more] = [1, 16, 32].map(|streams| tpot(&mixtral, setup("H200"), streams));
    assert_within(many / one, 2.0..4.0);
    assert_within(more / many, 1.0..1.25);
}

#[test]
fn weights_and_caches_take_their_published_sizes() {
    assert_within(deepseek().active_weights(), 36e9..38e9);
    let on = |device, tensor_parallel| {
        Replica::new(&deepseek(), Setup { tensor_parallel, weights: Precision::Fp8, ..setup(device) })
    };
    let Err(Unfit::Memory { weights, .. }) = on("H100", 1) else { panic!("it cannot fit") };
    assert_within(weights, 671e9..675e9);
    assert!(matches!(on("H100", 8), Err(Unfit::Memory { .. })));
    // Each rank holds the whole compressed vector.
    let left = (141.0 * 0.9 - 2.0) * f64::from(1 << 30) - 673e9 / 8.0;
    assert_within(on("H200", 8).unwrap().cache_tokens() as f64 / (left / (61.0 * 576.0 * 2.0)), 0.97..1.01);
    let left = (80.0 * 0.9 - 2.0) * f64::from(1 << 30) - 2.0 * 8.03e9;
    assert_within(
        Replica::new(&llama(), setup("H100")).unwrap().cache_tokens() as f64 / (left / 131_072.0),
        0.999..1.001,
    );
}

#[test]
fn convolution_layers_have_weights_and_states_but_no_kv_cache() {
    let replica = Replica::new(&lfm2(), setup("H100")).unwrap();
    // The model has 1,170,340,608 parameters, with its norms and filters.
    assert_within(replica.weight_bytes / 2.0 / 1_170_340_608.0, 0.9998..1.0);
    let free = (80.0 * 0.9 - 2.0) * f64::from(1 << 30) - replica.weight_bytes;
    let token_bytes = 6.0 * 2.0 * 512.0 * 2.0;
    let state_slots = 4.0 * 1024.0 + free / token_bytes / 128.0;
    let left = free - state_slots * (10.0 * 2.0 * 2048.0 * 4.0);
    assert_within(replica.cache_tokens() as f64 / (left / token_bytes), 0.9999..1.0001);
}

#[test]
fn a_window_bounds_the_cost_of_a_long_context() {
    let windowed = shape(json!({"model_type": "mistral", "sliding_window": 512}));
    let [full, windowed] =
        [llama(), windowed].map(|shape| predict(&shape, &alone(&shape, setup("H100")), &clients(1, 100_000, 20)));
    assert!(full.tpot.mean() > 1.4 * windowed.tpot.mean() && full.ttft.mean() > 2.0 * windowed.ttft.mean());
}

#[test]
fn sparse_attention_caches_every_position_and_attends_to_few() {
    let on_node = Setup { tensor_parallel: 8, weights: Precision::Fp8, ..setup("H200") };
    let own = deepseek_with(json!({"model_type": "deepseek_v32"}));
    let shared = deepseek_with(json!({"model_type": "glm_moe_dsa", "q_lora_rank": 1536, "index_topk_freq": 4}));
    // Each rank caches the key of every indexer. With that period, 16 layers have one.
    for (shape, indexers) in [(&own, 61.0), (&shared, 16.0)] {
        let replica = Replica::new(shape, on_node.clone()).unwrap();
        let free = (141.0 * 0.9 - 2.0) * f64::from(1 << 30) - replica.weight_bytes;
        assert_within(replica.cache_tokens() as f64 * 2.0 * (61.0 * 576.0 + indexers * 128.0) / free, 0.9999..1.0001);
    }
    let [dense, own, shared] = [deepseek(), own, shared]
        .map(|shape| predict(&shape, &alone(&shape, on_node.clone()), &clients(4, 100_000, 200)));
    assert!(shared.ttft.mean() < 0.7 * dense.ttft.mean() && shared.ttft.mean() < 0.7 * own.ttft.mean());
    let is_doubted = |prediction: &Prediction| prediction.confidence.outside.iter().any(|why| why.contains("sparse"));
    assert!(is_doubted(&own) && !is_doubted(&dense));
}

#[test]
fn a_cache_that_layers_share_is_held_once() {
    let [own, shared] = [0, 4].map(|shared_layers| {
        shape(json!({
            "model_type": "gemma4_text", "num_hidden_layers": 8, "num_kv_shared_layers": shared_layers,
            "layer_types": Vec::from_iter(["sliding_attention", "full_attention"].iter().cycle().take(8)),
            "hidden_size_per_layer_input": 0,
        }))
    });
    let token_bytes = |shape: &Shape| {
        let replica = Replica::new(shape, setup("H100")).unwrap();
        ((80.0 * 0.9 - 2.0) * f64::from(1 << 30) - replica.weight_bytes) / replica.cache_tokens() as f64
    };
    assert_within(token_bytes(&shared) / token_bytes(&own), 0.499..0.501);
    let outside = predict(&shared, &alone(&shared, setup("H100")), &clients(1, 100, 10)).confidence.outside;
    assert!(outside.iter().any(|why| why.contains("share a KV cache")), "{outside:?}");
}

#[test]
fn a_prediction_says_what_has_not_been_measured() {
    let confidence = |setup, input| predict(&llama(), &alone(&llama(), setup), &clients(4, input, 128)).confidence;
    let measured = confidence(Setup { weights: Precision::Fp8, ..setup("H200") }, 1000);
    assert!(measured.outside.is_empty() && measured.errors.tpot[0] > 0.0, "{measured:?}");
    assert!(
        confidence(Setup { weights: Precision::Fp8, ..setup("H200") }, 60_000).outside[0]
            .contains("60000 tokens in a prompt")
    );
    let unmeasured = confidence(setup("L4"), 1000);
    assert!(
        unmeasured.outside[0].contains("not been measured on L4")
            && unmeasured.errors.tpot[0] > measured.errors.tpot[0]
    );
}
