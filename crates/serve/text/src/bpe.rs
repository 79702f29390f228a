//! The parts of a BPE `tokenizer.json`, for tokenizers that are published in another form.

use serde_json::{Value, json};

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}";
const LOWER: &str = r"\p{Ll}\p{Lm}\p{Lo}\p{M}";
const SPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
/// Trying every cut of every token may handle this many bytes, which is many times what the largest vocabularies need.
const MAX_CUT_BYTES: usize = 1 << 28;

/// How a byte-level pre-tokenizer cuts a text into words.
#[derive(Clone, Copy)]
pub(crate) enum Words<'a> {
    Gpt2,
    /// Like `Gpt2`, but each digit is cut off first.
    Gpt2WithDigits,
    /// Words are runs of letters, and numbers of at most `digits` digits.
    Letters {
        digits: u8,
    },
    /// Like `Letters` with single digits, but combining marks count as letters.
    LettersAndMarks,
    /// Like `Letters`, but a capital starts a new word too. `number` is the pattern of a number.
    Cased {
        number: &'a str,
        keeps_contractions: bool,
    },
    /// Like `Cased`, but Chinese characters make words of their own.
    Kimi,
    /// Numbers and then Chinese and Japanese text are cut off first.
    DeepSeek,
    /// A tokenizer's files state this pattern.
    Stated(&'a str),
}

fn byte_level(cuts_words: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": cuts_words})
}

/// Returns the pattern of words that start anew at a capital. `narrowing` goes at the end of both classes of letters.
fn cased(narrowing: &str, keeps_contractions: bool) -> String {
    let [upper, lower] = [UPPER, LOWER].map(|letters| format!("[{letters}{narrowing}]"));
    let end = if keeps_contractions { format!("{CONTRACTION}?") } else { String::new() };
    format!("{LEAD}{upper}*{lower}+{end}|{LEAD}{upper}+{lower}*{end}")
}

impl Words<'_> {
    /// Returns the patterns that cut a text, one after the other. GPT-2's is built into the library.
    pub fn patterns(self) -> Vec<String> {
        vec![match self {
            Self::Gpt2 | Self::Gpt2WithDigits => return Vec::new(),
            Self::Letters { digits } => {
                let number = if digits == 1 { r"\p{N}".into() } else { format!(r"\p{{N}}{{1,{digits}}}") };
                format!(r"{CONTRACTION}|{LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACE}")
            }
            Self::LettersAndMarks => {
                format!(r"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACE}")
            }
            Self::Cased { number, keeps_contractions } => {
                format!(r"{}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACE}", cased("", keeps_contractions))
            }
            Self::Kimi => {
                let words = cased(r"&&[^\p{Han}]", true);
                format!(r"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACE}")
            }
            Self::DeepSeek => {
                let words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
                let ideographs = "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+";
                return vec![r"\p{N}{1,3}".into(), ideographs.into(), format!("{words}|{SPACE}")];
            }
            Self::Stated(pattern) => pattern.into(),
        }]
    }

    fn pre_tokenizers(self) -> Vec<Value> {
        let split =
            |regex| json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false});
        match self {
            Self::Gpt2 => vec![byte_level(true)],
            Self::Gpt2WithDigits => vec![json!({"type": "Digits", "individual_digits": true}), byte_level(true)],
            _ => self.patterns().into_iter().map(split).chain([byte_level(false)]).collect(),
        }
    }
}

/// What tells one byte-level BPE tokenizer from another, besides its tokens and merges.
#[derive(Clone, Copy)]
pub(crate) struct ByteLevel<'a> {
    pub words: Words<'a>,
    /// Whether a word that is a token is taken as such, even if the merges lead elsewhere.
    pub prefers_whole_words: bool,
    /// Whether a text is normalized to NFC.
    pub composes_accents: bool,
}

impl<'a> ByteLevel<'a> {
    pub const QWEN2: Self =
        Self { words: Words::Letters { digits: 1 }, prefers_whole_words: false, composes_accents: true };
    pub const QWEN3_5: Self = Self { words: Words::LettersAndMarks, ..Self::QWEN2 };

    /// Returns a tokenizer that works as the tiktoken library does.
    pub const fn like_tiktoken(words: Words<'a>) -> Self {
        Self { words, prefers_whole_words: true, composes_accents: false }
    }

    /// Returns a `tokenizer.json` that still lacks its vocabulary, its added tokens and its post-processor.
    pub fn to_json(self, merges: &[(&str, &str)]) -> Value {
        json!({
            "normalizer": self.composes_accents.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": self.words.pre_tokenizers()},
            "decoder": byte_level(false),
            "model": {"type": "BPE", "ignore_merges": self.prefers_whole_words, "merges": merges},
        })
    }
}

/// Derives the merges of a vocabulary that only ranks its `learned` tokens, best first: every pair of tokens that
/// spells one. Returns `None` if the tokens are too long for that.
pub(crate) fn merges_of<'a>(learned: &[&'a str], is_token: impl Fn(&str) -> bool) -> Option<Vec<(&'a str, &'a str)>> {
    let cost = learned.iter().map(|token| token.len().saturating_pow(2)).fold(0, usize::saturating_add);
    let cuts = |&token: &&'a str| token.char_indices().skip(1).map(move |(cut, _)| token.split_at(cut));
    let merges = learned.iter().flat_map(cuts).filter(|&(left, right)| is_token(left) && is_token(right));
    (cost <= MAX_CUT_BYTES).then(|| merges.collect())
}

/// Whether each merge joins two tokens into a third. The library may panic on one that does not.
pub(crate) fn are_merges(merges: &[(&str, &str)], is_token: impl Fn(&str) -> bool) -> bool {
    merges.iter().all(|&(left, right)| is_token(left) && is_token(right) && is_token(&[left, right].concat()))
}

pub(crate) fn added_token(id: usize, text: &str, is_special: bool) -> Value {
    json!({
        "id": id, "content": text, "special": is_special, "normalized": false,
        "single_word": false, "lstrip": false, "rstrip": false,
    })
}

/// Returns the post-processor that puts these tokens, each an id and its text, around a text.
pub(crate) fn post_processor(start: Option<(usize, &str)>, end: Option<(usize, &str)>) -> Value {
    let mut single = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
    let mut special_tokens = json!({});
    for (role, token, place) in [("eos", end, 1), ("bos", start, 0)] {
        if let Some((id, token)) = token {
            single.insert(place, json!({"SpecialToken": {"id": role, "type_id": 0}}));
            special_tokens[role] = json!({"id": role, "ids": [id], "tokens": [token]});
        }
    }
    json!({"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": special_tokens})
}

/// Byte-level vocabularies write printable Latin-1 as itself, and the 68 other bytes, in order, from U+0100 on.
fn is_printable(byte: &u8) -> bool {
    matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF)
}

/// Returns the byte that a character of a byte-level token stands for.
pub(crate) fn byte_of(character: char) -> Option<u8> {
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(character as usize - 0x100),
    }
}

/// Returns the character that stands for each byte.
pub(crate) fn characters_of_bytes() -> Vec<char> {
    let mut others = '\u{100}'..;
    (0..=u8::MAX).filter_map(|byte| if is_printable(&byte) { Some(byte.into()) } else { others.next() }).collect()
}
