//! A model's `tokenizer.json`, and the bytes that each of its tokens stands for.

use std::str::FromStr;

use tokenizers::{Decoder, DecoderWrapper};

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
    /// SentencePiece puts a space before a text, and takes it away again when it decodes.
    adds_leading_space: bool,
}

/// Far above any real vocabulary, so that one stray id cannot fill the memory.
const MAX_TOKENS: usize = 1 << 24;

const PIECE_BYTES: usize = 64 << 10;
/// A generous bound.
const TOKENS_ADDED_BY_A_CUT: usize = 64;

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
        Ok(Self { inner, pieces, adds_leading_space })
    }

    /// One more than the largest id.
    pub fn id_count(&self) -> usize {
        self.pieces.len()
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// As the vocabulary spells it.
    pub fn name(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// If a text has far more than `limit` tokens, a number that it has at least. Tokenizing all of it would take
    /// hundreds of times its size in memory.
    pub fn far_exceeds(&self, mut text: &str, limit: usize) -> Result<Option<usize>, TokenizerError> {
        let mut count = 0;
        while text.len() > PIECE_BYTES && count <= limit && count + text.len() > limit {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            count += self.inner.encode_fast(piece, false)?.len().saturating_sub(TOKENS_ADDED_BY_A_CUT);
            text = rest;
        }
        Ok(Some(count).filter(|&count| count > limit))
    }

    /// At least the last `count` tokens of a text, without tokenizing all of a long one.
    pub fn encode_end(&self, text: &str, add_special_tokens: bool, count: usize) -> Result<Vec<u32>, TokenizerError> {
        let mut bytes = PIECE_BYTES;
        loop {
            let start = text.floor_char_boundary(text.len().saturating_sub(bytes));
            let tokens = self.encode(&text[start..], add_special_tokens)?;
            if start == 0 || tokens.len() >= count + TOKENS_ADDED_BY_A_CUT {
                return Ok(tokens);
            }
            bytes *= 2;
        }
    }

    /// A start token is not added to a text that already begins with it.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, TokenizerError> {
        let encoding = self.inner.encode_fast(text, add_special_tokens)?;
        let is_doubled = matches!(
            (encoding.get_ids(), encoding.get_special_tokens_mask()),
            ([added, written, ..], [1, 0, ..]) if added == written
        );
        Ok(encoding.get_ids()[usize::from(is_doubled)..].to_vec())
    }

    /// Puts `bos` before `tokens`, unless they begin with it. Some templates write white space before their BOS.
    pub fn with_bos(&self, mut tokens: Vec<u32>, bos: Option<u32>) -> Vec<u32> {
        let first = tokens.iter().copied().find(|&id| !self.bytes(id).trim_ascii().is_empty());
        if let Some(bos) = bos.filter(|&bos| first != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    /// What a token adds to a text. An id that the tokenizer lacks adds nothing.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.pieces.get(id as usize).map_or(&[], |piece| &piece.bytes)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.pieces.get(id as usize).is_some_and(|piece| piece.is_special)
    }

    /// Whether it is one of the tokens that were added to the learned ones, as those between turns are.
    pub(crate) fn is_added(&self, id: u32) -> bool {
        self.pieces.get(id as usize).is_some_and(|piece| piece.is_added)
    }

    /// The text of a whole prompt, with its special tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.bytes(id)).copied().collect();
        let start = usize::from(self.adds_leading_space && bytes.starts_with(b" "));
        String::from_utf8_lossy(&bytes[start..]).into_owned()
    }
}

/// How a vocabulary writes bytes. The library's decoder gives only whole strings, and a token may be part of a character.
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
            return Ok(token.chars().map(byte_level_byte).collect::<Option<_>>().unwrap_or_else(|| token.into_bytes()));
        }
        let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|_| self.has_byte_tokens);
        if let Some(byte) = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            return Ok(vec![byte]);
        }
        // Decoders treat the first token of a text differently.
        let text = self.decode(vec!["a".into(), token])?;
        Ok(text.strip_prefix('a').unwrap_or(&text).into())
    }
}

/// Byte-level vocabularies write printable Latin-1 as itself, and the 68 other bytes, in order, from U+0100 on.
fn byte_level_byte(character: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(character as usize - 0x100),
    }
}
