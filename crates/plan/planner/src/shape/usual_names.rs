//! Reads the sizes of a family that the engine cannot run, by the names that configs usually give them.

use serde_json::Value;

use super::{Experts, Latent, Sizes};
use flowrig_spec::MAX_LAYERS;
use flowrig_spec::{ConfigError, Fields, as_index};

/// The spellings of one field. Errors use the first.
type Names = &'static [&'static str];

const LAYERS: Names = &["num_hidden_layers", "n_layer", "num_layers"];
const HIDDEN_SIZE: Names = &["hidden_size", "n_embd", "n_embed", "word_embed_proj_dim"];
const HEADS: Names = &["num_attention_heads", "n_head"];
const KV_HEADS: Names = &["num_key_value_heads", "num_kv_heads", "n_head_kv"];
const HEAD_SIZE: Names = &["head_dim", "v_head_dim", "qk_head_dim"];
const FEED_FORWARD_SIZE: Names = &["intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim"];
pub(super) const MAX_POSITIONS: Names = &["max_position_embeddings", "n_positions"];
const WINDOW: Names = &["sliding_window", "sliding_window_size"];
const WINDOW_PERIOD: Names = &["sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers"];
const EXPERTS: Names = &["n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"];
const CHOSEN: Names = &["num_experts_per_tok", "experts_per_token", "moe_k", "moe_topk"];
const SHARED_EXPERTS: Names = &["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"];
const SHARED_SIZE: Names =
    &["shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size"];
const FIRST_EXPERT_LAYER: Names = &["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"];
const EXPERT_PERIOD: Names = &["decoder_sparse_step", "moe_layer_interval"];
const ACTIVATION: Names = &["hidden_act", "hidden_activation", "activation_function"];

/// Every field that this module takes into account. [`super::unknown`] judges all others.
#[rustfmt::skip]
pub(super) const UNDERSTOOD: &[Names] = &[
    LAYERS, HIDDEN_SIZE, HEADS, KV_HEADS, HEAD_SIZE, FEED_FORWARD_SIZE, MAX_POSITIONS, WINDOW, WINDOW_PERIOD, EXPERTS,
    CHOSEN, SHARED_EXPERTS, SHARED_SIZE, FIRST_EXPERT_LAYER, EXPERT_PERIOD, ACTIVATION,
    &["model_type", "vocab_size", "tie_word_embeddings", "multi_query", "new_decoder_architecture"],
    &["layer_types", "use_sliding_window", "max_window_layers"],
    &["kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"],
    &["moe_intermediate_size", "moe_layer_freq", "moe_layer_end_index", "mlp_only_layers", "mlp_layer_types"],
];

/// These families have two matrices in a feed-forward layer instead of three, and may leave its size out.
#[rustfmt::skip]
const UNGATED: &[&str] = &[
    "apertus", "apertus1p5_text", "arcee", "biogpt", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neox",
    "gpt_neox_japanese", "gptj", "jais2", "nanochat", "nemotron", "openai-gpt", "opt", "persimmon", "phi", "starcoder2",
];
/// The activation of a gated feed-forward layer has one of these in its name.
const GATE_ACTIVATIONS: [&str; 4] = ["silu", "swish", "gelu", "glu"];

/// Reads a size under any of its `names`. A size of 0 counts as absent, and two names that disagree are an error.
fn size(config: &Fields, names: &[&str]) -> Result<Option<usize>, ConfigError> {
    let mut given = names.iter().filter(|name| config.get(name).is_some_and(|value| *value != 0));
    let Some(first) = given.next() else { return Ok(None) };
    let size = config.required_size(first)?;
    match given.find(|other| config.get(other) != config.get(first)) {
        Some(other) => Err(config.unsupported(other, format!("the same value there as in `{first}`, {size}"))),
        None => Ok(Some(size)),
    }
}

fn required(config: &Fields, names: &[&str]) -> Result<usize, ConfigError> {
    size(config, names)?.ok_or_else(|| config.missing(names[0]))
}

pub(super) fn read(config: &Fields) -> Result<Sizes, ConfigError> {
    let layers = required(config, LAYERS)?;
    if layers > MAX_LAYERS {
        return Err(config.invalid(LAYERS[0], format!("at most {MAX_LAYERS}")));
    }
    let hidden_size = required(config, HIDDEN_SIZE)?;
    let heads = required(config, HEADS)?;
    let shares_one_head =
        config.flag("multi_query")? == Some(true) && config.flag("new_decoder_architecture")? != Some(true);
    let kv_heads = if shares_one_head { 1 } else { size(config, KV_HEADS)?.unwrap_or(heads) };
    if !heads.is_multiple_of(kv_heads) {
        return Err(config.invalid(KV_HEADS[0], format!("a divisor of the {heads} attention heads")));
    }
    let latent = latent(config)?;
    // With latent attention, Transformers writes the size of a head's rotated part as `head_dim`.
    let head_size = size(config, if latent.is_some() { &["v_head_dim"] } else { HEAD_SIZE })?;
    let is_gated = is_gated(config)?;
    let feed_forward_size = size(config, FEED_FORWARD_SIZE)?.or((!is_gated).then_some(4 * hidden_size));
    let expert_count = size(config, EXPERTS)?.filter(|&count| count > 1);
    let expert_layers = if expert_count.is_some() { expert_layers(config, layers)? } else { Vec::new() };
    let has_dense_layers = expert_layers.len() < layers;
    let experts = expert_count.filter(|_| !expert_layers.is_empty()).map(|count| experts(config, count, expert_layers));
    Ok(Sizes {
        windows: windows(config, layers)?,
        hidden_size,
        heads,
        kv_heads,
        head_size: head_size.unwrap_or(hidden_size.div_ceil(heads)),
        latent,
        feed_forward_size: match has_dense_layers {
            false => 0,
            true => feed_forward_size.ok_or_else(|| config.missing(FEED_FORWARD_SIZE[0]))?,
        },
        is_gated,
        experts: experts.transpose()?,
        vocab_size: config.required_size("vocab_size")?,
        tied_embeddings: config.flag("tie_word_embeddings")?.unwrap_or(false),
        max_positions: size(config, MAX_POSITIONS)?,
    })
}

/// Returns whether the feed-forward layers are gated. No field says so, and an unknown family with an activation such
/// as `relu2` could have either form, so it is refused.
fn is_gated(config: &Fields) -> Result<bool, ConfigError> {
    if config.text("model_type")?.is_some_and(|family| UNGATED.contains(&family)) {
        return Ok(false);
    }
    for name in ACTIVATION {
        if config.text(name)?.is_some_and(|given| !GATE_ACTIVATIONS.iter().any(|known| given.contains(known))) {
            return Err(
                config.unsupported(name, "a gated feed-forward layer, or of a family that is known to have none")
            );
        }
    }
    Ok(true)
}

/// Reads a list that gives each layer one of two kinds, and says which layers have the second.
fn layer_kinds(
    config: &Fields,
    name: &str,
    kinds: [Value; 2],
    layers: usize,
) -> Result<Option<Vec<bool>>, ConfigError> {
    let Some(listed) = config.get(name) else { return Ok(None) };
    let is_valid = |listed: &&Vec<Value>| listed.len() == layers && listed.iter().all(|kind| kinds.contains(kind));
    match listed.as_array().filter(is_valid) {
        Some(listed) => Ok(Some(listed.iter().map(|kind| *kind == kinds[1]).collect())),
        None => Err(config.unsupported(name, format!("{} or {} for each of its {layers} layers", kinds[0], kinds[1]))),
    }
}

fn windows(config: &Fields, layers: usize) -> Result<Vec<Option<usize>>, ConfigError> {
    let listed = layer_kinds(config, "layer_types", ["full_attention".into(), "sliding_attention".into()], layers)?;
    let is_used = config.flag("use_sliding_window")? != Some(false);
    let Some(window) = size(config, WINDOW)?.filter(|_| is_used) else { return Ok(vec![None; layers]) };
    let has_window = match listed {
        Some(listed) => listed,
        None => {
            let first = config.index("max_window_layers")?.unwrap_or(0);
            let period = size(config, WINDOW_PERIOD)?;
            let is_global = |layer: usize| period.is_some_and(|period| (layer + 1).is_multiple_of(period));
            (0..layers).map(|layer| layer >= first && !is_global(layer)).collect()
        }
    };
    Ok(has_window.into_iter().map(|has_window| has_window.then_some(window)).collect())
}

fn latent(config: &Fields) -> Result<Option<Latent>, ConfigError> {
    let Some(kv_rank) = size(config, &["kv_lora_rank"])? else {
        return match size(config, &["q_lora_rank"])? {
            Some(_) => Err(config.unsupported("q_lora_rank", "plain queries, or `kv_lora_rank` as well")),
            None => Ok(None),
        };
    };
    Ok(Some(Latent {
        kv_rank,
        query_rank: size(config, &["q_lora_rank"])?,
        plain_size: config.required_size("qk_nope_head_dim")?,
        rope_size: config.required_size("qk_rope_head_dim")?,
    }))
}

/// Returns the layers that have experts.
fn expert_layers(config: &Fields, layers: usize) -> Result<Vec<usize>, ConfigError> {
    if let Some(listed) = layer_kinds(config, "mlp_layer_types", ["dense".into(), "sparse".into()], layers)? {
        return Ok((0..layers).filter(|&layer| listed[layer]).collect());
    }
    // DeepSeek's number counts from the first layer, unlike the other periods, and others give a list in its place.
    let by_frequency = match config.get("moe_layer_freq") {
        Some(Value::Array(_)) => {
            layer_kinds(config, "moe_layer_freq", [0.into(), 1.into()], layers)?.unwrap_or_default()
        }
        _ => {
            let period = config.size("moe_layer_freq")?.unwrap_or(1);
            (0..layers).map(|layer| layer.is_multiple_of(period)).collect()
        }
    };
    let first = size(config, FIRST_EXPERT_LAYER)?.unwrap_or(0);
    let last = match config.get("moe_layer_end_index") {
        Some(index) if *index == -1 => layers,
        _ => config.index("moe_layer_end_index")?.unwrap_or(layers),
    };
    let period = size(config, EXPERT_PERIOD)?.unwrap_or(1);
    let dense = config.list("mlp_only_layers", "layers", as_index)?.unwrap_or_default();
    let has_experts = |layer: usize| {
        (first..=last).contains(&layer)
            && by_frequency[layer]
            && (layer + 1).is_multiple_of(period)
            && !dense.contains(&layer)
    };
    Ok((0..layers).filter(|&layer| has_experts(layer)).collect())
}

fn experts(config: &Fields, count: usize, layers: Vec<usize>) -> Result<Experts, ConfigError> {
    let chosen = required(config, CHOSEN)?;
    if chosen > count {
        return Err(config.invalid(CHOSEN[0], format!("at most the {count} experts")));
    }
    let expert_size = size(config, &["moe_intermediate_size"])?.or(size(config, FEED_FORWARD_SIZE)?);
    let expert_size = expert_size.ok_or_else(|| config.missing("moe_intermediate_size"))?;
    let shared_experts = size(config, SHARED_EXPERTS)?.unwrap_or(0);
    let shared_size = size(config, SHARED_SIZE)?.unwrap_or(shared_experts * expert_size);
    Ok(Experts { layers, count, chosen, size: expert_size, shared_size })
}
