//! Refuses the fields of a config that may change a model's shape and that the planner does not take into account.
//!
//! No list of such fields could be complete, since each new family brings its own. So a field passes only for a reason:
//! it is understood, it is switched off, its name shows a subject that costs nothing, or it is a flag, a string or a
//! fraction whose name says nothing of the structure. An unknown whole number, list or object is always refused.

use serde_json::Value;

use super::ShapeError;
use super::usual_names::UNDERSTOOD;
use flowrig_spec::Fields;

/// A message names at most this many fields.
const LISTED: usize = 16;

/// A field with one of these words in its name leaves the sizes of the matrices and of the KV cache as they are.
#[rustfmt::skip]
const HARMLESS_WORDS: &[&str] = &[
    // Positions, norms, biases and scalars.
    "rope", "mrope", "rotary", "alibi", "position", "norm", "norms", "layernorm", "bias", "eps", "epsilon", "scale",
    "scaling", "multiplier", "softcapping", "softmax", "ln", "temperature", "limit", "clip", "mup",
    // Training.
    "dropout", "pdrop", "layerdrop", "init", "initializer", "loss", "aux", "jitter", "freeze", "pretraining",
    "checkpointing", "seed", "summary", "classifier",
    // Tokens, and the defaults of generation.
    "id", "ids", "tokens", "tokenizer", "beam", "beams", "penalty", "output_router", "output_attentions",
    // How the file was made and how it is loaded.
    "version", "dtype", "fp32", "path", "implementation", "flash", "quantization", "compression",
    // Encoders of other media and draft layers, which the planner says that it leaves out.
    "vision", "visual", "image", "video", "audio", "mm", "vq", "mtp", "nextn",
];

#[rustfmt::skip]
const HARMLESS_NAMES: &[&str] = &[
    "architectures", "auto_map", "id2label", "label2id", "num_labels", "task_specific_params", "ignore_index",
    "max_length", "min_length", "top_k", "top_p", "typical_p", "no_repeat_ngram_size", "num_return_sequences",
    "num_logits_to_keep", "n_ctx", "seq_length", "max_seq_len", "max_sequence_length", "model_max_length",
    "initial_context_length", "query_pre_attn_scalar", "dim_model_base", "parallel_attn", "reorder_and_upcast_attn",
    "ep_size", "n_group", "topk_group", "topk_method", "expert_selection_fn", "shared_expert_combination_strategy",
    "moe_apply_router_weight_on_input", "model_parallel_size", "transformers.js_config",
];

/// A flag, a string or a fraction with one of these words in its name describes the layers.
#[rustfmt::skip]
const STRUCTURAL_WORDS: &[&str] = &[
    "attention", "attn", "head", "heads", "kv", "qk", "qkv", "window", "swa", "sliding", "chunk", "sparse", "sparsity",
    "local", "global", "linear", "latent", "lora", "mla", "index", "layer", "layers", "block", "blocks", "pattern",
    "hybrid", "mamba", "ssm", "conv", "recurrent", "state", "mlp", "ffn", "ff", "intermediate", "gate", "gated", "gating",
    "glu", "moe", "expert", "experts", "shared", "share", "size", "dim", "width", "ratio", "expand", "expansion", "loop",
    "encoder", "bidirectional", "prefix_lm", "embedding", "embeddings",
];

/// The published configs of these families have fields from their training code, which the model's code never reads.
#[rustfmt::skip]
const LEFTOVERS: &[(&str, &[&str])] = &[
    ("cohere2", &[
        "layer_switch", "order_of_interleaved_layers", "use_embedding_sharing", "use_gated_activation",
        "use_parallel_block", "use_parallel_embedding",
    ]),
    ("ernie4_5_moe", &["moe_capacity", "moe_gate"]),
    ("falcon", &["ff_factor"]),
    ("minimax_m2", &["attn_type_list", "mlp_intermediate_size", "shared_moe_mode"]),
    ("starcoder2", &["mlp_type"]),
];

/// These describe the usual decoder when they are true, so it is `false` that changes the model.
const TRUE_BY_DEFAULT: [&str; 5] = ["is_causal", "causal", "gated_mlp", "is_gated_act", "use_mla"];

fn has_word(name: &str, words: &[&str]) -> bool {
    let name = format!("_{}_", name.to_lowercase());
    words.iter().any(|word| name.contains(&format!("_{word}_")))
}

fn may_change_shape(name: &str, value: &Value) -> bool {
    if TRUE_BY_DEFAULT.contains(&name) {
        return *value == false;
    }
    let is_understood = UNDERSTOOD.iter().any(|names| names.contains(&name));
    if is_understood || HARMLESS_NAMES.contains(&name) || has_word(name, HARMLESS_WORDS) {
        return false;
    }
    let is_structural = has_word(name, STRUCTURAL_WORDS);
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on && is_structural,
        Value::String(text) => !text.is_empty() && is_structural,
        Value::Number(number) => number.as_f64() != Some(0.0) && (is_structural || !number.is_f64()),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}

pub(super) fn check(config: &Fields) -> Result<(), ShapeError> {
    let family = config.text("model_type")?;
    let is_leftover = |name| LEFTOVERS.iter().any(|(known, names)| Some(*known) == family && names.contains(&name));
    let is_unknown = |name| !is_leftover(name) && config.get(name).is_some_and(|value| may_change_shape(name, value));
    refuse(config.names().filter(|&name| is_unknown(name)))
}

/// Fails if there are any names, with a message that lists them.
pub(super) fn refuse<'a>(names: impl Iterator<Item = &'a str>) -> Result<(), ShapeError> {
    let mut names = Vec::from_iter(names.map(|name| format!("`{:.80}`", name.escape_debug().to_string())));
    if names.len() > LISTED {
        let rest = names.split_off(LISTED).len();
        names.push(format!("and {rest} more"));
    }
    if names.is_empty() { Ok(()) } else { Err(ShapeError::UnknownFields(names.join(", "))) }
}
