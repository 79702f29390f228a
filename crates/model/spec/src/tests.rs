//! Checks of how configs are read. The arithmetic of each family is checked end to end, against Transformers.

use serde_json::{Value, json};

use crate::{AttentionSpec, Body, ConfigError, Layout, ModelSpec, RopeScaling};

fn spec_with(changes: Value) -> Result<ModelSpec, ConfigError> {
    let mut config = json!({
        "model_type": "llama", "hidden_size": 960, "num_attention_heads": 15, "num_key_value_heads": 5,
        "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49152, "tie_word_embeddings": true,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelSpec::from_config(&config)
}

fn attention(spec: &ModelSpec, layer: usize) -> &AttentionSpec {
    spec.attentions().nth(layer).unwrap().1
}

fn windows(spec: &ModelSpec) -> Vec<usize> {
    spec.attentions().map(|(_, attention)| attention.window.unwrap_or(0)).collect()
}

#[test]
fn both_layouts_of_the_rope_fields_mean_the_same() {
    let old = spec_with(json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4}})).unwrap();
    let new = spec_with(json!({"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 4.0}}));
    assert_eq!(old, new.unwrap());
    let rope = &attention(&old, 0).rope;
    assert_eq!((rope.theta, rope.frequencies()[0]), (5e5, 0.25));
}

#[test]
fn a_pipeline_keeps_layers_that_share_a_cache_in_one_stage() {
    // Gemma 4 E2B: layers 15 to 34 read the caches of layers 13 and 14.
    let types = [&["sliding_attention"; 4][..], &["full_attention"]].concat().repeat(7);
    let e2b =
        json!({"model_type": "gemma4_text", "num_hidden_layers": 35, "num_kv_shared_layers": 20, "layer_types": types});
    let spec = spec_with(e2b).unwrap();
    let last_stage = |pipeline| spec.shard(Layout { pipeline, ..Layout::SINGLE }, pipeline - 1, None);
    assert_eq!([2, 14].map(|stages| last_stage(stages).unwrap().layers), [13..35, 13..35]);
    assert!(last_stage(15).unwrap_err().to_string().contains("share no attention is 14"));
}

#[test]
fn a_multimodal_config_takes_the_defaults_that_it_leaves_out() {
    let text = json!({
        "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    });
    let spec = ModelSpec::from_config(&json!({"model_type": "gemma3", "text_config": text})).unwrap();
    let (local, global) = (attention(&spec, 4), attention(&spec, 5));
    assert_eq!((spec.vocab_size, spec.max_positions, spec.tied_embeddings), (262_208, 131_072, true));
    assert_eq!((local.heads, local.kv_heads, local.head_size, local.score_scale), (8, 4, 256, 0.0625));
    assert_eq!((local.window, local.rope.theta, &local.rope.scaling), (Some(1024), 1e4, &RopeScaling::None));
    assert_eq!((global.window, global.rope.theta, global.rope.frequencies()[0]), (None, 1e6, 0.125));
}

#[test]
fn each_family_puts_its_windows_where_transformers_does() {
    let (full, sliding) = ("full_attention", "sliding_attention");
    let cases = [
        ("llama", json!({"sliding_window": 9}), [0, 0, 0]),
        ("mistral", json!({}), [4096; 3]),
        ("mistral", json!({"sliding_window": null}), [0, 0, 0]),
        ("mistral", json!({"sliding_window": 9, "layer_types": [full, sliding, sliding]}), [0, 9, 9]),
        ("ministral", json!({"architectures": ["MistralForCausalLM"]}), [4096; 3]),
        ("mixtral", json!({}), [0, 0, 0]),
        ("qwen2", json!({"sliding_window": 9, "max_window_layers": 0}), [0, 0, 0]),
        ("qwen2", json!({"sliding_window": 9, "max_window_layers": 2, "use_sliding_window": true}), [0, 0, 9]),
        ("qwen3_moe", json!({"sliding_window": 9, "max_window_layers": 2, "use_sliding_window": true}), [9, 9, 9]),
        ("gemma2", json!({}), [4096, 0, 4096]),
        ("gemma3_text", json!({"sliding_window": 9, "sliding_window_pattern": 3}), [9, 9, 0]),
        ("gpt_oss", json!({}), [128, 0, 128]),
    ];
    for (model_type, mut changes, expected) in cases {
        (changes["model_type"], changes["num_hidden_layers"]) = (model_type.into(), 3.into());
        let spec = spec_with(changes.clone()).unwrap();
        assert_eq!(windows(&spec), expected, "{changes}");
        assert_eq!(windows(&spec.up_to(128)), expected.map(|window| if window < 128 { window } else { 0 }));
    }
}

#[test]
fn yarn_that_is_added_to_a_config_extends_its_context() {
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768});
    assert_eq!(spec_with(json!({"model_type": "qwen2", "rope_scaling": yarn})).unwrap().max_positions, 131_072);
}

#[test]
fn a_default_scaling_holds_until_a_config_says_otherwise() {
    for (mut changes, is_scaled) in [
        (json!({}), true),
        (json!({"rope_parameters": null}), true),
        (json!({"rope_scaling": null}), false),
        (json!({"rope_parameters": {"rope_type": "default"}}), false),
    ] {
        changes["model_type"] = "gpt_oss".into();
        let spec = spec_with(changes.clone()).unwrap();
        assert_eq!(attention(&spec, 0).rope.scaling != RopeScaling::None, is_scaled, "{changes}");
    }
}

#[test]
fn lfm2_is_read_from_the_fields_of_its_first_release() {
    let spec = spec_with(json!({
        "model_type": "lfm2", "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14], "block_ff_dim": 6656,
        "tie_embedding": false,
    }));
    let spec = spec.unwrap();
    assert_eq!(Vec::from_iter(spec.attentions().map(|(layer, _)| layer)), [2, 5, 8, 10, 12, 14]);
    assert!(matches!(spec.sublayers[0].body, Body::Convolution(convolution) if convolution.width == 3));
    assert!(matches!(spec.sublayers[1].body, Body::FeedForward(network) if network.size == 4608));
    assert_eq!((spec.tied_embeddings, spec.norm_epsilon, attention(&spec, 0).rope.theta), (false, 1e-5, 1e6));
}

#[test]
fn minimax_is_read_from_the_fields_of_its_published_configs() {
    let fp8 = json!({"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]});
    let spec = spec_with(json!({"model_type": "minimax_m2", "rotary_dim": 64, "quantization_config": fp8})).unwrap();
    assert_eq!((attention(&spec, 0).rope.size, attention(&spec, 0).rope.theta), (64, 5e6));
}

#[test]
fn qwen3_5_attends_in_every_fourth_layer_and_refuses_what_would_change_its_maths() {
    let qwen = |field: &str, value: Value| {
        let mut config = json!({
            "model_type": "qwen3_5_moe_text", "num_hidden_layers": 8, "head_dim": 256, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        });
        config[field] = value;
        spec_with(config)
    };
    let spec = qwen("output_gate_type", json!("swish")).unwrap();
    assert_eq!(Vec::from_iter(spec.attentions().map(|(layer, own)| (layer, own.rope.size))), [(3, 64), (7, 64)]);
    for (field, value) in [
        ("attn_output_gate", json!(false)),
        ("output_gate_type", json!("sigmoid")),
        ("hidden_act", json!("gelu_pytorch_tanh")),
        ("linear_num_key_heads", json!(5)),
        ("linear_key_head_dim", json!(1 << 24)),
        ("linear_conv_kernel_dim", json!(1)),
        ("full_attention_interval", json!(9)),
        ("layer_types", json!(vec!["sliding_attention"; 8])),
        ("norm_topk_prob", json!(false)),
        ("mlp_only_layers", json!([0])),
    ] {
        let message = qwen(field, value).unwrap_err().to_string();
        assert!(message.starts_with(&format!("`{field}` is")), "{message}");
    }
}

#[test]
fn ministral3_scales_only_its_queries_and_only_beyond_its_original_context() {
    let spec = spec_with(json!({"model_type": "ministral3"})).unwrap();
    let [queries, keys] = attention(&spec, 0).rope.of_queries_and_keys();
    assert_eq!([0, 16_383, 16_384].map(|position| queries.magnitude_at(position)), [1.0, 1.0, 1.0 + 0.1 * 2f32.ln()]);
    assert_eq!((keys.magnitude_at(100_000), keys.theta, spec.max_positions), (1.0, 1e6, 262_144));
}

#[test]
fn a_bad_or_unsupported_value_is_refused_by_name() {
    let layers = json!({"lm_head": {"quant_algo": "MXFP8"}});
    let modelopt_layer = json!({"quantization_config": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}});
    let long_rope = json!({"type": "longrope", "short_factor": [1.0], "long_factor": [2.0]});
    let cases = [
        (json!({"model_type": "gpt2"}), "`model_type` is \"gpt2\""),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "`architectures`"),
        (json!({"hidden_size": null}), "`hidden_size` is missing"),
        (json!({"hidden_size": "960"}), "`hidden_size`"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads`"),
        (json!({"num_key_value_heads": 4}), "`num_key_value_heads`"),
        (json!({"head_dim": 63}), "`head_dim`"),
        (json!({"num_hidden_layers": 10_000_000}), "`num_hidden_layers`"),
        (json!({"hidden_act": "gelu"}), "`hidden_act`"),
        (json!({"rms_norm_eps": -1}), "`rms_norm_eps`"),
        (json!({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}), "`rope_scaling.rope_type` is \"dynamic\""),
        (json!({"rope_parameters": {"rope_type": "llama3"}}), "`rope_parameters.factor` is missing"),
        (json!({"rope_parameters": {"full_attention": {}}}), "`rope_parameters`"),
        (json!({"rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.1}}), "llama_4_scaling_beta"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        (json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "bitsandbytes"),
        (json!({"quantization_config": {"quant_method": "awq", "version": "gemv"}}), "gemv"),
        (json!({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}), "marlin"),
        (json!({"quantization_config": {"quant_method": "compressed-tensors", "format": "lut-b"}}), "lut-b"),
        (json!({"quantization_config": {"quant_method": "flowrig", "format_version": 2}}), "later flowrig"),
        (json!({"quantization_config": {"quant_method": "mxfp4"}}), "mxfp4"),
        (json!({"quantization_config": {"quant_algo": "NVFP4_AWQ"}}), "NVFP4_AWQ"),
        (json!({"quantization_config": {"quant_algo": "NVFP4", "pre_quant_scale": true}}), "pre_quant_scale"),
        (modelopt_layer, "`quantization_config.quantized_layers.lm_head.quant_algo` is \"MXFP8\""),
        (json!({"is_causal": false}), "`is_causal`"),
        (json!({"layer_types": ["full_attention"]}), "`layer_types`"),
        (json!({"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}), "`layer_types`"),
        (json!({"model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["mamba"]}), "mamba"),
        (json!({"model_type": "qwen2", "dual_chunk_attention_config": {}}), "`dual_chunk_attention_config`"),
        (json!({"model_type": "phi3", "partial_rotary_factor": 0.05}), "`partial_rotary_factor`"),
        (json!({"model_type": "phi3", "rope_scaling": long_rope}), "`rope_scaling.short_factor`"),
        (json!({"model_type": "mixtral", "num_experts_per_tok": 9}), "`num_experts_per_tok`"),
        (json!({"model_type": "mixtral", "num_local_experts": 1 << 24}), "`num_local_experts`"),
        (json!({"model_type": "gemma2", "hidden_activation": "relu"}), "`hidden_activation`"),
        (json!({"model_type": "gemma3_text", "use_bidirectional_attention": true}), "`use_bidirectional_attention`"),
        (json!({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 1e4}}), "`rope_parameters`"),
        (json!({"model_type": "gemma2", "final_logit_softcapping": 1e6}), "`final_logit_softcapping`"),
        (json!({"model_type": "granite", "residual_multiplier": 1e-30}), "`residual_multiplier`"),
        (json!({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}), "`text_config.model_type`"),
        (json!({"model_type": "ministral3", "rope_parameters": {"llama_4_scaling_beta": -1}}), "llama_4_scaling_beta"),
        (json!({"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}), "conv"),
        (json!({"model_type": "lfm2", "full_attn_idxs": []}), "`full_attn_idxs` is []"),
        (json!({"model_type": "lfm2", "num_hidden_layers": 1, "layer_types": ["conv"]}), "one attention layer"),
        (json!({"model_type": "lfm2", "num_hidden_layers": 1, "layer_types": ["sliding_attention"]}), "`layer_types`"),
        (json!({"model_type": "lfm2", "conv_L_cache": 1}), "`conv_L_cache`"),
        (json!({"model_type": "lfm2", "block_use_swiglu": false}), "`block_use_swiglu`"),
        (json!({"model_type": "lfm2", "block_ff_dim": 1}), "`block_ff_dim`"),
        (json!({"model_type": "lfm2", "theta": 1e4}), "`theta`"),
        (json!({"model_type": "lfm2_moe", "routed_scaling_factor": 0}), "`routed_scaling_factor`"),
        (json!({"model_type": "glm4_moe", "n_group": 3}), "`n_group`"),
        (json!({"model_type": "glm4_moe", "n_group": 64}), "at most 32 groups"),
        (json!({"model_type": "glm4_moe", "n_group": 32}), "enough groups"),
        (json!({"model_type": "glm4_moe", "topk_group": 2}), "`topk_group`"),
        (json!({"model_type": "glm4_moe", "scoring_func": "softmax"}), "`scoring_func`"),
        (json!({"model_type": "glm4_moe", "mlp_layer_types": ["sparse"]}), "`mlp_layer_types`"),
        (json!({"model_type": "minimax_m2", "qk_norm_type": "per_head"}), "`qk_norm_type`"),
        (json!({"model_type": "minimax_m2", "attn_type_list": [0, 1]}), "`attn_type_list`"),
        (json!({"model_type": "minimax_m2", "rotary_dim": 64, "partial_rotary_factor": 1}), "`rotary_dim`"),
        (json!({"model_type": "minimax_m2", "shared_intermediate_size": 64}), "`shared_intermediate_size`"),
        (json!({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}), "`use_bidirectional_attention`"),
        (
            json!({"model_type": "gemma4_text", "per_layer_config": {"05": {"skip": ["mlp"]}}}),
            "`per_layer_config.05.skip`",
        ),
        (json!({"model_type": "gemma4_text", "per_layer_config": {"05": {"head_dim": 8}}}), "all layers of one type"),
        (json!({"model_type": "gemma4_text", "num_kv_shared_layers": 27}), "`num_kv_shared_layers`"),
        (json!({"model_type": "gemma4_text", "vocab_size_per_layer_input": 9}), "`vocab_size_per_layer_input`"),
        (json!({"model_type": "gemma4_unified_text", "enable_moe_block": true}), "`enable_moe_block`"),
        (json!({"model_type": "muse_glimmer_text", "layer_rope_theta": vec![7; 32]}), "`layer_rope_theta`"),
        (json!({"model_type": "gemma3"}), "`text_config` is missing"),
        (json!({"model_type": "gemma3", "text_config": {"head_dim": -1}}), "`text_config.head_dim`"),
    ];
    for (changes, expected) in cases {
        let message = spec_with(changes).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
