//! What Qwen4 adds to Qwen3.5: several residual streams, and a block-sparse indexer. `ngrams` has its n-gram layer.

use serde_json::json;

use crate::Role::*;
use crate::config::Fields;
use crate::families::{Family, LLAMA, QWEN_HYBRID_NAMES};
use crate::features::mixtures::experts_in_some_layers;
use crate::features::qwen_hybrids::{delta_nets_with, gated_attention, no_dense_layers, require, shared_experts};
use crate::features::{Applied, attention_bias, head_norms, in_each_attention, layer_types};
use crate::names::NameTable;
use crate::ngrams::ngram_layers;
use crate::{ModelSpec, OutputGate, TensorNames};

/// GPUs unroll their loops over the streams. Published models have four.
const MAX_STREAMS: usize = 16;
const BUDGET: &str = "indexer_budget";
pub(crate) const GROUP_LEN: &str = "indexer_compress_ratio";

/// A model may have several residual streams (hyper-connections), which all start as the embedding. In place of a norm,
/// each body reads a mix of the normalised streams, whose gates come from a network with `rank` inner channels. Its
/// output is added to each stream with a weight, which that network's first layer computes too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Streams {
    pub count: usize,
    pub rank: usize,
}

/// The indexer of block-sparse attention. It has one key for each `group_len` positions, and a query attends only
/// to the `groups` whose keys its `heads` score highest, and to the positions after the last whole group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockIndexer {
    pub heads: usize,
    pub head_size: usize,
    pub group_len: usize,
    pub groups: usize,
}

impl BlockIndexer {
    /// A group's key turns with its first position. A span knows of crops only if they lie a few positions back.
    pub const MAX_GROUP_LEN_WITH_CROPS: usize = 8;
}

const ROLES: NameTable = &[
    (FinalNorm, &["hyper_connection_mixer.hc_norm.weight"]),
    (FinalMixDown, &["hyper_connection_mixer.input_mix_weight_down"]),
    (FinalMixUp, &["hyper_connection_mixer.input_mix_weight_up"]),
    (AttentionNorm, &["attn_hyper_connection.hc_norm.weight"]),
    (DeltaNorm, &["attn_hyper_connection.hc_norm.weight"]),
    (AttentionMixDown, &["attn_hyper_connection.input_mix_weight_down", "attn_hyper_connection.block_inject_weight"]),
    (AttentionMixUp, &["attn_hyper_connection.input_mix_weight_up"]),
    (FeedForwardNorm, &["mlp_hyper_connection.hc_norm.weight"]),
    (FeedForwardMixDown, &["mlp_hyper_connection.input_mix_weight_down", "mlp_hyper_connection.block_inject_weight"]),
    (FeedForwardMixUp, &["mlp_hyper_connection.input_mix_weight_up"]),
    (IndexerInput, &["self_attn.indexer.index_qk_proj"]),
    (IndexerQueryNorm, &["self_attn.indexer.q_layernorm.weight"]),
    (IndexerNorm, &["self_attn.indexer.k_layernorm.weight"]),
    (NgramTable, &["ple.ple_embedding.ngram_embedding"]),
    (
        NgramHashing,
        &[
            "ple.ple_embedding.layer_multipliers",
            "ple.ple_embedding.ngram_heads_vocab_sizes",
            "ple.ple_embedding.ngram_heads_offsets",
        ],
    ),
    (NgramInput, &["ple.key_proj", "ple.value_proj"]),
    (NgramKeyNorm, &["ple.norm_key.weight"]),
    (NgramQueryNorm, &["ple.norm_query.weight"]),
    (NgramFilterNorm, &["ple.norm_conv.weight"]),
    (NgramFilters, &["ple.conv1d.weight"]),
    (DraftEmbeddingNorm, &["pre_fc_norm_embedding.weight"]),
    (DraftHiddenNorm, &["pre_fc_norm_hidden.weight"]),
    (DraftInput, &["fc_hidden"]),
    (DraftEmbeddingInput, &["fc_embedding"]),
];

pub(crate) const QWEN4_NAMES: TensorNames = TensorNames { own: ROLES, ..QWEN_HYBRID_NAMES };

pub(crate) const QWEN4: Family = Family {
    model_type: "qwen4_text",
    architectures: &["Qwen4ForCausalLM"],
    defaults: r#"{"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768, "hc_count": 4,
        "hc_lowrank": 320, "indexer_n_heads": 16, "indexer_head_dim": 256, "indexer_budget": 2048,
        "indexer_compress_ratio": 4}"#,
    names: QWEN4_NAMES,
    features: &[
        attention_bias,
        head_norms,
        gated_attention,
        delta_nets_with_either_gate,
        block_indexers,
        residual_streams,
    ],
    ..LLAMA
};

pub(crate) const QWEN4_MOE: Family = Family {
    model_type: "qwen4_moe_text",
    architectures: &["Qwen4MoeForCausalLM", "Qwen4ExpForCausalLM"],
    defaults: r#"{"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768, "hc_count": 4,
        "hc_lowrank": 320, "indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048,
        "indexer_compress_ratio": 4, "norm_topk_prob": true, "intermediate_size": 1, "ple_conv_kernel_size": 4,
        "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20000000,
        "make_ngram_vocab_size_divisible_by": 128, "seed": 1234}"#,
    names: QWEN4_NAMES,
    features: &[
        attention_bias,
        head_norms,
        gated_attention,
        delta_nets_with_either_gate,
        block_indexers,
        residual_streams,
        no_dense_layers,
        experts_in_some_layers,
        shared_experts,
        ngram_layers,
    ],
    ..LLAMA
};

fn residual_streams(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let count = config.required_size("hc_count")?;
    if !(2..=MAX_STREAMS).contains(&count) {
        return Err(config.unsupported("hc_count", format!("from 2 to {MAX_STREAMS} residual streams")));
    }
    spec.streams = Some(Streams { count, rank: config.required_size("hc_lowrank")? });
    Ok(())
}

fn delta_nets_with_either_gate(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let gate = match config.text("output_gate_type")? {
        None | Some("silu") => OutputGate::Silu,
        Some("sigmoid") => OutputGate::Sigmoid,
        Some(_) => return Err(config.unsupported("output_gate_type", "the activation silu or sigmoid")),
    };
    delta_nets_with(config, spec, gate)
}

/// Every attention layer has an indexer, also where the config calls it `full_attention`.
fn block_indexers(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let is_other = |name: &str| !["indexed_attention", "full_attention"].contains(&name);
    if layer_types(config, spec)?.is_some_and(|types| spec.attentions().any(|(layer, _)| is_other(types[layer]))) {
        return Err(config.unsupported("layer_types", "linear_attention and indexed_attention layers"));
    }
    require(config, "indexer_kv_heads", &[json!(1)], "one key for all the indexer's heads")?;
    let group_len = config.required_size(GROUP_LEN)?;
    let budget = config.required_size(BUDGET)?;
    if !budget.is_multiple_of(group_len) {
        return Err(config.invalid(BUDGET, format!("a multiple of `{GROUP_LEN}`")));
    }
    let head_size = config.required_size("indexer_head_dim")?;
    if spec.attentions().any(|(_, attention)| attention.rope.size > head_size) {
        return Err(config.invalid("indexer_head_dim", "at least the number of rotated channels"));
    }
    let heads = config.required_size("indexer_n_heads")?;
    let indexer = BlockIndexer { heads, head_size, group_len, groups: budget / group_len };
    in_each_attention(spec, |attention| attention.block_indexer = Some(indexer))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::{Body, ConfigError, Method};

    /// Reads the config of Qwen3.8-Flash-Next with some changes.
    fn published(changes: Value) -> Result<ModelSpec, ConfigError> {
        let mut text = json!({
            "model_type": "qwen4_exp_text", "vocab_size": 248_320, "hidden_size": 2560, "num_hidden_layers": 48,
            "num_attention_heads": 24, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
            "linear_num_value_heads": 48, "output_gate_type": "sigmoid", "num_experts": 512, "num_experts_per_tok": 10,
            "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640, "indexer_head_dim": 128,
            "ple_layer_ids": [2], "eos_token_id": 248_044,
        });
        text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let architectures = ["Qwen4ExpForConditionalGeneration"];
        ModelSpec::from_config(&json!({"model_type": "qwen4_exp", "architectures": architectures, "text_config": text}))
    }

    #[test]
    fn the_published_config_gives_the_constants_that_its_checkpoint_stores() {
        let spec = published(json!({})).unwrap();
        let Body::Ngrams(ngrams) = &spec.sublayers[2].body else { panic!("the second layer starts with n-grams") };
        assert_eq!(ngrams.hash.multipliers, [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071]);
        assert_eq!((ngrams.hash.head_sizes[0], ngrams.hash.head_sizes[15]), (20_000_003, 20_000_171));
        assert_eq!((ngrams.rows, ngrams.columns), (320_001_536, 160));
    }

    #[test]
    fn nvidias_mixed_formats_are_accepted() {
        let layers = json!({
            "model.language_model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
            "model.language_model.layers.1.ple.ple_embedding.ngram_embedding": {"quant_algo": "FP8"},
            "mtp.layers.0.mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128},
        });
        let config = json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers});
        assert_eq!(published(json!({"quantization_config": config})).unwrap().quantization.method, Method::ModelOpt);
    }

    #[test]
    fn a_value_that_cannot_be_served_is_refused_by_name() {
        for (field, value) in [
            ("hc_count", json!(1)),
            ("output_gate_type", json!("relu")),
            ("layer_types", json!(vec!["sliding_attention"; 48])),
            ("indexer_kv_heads", json!(2)),
            ("indexer_budget", json!(2047)),
            ("indexer_head_dim", json!(32)),
            ("ple_layer_ids", json!([0])),
            ("ple_layer_ids", json!([49])),
            ("ple_embed_dim", json!(100)),
            ("ngram_size", json!(9)),
            ("ngram_vocab_size_base", json!(u64::MAX)),
            ("eos_token_id", json!([])),
        ] {
            let error = published(json!({field: value})).unwrap_err().to_string();
            assert!(error.contains(&format!("text_config.{field}`")), "{error}");
        }
    }
}
