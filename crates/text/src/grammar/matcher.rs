//! One reply's place in its grammar.

use std::sync::Arc;

use llguidance::toktrie::{SimpleVob, TokEnv};

/// More than a 64-bit integer or a double can hold. JSON sets no limit, and a model may go on for ever.
const MAX_DIGITS: usize = 24;

const DEAD_END: &str = "no token can follow";
/// Only a mask renews the lexer's budget, which a long reply that is replayed at once would use up.
const TOKENS_PER_MASK: usize = 16;

pub(super) struct Digits {
    tokens: TokEnv,
    /// The tokens that begin with a digit.
    continuing: SimpleVob,
    /// Tells a number, which it cannot follow, from digits in a string.
    quote: Option<u32>,
}

impl Digits {
    pub fn new(tokens: TokEnv) -> Self {
        let trie = tokens.tok_trie();
        let mut continuing = trie.alloc_token_set();
        let ids = (0..trie.vocab_size() as u32).filter(|&id| trie.token(id).first().is_some_and(u8::is_ascii_digit));
        ids.for_each(|id| continuing.allow_token(id));
        Self { continuing, quote: trie.token_id(b"\""), tokens }
    }
}

pub struct Matcher {
    inner: llguidance::Matcher,
    /// `None` if the caller's own grammar says how long numbers are.
    digits: Option<Arc<Digits>>,
    trailing_digits: usize,
    source_bytes: usize,
}

impl Matcher {
    /// Fails if no reply can begin.
    pub(super) fn new(
        inner: llguidance::Matcher,
        digits: Option<Arc<Digits>>,
        source_bytes: usize,
    ) -> Result<Self, String> {
        let mut matcher = Self { inner, digits, trailing_digits: 0, source_bytes };
        matcher.advance(&[])?;
        Ok(matcher)
    }

    /// About what each copy takes.
    pub fn memory_bytes(&self) -> usize {
        (100 << 10) + 20 * self.source_bytes
    }

    /// A copy that shares nothing, so that one reply cannot use up another's limits.
    pub fn fork(&self) -> Self {
        Self { inner: self.inner.deep_clone(), digits: self.digits.clone(), ..*self }
    }

    /// Takes in `tokens`, and returns one bit for each token that may follow, lowest first.
    pub fn advance(&mut self, tokens: &[u32]) -> Result<Arc<[u32]>, String> {
        for (index, tokens) in tokens.chunks(TOKENS_PER_MASK).enumerate() {
            if index > 0 {
                self.inner.compute_mask_or_eos().map_err(explain)?;
            }
            self.inner.consume_tokens(tokens).map_err(explain)?;
        }
        let mut mask = self.inner.compute_mask_or_eos().map_err(explain)?;
        if let Some(digits) = &self.digits {
            for byte in tokens.iter().flat_map(|&id| digits.tokens.tok_trie().token(id)) {
                self.trailing_digits = if byte.is_ascii_digit() { self.trailing_digits + 1 } else { 0 };
            }
            if self.trailing_digits >= MAX_DIGITS && !digits.quote.is_some_and(|quote| mask.is_allowed(quote)) {
                let mut ending = mask.clone();
                ending.sub(&digits.continuing);
                if !ending.is_zero() {
                    mask = ending;
                }
            }
        }
        if mask.is_zero() { Err(DEAD_END.into()) } else { Ok(mask.as_slice().into()) }
    }
}

/// Without the library's debugging aids, or advice about options that callers cannot set.
fn explain(error: impl std::fmt::Display) -> String {
    match error.to_string() {
        message if message.contains("NoExtension") => DEAD_END.into(),
        message if message.contains("coerce_one_of") => "the options of a `oneOf` may overlap; use `anyOf`".into(),
        message => message.split("\n<").next().unwrap_or_default().trim().into(),
    }
}
