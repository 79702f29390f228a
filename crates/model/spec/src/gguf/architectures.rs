//! The table of GGUF architectures. Each names the family that it belongs to, and the steps that translate its own
//! keys.

use serde_json::{Value, json};

use super::gemma4::{GEMMA4, MUSE_GLIMMER, gemma4, muse_glimmer};
use super::hybrids::{
    FILTER_WIDTH, convolutions, delta_nets, early_qwen3_next, qwen3_5, shared_expert, without_draft_layers,
};
use super::latent::{LATENT_SIZE, indexers, latent_attention, shared_indexers, unstated_groups};
use super::mamba::{NEMOTRON_H, granite_layers, nemotron_experts, nemotron_layers};
use super::mixtures::deepseek_experts;
use super::names::{self, LONG_ROPE_FACTORS, SHORT_ROPE_FACTORS};
use super::qwen4::{QWEN4, qwen4};
use super::sigmoid_experts;
use super::translation::Kind::{self, Flag, Positive, Size, Text};
use super::translation::Translation;
use crate::{ConfigError, TensorNames};

pub(super) type Applied = Result<(), ConfigError>;
type Step = fn(&mut Translation) -> Applied;

pub(super) const RMS_EPSILON: &str = "attention.layer_norm_rms_epsilon";

pub(super) struct Architecture {
    pub name: &'static str,
    pub model_type: &'static str,
    pub names: &'static TensorNames,
    /// These are applied in order, after [`decoder`] and [`rope`].
    pub steps: &'static [Step],
}

const fn architecture(
    name: &'static str,
    model_type: &'static str,
    names: &'static TensorNames,
    steps: &'static [Step],
) -> Architecture {
    Architecture { name, model_type, names, steps }
}

pub(super) const ARCHITECTURES: &[Architecture] = &[
    architecture("llama", "llama", &names::LLAMA, &[mixtral_if_routed]),
    architecture("mistral3", "ministral3", &names::LLAMA, &[ministral3_rope]),
    architecture("qwen2", "qwen2", &names::PLAIN, &[]),
    architecture("qwen3", "qwen3", &names::PLAIN, &[]),
    architecture("qwen3moe", "qwen3_moe", &names::PLAIN, &[experts, qwen_experts]),
    architecture(
        "qwen3next",
        "qwen3_next",
        &names::QWEN3_NEXT,
        &[delta_nets, early_qwen3_next, experts, qwen_experts, shared_expert],
    ),
    architecture("qwen35", "qwen3_5_text", &names::QWEN3_5, &[delta_nets, qwen3_5]),
    architecture(
        "qwen35moe",
        "qwen3_5_moe_text",
        &names::QWEN3_5,
        &[delta_nets, qwen3_5, experts, qwen_experts, shared_expert],
    ),
    architecture(
        "deepseek2",
        "deepseek_v3",
        &names::DEEPSEEK,
        &[without_draft_layers, latent_attention, deepseek_experts, unstated_groups],
    ),
    architecture(
        "deepseek32",
        "deepseek_v32",
        &names::DEEPSEEK,
        &[without_draft_layers, latent_attention, indexers, deepseek_experts],
    ),
    architecture(
        "glm-dsa",
        "glm_moe_dsa",
        &names::GLM_DSA,
        &[without_draft_layers, latent_attention, indexers, shared_indexers, deepseek_experts],
    ),
    architecture("qwen4exp", "qwen4_moe_text", &QWEN4, &[delta_nets, qwen4, experts, qwen_experts, shared_expert]),
    architecture("gemma2", "gemma2", &names::PLAIN, &[alternating_windows, gemma::<46>, score_cap]),
    architecture("gemma3", "gemma3_text", &names::PLAIN, &[gemma3_windows, gemma::<62>]),
    architecture("gemma4", "gemma4_text", &GEMMA4, &[gemma4]),
    architecture("muse-glimmer", "muse_glimmer_text", &MUSE_GLIMMER, &[muse_glimmer]),
    architecture("phi3", "phi3", &names::PHI, &[window_unless_zero]),
    architecture("granite", "granite", &names::LLAMA, &[multipliers, granite_4]),
    architecture("granitemoe", "granitemoe", &names::LLAMA, &[multipliers, experts]),
    architecture("granitehybrid", "granitemoehybrid", &names::LLAMA, &[granite_layers, multipliers]),
    architecture("nemotron_h", "nemotron_h", &NEMOTRON_H, &[nemotron_layers]),
    architecture("nemotron_h_moe", "nemotron_h", &NEMOTRON_H, &[nemotron_layers, nemotron_experts]),
    architecture("gpt-oss", "gpt_oss", &names::GPT_OSS, &[alternating_windows, experts, gpt_oss]),
    architecture("lfm2", "lfm2", &names::LFM2, &[convolutions]),
    architecture("lfm2moe", "lfm2_moe", &names::LFM2, &[convolutions, sigmoid_experts::lfm2]),
    architecture("glm4moe", "glm4_moe", &names::GLM, &[without_draft_layers, sigmoid_experts::glm]),
    architecture("minimax-m2", "minimax_m2", &names::PLAIN, &[sigmoid_experts::minimax]),
];

/// Translates the keys that all architectures have. Biases and tied embeddings show only in the tensors.
pub(super) fn decoder(file: &mut Translation) -> Applied {
    file.require(Size, "block_count", "num_hidden_layers")?;
    file.require(Size, "context_length", "max_position_embeddings")?;
    // A model without any dense layer may give only the size of its experts.
    let sizes = ["feed_forward_length", "expert_feed_forward_length"];
    let size = sizes.into_iter().find(|key| file.get(key).is_some()).unwrap_or(sizes[0]);
    if !file.differs_by_layer(size) {
        file.require(Size, size, "intermediate_size")?;
    }
    // The converter gives Nemotron's epsilon another key, unless its config has one under a second name.
    if file.config["model_type"] != "nemotron_h" {
        file.require(Positive, RMS_EPSILON, "rms_norm_eps")?;
    }
    file.require(Size, "embedding_length", "hidden_size")?;
    file.require(Size, "attention.head_count", "num_attention_heads")?;
    // Beside convolutions, this key also says which layers they are, and is read with them.
    let is_by_layer = file.get(FILTER_WIDTH).is_some() || file.differs_by_layer("attention.head_count_kv");
    if !is_by_layer && !file.copy(Size, "attention.head_count_kv", "num_key_value_heads")? {
        file.config["num_key_value_heads"] = Value::Null;
    }
    if !file.copy(Size, "attention.key_length", "head_dim")? {
        file.config["head_dim"] = file.default_head_size().into();
    }
    if file.get(LATENT_SIZE).is_none() {
        file.expect("attention.value_length", file.config["head_dim"].clone())?;
    }
    let table = "token_embd.weight";
    file.config["vocab_size"] = file.tensors.rows(table).ok_or(ConfigError::Missing { field: table.into() })?.into();
    file.ignore("vocab_size");
    file.config["tie_word_embeddings"] = (!file.has_tensor("output.weight")).into();
    file.config["attention_bias"] = file.has_tensor("blk.0.attn_q.bias").into();
    file.config["mlp_bias"] = file.has_tensor("blk.0.ffn_up.bias").into();
    Ok(())
}

pub(super) fn rope(file: &mut Translation) -> Applied {
    file.copy(Positive, "rope.freq_base", "rope_theta")?;
    if let Some(size) = file.read(Size, "rope.dimension_count")?.and_then(Value::as_f64) {
        // The factor times the head size is later rounded down, so half a channel is added to make that exact.
        file.config["partial_rotary_factor"] = ((size + 0.5) / file.size("head_dim").max(1) as f64).into();
    }
    file.copy(Size, "rope.scaling.original_context_length", "original_max_position_embeddings")?;
    const TYPE: &str = "rope.scaling.type";
    let is_long = file.has_tensor(LONG_ROPE_FACTORS) || file.has_tensor(SHORT_ROPE_FACTORS);
    file.config["rope_scaling"] = match file.read(Text, TYPE)?.and_then(Value::as_str) {
        None | Some("longrope") if is_long => long_rope(file)?,
        _ if is_long => return Err(file.unsupported(TYPE, "longrope, since it has the factors of that")),
        None | Some("none") => Value::Null,
        Some("linear") => scaling(file, "linear", &[FACTOR])?,
        Some("yarn") => yarn(file)?,
        Some(_) => return Err(file.unsupported(TYPE, "linear or yarn scaling, or the factors of longrope")),
    };
    Ok(())
}

/// The type and name of a key under `rope.scaling`, and the field of `rope_scaling` that it is copied to.
type ScalingKey = (Kind, &'static str, &'static str);

const FACTOR: ScalingKey = (Positive, "factor", "factor");

fn yarn(file: &mut Translation) -> Result<Value, ConfigError> {
    // The converter writes these two keys, but llama.cpp reads neither for our architectures. The first may come from a
    // config's `attn_factor`, which is no magnitude and which Transformers ignores too. So YaRN keeps its own
    // magnitude.
    file.ignore("rope.scaling.yarn_attn_factor");
    file.ignore("rope.scaling.yarn_ext_factor");
    let keys = [
        FACTOR,
        (Positive, "yarn_beta_fast", "beta_fast"),
        (Positive, "yarn_beta_slow", "beta_slow"),
        (Flag, "yarn_truncate", "truncate"),
    ];
    scaling(file, "yarn", &keys)
}

fn scaling(file: &mut Translation, rope_type: &str, keys: &[ScalingKey]) -> Result<Value, ConfigError> {
    let mut scaling = json!({"rope_type": rope_type});
    for &(kind, key, field) in keys {
        if let Some(value) = file.read(kind, &format!("rope.scaling.{key}"))? {
            scaling[field] = value.clone();
        }
    }
    Ok(scaling)
}

fn long_rope(file: &mut Translation) -> Result<Value, ConfigError> {
    let mut scaling = scaling(file, "longrope", &[(Positive, "attn_factor", "attention_factor")])?;
    scaling["long_factor"] = file.factors(LONG_ROPE_FACTORS)?.into();
    scaling["short_factor"] = file.factors(SHORT_ROPE_FACTORS)?.into();
    Ok(scaling)
}

/// Mistral Small's files have this architecture too, without these keys.
fn ministral3_rope(file: &mut Translation) -> Applied {
    for (key, field) in [
        ("rope.scaling.yarn_log_multiplier", "mscale_all_dim"),
        ("attention.temperature_scale", "llama_4_scaling_beta"),
    ] {
        if file.get(key).is_some_and(|value| value == 0.0) {
            file.ignore(key);
        } else if let Some(value) = file.read(Positive, key)? {
            file.config["rope_scaling"][field] = value.clone();
            // No key holds this. It is one in the published models, and llama.cpp assumes so.
            file.config["rope_scaling"]["mscale"] = 1.into();
        }
    }
    Ok(())
}

fn window(file: &mut Translation) -> Applied {
    file.require(Size, "attention.sliding_window", "sliding_window")
}

fn alternating_windows(file: &mut Translation) -> Applied {
    file.expect("attention.sliding_window_pattern", 2.into())?;
    window(file)
}

/// Five of six layers have a window and a RoPE of their own. The converter writes no window if no layer has one.
fn gemma3_windows(file: &mut Translation) -> Applied {
    let period = if file.copy(Size, "attention.sliding_window", "sliding_window")? { 6 } else { 1 };
    file.config["sliding_window_pattern"] = period.into();
    file.expect("attention.sliding_window_pattern", period.into())?;
    file.copy(Positive, "rope.freq_base_swa", "rope_local_base_freq").map(drop)
}

/// Phi-3's files give a window of zero for none, and early ones lack the key.
fn window_unless_zero(file: &mut Translation) -> Applied {
    if file.get("attention.sliding_window").is_some_and(|size| size != 0) { window(file) } else { Ok(()) }
}

pub(super) fn experts(file: &mut Translation) -> Applied {
    file.require(Size, "expert_count", "num_local_experts")?;
    file.require(Size, "expert_used_count", "num_experts_per_tok")
}

/// GGUF files of Mixtral have Llama's architecture, with experts.
fn mixtral_if_routed(file: &mut Translation) -> Applied {
    if file.get("expert_count").is_none_or(|count| count == 0) {
        return Ok(());
    }
    file.config["model_type"] = "mixtral".into();
    if file.config.get("rope_theta").is_none() {
        return Err(file.missing("rope.freq_base"));
    }
    experts(file)
}

fn qwen_experts(file: &mut Translation) -> Applied {
    file.config["norm_topk_prob"] = true.into();
    file.require(Size, "expert_feed_forward_length", "moe_intermediate_size")
}

/// No key holds the scale of attention scores. It follows from the head size in all but the 27B models, which are
/// recognised by their number of layers, as llama.cpp does.
fn gemma<const LAYERS_OF_27B: u64>(file: &mut Translation) -> Applied {
    let is_27b = file.size("num_hidden_layers") == LAYERS_OF_27B;
    file.config["query_pre_attn_scalar"] = if is_27b { file.default_head_size() } else { file.size("head_dim") }.into();
    file.copy(Positive, "final_logit_softcapping", "final_logit_softcapping").map(drop)
}

fn score_cap(file: &mut Translation) -> Applied {
    file.copy(Positive, "attn_logit_softcapping", "attn_logit_softcapping").map(drop)
}

fn multipliers(file: &mut Translation) -> Applied {
    // In Granite's files, this key says whether there is a RoPE at all.
    file.expect("rope.scaling.finetuned", true.into())?;
    file.copy(Positive, "embedding_scale", "embedding_multiplier")?;
    file.copy(Positive, "residual_scale", "residual_multiplier")?;
    file.require(Positive, "logit_scale", "logits_scaling")?;
    file.require(Positive, "attention.scale", "attention_multiplier")
}

/// The converter writes a Granite 4 model that has only attention and no experts as `granite`, with its hybrid
/// relatives' keys. A file that did have Mamba layers or a shared expert would be refused by its tensors.
fn granite_4(file: &mut Translation) -> Applied {
    for key in ["conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"] {
        file.ignore(&format!("ssm.{key}"));
    }
    // Its one "shared expert" is the feed-forward layer.
    const SHARED_SIZE: &str = "expert_shared_feed_forward_length";
    if file.get(SHARED_SIZE).is_some_and(|size| size != 0) {
        file.require(Size, SHARED_SIZE, "intermediate_size")?;
    }
    // This key only says which layers receive an image's features.
    file.ignore("deepstack_mapping");
    Ok(())
}

fn gpt_oss(file: &mut Translation) -> Applied {
    // The published models have this setting, and their files are older than its key.
    if let Some(scaling) = file.config["rope_scaling"].as_object_mut() {
        scaling.entry("truncate").or_insert(false.into());
    }
    file.expect("expert_feed_forward_length", file.config["intermediate_size"].clone())
}
