//! The built-in cases of `flowrig devices --check`: small models with dummy weights. Together they have every
//! operation of a decoder or a text encoder, feature of attention, format of weights and format of the KV cache.

use flowrig_interpreter::conformance::Plan;
use flowrig_quant::{CacheFormat, FloatFormat};
use flowrig_spec::{Layout, stored_config};
use flowrig_weights::dummy::Encoding;
use serde_json::{Value, json};

use crate::settings::Quantization;

#[derive(Clone)]
pub(super) struct BuiltIn {
    pub name: &'static str,
    pub config: Value,
    pub pools: bool,
    /// This replaces the encoding that the config implies, where a config cannot ask for it.
    pub encoding: Option<Encoding>,
    pub quantization: Option<Quantization>,
    pub cache: Option<CacheFormat>,
    /// The case is the shard of this layout's last rank.
    pub layout: Option<Layout>,
    pub plan: &'static Plan,
}

impl BuiltIn {
    fn of(config: Value) -> Self {
        let plain = json!({
            "model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 1, "vocab_size": 150, "hidden_size": 192,
            "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        });
        let plan = &Plan::SMALL;
        Self {
            name: "",
            config: plain,
            pools: false,
            encoding: None,
            quantization: None,
            cache: None,
            layout: None,
            plan,
        }
        .with(config)
    }

    fn with(mut self, changes: Value) -> Self {
        changes.as_object().into_iter().flatten().for_each(|(field, value)| self.config[field] = value.clone());
        self
    }

    fn named(&self, name: &'static str) -> Self {
        Self { name, ..self.clone() }
    }

    fn stored_as(self, quantization: Value) -> Self {
        self.with(json!({"quantization_config": quantization}))
    }

    fn int8(self) -> Self {
        Self { quantization: Some(Quantization::Int8), ..self }
    }

    fn int4(self) -> Self {
        Self { quantization: Some(Quantization::Int4), ..self }
    }

    fn cached(self, format: impl Into<CacheFormat>) -> Self {
        Self { cache: Some(format.into()), ..self }
    }

    fn encoded(self, encoding: Encoding) -> Self {
        Self { encoding: Some(encoding), ..self }
    }
}

/// The slowest come first, so that the threads end together.
pub(super) fn all() -> Vec<BuiltIn> {
    let plain = BuiltIn::of(json!({}));
    let large = BuiltIn { plan: &Plan::LARGE, ..plain.clone() }.with(json!({
        "hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128, "vocab_size": 1000,
    }));
    let large_experts = large.clone().with(json!({
        "model_type": "qwen3_moe", "num_key_value_heads": 1, "num_experts": 64, "num_experts_per_tok": 8,
        "moe_intermediate_size": 128, "norm_topk_prob": true,
    }));
    let vocabulary = BuiltIn { plan: &Plan::BRIEF, ..BuiltIn::of(json!({"vocab_size": 50_021})) };
    let odd = BuiltIn::of(json!({
        "hidden_size": 136, "intermediate_size": 70, "num_attention_heads": 6, "head_dim": 20, "attention_bias": true,
        "mlp_bias": true, "num_hidden_layers": 2,
    }));
    let gemma = BuiltIn::of(json!({
        "model_type": "gemma2", "dtype": "float16", "head_dim": 256, "num_hidden_layers": 2, "sliding_window": 37,
        "attn_logit_softcapping": 2, "final_logit_softcapping": 3,
    }));
    // This has the heads and the per-layer embeddings of Gemma 4 E2B, and the experts of 26B-A4B.
    let gemma4 = BuiltIn::of(json!({
        "model_type": "gemma4_text", "num_hidden_layers": 2, "layer_types": ["full_attention", "full_attention"],
        "num_attention_heads": 2, "num_key_value_heads": 1, "attention_k_eq_v": true, "num_kv_shared_layers": 1,
        "vocab_size_per_layer_input": 150, "enable_moe_block": true, "num_experts": 4, "top_k_experts": 2,
        "moe_intermediate_size": 64,
    }));
    let phi = BuiltIn::of(json!({
        "model_type": "phi3", "dtype": "float32", "num_attention_heads": 2, "head_dim": 96,
        "partial_rotary_factor": 0.75,
    }));
    let ministral = BuiltIn::of(json!({
        "model_type": "ministral3", "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 40,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4, "mscale": 1, "mscale_all_dim": 1,
            "original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.2},
    }));
    let lfm = BuiltIn::of(json!({
        "model_type": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "conv_bias": true,
        "block_auto_adjust_ff_dim": false,
    }));
    let qwen = BuiltIn::of(json!({
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 2, "full_attention_interval": 2,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "num_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128,
    }));
    let odd_qwen = qwen.clone().with(json!({"linear_key_head_dim": 18, "linear_value_head_dim": 21}));
    let qwen4 = qwen.clone().with(json!({
        "model_type": "qwen4_moe_text", "output_gate_type": "sigmoid", "hc_lowrank": 40, "indexer_head_dim": 128,
        "indexer_budget": 32, "partial_rotary_factor": 0.25, "ple_layer_ids": [1], "ngram_vocab_size_base": 100,
        "eos_token_id": 0,
    }));
    // This has the heads of Qwen3.5-27B, and the routing of Qwen3.5-35B-A3B.
    let large_qwen = BuiltIn { plan: &Plan::LARGE, ..qwen.clone() }.with(json!({
        "linear_num_key_heads": 16, "linear_num_value_heads": 48, "num_attention_heads": 6, "num_key_value_heads": 1,
        "head_dim": 256, "num_experts": 256, "num_experts_per_tok": 8,
    }));
    // This has the heads of Nemotron 3 Super, and its latent experts.
    let nemotron = BuiltIn::of(json!({
        "model_type": "nemotron_h", "hybrid_override_pattern": "M*E", "mamba_num_heads": 4, "n_groups": 2,
        "n_routed_experts": 4, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128,
        "moe_latent_size": 64,
    }));
    let oss = BuiltIn::of(json!({
        "model_type": "gpt_oss", "intermediate_size": 96, "num_local_experts": 5, "num_experts_per_tok": 2,
        "sliding_window": 24, "swiglu_limit": 1.5,
    }));
    let experts = BuiltIn::of(json!({
        "model_type": "qwen3_moe", "num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 128,
    }));
    let glm = BuiltIn::of(json!({
        "model_type": "glm4_moe", "first_k_dense_replace": 0, "n_routed_experts": 40, "n_group": 8, "topk_group": 4,
        "moe_intermediate_size": 64, "routed_scaling_factor": 2.5,
    }));
    let minimax = BuiltIn::of(json!({"model_type": "minimax_m2", "num_local_experts": 9, "intermediate_size": 64}));
    // This has the sizes of the heads and of the indexer of DeepSeek V3.2.
    let deepseek = BuiltIn::of(json!({
        "model_type": "deepseek_v32", "num_attention_heads": 18, "num_key_value_heads": 18, "q_lora_rank": 64,
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "index_n_heads": 20,
        "index_head_dim": 128, "index_topk": 70, "first_k_dense_replace": 1,
        "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 64,
    }));
    let encoder = |config| BuiltIn { pools: true, ..BuiltIn::of(config) };
    // These have the heads of MiniLM and of MPNet, and then those of Qwen2.5-VL's image encoder.
    let bert = encoder(json!({"model_type": "bert", "dtype": "float32", "num_attention_heads": 6}));
    let mpnet = encoder(json!({"model_type": "mpnet", "num_attention_heads": 3}));
    let modernbert = encoder(json!({
        "model_type": "modernbert", "num_hidden_layers": 2, "hidden_size": 320, "head_dim": 80, "local_attention": 40,
    }));
    let awq = |group| json!({"quant_method": "awq", "group_size": group});
    let gptq = |bits, group| json!({"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": true});
    let mxfp4 = json!({"quant_method": "mxfp4"});
    let fp8_tensors = json!({"quant_method": "fp8"});
    let fp8_blocks = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    // No size is whole blocks, and the last of two ranks starts within one.
    let ragged = json!({"hidden_size": 264, "intermediate_size": 390, "moe_intermediate_size": 130});
    let halves = Layout { tensor: 2, ..Layout::SINGLE };
    let mixed = Encoding::Packed { bits: vec![4, 8, 2], is_symmetric: false, has_act_order: false };
    let calibrated = Encoding::Stored { bits: vec![4, 6, 8] };
    let spread = Layout { tensor: 2, pipeline: 1, spreads_experts: true };
    vec![
        large.named("large-bf16"),
        large.named("large-int8").int8().cached(CacheFormat::Int8),
        large.named("large-int4").int4(),
        large.named("large-awq").stored_as(awq(128)).with(json!({"dtype": "float16"})),
        large.named("large-fp8").stored_as(fp8_blocks.clone()),
        large_experts.named("large-experts"),
        large_qwen.named("large-delta-net"),
        deepseek.named("latent-sparse"),
        BuiltIn { plan: &Plan::LARGE, ..modernbert.named("large-encoder") },
        vocabulary.named("vocabulary"),
        plain.named("plain-bf16"),
        odd.named("odd-bf16"),
        odd.named("odd-int4").int4().cached(CacheFormat::Int4),
        gemma.named("caps-f16"),
        gemma4.named("shared-cache"),
        phi.named("partial-rope-f32").cached(FloatFormat::F32),
        ministral.named("query-scale-int8").int8().cached(CacheFormat::Int8),
        lfm.named("convolution"),
        qwen.named("delta-net"),
        qwen4.named("streams"),
        odd_qwen.named("delta-odd-int8").int8().cached(CacheFormat::Int8),
        nemotron.named("mamba"),
        oss.named("sinks-bf16"),
        oss.named("sinks-mxfp4").stored_as(mxfp4.clone()),
        oss.named("sinks-mxfp4-int8").stored_as(mxfp4).int8(),
        experts.named("experts-int8").int8(),
        experts.named("experts-awq").stored_as(awq(64)),
        experts.named("experts-act-order").stored_as(gptq(4, 32)),
        experts.named("experts-calibrated").stored_as(stored_config("int4")).encoded(calibrated.clone()),
        BuiltIn { layout: Some(spread), ..experts.named("experts-shard") },
        experts.named("experts-fp8").with(ragged.clone()).stored_as(fp8_blocks.clone()),
        plain.named("fp8-tensors").with(ragged.clone()).stored_as(fp8_tensors),
        BuiltIn { layout: Some(halves), ..plain.named("fp8-blocks-shard").with(ragged).stored_as(fp8_blocks) },
        bert.named("encoder-f32"),
        mpnet.named("encoder-biases-int8").int8(),
        glm.named("grouped-routing"),
        BuiltIn { layout: Some(spread), ..minimax.named("norm-across-ranks") },
        plain.named("gptq8-act-order").stored_as(gptq(8, 64)),
        plain.named("mixed-widths").stored_as(gptq(4, 16)).encoded(mixed),
        plain.named("calibrated").stored_as(stored_config("int4")).encoded(calibrated),
    ]
}
