//! The model families. Each is a mapping from its config and a table of tensor names.

use crate::config::{ConfigError, Fields};
use crate::{AttentionSpec, FeedForwardSpec, LayerSpec, ModelSpec, Rope, TensorNames};

const MAX_LAYERS: usize = 4096;

struct Family {
    model_type: &'static str,
    architecture: &'static str,
    read: fn(&Fields) -> Result<ModelSpec, ConfigError>,
}

const FAMILIES: &[Family] = &[Family { model_type: "llama", architecture: "LlamaForCausalLM", read: llama }];

pub(crate) fn read(config: &Fields) -> Result<ModelSpec, ConfigError> {
    let model_type = config.text("model_type")?.ok_or_else(|| config.missing("model_type"))?;
    let family = FAMILIES.iter().find(|family| family.model_type == model_type).ok_or_else(|| {
        let types: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
        config.unsupported("model_type", format!("the type {}", types.join(", ")))
    })?;
    // The same type also covers classifiers and reward models. Early checkpoints vary in case.
    let is_known =
        |name: &serde_json::Value| name.as_str().is_some_and(|n| n.eq_ignore_ascii_case(family.architecture));
    if config
        .get("architectures")
        .is_some_and(|names| !names.as_array().is_some_and(|names| names.iter().any(is_known)))
    {
        return Err(config.unsupported("architectures", format!("the architecture {}", family.architecture)));
    }
    if config.get("quantization_config").is_some() {
        return Err(config.unsupported("quantization_config", "bf16, f16 or f32 weights, and pass --quantization int8"));
    }
    (family.read)(config)
}

const LLAMA_NAMES: TensorNames = TensorNames {
    embeddings: "model.embed_tokens",
    final_norm: "model.norm",
    output: "lm_head",
    layers: "model.layers",
    attention_norm: "input_layernorm",
    query: "self_attn.q_proj",
    key: "self_attn.k_proj",
    value: "self_attn.v_proj",
    attention_output: "self_attn.o_proj",
    feed_forward_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    down: "mlp.down_proj",
};

/// The defaults are those of Transformers' `LlamaConfig`.
fn llama(config: &Fields) -> Result<ModelSpec, ConfigError> {
    if !matches!(config.text("hidden_act")?, None | Some("silu" | "swish")) {
        return Err(config.unsupported("hidden_act", "the activation silu"));
    }
    let (hidden_size, heads) = (config.required_size("hidden_size")?, config.required_size("num_attention_heads")?);
    let kv_heads = config.size("num_key_value_heads")?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(config.invalid("num_key_value_heads", format!("a divisor of the {heads} attention heads")));
    }
    let head_size = config.size("head_dim")?.unwrap_or(hidden_size / heads);
    if head_size == 0 || !head_size.is_multiple_of(2) {
        let field = if config.get("head_dim").is_some() { "head_dim" } else { "num_attention_heads" };
        return Err(config.invalid(field, "a number that gives heads of even size"));
    }
    let layer_count = config.required_size("num_hidden_layers")?;
    if layer_count > MAX_LAYERS {
        return Err(config.invalid("num_hidden_layers", format!("at most {MAX_LAYERS}")));
    }
    let (rope, bias) = (Rope::read(config, head_size, 10_000.0)?, config.flag("attention_bias")?.unwrap_or(false));
    let layer = LayerSpec {
        attention: AttentionSpec { heads, kv_heads, head_size, rope, bias },
        feed_forward: FeedForwardSpec {
            size: config.required_size("intermediate_size")?,
            bias: config.flag("mlp_bias")?.unwrap_or(false),
        },
    };
    Ok(ModelSpec {
        vocab_size: config.required_size("vocab_size")?,
        hidden_size,
        max_positions: config.size("max_position_embeddings")?.unwrap_or(2048),
        norm_epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
        tied_embeddings: config.flag("tie_word_embeddings")?.unwrap_or(false),
        layers: vec![layer; layer_count],
        names: &LLAMA_NAMES,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::{ConfigError, ModelSpec};

    fn spec_with(changes: Value) -> Result<ModelSpec, ConfigError> {
        let mut config = json!({
            "model_type": "llama", "hidden_size": 960, "num_attention_heads": 15, "num_key_value_heads": 5,
            "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49152, "tie_word_embeddings": true,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        ModelSpec::from_config(&config)
    }

    #[test]
    fn weights_are_counted_as_published() {
        let norm_gains = 65 * 960;
        assert_eq!(spec_with(json!({})).unwrap().weight_count() + norm_gains, 361_821_120);
    }

    #[test]
    fn both_layouts_of_the_rope_fields_mean_the_same() {
        let old = spec_with(json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4}})).unwrap();
        let new = spec_with(json!({"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 4.0}}));
        assert_eq!(old, new.unwrap());
        let rope = &old.layers[0].attention.rope;
        assert_eq!((rope.theta, rope.frequencies()[0]), (5e5, 0.25));
    }

    #[test]
    fn a_bad_or_unsupported_value_is_refused_by_name() {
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
            (json!({"rope_scaling": {"rope_type": "novel"}}), "`rope_scaling.rope_type` is \"novel\""),
            (json!({"rope_parameters": {"rope_type": "llama3"}}), "`rope_parameters.factor` is missing"),
            (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
            (json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
        ];
        for (changes, expected) in cases {
            let message = spec_with(changes).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
