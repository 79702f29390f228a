//! DeepSeek's multi-head latent attention (MLA) and its sparse form: what describes them, and the features that read
//! their fields.

use serde_json::{Value, json};

use crate::config::{ConfigError, Fields};
use crate::features::qwen_hybrids::require;
use crate::features::{Applied, attention_bias, in_each_attention, layer_types, rope};
use crate::{AttentionSpec, ModelSpec, Rope};

/// A step holds this many chosen positions for each of its tokens. Published models choose 2,048.
const MAX_BUDGET: usize = 1 << 16;
/// This bounds the number of heads and the sizes of heads and latents, so that a count of weights cannot overflow.
const MAX_SIZE: usize = 1 << 14;
const INDEXER_TYPES: &str = "indexer_types";
const INDEXER_PATTERN: &str = "index_topk_pattern";
const INDEXER_PERIOD: &str = "index_topk_freq";

/// Latent attention caches one rotary key and one compressed vector, the *latent*, for all heads. In its
/// [`AttentionSpec`] these are the key and the value of a single KV head.
///
/// Each head has a matrix that would make the rest of its key from the latent, and one that would make its value. They
/// are *absorbed*: applied to the head's query and to its result instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LatentSpec {
    /// The size of the vector that the queries are projected from, if they are compressed too.
    pub query_rank: Option<usize>,
    /// The number of channels in a query head that are not rotated.
    pub plain_size: usize,
    /// The number of channels in a head of the output.
    pub output_head_size: usize,
    /// Whether the checkpoint has the channels that rotate together as neighbours, and not half a key apart.
    pub is_interleaved: bool,
    pub indexer: Option<LightningIndexer>,
}

/// The indexer of DeepSeek's sparse attention (DSA) scores all earlier positions cheaply, and attention then sees only
/// the best. Its heads share one key, and rotate as many channels as attention does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LightningIndexer {
    pub heads: usize,
    pub head_size: usize,
    /// The number of positions that a query attends to.
    pub budget: usize,
    /// As [`LatentSpec::is_interleaved`], for the indexer's own queries and key.
    pub is_interleaved: bool,
    /// With this, the layer has no indexer of its own, and attends to what that earlier layer's has chosen.
    pub shared_from: Option<usize>,
}

impl LatentSpec {
    /// The norms within latent attention have this epsilon, whatever the config says of the others.
    pub const EPSILON: f32 = 1e-6;

    /// Returns the indexer if this layer has its weights and its cache.
    pub fn own_indexer(&self) -> Option<LightningIndexer> {
        self.indexer.filter(|indexer| indexer.shared_from.is_none())
    }

    /// Returns the number of weights in the sublayer, without those of an indexer, which are few.
    pub(crate) fn weights(&self, attention: &AttentionSpec, hidden_size: usize) -> usize {
        let AttentionSpec { heads, head_size: rotary_size, value_head_size: latent_size, .. } = *attention;
        let queries = self.query_rank.unwrap_or(hidden_size) * heads * (self.plain_size + rotary_size);
        let absorbed = latent_size * heads * (self.plain_size + self.output_head_size);
        let beside_stream = self.query_rank.unwrap_or(0) + latent_size + rotary_size + attention.output_size();
        queries + absorbed + hidden_size * beside_stream
    }
}

fn bounded(config: &Fields, name: &str, limit: usize) -> Result<usize, ConfigError> {
    match config.required_size(name)? {
        size if size <= limit => Ok(size),
        _ => Err(config.unsupported(name, format!("at most {limit} there"))),
    }
}

pub(crate) fn latent_attention(config: &Fields, spec: &mut ModelSpec) -> Applied {
    const ROTARY: &str = "qk_rope_head_dim";
    let rotary_size = bounded(config, ROTARY, MAX_SIZE)?;
    if !rotary_size.is_multiple_of(2) {
        return Err(config.invalid(ROTARY, "an even number"));
    }
    bounded(config, "num_attention_heads", MAX_SIZE)?;
    let latent_size = bounded(config, "kv_lora_rank", MAX_SIZE)?;
    let latent = LatentSpec {
        query_rank: config.size("q_lora_rank")?,
        plain_size: bounded(config, "qk_nope_head_dim", MAX_SIZE)?,
        output_head_size: bounded(config, "v_head_dim", MAX_SIZE)?,
        is_interleaved: config.flag("rope_interleave")? == Some(true),
        indexer: None,
    };
    let score_scale = ((latent.plain_size + rotary_size) as f32).sqrt().recip() * score_growth(config)?.powi(2);
    in_each_attention(spec, |attention| {
        attention.kv_heads = 1;
        attention.head_size = rotary_size;
        attention.value_head_size = latent_size;
        attention.rope = Rope::plain(rotary_size);
        attention.score_scale = score_scale;
        attention.latent = Some(latent);
    })?;
    if latent.query_rank.is_none() {
        require(config, "attention_bias", &[json!(false)], "no biases, or a `q_lora_rank`")?;
    }
    attention_bias(config, spec)?;
    rope(config, spec)
}

/// Returns what YaRN's `mscale_all_dim` multiplies whole queries and keys by. The RoPE's magnitude is relative to this.
fn score_growth(config: &Fields) -> Result<f32, ConfigError> {
    let Some(scaling) = config.object("rope_scaling")?.or(config.object("rope_parameters")?) else { return Ok(1.0) };
    let is_scaled = scaling.text(scaling.either("rope_type", "type"))?.is_some_and(|name| name != "default");
    match scaling.within("mscale_all_dim", 0.0..=100.0)?.filter(|rate| is_scaled && *rate > 0.0) {
        Some(rate) => Ok(1.0 + 0.1 * rate * scaling.required_positive("factor")?.max(1.0).ln()),
        None => Ok(1.0),
    }
}

/// Gives an indexer to each layer that `has_own` says. The others share that of the last such layer before them.
fn indexers(config: &Fields, spec: &mut ModelSpec, is_interleaved: bool, has_own: &[bool]) -> Applied {
    // Transformers does not read these two, and computes as if they had these values.
    require(config, "rope_interleave", &[json!(true)], "interleaved rotary channels")?;
    let order = if is_interleaved { "interleaved rotary channels" } else { "the usual order of rotary channels" };
    require(config, "indexer_rope_interleave", &[json!(is_interleaved)], order)?;
    if config.get("q_lora_rank").is_none() {
        return Err(config.invalid("q_lora_rank", "a size, since the indexer reads the compressed queries"));
    }
    let is_sparse = |name: &&str| ["indexed_attention", "deepseek_sparse_attention"].contains(name);
    if layer_types(config, spec)?.is_some_and(|types| !types.iter().all(is_sparse)) {
        return Err(config.unsupported("layer_types", "indexed_attention in every layer"));
    }
    let indexer = LightningIndexer {
        heads: bounded(config, "index_n_heads", MAX_SIZE)?,
        head_size: bounded(config, "index_head_dim", MAX_SIZE)?,
        budget: bounded(config, "index_topk", MAX_BUDGET)?,
        is_interleaved,
        shared_from: None,
    };
    for (layer, attention) in spec.attentions_mut() {
        if indexer.head_size < attention.head_size {
            return Err(config.invalid("index_head_dim", "at least `qk_rope_head_dim`"));
        }
        let owner = has_own[..=layer].iter().rposition(|&has_own| has_own).expect("the first layer has its own");
        let latent = attention.latent.as_mut().expect("an earlier feature has made attention latent");
        latent.indexer = Some(LightningIndexer { shared_from: (owner < layer).then_some(owner), ..indexer });
    }
    Ok(())
}

/// DeepSeek-V3.2 has an indexer in every layer.
pub(crate) fn own_indexers(config: &Fields, spec: &mut ModelSpec) -> Applied {
    // Other engines read these for this family too, but Transformers does not.
    const SUPPORTED: &str = "an indexer in every layer";
    require(config, INDEXER_PERIOD, &[json!(1)], SUPPORTED)?;
    require(config, INDEXER_PATTERN, &[], SUPPORTED)?;
    require(config, INDEXER_TYPES, &[json!(vec!["full"; spec.layer_count()])], SUPPORTED)?;
    indexers(config, spec, false, &vec![true; spec.layer_count()])
}

/// In GLM-5, layers may share an indexer. A config lists them, spells them as letters, or gives a period.
pub(crate) fn shared_indexers(config: &Fields, spec: &mut ModelSpec) -> Applied {
    let count = spec.layer_count();
    let field = [INDEXER_TYPES, INDEXER_PATTERN].into_iter().find(|name| config.get(name).is_some());
    let has_own = match field.map(|name| (name, config.get(name).and_then(Value::as_str))) {
        Some((_, Some(letters))) => {
            letters.chars().map(|letter| "FS".contains(letter).then_some(letter == 'F')).collect()
        }
        Some((name, None)) => {
            let is_full = |name: &str| ["full", "shared"].contains(&name).then_some(name == "full");
            config.list(name, "the names full and shared", |name| is_full(name.as_str()?))?
        }
        None => {
            let period = config.index(INDEXER_PERIOD)?.unwrap_or(1).max(1);
            let offset = config.index("index_skip_topk_offset")?.unwrap_or(2);
            Some((1..=count).map(|layers| layers.saturating_sub(offset).is_multiple_of(period)).collect())
        }
    };
    let has_own = has_own.filter(|has_own: &Vec<bool>| has_own.len() == count && has_own[0]).ok_or_else(|| {
        let expected = format!("such that each of the {count} layers is full or shared, and the first is full");
        config.invalid(field.unwrap_or("index_skip_topk_offset"), expected)
    })?;
    indexers(config, spec, true, &has_own)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Body;

    fn spec_with(model_type: &str, changes: &Value) -> Result<ModelSpec, ConfigError> {
        let mut config = json!({
            "model_type": model_type, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96,
            "num_hidden_layers": 7, "vocab_size": 99, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "v_head_dim": 16,
            "qk_nope_head_dim": 16, "n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        ModelSpec::from_config(&config)
    }

    #[test]
    fn a_list_a_pattern_and_a_period_share_indexers_alike() {
        for changes in [
            json!({"indexer_types": ["full", "full", "full", "shared", "shared", "full", "shared"]}),
            json!({"index_topk_pattern": "FFFSSFS"}),
            json!({"index_topk_freq": 3, "index_skip_topk_offset": 3}),
        ] {
            let spec = spec_with("glm_moe_dsa", &changes).unwrap();
            let owners = spec.sublayers.iter().filter_map(|own| Some((own.layer, own.earlier_layer()?)));
            assert_eq!(Vec::from_iter(owners), [(3, 2), (4, 2), (6, 5)], "{changes}");
        }
    }

    #[test]
    fn a_config_without_topk_group_chooses_as_many_groups_as_transformers_does() {
        for (model_type, expected) in
            [("deepseek_v3", 4), ("deepseek_v32", 4), ("glm4_moe_lite", 1), ("glm_moe_dsa", 1)]
        {
            let spec = spec_with(model_type, &json!({"n_group": 8})).unwrap();
            let Body::Experts(mixture) = spec.sublayers.last().unwrap().body else { panic!("it has no experts") };
            assert_eq!(mixture.routing.sigmoid.unwrap().chosen_groups, expected, "{model_type}");
        }
    }

    #[test]
    fn what_would_change_the_maths_is_refused_by_name() {
        for (model_type, field, value) in [
            ("deepseek_v3", "qk_rope_head_dim", json!(7)),
            ("deepseek_v3", "partial_rotary_factor", json!(0.5)),
            ("deepseek_v32", "indexer_rope_interleave", json!(true)),
            ("deepseek_v32", "index_topk_freq", json!(4)),
            ("deepseek_v32", "index_head_dim", json!(4)),
            ("deepseek_v32", "q_lora_rank", json!(null)),
            ("deepseek_v32", "layer_types", json!(vec!["full_attention"; 7])),
            ("glm_moe_dsa", "rope_interleave", json!(false)),
            ("glm_moe_dsa", "index_topk_pattern", json!("SFFFFFF")),
            ("glm_moe_dsa", "indexer_types", json!([])),
        ] {
            let error = spec_with(model_type, &json!({field: value})).unwrap_err().to_string();
            assert!(error.starts_with(&format!("`{field}`")), "{error}");
        }
    }
}
