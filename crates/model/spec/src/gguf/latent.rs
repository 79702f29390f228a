//! Translates the keys of architectures with latent attention.

use serde_json::Value;

use super::architectures::Applied;
use super::mixtures::GROUPS;
use super::names::EARLY_DEEPSEEK;
use super::translation::Kind::{Positive, Size};
use super::translation::Translation;

pub(super) const LATENT_SIZE: &str = "attention.kv_lora_rank";

pub(super) fn latent_attention(file: &mut Translation) -> Applied {
    file.require(Size, LATENT_SIZE, "kv_lora_rank")?;
    file.require(Size, "rope.dimension_count", "qk_rope_head_dim")?;
    file.config["partial_rotary_factor"] = Value::Null;
    file.config["q_lora_rank"] = Value::Null;
    file.copy(Size, "attention.q_lora_rank", "q_lora_rank")?;
    file.config["attention_bias"] = file.has_tensor("blk.0.attn_kv_a_mqa.bias").into();

    // Where the converter has split the heads' matrices for absorption, the usual keys have the sizes of the latent.
    let [keys, values] = if file.get("attention.key_length_mla").is_some() {
        file.expect("attention.value_length", file.config["kv_lora_rank"].clone())?;
        ["attention.key_length_mla", "attention.value_length_mla"]
    } else {
        file.names = &EARLY_DEEPSEEK;
        ["attention.key_length", "attention.value_length"]
    };
    file.require(Size, values, "v_head_dim")?;
    file.require(Size, keys, "qk_head_dim")?;
    let plain_size = file.size("qk_head_dim").checked_sub(file.size("qk_rope_head_dim")).filter(|&size| size > 0);
    file.config["qk_nope_head_dim"] =
        plain_size.ok_or_else(|| file.invalid(keys, "more than the rotary channels"))?.into();

    const GROWTH: &str = "rope.scaling.yarn_log_multiplier";
    if file.get(GROWTH).is_some_and(|rate| rate != 0.0)
        && let Some(rate) = file.read(Positive, GROWTH)?.and_then(Value::as_f64)
    {
        // The key has a tenth of the rate. None holds `mscale`, which equals that rate in the published models.
        file.config["rope_scaling"]["mscale_all_dim"] = (10.0 * rate).into();
        file.config["rope_scaling"]["mscale"] = (10.0 * rate).into();
    }
    Ok(())
}

/// The first files of DeepSeek-V3 and R1 do not state their groups of experts. They are recognised by their sizes.
pub(super) fn unstated_groups(file: &mut Translation) -> Applied {
    let sizes = ["num_hidden_layers", "n_routed_experts", "vocab_size"].map(|field| file.size(field));
    if file.get(GROUPS).is_none() && sizes == [61, 256, 129_280] {
        file.config["n_group"] = 8.into();
        file.config["topk_group"] = 4.into();
    }
    Ok(())
}

pub(super) fn indexers(file: &mut Translation) -> Applied {
    file.require(Size, "attention.indexer.head_count", "index_n_heads")?;
    file.require(Size, "attention.indexer.key_length", "index_head_dim")?;
    file.require(Size, "attention.indexer.top_k", "index_topk")
}

pub(super) fn shared_indexers(file: &mut Translation) -> Applied {
    const CONTEXT_OF_GLM_5_2: u64 = 1 << 20;
    let indexer_type = |has_own: &Value| Some(if has_own.as_bool()? { "full" } else { "shared" });
    file.config["indexer_types"] = file.read_by_layer("attention.indexer.types", "flags", indexer_type)?.into();
    // The first files of GLM-5.2 lack that key. As in llama.cpp, their context tells them from those of GLM-5 and 5.1.
    if file.size("max_position_embeddings") >= CONTEXT_OF_GLM_5_2 {
        file.config["index_topk_freq"] = 4.into();
        file.config["index_skip_topk_offset"] = 3.into();
    }
    Ok(())
}
