//! A shortcut for BERT's tokenizer. The library tracks the offset of every character through each of its stages, which
//! takes a noticeable share of the time that a small encoder needs for the text.
//!
//! None of BERT's stages looks across white space, so each word can be tokenized apart. A word of printable ASCII is
//! only lowered and cut at punctuation. All others go to the library.

use tokenizers::{Model, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::{Tokenizer, TokenizerError};

/// Every added token has one of these, so a word without them holds none.
const OPENERS: [u8; 2] = *b"[<";

#[derive(Clone, Copy)]
pub(super) struct PlainWords {
    lowercases: bool,
    /// WordPiece gives a longer word the unknown token.
    max_len: usize,
}

impl PlainWords {
    /// Returns `None` unless the tokenizer is BERT's.
    pub fn of(tokenizer: &tokenizers::Tokenizer) -> Option<Self> {
        let NormalizerWrapper::BertNormalizer(normalizer) = tokenizer.get_normalizer()? else { return None };
        let PreTokenizerWrapper::BertPreTokenizer(_) = tokenizer.get_pre_tokenizer()? else { return None };
        let ModelWrapper::WordPiece(model) = tokenizer.get_model() else { return None };
        let is_bracketed = |token: &str| {
            token.bytes().all(|byte| byte.is_ascii_graphic()) && token.bytes().any(|byte| OPENERS.contains(&byte))
        };
        let mut added = tokenizer.get_added_vocabulary().get_added_tokens_decoder().values();
        added
            .all(|token| is_bracketed(&token.content))
            .then_some(Self { lowercases: normalizer.lowercase, max_len: model.max_input_chars_per_word })
    }

    pub fn encode(self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>, TokenizerError> {
        let mut ids = Vec::with_capacity(text.len() / 4);
        let mut lowered = String::new();
        // The words that the library has to take are gathered in this range, since each call of it is costly.
        let mut others = 0..0;
        let mut start = 0;
        for word in text.as_bytes().split(|byte| b" \t\n\r".contains(byte)) {
            let place = start..start + word.len();
            start = place.end + 1;
            if !word.iter().all(|byte| byte.is_ascii_graphic() && !OPENERS.contains(byte)) {
                others = if others.is_empty() { place } else { others.start..place.end };
                continue;
            }
            if !others.is_empty() {
                ids.extend(tokenizer.run_stages(&text[std::mem::take(&mut others)], false)?);
            }
            lowered.clear();
            lowered.push_str(&text[place]);
            if self.lowercases {
                lowered.make_ascii_lowercase();
            }
            self.push_word(tokenizer.inner.get_model(), &lowered, &mut ids)?;
        }
        if !others.is_empty() {
            ids.extend(tokenizer.run_stages(&text[others], false)?);
        }
        Ok(ids)
    }

    fn push_word(self, model: &ModelWrapper, mut rest: &str, ids: &mut Vec<u32>) -> Result<(), TokenizerError> {
        while !rest.is_empty() {
            let len = rest.bytes().position(|byte| byte.is_ascii_punctuation()).unwrap_or(rest.len()).max(1);
            let piece;
            (piece, rest) = rest.split_at(len);
            match model.token_to_id(piece).filter(|_| len <= self.max_len) {
                Some(id) => ids.push(id),
                None => ids.extend(model.tokenize(piece)?.iter().map(|token| token.id)),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Map, json};

    use super::*;

    fn tokenizer(lowercase: bool) -> Tokenizer {
        let words = "[UNK] [SEP] <m> a b A e ab abab ababab ##a ##b ##B ##ab . - # [ ] < 中 1 ##1".split(' ');
        let added = |id: usize, content: &str, loose: bool| {
            json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": loose,
                "rstrip": false, "normalized": loose})
        };
        let json = json!({
            "added_tokens": [added(1, "[SEP]", false), added(2, "<m>", true)],
            "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
                "lowercase": lowercase},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 5,
                "vocab": Map::from_iter(words.zip(0..).map(|(word, id)| (word.into(), json!(id))))},
        });
        Tokenizer::from_json(&json.to_string()).unwrap()
    }

    proptest! {
        #[test]
        fn the_shortcut_gives_the_librarys_ids(
            text in r"([abAB1]|ab|ababab|[ \t\n\r]| |[-.#\[\]<]|\[SEP\]|<[mM]>|[éÉ中\u{301}\u{a0}\x0b\x0c\x00\x7f]){0,30}",
            lowercase: bool,
        ) {
            let tokenizer = tokenizer(lowercase);
            let ids = tokenizer.plain_words.unwrap().encode(&tokenizer, &text).unwrap();
            prop_assert_eq!(ids, tokenizer.run_stages(&text, false).unwrap());
        }
    }
}
