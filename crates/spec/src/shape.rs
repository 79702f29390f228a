//! The sizes that a model's cost depends on. Unlike a [`ModelSpec`], they can be read for families that cannot run here.

use serde_json::Value;

use crate::config::{ConfigError, Fields, as_index};
use crate::read::MAX_LAYERS;
use crate::{LayerSpec, ModelSpec};

/// These families have two matrices in a feed-forward layer, and may leave its size out.
const UNGATED: [&str; 9] = ["bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt", "phi", "starcoder2"];
/// Fields of encoders, and of layers that keep a state instead of keys and values, or see only some positions by a rule
/// of their own.
const UNCOUNTED: [&str; 8] = [
    "hybrid_override_pattern",
    "index_topk",
    "is_encoder_decoder",
    "linear_attn_config",
    "linear_num_key_heads",
    "mamba_d_state",
    "state_size",
    "type_vocab_size",
];
const LAYER_TYPES: [&str; 3] = ["full_attention", "sliding_attention", "chunked_attention"];

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    /// For each layer, how many positions it sees, if not all.
    pub windows: Vec<Option<usize>>,
    pub hidden_size: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub latent: Option<Latent>,
    /// Of the layers without experts.
    pub feed_forward_size: usize,
    pub is_gated: bool,
    pub experts: Option<Experts>,
    pub vocab_size: usize,
    pub tied_embeddings: bool,
    /// `None` if the config does not say.
    pub max_positions: Option<usize>,
    /// `None` if the weights are floats of 16 bits or more.
    pub stored: Option<Stored>,
    /// Whether flowrig's own engine can run it.
    pub is_supported: bool,
}

/// DeepSeek's attention, which caches one compressed vector for all heads. `head_size` is then that of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Latent {
    pub kv_rank: usize,
    pub query_rank: Option<usize>,
    pub plain_size: usize,
    pub rope_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Experts {
    pub layers: usize,
    pub count: usize,
    pub chosen: usize,
    pub size: usize,
    /// Of all that every token goes through.
    pub shared_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    pub bits: usize,
    pub is_float: bool,
}

impl Shape {
    pub fn from_config(config: &Value) -> Result<Self, ConfigError> {
        let root = Fields::root(config)?;
        let text = root.object("text_config")?.unwrap_or_else(|| root.clone());
        let mut shape = match ModelSpec::from_config(&without_quantization(config)) {
            Ok(spec) => Self::of(&spec),
            Err(_) => by_common_names(&text)?,
        };
        shape
            .max_positions
            .take_if(|_| ["max_position_embeddings", "n_positions"].map(|name| text.get(name)) == [None; 2]);
        shape.stored = stored(&root)?.or(stored(&text)?);
        shape.is_supported = ModelSpec::from_config(config).is_ok();
        Ok(shape)
    }

    fn of(spec: &ModelSpec) -> Self {
        let attention = &spec.layers[0].attention;
        let (routed, dense): (Vec<_>, Vec<_>) =
            spec.layers.iter().partition(|layer| layer.feed_forward.routing.is_some());
        let experts = |LayerSpec { feed_forward, .. }: &_| {
            let (routing, size) = (feed_forward.routing?, feed_forward.size);
            Some(Experts { layers: routed.len(), count: routing.experts, chosen: routing.chosen, size, shared_size: 0 })
        };
        Self {
            windows: spec.layers.iter().map(|layer| layer.attention.window).collect(),
            hidden_size: spec.hidden_size,
            heads: attention.heads,
            kv_heads: attention.kv_heads,
            head_size: attention.head_size,
            latent: None,
            feed_forward_size: dense.first().map_or(0, |layer| layer.feed_forward.size),
            is_gated: true,
            experts: routed.first().copied().and_then(experts),
            vocab_size: spec.vocab_size,
            tied_embeddings: spec.tied_embeddings,
            max_positions: Some(spec.max_positions),
            stored: None,
            is_supported: true,
        }
    }

    pub fn layers(&self) -> usize {
        self.windows.len()
    }
}

/// Any method has a size, also one that the engine cannot read.
fn without_quantization(config: &Value) -> Value {
    let mut config = config.clone();
    for place in ["", "/text_config"] {
        if let Some(Value::Object(fields)) = config.pointer_mut(place) {
            fields.retain(|name, _| name != "quantization_config" && name != "compression_config");
        }
    }
    config
}

fn first_size(config: &Fields, names: &[&str]) -> Result<Option<usize>, ConfigError> {
    let given = names.iter().find(|name| config.get(name).is_some_and(|value| *value != 0));
    given.map_or(Ok(None), |name| config.size(name))
}

fn by_common_names(config: &Fields) -> Result<Shape, ConfigError> {
    if let Some(name) = UNCOUNTED.iter().find(|name| config.get(name).is_some_and(|value| *value != false)) {
        return Err(config.unsupported(name, "only a decoder's full, sliding or latent attention"));
    }
    let required = |names: &[&str]| first_size(config, names)?.ok_or_else(|| config.missing(names[0]));
    let layers = required(&["num_hidden_layers", "n_layer", "num_layers"])?;
    if layers > MAX_LAYERS {
        return Err(config.invalid("num_hidden_layers", format!("at most {MAX_LAYERS}")));
    }
    let hidden_size = required(&["hidden_size", "n_embd", "n_embed"])?;
    let heads = required(&["num_attention_heads", "n_head"])?;
    let shares_one_head =
        config.flag("multi_query")? == Some(true) && config.flag("new_decoder_architecture")? != Some(true);
    let kv_heads = first_size(config, &["num_key_value_heads", "num_kv_heads", "n_head_kv"])?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(config.invalid("num_key_value_heads", format!("a divisor of the {heads} attention heads")));
    }
    let is_gated = !config.text("model_type")?.is_some_and(|name| UNGATED.contains(&name));
    let sizes = ["intermediate_size_mlp", "intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim"];
    let feed_forward_size = first_size(config, &sizes)?.or((!is_gated).then_some(4 * hidden_size));
    let experts = experts(config, layers)?;
    let has_only_experts = experts.is_some_and(|experts| experts.layers == layers);
    Ok(Shape {
        windows: windows(config, layers)?,
        hidden_size,
        heads,
        kv_heads: if shares_one_head { 1 } else { kv_heads },
        head_size: first_size(config, &["v_head_dim", "head_dim"])?.unwrap_or(hidden_size.div_ceil(heads)),
        latent: latent(config)?,
        feed_forward_size: match has_only_experts {
            true => 0,
            false => feed_forward_size.ok_or_else(|| config.missing("intermediate_size"))?,
        },
        is_gated,
        experts,
        vocab_size: required(&["vocab_size"])?,
        tied_embeddings: config.flag("tie_word_embeddings")?.unwrap_or(false),
        max_positions: first_size(config, &["max_position_embeddings", "n_positions"])?,
        stored: None,
        is_supported: false,
    })
}

fn windows(config: &Fields, layers: usize) -> Result<Vec<Option<usize>>, ConfigError> {
    let is_used = config.flag("use_sliding_window")? != Some(false);
    let window = first_size(config, &["sliding_window"])?.filter(|_| is_used);
    let Some(types) = config.list("layer_types", "names", Value::as_str)? else { return Ok(vec![window; layers]) };
    if types.len() != layers || types.iter().any(|name| !LAYER_TYPES.contains(name)) {
        return Err(config.unsupported("layer_types", format!("one of {} for each layer", LAYER_TYPES.join(", "))));
    }
    let window = window.or(first_size(config, &["attention_chunk_size"])?);
    Ok(types.iter().map(|&name| window.filter(|_| name != LAYER_TYPES[0])).collect())
}

fn latent(config: &Fields) -> Result<Option<Latent>, ConfigError> {
    let Some(kv_rank) = config.size("kv_lora_rank")? else { return Ok(None) };
    Ok(Some(Latent {
        kv_rank,
        query_rank: first_size(config, &["q_lora_rank"])?,
        plain_size: config.required_size("qk_nope_head_dim")?,
        rope_size: config.required_size("qk_rope_head_dim")?,
    }))
}

fn experts(config: &Fields, layers: usize) -> Result<Option<Experts>, ConfigError> {
    let count = first_size(config, &["n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"])?;
    let Some(count) = count.filter(|&count| count > 1) else { return Ok(None) };
    let chosen = first_size(config, &["num_experts_per_tok", "experts_per_token", "moe_k"])?;
    let chosen = chosen.ok_or_else(|| config.missing("num_experts_per_tok"))?;
    if chosen > count {
        return Err(config.invalid("num_experts_per_tok", format!("at most the {count} experts")));
    }
    let size = first_size(config, &["moe_intermediate_size", "intermediate_size"])?;
    let size = size.ok_or_else(|| config.missing("moe_intermediate_size"))?;
    // Llama 4 has one shared expert, and does not say so.
    let implied = usize::from(config.get("intermediate_size_mlp").is_some());
    let shared = first_size(config, &["n_shared_experts", "num_shared_experts"])?.unwrap_or(implied);
    let shared_size = first_size(config, &["shared_expert_intermediate_size", "shared_intermediate_size"])?;
    let step = first_size(config, &["decoder_sparse_step", "interleave_moe_layer_step"])?.unwrap_or(1);
    let first = config.index("first_k_dense_replace")?.unwrap_or(0);
    let dense = config.list("mlp_only_layers", "layers", as_index)?.unwrap_or_default();
    let layers = (first..layers).filter(|layer| (layer + 1).is_multiple_of(step) && !dense.contains(layer)).count();
    let shared_size = shared_size.unwrap_or(shared * size);
    Ok((layers > 0).then_some(Experts { layers, count, chosen, size, shared_size }))
}

fn stored(config: &Fields) -> Result<Option<Stored>, ConfigError> {
    let field = config.either("quantization_config", "compression_config");
    let Some(method) = config.object(field)? else { return Ok(None) };
    let names = ["quant_algo", "quant_method", "format"].map(|name| method.get(name).and_then(Value::as_str));
    let names = Vec::from_iter(names.into_iter().flatten()).join(" ").to_lowercase();
    let named = [("fp4", 4, true), ("fp8", 8, true), ("int4", 4, false), ("int8", 8, false)];
    if let Some(&(_, bits, is_float)) = named.iter().find(|(name, ..)| names.contains(name)) {
        return Ok(Some(Stored { bits, is_float }));
    }
    let groups = method.get("config_groups").and_then(Value::as_object);
    let weights = groups.and_then(|groups| groups.values().next()).map_or(&Value::Null, |group| &group["weights"]);
    let loaded = [("load_in_4bit", 4), ("load_in_8bit", 8)];
    let loaded = loaded.into_iter().find(|(name, _)| method.get(name).is_some_and(|value| *value == true));
    let bits = method.size("bits")?.or(as_index(&weights["num_bits"])).or(loaded.map(|(_, bits)| bits));
    let bits = bits.or(names.contains("awq").then_some(4));
    let bits = bits.ok_or_else(|| config.unsupported(field, "a method that states its bits"))?;
    Ok(Some(Stored { bits, is_float: weights["type"] == "float" }))
}
