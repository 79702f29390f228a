//! Turns a request's text into token ids at a bounded cost.
//!
//! The `tokenizers` library takes up to 300 bytes of memory for each byte of a text. A long text is therefore tokenized
//! in chunks, which are cut where that changes no token.

use tokenizers::normalizer::Range;
use tokenizers::{Model, NormalizedString, OffsetReferential, OffsetType, PreTokenizer, Token};

use super::{Tokenizer, TokenizerError};
use crate::masked::{BRACKETS, PromptText, unmask};

/// A chunk ends at the first word break after this many bytes.
const CHUNK_BYTES: usize = 32 << 10;
/// This much text takes the library under 80 MB.
const MAX_CHUNK_BYTES: usize = 256 << 10;
/// A cut is checked on this many bytes to each side, which is more than any token at the end of a word spans.
const OVERLAP_BYTES: usize = 256;
/// At most this many tokens beside an unchecked cut can differ from those of the whole text.
const TOKENS_NEAR_A_CUT: usize = 64;

/// Any request may have this many bytes and tokens tokenized, whatever the context.
const MIN_BUDGET_BYTES: usize = 7 << 18;
const MIN_BUDGET_TOKENS: usize = 1 << 19;
/// A token of English has about four bytes, but one of Hindi or Thai can have ten.
const MAX_BYTES_PER_TOKEN: usize = 12;

/// What one request may still spend on tokenizing. A byte costs about 0.5 µs, and a token 1.2 µs more.
#[derive(Clone, Copy, Debug)]
pub struct TokenizerBudget {
    context: usize,
    bytes: usize,
    tokens: usize,
}

impl TokenizerBudget {
    pub fn for_context(max_model_len: usize) -> Self {
        Self { context: max_model_len, bytes: 0, tokens: 0 }
    }

    /// Each token that fits the context earns more bytes. So a text in any script can fill a long context, while one
    /// that gives few tokens, such as runs of spaces, is stopped as early as with a short context.
    fn spend(&mut self, bytes: usize, tokens: usize) -> Result<(), EncodeError> {
        self.bytes += bytes;
        self.tokens += tokens;
        let max_bytes = MIN_BUDGET_BYTES.max(self.tokens.min(self.context) * MAX_BYTES_PER_TOKEN);
        let max_tokens = MIN_BUDGET_TOKENS.max(self.context.saturating_mul(2));
        if self.bytes > max_bytes || self.tokens > max_tokens {
            return Err(EncodeError::OverBudget { bytes: max_bytes, tokens: max_tokens });
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum EncodeError {
    #[error("one request may have at most {bytes} bytes of text and {tokens} tokens tokenized")]
    OverBudget { bytes: usize, tokens: usize },
    #[error("it has a run of about {} KiB or more without a word break", MAX_CHUNK_BYTES >> 10)]
    LongRun,
    #[error(transparent)]
    Library(#[from] TokenizerError),
}

impl Tokenizer {
    /// Returns the first tokens of a text: all of them, or else more than `count`.
    pub fn encode_start(
        &self,
        prompt: &PromptText,
        count: usize,
        budget: &mut TokenizerBudget,
    ) -> Result<Vec<u32>, EncodeError> {
        self.encode_in_chunks(&prompt.text, prompt.is_masked, count, budget)
    }

    /// Returns the last tokens of a text: all of them, or else more than `count`.
    pub fn encode_end(
        &self,
        prompt: &PromptText,
        count: usize,
        budget: &mut TokenizerBudget,
    ) -> Result<Vec<u32>, EncodeError> {
        let (text, wanted) = (&prompt.text, count.saturating_add(TOKENS_NEAR_A_CUT));
        let mut bytes = CHUNK_BYTES;
        loop {
            let start = text.floor_char_boundary(text.len().saturating_sub(bytes));
            let mut tokens = self.encode_in_chunks(&text[start..], prompt.is_masked, usize::MAX, budget)?;
            if start == 0 {
                return Ok(tokens);
            }
            if tokens.len() > wanted {
                return Ok(tokens.split_off(TOKENS_NEAR_A_CUT));
            }
            // The next try assumes that the rest of the text is about as dense in tokens as its end.
            bytes = (bytes.saturating_mul(wanted) / tokens.len().max(1)).saturating_add(bytes.max(wanted));
        }
    }

    fn encode_in_chunks(
        &self,
        text: &str,
        is_masked: bool,
        count: usize,
        budget: &mut TokenizerBudget,
    ) -> Result<Vec<u32>, EncodeError> {
        let mut tokens = Vec::new();
        let mut last_cut = Cut::default();
        while last_cut.at < text.len() && tokens.len() <= count {
            let cut = self.next_cut(text, is_masked, last_cut.at)?;
            let end = cut.as_ref().map_or(text.floor_char_boundary(last_cut.at + MAX_CHUNK_BYTES), |cut| cut.at);
            // The overlap keeps the tokenizer from treating the chunk as the start of a text, which may get a space.
            let chunk = self.encode_chunk(&text[last_cut.overlap_start..end], is_masked)?;
            let chunk = chunk.strip_prefix(&last_cut.overlap_tokens[..]).ok_or(EncodeError::LongRun)?;
            tokens.extend(chunk);
            let Some(cut) = cut else {
                tokens.truncate(tokens.len().saturating_sub(TOKENS_NEAR_A_CUT));
                return if tokens.len() > count { Ok(tokens) } else { Err(EncodeError::LongRun) };
            };
            budget.spend(end - last_cut.at + cut.bytes_tried, chunk.len())?;
            last_cut = cut;
        }
        Ok(tokens)
    }

    /// Finds the end of the chunk that begins at `start`, unless that chunk would be too long.
    fn next_cut(&self, text: &str, is_masked: bool, start: usize) -> Result<Option<Cut>, TokenizerError> {
        let limit = text.floor_char_boundary(start + MAX_CHUNK_BYTES);
        let (mut from, mut bytes_tried) = (start + CHUNK_BYTES, 0);
        while let Some(at) = word_break(&text[..limit], from) {
            let overlap_start = text.floor_char_boundary(at - OVERLAP_BYTES);
            let overlap_tokens = self.encode_chunk(&text[overlap_start..at], is_masked)?;
            let around = &text[overlap_start..text.floor_char_boundary(at + OVERLAP_BYTES)];
            bytes_tried += 4 * OVERLAP_BYTES;
            if self.encode_chunk(around, is_masked)?.starts_with(&overlap_tokens) {
                return Ok(Some(Cut { at, overlap_start, overlap_tokens, bytes_tried }));
            }
            // A token spans this break. Growing steps find the next one soon, and still keep the tries few.
            from = at + bytes_tried / OVERLAP_BYTES * 8;
        }
        Ok((limit == text.len()).then(|| Cut { at: limit, bytes_tried, ..Cut::default() }))
    }

    pub(super) fn encode_chunk(&self, text: &str, is_masked: bool) -> Result<Vec<u32>, TokenizerError> {
        match self.plain_words {
            Some(shortcut) if !is_masked => shortcut.encode(self, text),
            _ => self.run_stages(text, is_masked),
        }
    }

    /// Runs the library's stages, and takes off the masks as soon as the added tokens have been split off.
    pub(super) fn run_stages(&self, text: &str, is_masked: bool) -> Result<Vec<u32>, TokenizerError> {
        let mut words = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if is_masked {
            words.normalize(unmask_in_place)?;
        }
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        let (model, mut ids) = (self.inner.get_model(), Vec::new());
        for (word, _, added) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            if let Some(added) = added {
                ids.extend(added.iter().map(|token| token.id));
                continue;
            }
            for token in model.tokenize(word)? {
                if is_masked && self.is_spelled_control_token(word, &token) {
                    for character in token.value.chars() {
                        ids.extend(model.tokenize(&character.to_string())?.iter().map(|token| token.id));
                    }
                } else {
                    ids.push(token.id);
                }
            }
        }
        Ok(ids)
    }

    /// Whether BPE's merges have spelled out a control token, which some vocabularies also list among the learned ones.
    fn is_spelled_control_token(&self, word: &str, token: &Token) -> bool {
        let (start, end) = token.offsets;
        (self.is_special(token.id) || self.is_added(token.id) && token.value.contains(BRACKETS))
            && word.get(start..end) == Some(&token.value)
    }
}

/// A place where one chunk ends and the next begins.
#[derive(Default)]
struct Cut {
    at: usize,
    /// The next chunk is tokenized together with the text from here on, whose tokens are then dropped.
    overlap_start: usize,
    overlap_tokens: Vec<u32>,
    /// How much text was tokenized in the search for this cut.
    bytes_tried: usize,
}

/// Returns the first place after `from` where a run of letters or of digits ends, or white space begins.
fn word_break(text: &str, from: usize) -> Option<usize> {
    let from = text.floor_char_boundary(from);
    let rest = &text[from..];
    let is_break = |before: char, after: char| {
        before.is_alphabetic() && !after.is_alphabetic()
            || before.is_numeric() && !after.is_numeric()
            || !before.is_whitespace() && after.is_whitespace()
    };
    let mut pairs = rest.chars().zip(rest.char_indices().skip(1));
    pairs.find(|&(before, (_, after))| is_break(before, after)).map(|(_, (index, _))| from + index)
}

/// Unmasks a string but keeps its offsets, by which Metaspace decides whether to put a space before it.
fn unmask_in_place(text: &mut NormalizedString) -> tokenizers::Result<()> {
    let changes =
        Vec::from_iter(unmask(text.get()).map(|(character, was_escaped)| (character, -isize::from(was_escaped))));
    text.transform_range(Range::Normalized(..), changes, 0);
    Ok(())
}
