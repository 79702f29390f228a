//! Translates the keys of Qwen4, which llama.cpp calls `qwen4exp`.

use serde_json::{Value, json};

use super::architectures::Applied;
use super::names::QWEN3_5;
use super::translation::Kind::Size;
use super::translation::Translation;
use crate::Role::*;
use crate::ngrams::CONSTANTS;
use crate::{ConfigError, MAX_LAYERS, TensorNames};

const TABLE: &str = "per_layer_token_embd";

/// Returns the names of a file, given those of the layers that recent converters join.
macro_rules! names {
    ($delta_input:expr, $attention_mix:expr, $feed_forward_mix:expr) => {
        TensorNames {
            own: &[
                (DeltaInput, &$delta_input),
                (AttentionMixDown, &$attention_mix),
                (FeedForwardMixDown, &$feed_forward_mix),
                (FinalNorm, &["output_hc_norm.weight"]),
                (FinalMixDown, &["output_hc_down"]),
                (FinalMixUp, &["output_hc_up"]),
                (AttentionNorm, &["hc_attn_norm.weight"]),
                (DeltaNorm, &["hc_attn_norm.weight"]),
                (AttentionMixUp, &["hc_attn_up"]),
                (FeedForwardNorm, &["hc_ffn_norm.weight"]),
                (FeedForwardMixUp, &["hc_ffn_up"]),
                (IndexerInput, &["indexer.q_proj", "indexer.k_proj"]),
                (IndexerQueryNorm, &["indexer.q_norm.weight"]),
                (IndexerNorm, &["indexer.k_norm.weight"]),
                (NgramTable, &[TABLE]),
                (NgramHashing, &[]),
                (NgramInput, &["ple_key", "ple_value"]),
                (NgramKeyNorm, &["ple_norm_key.weight"]),
                (NgramQueryNorm, &["ple_norm_query.weight"]),
                (NgramFilterNorm, &["ple_norm_conv.weight"]),
                (NgramFilters, &["ple_conv1d.weight"]),
            ],
            ..QWEN3_5
        }
    };
}

pub(super) const QWEN4: TensorNames = names!(
    ["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"],
    ["hc_attn_down", "hc_attn_inject"],
    ["hc_ffn_down", "hc_ffn_inject"]
);
const FUSED_QWEN4: TensorNames =
    names!(["attn_qkv_gate", "ssm_beta_alpha"], ["hc_attn_down_inject"], ["hc_ffn_down_inject"]);

pub(super) fn qwen4(file: &mut Translation) -> Applied {
    if file.has_tensor("blk.0.hc_attn_down_inject.weight") {
        file.names = &FUSED_QWEN4;
    }
    file.ignore("rope.dimension_sections");
    // No key holds this. It is so in the published model, and llama.cpp assumes so.
    file.config["output_gate_type"] = "sigmoid".into();
    file.require(Size, "hyper_connection.count", "hc_count")?;
    file.require(Size, "hyper_connection.low_rank", "hc_lowrank")?;
    indexer(file)?;
    if file.get("ple.layers").is_some() { ngram_layer(file) } else { Ok(()) }
}

/// Returns a list of whole numbers. One whose entries are all equal has become a single value, and gets `len` again.
fn numbers(file: &mut Translation, key: &str, len: u64) -> Result<Vec<u64>, ConfigError> {
    file.ignore(key);
    let numbers = match file.get(key).ok_or_else(|| file.missing(key))? {
        Value::Array(values) => values.iter().map(Value::as_u64).collect(),
        value => value.as_u64().map(|number| vec![number; len as usize]),
    };
    let numbers = numbers.filter(|numbers| numbers.len() as u64 >= len);
    numbers.ok_or_else(|| file.invalid(key, format!("a list of {len} whole numbers")))
}

fn indexer(file: &mut Translation) -> Applied {
    const RATIOS: &str = "attention.compress_ratios";
    file.require(Size, "attention.indexer.head_count", "indexer_n_heads")?;
    file.require(Size, "attention.indexer.key_length", "indexer_head_dim")?;
    file.require(Size, "attention.indexer.top_k", "indexer_budget")?;
    let layers = file.size("num_hidden_layers").min(MAX_LAYERS as u64);
    let mut ratios = numbers(file, RATIOS, layers)?;
    let attends = |layer: &u64| file.has_tensor(&format!("blk.{layer}.attn_q.weight"));
    ratios = (0..layers).filter(attends).map(|layer| ratios[layer as usize]).collect();
    ratios.dedup();
    if ratios.len() != 1 || ratios[0] == 0 {
        return Err(file.unsupported(RATIOS, "the same ratio above zero in all attention layers"));
    }
    file.config["indexer_compress_ratio"] = ratios[0].into();
    Ok(())
}

fn ngram_layer(file: &mut Translation) -> Applied {
    const OFFSETS: &str = "ple.head_offsets";
    const COLUMNS: &str = "embedding_length_per_layer_input";
    let [layer] = numbers(file, "ple.layers", 1)?[..] else {
        return Err(file.unsupported("ple.layers", "one such layer, since a file has only one table"));
    };
    file.config["ple_layer_ids"] = json!([layer.saturating_add(1)]);
    file.require(Size, "ple.ngram_size", "ngram_size")?;
    file.require(Size, "ple.heads_per_ngram", "heads_per_ngram")?;
    file.require(Size, "ple.conv_kernel", "ple_conv_kernel_size")?;
    file.config["eos_token_id"] = numbers(file, "ple.eos_token_id", 1)?.into();
    // This token stands for the rows of an image.
    file.ignore("ple.image_token_id");

    let multipliers = numbers(file, "ple.layer_multipliers", 1)?;
    let sizes = numbers(file, "ple.head_vocab_sizes", 1)?;
    let offsets = sizes.iter().scan(0, |end: &mut u64, &size| Some(std::mem::replace(end, end.saturating_add(size))));
    if !offsets.eq(numbers(file, OFFSETS, 1)?) {
        return Err(file.unsupported(OFFSETS, "heads whose rows follow each other"));
    }
    let columns = file.read(Size, COLUMNS)?.and_then(Value::as_u64).ok_or_else(|| file.missing(COLUMNS))?;
    file.config["ple_embed_dim"] = (columns * sizes.len() as u64).into();
    let table = format!("{TABLE}.weight");
    let rows = file.tensors.rows(&table).ok_or(ConfigError::Missing { field: table })?;
    file.config[CONSTANTS] = json!({"layer_multipliers": multipliers, "head_vocab_sizes": sizes, "rows": rows});
    Ok(())
}
