//! Rebuilds a SentencePiece BPE tokenizer from GGUF keys, which hold a score for each token and no merges.
//! Only Gemma 4's list the merges instead.

use serde_json::{Value, json};

use super::keys::{KeyError, Keys, PREPEND_SCHEME, invalid};
use super::vocabulary::Vocabulary;

/// No key says that Phi-3's markers swallow the newline after them, so its vocabulary is recognised by this token.
const PHI3_TOKEN: &str = "<|placeholder1|>";
const PHI3_KEEPS_SPACE: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// Derives the merges: every pair of tokens that spells a learned token, with those of the highest score first.
fn merges<'a>(keys: Keys, vocabulary: &Vocabulary<'a>) -> Result<Vec<(&'a str, &'a str)>, KeyError> {
    if keys.is_gemma4() {
        return vocabulary.listed_merges();
    }
    const SCORES: &str = "a number for each token";
    let scores = keys.list("scores", SCORES, Value::as_f64)?;
    if scores.len() != vocabulary.tokens.len() {
        return Err(invalid("scores", SCORES));
    }
    vocabulary.merges_by(|a, b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)))
}

/// Where the tokenizer adds a space that the text does not have.
enum SpacePrefix<'a> {
    None,
    /// A space is added at the start and after each special token, even before another space. Older conversions and
    /// llama.cpp do this, so it is the default for a file that names no scheme.
    Legacy,
    /// A space is added where none follows: at the start (`first`), or after each special token too (`always`).
    Metaspace(&'a str),
}

fn space_prefix(keys: Keys<'_>) -> Result<SpacePrefix<'_>, KeyError> {
    let prefix = match keys.get(PREPEND_SCHEME).map(Value::as_str) {
        None => SpacePrefix::Legacy,
        Some(Some("never")) => SpacePrefix::None,
        Some(Some(scheme @ ("first" | "always"))) => SpacePrefix::Metaspace(scheme),
        Some(_) => return Err(keys.unsupported(PREPEND_SCHEME, "the scheme first, always or never")),
    };
    // This key overrides the scheme, as `add_prefix_space` does in Transformers.
    Ok(if keys.flag("add_space_prefix", !keys.is_gemma4())? { prefix } else { SpacePrefix::None })
}

pub(super) fn tokenizer(keys: Keys, vocabulary: &Vocabulary) -> Result<Value, KeyError> {
    if !keys.is_gemma4() && keys.get("pre").is_some_and(|name| name != "default") {
        return Err(keys.unsupported("pre", "the pre-tokenizer default for SentencePiece"));
    }
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = Vec::from_iter(keys.flag("normalizer.nfc", false)?.then(|| json!({"type": "NFC"})));
    let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    normalizers.push(replace(" ", "▁"));
    let prefix = space_prefix(keys)?;
    let mut pre_tokenizer = Value::Null;
    match prefix {
        SpacePrefix::None => {}
        SpacePrefix::Legacy => normalizers.push(json!({"type": "Prepend", "prepend": "▁"})),
        SpacePrefix::Metaspace(scheme) => {
            pre_tokenizer = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
        }
    }
    if !matches!(prefix, SpacePrefix::None) {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let is_phi3 = vocabulary.ids.contains_key(PHI3_TOKEN);
    let unknown = vocabulary.named("unknown").map_or("<unk>", |(_, token)| token);
    let mut tokenizer = json!({
        "added_tokens": vocabulary.added_tokens(|token| is_phi3 && !PHI3_KEEPS_SPACE.contains(&token)),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "post_processor": vocabulary.post_processor(true)?,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE", "byte_fallback": true, "fuse_unk": true, "merges": merges(keys, vocabulary)?,
            "unk_token": vocabulary.ids.contains_key(unknown).then_some(unknown),
        },
    });
    tokenizer["model"]["vocab"] = vocabulary.to_json().into();
    Ok(tokenizer)
}
