//! Wraps a model's `tokenizer.json`, and knows the bytes that each of its tokens stands for.

mod encode;
mod folding;
mod pair;
mod word_piece;

use std::str::FromStr;

pub use encode::{EncodeError, TokenizerBudget};
pub use pair::{PairLayout, longest_first};
use tokenizers::{Decoder, DecoderWrapper, Encoding, Token};
use word_piece::PlainWords;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TokenizerError(#[from] tokenizers::Error);

#[derive(Clone, Default)]
struct Piece {
    bytes: Box<[u8]>,
    is_added: bool,
    is_special: bool,
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pieces: Vec<Piece>,
    /// Whether the tokenizer puts a space before a text and takes it away when it decodes, as SentencePiece does.
    adds_leading_space: bool,
    /// These are the special tokens that the tokenizer adds to a text when it is asked to.
    before_text: Vec<u32>,
    after_text: Vec<u32>,
    plain_words: Option<PlainWords>,
}

/// This is far above any real vocabulary, and keeps one stray id from filling the memory.
const MAX_TOKENS: usize = 1 << 24;

impl Tokenizer {
    pub fn from_json(json: &str) -> Result<Self, TokenizerError> {
        let mut inner = tokenizers::Tokenizer::from_str(json)?;
        // Some files keep the settings of their training run, which would cut prompts silently.
        inner.with_truncation(None)?.with_padding(None);

        let vocabulary = inner.get_vocab(true);
        let len = vocabulary.values().max().map_or(0, |&id| id as usize + 1);
        if !(1..=MAX_TOKENS).contains(&len) {
            return Err(TokenizerError(format!("it has {len} token ids").into()));
        }
        let spelling = Spelling::of(inner.get_decoder());
        let mut pieces = vec![Piece::default(); len];
        for (token, id) in vocabulary {
            pieces[id as usize].bytes = spelling.bytes(token)?.into();
        }
        for (id, token) in inner.get_added_tokens_decoder() {
            if let Some(piece) = pieces.get_mut(id as usize) {
                // Gemma's `▁▁` is two spaces. But `café` in a byte-level vocabulary is a word, not a spelling of bytes.
                let spelled = inner.id_to_token(id).filter(|_| !token.special).map(|name| spelling.bytes(name));
                let text =
                    spelled.transpose()?.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or(token.content);
                *piece = Piece { bytes: text.into_bytes().into(), is_added: true, is_special: token.special };
            }
        }
        let adds_leading_space = spelling.decode(vec!["▁a".into()])? == "a";
        let sample = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let sample = inner.post_process(sample, None, true)?;
        let mut around = sample.get_ids().split(|&id| id == u32::MAX).map(<[u32]>::to_vec);
        let (before_text, after_text) = (around.next().unwrap_or_default(), around.next().unwrap_or_default());
        Ok(Self { plain_words: PlainWords::of(&inner), inner, pieces, adds_leading_space, before_text, after_text })
    }

    /// One more than the largest id.
    pub fn id_count(&self) -> usize {
        self.pieces.len()
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// Returns a token as the vocabulary spells it, such as `Ġthe`.
    pub fn name(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// Tokenizes a trusted text all at once, at any cost.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, TokenizerError> {
        let tokens = self.encode_chunk(text, false)?;
        if !add_special_tokens {
            return Ok(tokens);
        }
        let (before, after) = self.special_tokens_around(&tokens);
        Ok([before, &tokens, after].concat())
    }

    /// Returns the special tokens that Transformers puts before and after every text.
    pub fn frame(&self) -> (&[u32], &[u32]) {
        (&self.before_text, &self.after_text)
    }

    /// Returns the special tokens that go before and after a text. A start token that it already has is not doubled.
    pub fn special_tokens_around(&self, tokens: &[u32]) -> (&[u32], &[u32]) {
        let is_written = self.before_text.len() == 1 && tokens.starts_with(&self.before_text);
        (if is_written { &[] } else { &self.before_text }, &self.after_text)
    }

    /// Whether `bos` is the first of `tokens`, apart from the white space that some templates write before it.
    pub fn begins_with(&self, tokens: &[u32], bos: u32) -> bool {
        tokens.iter().find(|&&id| !self.bytes(id).trim_ascii().is_empty()) == Some(&bos)
    }

    /// Returns the bytes that a token adds to a text. An id that the tokenizer lacks adds nothing.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.pieces.get(id as usize).map_or(&[], |piece| &piece.bytes)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.pieces.get(id as usize).is_some_and(|piece| piece.is_special)
    }

    /// Whether a token was added to the learned ones, as those between turns are.
    pub(crate) fn is_added(&self, id: u32) -> bool {
        self.pieces.get(id as usize).is_some_and(|piece| piece.is_added)
    }

    /// Lists the added tokens as a text spells them, each with whether it is special.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = (String, bool)> {
        let tokens = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        // Code Llama's `▁<PRE>` is found after a space.
        tokens.map(|token| (token.content.trim_start_matches('▁').to_owned(), token.special))
    }

    /// Returns the text of a whole prompt, with its special tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.bytes(id)).copied().collect();
        let start = usize::from(self.adds_leading_space && bytes.starts_with(b" "));
        String::from_utf8_lossy(&bytes[start..]).into_owned()
    }
}

/// Decodes single tokens to bytes. The library's decoder gives only strings, and a token may be part of a character.
struct Spelling<'a> {
    decoder: Option<&'a DecoderWrapper>,
    is_byte_level: bool,
    has_byte_tokens: bool,
}

impl<'a> Spelling<'a> {
    fn of(decoder: Option<&'a DecoderWrapper>) -> Self {
        fn contains(decoder: &DecoderWrapper, is_wanted: fn(&DecoderWrapper) -> bool) -> bool {
            match decoder {
                DecoderWrapper::Sequence(parts) => parts.get_decoders().iter().any(|part| contains(part, is_wanted)),
                _ => is_wanted(decoder),
            }
        }
        let has = |is_wanted| decoder.is_some_and(|decoder| contains(decoder, is_wanted));
        Self {
            decoder,
            is_byte_level: has(|decoder| matches!(decoder, DecoderWrapper::ByteLevel(_))),
            has_byte_tokens: has(|decoder| matches!(decoder, DecoderWrapper::ByteFallback(_))),
        }
    }

    fn decode(&self, tokens: Vec<String>) -> tokenizers::Result<String> {
        self.decoder.map_or_else(|| Ok(tokens.join(" ")), |decoder| decoder.decode(tokens.clone()))
    }

    fn bytes(&self, token: String) -> tokenizers::Result<Vec<u8>> {
        if self.is_byte_level {
            return Ok(token
                .chars()
                .map(crate::bpe::byte_of)
                .collect::<Option<_>>()
                .unwrap_or_else(|| token.into_bytes()));
        }
        let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|_| self.has_byte_tokens);
        if let Some(byte) = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            return Ok(vec![byte]);
        }
        // The token is decoded after an "a", because decoders treat the first token of a text differently.
        let text = self.decode(vec!["a".into(), token])?;
        Ok(text.strip_prefix('a').unwrap_or(&text).into())
    }
}
