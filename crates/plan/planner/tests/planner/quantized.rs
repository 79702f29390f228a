//! Checks that a quantized checkpoint is priced by its own formats.

use super::*;

/// Llama 3 70B has this many weights in the attention of all layers, in one of their three feed-forward matrices, and
/// in its two tables.
const ATTENTION: f64 = 80.0 * 8192.0 * 2.0 * (8192.0 + 1024.0);
const FEED_FORWARD_MATRIX: f64 = 80.0 * 8192.0 * 28672.0;
const TABLES: f64 = 2.0 * 8192.0 * 128_256.0;

fn llama_70b(quantization: Value) -> Shape {
    shape(json!({
        "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
        "quantization_config": quantization,
    }))
}

fn compressed(weights: (usize, &str), activation_bits: Option<usize>, ignore: &[&str]) -> Shape {
    let group = json!({
        "targets": ["Linear"], "weights": {"num_bits": weights.0, "type": weights.1, "symmetric": true},
        "input_activations": activation_bits.map(|bits| json!({"num_bits": bits, "type": weights.1})),
    });
    llama_70b(json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ignore}))
}

fn as_stored(shape: &Shape, device: &str) -> Setup {
    Setup::for_model(shape, &setup(device).device, Engine::Vllm, Precision::stored(shape))
}

#[test]
fn unquantized_layers_take_their_memory_and_their_time() {
    let whole = compressed((4, "int"), None, &["lm_head"]);
    let partly = compressed((4, "int"), None, &["lm_head", "re:.*self_attn.*", "re:.*down_proj"]);
    Replica::new(&whole, as_stored(&whole, "H100")).unwrap();
    let Err(Unfit::Memory { weights, .. }) = Replica::new(&partly, as_stored(&partly, "H100")) else {
        panic!("it cannot fit")
    };
    let expected = 2.0 * (ATTENTION + FEED_FORWARD_MATRIX + TABLES) + 0.55 * 2.0 * FEED_FORWARD_MATRIX;
    assert_within(weights / expected, 0.999_999..1.000_001);
    // A step of one stream reads 84 GB instead of 40.
    let [whole, partly] = [whole, partly]
        .map(|shape| predict(&shape, &alone(&shape, as_stored(&shape, "H200")), &clients(1, 16, 50)).tpot.mean());
    assert_within(partly / whole, 1.6..2.15);
}

#[test]
fn the_stage_with_the_unquantized_layers_must_fit() {
    let shape = compressed((4, "int"), None, &[r"re:model\.layers\.[1-3]?\d\."]);
    let setup = Setup { pipeline_parallel: 2, ..as_stored(&shape, "H200") };
    let first_stage = ATTENTION + 3.0 * FEED_FORWARD_MATRIX;
    assert_within(Replica::new(&shape, setup).unwrap().weight_bytes, first_stage..first_stage + 2.0 * TABLES);
}

#[test]
fn a_weight_only_format_computes_in_16_bits() {
    let prefill = |shape: &Shape| predict(shape, &alone(shape, as_stored(shape, "B200")), &clients(1, 8000, 1));
    let plain = prefill(&llama_70b(Value::Null)).ttft.mean();
    let gptq = llama_70b(json!({"quant_method": "gptq", "bits": 8}));
    for shape in [compressed((4, "float"), None, &[]), compressed((8, "float"), None, &[]), gptq] {
        let prediction = prefill(&shape);
        assert_within(prediction.ttft.mean() / plain, 0.98..1.0);
        assert_eq!(as_stored(&shape, "B200").cache, Precision::Bf16);
        assert!(prediction.confidence.outside[0].contains("16-bit activations"), "{:?}", prediction.confidence);
    }
    let [four, eight] = [4, 8].map(|bits| prefill(&compressed((4, "float"), Some(bits), &[])).ttft.mean() / plain);
    assert_within(four, 0.25..0.55);
    assert_within(eight, four + 0.1..0.8);
}

#[test]
fn the_cache_is_as_the_checkpoint_asks() {
    let shape = llama_70b(json!({"quant_algo": "W4A16_AWQ", "kv_cache_quant_algo": "FP8"}));
    assert_eq!(["H100", "A100-80GB"].map(|device| as_stored(&shape, device).cache), [Precision::Fp8, Precision::Bf16]);
}

#[test]
fn another_precision_stands_for_another_checkpoint() {
    let shape = compressed((4, "int"), None, &["re:.*self_attn.*"]);
    let replica = Replica::new(&shape, Setup { weights: Precision::Fp8, ..setup("H200") }).unwrap();
    assert_within(replica.weight_bytes / (ATTENTION + 3.0 * FEED_FORWARD_MATRIX + 2.0 * TABLES), 0.999_999..1.000_001);
}
