//! Translates a GGUF file's keys back into the `tokenizer.json` and the configs that they were converted from.
//!
//! The model then loads like any other. A key that is not understood stops the start, since it might change the ids.

mod byte_level;
mod keys;
mod sentencepiece;
mod vocabulary;

pub use keys::KeyError;
use keys::{Keys, PREFIX, PREPEND_SCHEME};
use serde_json::{Map, Value, json};
use vocabulary::{Role, Vocabulary};

/// The keys that are understood, besides the ids of special tokens. The last four do not affect a text's ids.
const KNOWN_KEYS: [&str; 15] = [
    "model",
    "pre",
    "tokens",
    "token_type",
    "scores",
    "merges",
    "add_bos_token",
    "add_eos_token",
    "add_space_prefix",
    PREPEND_SCHEME,
    "normalizer.nfc",
    "token_type_count",
    "add_sep_token",
    "clean_spaces",
    "suppress_tokens",
];
/// A GGUF file may keep only one of a model's end tokens, so these count too. `Dialect` adds the end of a turn later.
const OTHER_ENDS: [&str; 4] = ["<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<eos>"];
const SPECIAL_TOKENS: [(&str, &str); 4] =
    [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")];
const SAMPLING: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

/// Each field is the contents of the JSON file with its name.
pub struct TextFiles {
    pub tokenizer: String,
    pub tokenizer_config: Value,
    pub generation_config: Value,
}

impl TextFiles {
    pub fn new(keys: &Map<String, Value>) -> Result<Self, KeyError> {
        let keys = Keys(keys);
        let tokenizer = match keys.get("model").and_then(Value::as_str) {
            Some("gpt2" | "gemma4") if keys.is_gemma4() => sentencepiece::tokenizer,
            Some("gpt2") => byte_level::tokenizer,
            Some("llama") => sentencepiece::tokenizer,
            _ => return Err(keys.unsupported("model", "the tokenizer gpt2, llama or gemma4")),
        };
        refuse_unknown_keys(keys)?;
        let mut vocabulary = Vocabulary::read(keys)?;
        if keys.is_gemma4() {
            vocabulary.restore_gemma4_markers();
        }
        Ok(Self {
            tokenizer: tokenizer(keys, &vocabulary)?.to_string(),
            tokenizer_config: tokenizer_config(keys, &vocabulary),
            generation_config: generation_config(keys, &vocabulary),
        })
    }
}

/// Refuses an unknown tokenizer key, unless its value is `false` and so asks for nothing.
fn refuse_unknown_keys(keys: Keys) -> Result<(), KeyError> {
    let mut set = keys.0.iter().filter(|(_, value)| **value != false).filter_map(|(key, _)| key.strip_prefix(PREFIX));
    let unknown = set.find(|key| !KNOWN_KEYS.contains(key) && !key.ends_with("_token_id"));
    unknown.map_or(Ok(()), |key| Err(keys.unsupported(key, "no such key")))
}

fn tokenizer_config(keys: Keys, vocabulary: &Vocabulary) -> Value {
    let template = |(name, key)| Some(json!({"name": name, "template": keys.0.get(key)?}));
    let templates = [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")];
    let mut config = json!({"chat_template": Vec::from_iter(templates.into_iter().filter_map(template))});
    for (role, field) in SPECIAL_TOKENS {
        config[field] = vocabulary.named(role).map(|(_, token)| token).into();
    }
    config
}

fn generation_config(keys: Keys, vocabulary: &Vocabulary) -> Value {
    let named = ["eos", "eot", "eom"].into_iter().filter_map(|role| Some(vocabulary.named(role)?.0));
    let others = OTHER_ENDS.iter().filter_map(|token| vocabulary.ids.get(token).copied());
    let ends = named.chain(others.filter(|&id| vocabulary.roles[id] == Role::Special));
    let mut config = json!({"eos_token_id": std::collections::BTreeSet::from_iter(ends)});
    if let Some(ids) = keys.get("suppress_tokens") {
        config["suppress_tokens"] = ids.clone();
    }
    for (key, field) in SAMPLING {
        if let Some(value) = keys.0.get(&format!("general.sampling.{key}")) {
            config[field] = value.clone();
        }
    }
    config
}
