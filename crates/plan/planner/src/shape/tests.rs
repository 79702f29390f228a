//! Checks of what is read from configs.

use serde_json::{Value, json};

use flowrig_spec::Fields;

use super::{Experts, Format, Part, Shape, Sizes, usual_names};

/// A family that cannot run here, with four layers. The first is dense, and the others have experts.
fn config_with(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "new", "num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 99,
        "intermediate_size": 192, "moe_intermediate_size": 32, "n_routed_experts": 16, "num_experts_per_tok": 2,
        "n_shared_experts": 2, "first_k_dense_replace": 1,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn shape_with(changes: Value) -> Result<Shape, String> {
    Shape::from_config(&config_with(changes)).map_err(|error| error.to_string())
}

fn sizes(config: &Value) -> Sizes {
    usual_names::read(&Fields::root(config).unwrap()).unwrap()
}

/// Returns the mean bits of attention's queries and outputs, its keys and values, the feed-forward layers, the experts
/// and the output layer. Half of the feed-forward weights are in shared experts.
fn mean_bits(quantization: Value) -> [f64; 5] {
    let stored = shape_with(json!({"quantization_config": quantization})).unwrap().stored.unwrap();
    [Part::Attention, Part::KeysAndValues, Part::FeedForward, Part::Experts, Part::Output].map(|part| {
        let bits: f64 = stored.shares(part).map(|(format, share)| format.bits as f64 * share).sum();
        (bits * 1e6).round() / 1e6
    })
}

#[test]
fn a_shape_is_read_from_families_that_cannot_run() {
    let old = json!({"model_type": "gptj", "n_layer": 28, "n_embd": 4096, "n_head": 16, "vocab_size": 50400});
    assert_eq!(Shape::from_config(&old).unwrap().layers, 28);
    let old = sizes(&old);
    assert_eq!((old.head_size, old.feed_forward_size, old.is_gated), (256, 16384, false));
    let new = Shape::from_config(&json!({"text_config": config_with(json!({}))})).unwrap();
    let stated = sizes(&config_with(json!({})));
    assert_eq!(new, stated.shape());
    assert_eq!(
        stated.experts,
        Some(Experts { layers: vec![1, 2, 3], count: 16, chosen: 2, size: 32, shared_size: 64 })
    );
}

#[test]
fn a_program_and_the_usual_names_give_the_same_counts() {
    let config = config_with(json!({
        "model_type": "qwen3_moe", "num_key_value_heads": 2, "num_experts": 16, "mlp_only_layers": [0],
        "n_shared_experts": 0, "use_sliding_window": true, "sliding_window": 8,
    }));
    let counts = |shape: Shape| {
        let parts =
            [Part::Attention, Part::KeysAndValues, Part::FeedForward, Part::Experts, Part::Output, Part::Embeddings];
        let weights = parts.map(|part| shape.weights(part));
        (weights, shape.router_weights, shape.mixtures, shape.attention, shape.windows, shape.residual_adds)
    };
    let lowered = Shape::from_config(&config).unwrap();
    assert!(lowered.is_supported);
    assert_eq!(counts(lowered), counts(sizes(&config).shape()));
}

#[test]
fn windows_and_experts_are_in_the_layers_that_the_fields_say() {
    let full = "full_attention";
    let sliding = "sliding_attention";
    for (mut changes, expected) in [
        (json!({}), [8, 8, 8, 8]),
        (json!({"use_sliding_window": false}), [0, 0, 0, 0]),
        (json!({"layer_types": [sliding, full, full, sliding]}), [8, 0, 0, 8]),
        (json!({"sliding_window_pattern": 2}), [8, 0, 8, 0]),
        (json!({"use_sliding_window": true, "max_window_layers": 3}), [0, 0, 0, 8]),
    ] {
        changes["sliding_window"] = 8.into();
        assert_eq!(sizes(&config_with(changes)).windows, expected.map(|size| Some(size).filter(|&size| size > 0)));
    }
    for (changes, expected) in [
        (json!({"moe_layer_freq": 2}), 1),
        (json!({"moe_layer_freq": [0, 0, 1, 1]}), 2),
        (json!({"moe_layer_end_index": 2}), 2),
        (json!({"mlp_layer_types": ["dense", "dense", "dense", "sparse"]}), 1),
    ] {
        assert_eq!(shape_with(changes).unwrap().mixtures.len(), expected);
    }
}

#[test]
fn a_field_that_may_change_the_shape_is_refused_by_name() {
    for (name, value) in [
        ("global_head_dim", json!(512)),
        ("attention_k_eq_v", json!(true)),
        ("num_kv_shared_layers", json!(2)),
        ("attention_chunk_size", json!(8192)),
        ("hybrid_layer_pattern", json!([0, 1, 1, 1])),
        ("swa_num_key_value_heads", json!(8)),
        ("hybrid_override_pattern", json!("M*M*")),
        ("mamba_d_state", json!(16)),
        ("is_encoder_decoder", json!(true)),
        ("is_causal", json!(false)),
        ("mlp_ratio", json!(2.5)),
        ("never_seen", json!(3)),
        ("never_seen", json!({"depth": 3})),
        ("layer_types", json!(vec!["linear_attention"; 4])),
        ("n_layer", json!(5)),
        ("hidden_act", json!("relu2")),
        ("hidden_size", json!("a")),
    ] {
        let message = shape_with(json!({name: value})).unwrap_err();
        assert!(message.contains(&format!("`{name}`")), "{message}");
    }
    assert!(shape_with(json!({"head_dim": 24, "v_head_dim": 16})).unwrap_err().contains("`v_head_dim`"));
}

#[test]
fn harmless_fields_change_nothing() {
    let harmless = json!({
        "architectures": ["NewForCausalLM"], "eos_token_id": [1, 2], "rope_scaling": {"factor": 4}, "swa_rope_theta": 10000,
        "attention_bias": true, "attention_dropout": 0.1, "use_qk_norm": true, "routed_scaling_factor": 2, "top_k": 50,
        "num_kv_shared_layers": 0, "per_layer_config": {}, "enable_moe_block": false, "mamba_d_state": null,
        "num_nextn_predict_layers": 1, "fixed_by_us": true, "our_note": "tuned", "our_alpha": 0.5, "n_layer": 4,
    });
    assert_eq!(shape_with(harmless), shape_with(json!({})));
    // Llama's code does not read this field.
    let llama = config_with(json!({"model_type": "llama", "global_head_dim": 512}));
    assert!(Shape::from_config(&llama).unwrap().is_supported);
    assert!(!Shape::from_config(&json!({"model_type": "llava", "text_config": llama})).unwrap().is_supported);
}

#[test]
fn every_name_for_the_list_of_unquantized_modules_counts() {
    for name in ["ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "llm_int8_skip_modules"] {
        assert_eq!(mean_bits(json!({"quant_method": "fp8", name: ["self_attn"]})), [16.0, 16.0, 8.0, 8.0, 16.0]);
    }
}

#[test]
fn every_spelling_of_a_module_counts() {
    for (entry, expected) in [
        ("gate", [4.0, 4.0, 4.0, 4.0]),
        ("model.layers.1.mlp.gate", [4.0, 4.0, 4.0, 4.0]),
        ("model.layers.10.self_attn", [4.0, 4.0, 4.0, 4.0]),
        ("vision_tower.encoder.layers.0.self_attn.q_proj", [4.0, 4.0, 4.0, 4.0]),
        ("o_proj", [10.0, 4.0, 4.0, 4.0]),
        ("qkv_proj", [10.0, 16.0, 4.0, 4.0]),
        ("model.layers.0.", [7.0, 7.0, 10.0, 4.0]),
        ("model.language_model.layers.3.self_attn.k_proj.weight", [4.0, 5.5, 4.0, 4.0]),
        ("model.layers.*.self_attn", [16.0, 16.0, 4.0, 4.0]),
        ("language_model.model.layers.1.*", [7.0, 7.0, 6.0, 8.0]),
        ("model.layers.[12].block_sparse_moe.experts", [4.0, 4.0, 4.0, 12.0]),
        ("*.mlp.shared_expert.*", [4.0, 4.0, 10.0, 4.0]),
        ("*.experts.gate_up_proj", [4.0, 4.0, 4.0, 12.0]),
        ("re:.*down_proj", [4.0, 4.0, 8.0, 8.0]),
        ("re:down_proj", [4.0, 4.0, 4.0, 4.0]),
        (r"re:.*mlp\.(gate|up|down)_proj$", [4.0, 4.0, 10.0, 4.0]),
        (r"re:.*experts\.\d+\.w2", [4.0, 4.0, 4.0, 8.0]),
        (r"re:(?!.*feed_forward\.experts)", [16.0, 16.0, 16.0, 4.0]),
        (".*attn.*", [16.0, 16.0, 4.0, 4.0]),
    ] {
        assert_eq!(mean_bits(json!({"quant_algo": "NVFP4", "ignore": [entry]}))[..4], expected, "{entry}");
    }
    // AWQ looks for an entry anywhere in a name.
    assert_eq!(
        mean_bits(json!({"quant_method": "awq", "modules_to_not_convert": ["gate"]})),
        [4.0, 4.0, 8.0, 8.0, 16.0]
    );
}

#[test]
fn modules_may_have_formats_of_their_own() {
    let group = |bits: usize, targets: Value| json!({"weights": {"num_bits": bits}, "targets": targets});
    let groups = json!({"a": group(4, json!(["Linear"])), "b": group(8, json!(["re:.*self_attn", "lm_head"]))});
    let quark = |dtype: &str| json!({"weight": {"dtype": dtype}});
    let dynamic = json!({r"+:.*\.0\.self_attn": {"bits": 8}, "-:.*attn.*": {}, r".*\.experts\.": {"bits": 2}});
    let only = json!([["self_attn.k_proj", "self_attn.v_proj"], ["mlp.experts"]]);
    let layers = json!({"model.layers.1.mlp.experts": {"quant_algo": "NVFP4"}, "lm_head": {"quant_algo": "FP8"}});
    for (quantization, expected) in [
        (json!({"config_groups": groups, "ignore": ["re:.*[kv]_proj"]}), [8.0, 16.0, 4.0, 4.0, 8.0]),
        (json!({"config_groups": {"a": group(4, json!([r"re:.*\.experts$"]))}}), [16.0, 16.0, 16.0, 4.0, 16.0]),
        (json!({"quant_method": "gptq", "bits": 4, "dynamic": dynamic, "lm_head": true}), [14.0, 14.0, 4.0, 2.0, 4.0]),
        (
            json!({"quant_method": "gptq", "bits": 4, "modules_in_block_to_quantize": only}),
            [16.0, 4.0, 16.0, 4.0, 16.0],
        ),
        (json!({"bits": 4, "extra_config": {"model.layers.0.mlp": {"bits": 16}}}), [4.0, 4.0, 10.0, 4.0, 16.0]),
        (json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}), [16.0, 16.0, 16.0, 12.0, 8.0]),
        (
            json!({"global_quant_config": quark("fp4"), "layer_quant_config": {"*self_attn*": quark("fp8_e4m3")}}),
            [8.0, 8.0, 4.0, 4.0, 16.0],
        ),
        (json!({"quant_method": "mxfp4"}), [16.0, 16.0, 16.0, 4.0, 16.0]),
        (json!({"quant_method": "fp8", "store_dtype": "mxfp4"}), [8.0, 8.0, 8.0, 4.0, 16.0]),
        (flowrig_spec::stored_config("int8"), [8.0; 5]),
    ] {
        assert_eq!(mean_bits(quantization.clone()), expected, "{quantization}");
    }
}

#[test]
fn a_format_has_the_activations_and_scales_of_its_method() {
    let fp4 = json!({"num_bits": 4, "type": "float", "group_size": 16});
    for (quantization, is_float, activation_bits, bits) in [
        (json!({"config_groups": {"a": {"weights": fp4}}, "format": "nvfp4-pack-quantized"}), true, 16, 4.5),
        (json!({"config_groups": {"a": {"weights": fp4, "input_activations": fp4}}}), true, 4, 4.5),
        (json!({"quant_algo": "W4A16_NVFP4"}), true, 16, 4.4),
        (json!({"quantization": {"quant_algo": "W4A8_AWQ"}}), false, 8, 4.4),
        (json!({"quant_method": "awq", "bits": 4, "group_size": 32}), false, 16, 4.625),
        (json!({"quant_method": "gptq", "bits": 8, "group_size": -1}), false, 16, 8.0),
        (json!({"quant_method": "bitsandbytes", "load_in_4bit": true}), false, 16, 4.4),
        (json!({"quant_method": "fbgemm_fp8"}), true, 8, 8.0),
    ] {
        let main: Format = shape_with(json!({"quantization_config": quantization})).unwrap().stored.unwrap().main;
        assert_eq!((main.is_float, main.activation_bits, 8.0 * main.bytes()), (is_float, activation_bits, bits));
    }
}

#[test]
fn a_quantization_that_is_not_understood_is_refused() {
    let elsewhere = json!({"a": {"weights": {"num_bits": 4}, "targets": ["blocks.0.mixer"]}});
    for (quantization, expected) in [
        (json!({"quant_method": "new"}), "states its bits"),
        (json!({"bits": 4, "fp16_layers": ["mlp"]}), "`fp16_layers`"),
        (json!({"bits": 4, "ignore": [7]}), "`quantization_config.ignore`"),
        (json!({"bits": 4, "ignore": ["re:(mlp"]}), "\"re:(mlp\", but must be a valid pattern"),
        (json!({"bits": 4, "ignore": [r"re:(.*)(.*)(.*)(.*)(.*)(.*)\1\6!"]}), "backtracks"),
        (json!({"config_groups": elsewhere}), "knows none"),
    ] {
        let message = shape_with(json!({"quantization_config": quantization})).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}
