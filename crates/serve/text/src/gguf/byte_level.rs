//! Rebuilds a byte-level BPE tokenizer from GGUF keys, which hold the merges but only a name for the pre-tokenizer.

use serde_json::Value;

use super::keys::{KeyError, Keys, PREPEND_SCHEME};
use super::vocabulary::Vocabulary;
use crate::bpe::{ByteLevel, Words};

struct Style {
    /// The values of `tokenizer.ggml.pre` that select this style.
    names: &'static [&'static str],
    /// Whether it composes accents, and the next field, are defaults for a file that lacks those keys.
    tokenizer: ByteLevel<'static>,
    adds_start: bool,
}

impl Style {
    const fn new(names: &'static [&'static str], tokenizer: ByteLevel<'static>) -> Self {
        Self { names, tokenizer, adds_start: false }
    }

    const fn with_start(self) -> Self {
        Self { adds_start: true, ..self }
    }
}

const fn plain(words: Words<'static>) -> ByteLevel<'static> {
    ByteLevel { words, prefers_whole_words: false, composes_accents: false }
}

const fn tekken(number: &'static str) -> ByteLevel<'static> {
    ByteLevel::like_tiktoken(Words::Cased { number, keeps_contractions: false })
}

const KIMI: &str = "kimi-k2";
const GPT4: Words = Words::Letters { digits: 3 };
const GPT4O: Words = Words::Cased { number: r"\p{N}{1,3}", keeps_contractions: true };

const STYLES: [Style; 13] = [
    Style::new(&["gpt-2", "granite-docling"], plain(Words::Gpt2)),
    Style::new(&["smollm", "refact", "starcoder"], plain(Words::Gpt2WithDigits)),
    Style::new(&["llama-bpe", "llama3", "llama-v3", "lfm2"], ByteLevel::like_tiktoken(GPT4)).with_start(),
    Style::new(&["glm4", "glm5"], ByteLevel::like_tiktoken(GPT4)),
    Style::new(&["dbrx", "smaug-bpe"], plain(GPT4)),
    Style::new(&["qwen2", "deepseek-r1-qwen"], ByteLevel::QWEN2),
    Style::new(&["qwen35"], ByteLevel::QWEN3_5),
    Style::new(&["tekken", "pixtral"], tekken(r"\p{N}")).with_start(),
    // These numbers are cut into threes from their end.
    Style::new(&["tekken-num3"], tekken(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))")).with_start(),
    Style::new(&["gpt-4o", "llama4"], ByteLevel::like_tiktoken(GPT4O)),
    Style::new(&["minimax-m2"], ByteLevel { composes_accents: true, ..plain(GPT4O) }),
    Style::new(&["deepseek-v3", "joyai-llm"], plain(Words::DeepSeek)),
    Style::new(&[KIMI], ByteLevel::like_tiktoken(Words::Kimi)),
];

fn style_name(keys: Keys<'_>) -> &str {
    let architecture = keys.0.get("general.architecture").and_then(Value::as_str).unwrap_or_default();
    match keys.get("pre").and_then(Value::as_str).unwrap_or_default() {
        // The converter cannot tell Granite's tokenizer from Refact's, which cuts off digits.
        "refact" if architecture.starts_with("granite") => "gpt-2",
        name => name,
    }
}

pub(super) fn tokenizer(keys: Keys, vocabulary: &Vocabulary) -> Result<Value, KeyError> {
    let name = style_name(keys);
    let style = STYLES.iter().find(|style| style.names.contains(&name)).ok_or_else(|| {
        let names = Vec::from_iter(STYLES.iter().flat_map(|style| style.names).copied());
        keys.unsupported("pre", format!("one of the pre-tokenizers {}", names.join(", ")))
    })?;
    if keys.flag("add_space_prefix", false)? {
        return Err(keys.unsupported("add_space_prefix", "no space before a byte-level text"));
    }
    if keys.get(PREPEND_SCHEME).is_some_and(|scheme| scheme != "never") {
        return Err(keys.unsupported(PREPEND_SCHEME, "no space before a byte-level text"));
    }
    // Kimi's ids are the ranks of its tiktoken file, and its GGUF files may have no merges.
    let merges = if name == KIMI { vocabulary.merges_by(|a, b| a.cmp(&b))? } else { vocabulary.listed_merges()? };
    let composes_accents = keys.flag("normalizer.nfc", style.tokenizer.composes_accents)?;
    let mut tokenizer = ByteLevel { composes_accents, ..style.tokenizer }.to_json(&merges);
    tokenizer["added_tokens"] = vocabulary.added_tokens(|_| false);
    tokenizer["post_processor"] = vocabulary.post_processor(style.adds_start)?;
    tokenizer["model"]["vocab"] = vocabulary.to_json().into();
    Ok(tokenizer)
}
