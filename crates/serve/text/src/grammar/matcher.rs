//! Follows one reply through its grammar, and computes the mask of the tokens that may come next.

use std::sync::Arc;

use llguidance::TokenParser;
use llguidance::toktrie::SimpleVob;

use super::distinct::{Candidates, Scanner};
use super::growth::Growth;
use super::watchdog::{MAX_CPU_TIME, Watch};

const DEAD_END: &str = "no token can follow";
/// Replayed tokens are interrupted by a mask this often, because only a mask renews the lexer's budget.
const TOKENS_PER_MASK: usize = 16;
const BYTES_PER_ITEM: usize = 16;

pub struct Matcher {
    parser: TokenParser,
    /// The filter for repeated items and keys, if the grammar has `uniqueItems` or objects with free keys.
    distinct: Option<(Arc<Candidates>, Scanner)>,
    memory_bytes: usize,
    growth: Growth,
}

impl Matcher {
    /// Wraps a new parser, and fails if no reply can begin.
    pub(super) fn new(
        mut parser: TokenParser,
        candidates: Option<Arc<Candidates>>,
        source_bytes: usize,
    ) -> Result<Self, String> {
        parser.start_without_prompt();
        let distinct = candidates.map(|candidates| (candidates, Scanner::default()));
        let mut matcher = Self { parser, distinct, memory_bytes: 0, growth: Growth::default() };
        matcher.advance(&[])?;
        // The lexer holds its expressions twice, and a reply that spells out long literals adds states for them.
        matcher.memory_bytes = (100 << 10) + (2 * matcher.lexer_bytes()).max(20 * source_bytes);
        matcher.growth = Growth::default();
        Ok(matcher)
    }

    fn lexer_bytes(&self) -> usize {
        self.parser.parser.lexer_stats().num_bytes
    }

    /// Returns about what each copy takes at the start of a reply.
    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Returns a copy with a lexer of its own, so that one reply cannot use up another's states.
    pub fn fork(&self) -> Self {
        Self { parser: self.parser.deep_clone(), distinct: self.distinct.clone(), growth: self.growth.clone(), ..*self }
    }

    /// Takes in `tokens`, and returns one bit for each token that may follow, lowest first.
    pub fn advance(&mut self, tokens: &[u32]) -> Result<Arc<[u32]>, String> {
        let mut chunks = tokens.chunks(TOKENS_PER_MASK);
        let last = chunks.next_back().unwrap_or_default();
        chunks.try_for_each(|tokens| self.watched_step(tokens).map(drop))?;
        let mask = self.watched_step(last)?;
        if mask.is_zero() { Err(DEAD_END.into()) } else { Ok(mask.as_slice().into()) }
    }

    fn watched_step(&mut self, tokens: &[u32]) -> Result<SimpleVob, String> {
        let handle = self.parser.enable_cancellation();
        let (watch, lexer_bytes) = (Watch::start(handle.clone()), self.lexer_bytes());
        let mask = self.step(tokens);
        drop(watch);
        if handle.is_cancelled() {
            return Err(format!(
                "finding the next tokens took more than {} ms; is the grammar ambiguous?",
                MAX_CPU_TIME.as_millis()
            ));
        }
        self.growth.add(self.lexer_bytes().saturating_sub(lexer_bytes))?;
        mask
    }

    fn step(&mut self, tokens: &[u32]) -> Result<SimpleVob, String> {
        let vocabulary = Arc::clone(&self.parser.token_env);
        let trie = vocabulary.tok_trie();
        for &token in tokens {
            if let Some((_, scanner)) = &mut self.distinct {
                self.parser.parser.with_recognizer(|parser| scanner.advance(parser, trie, token));
            }
            let items = self.parser.parser.stats().all_items;
            if self.parser.consume_token(token).map_err(explain)? > 0 {
                return Err("it would have to take back a token".into());
            }
            self.growth.add(BYTES_PER_ITEM * self.parser.parser.stats().all_items.saturating_sub(items))?;
        }
        if self.parser.stopped() || !tokens.is_empty() && self.parser.check_stop().map_err(explain)? {
            return Ok(trie.eos_token_set());
        }
        let mut mask = self.parser.compute_mask().map_err(explain)?;
        if let Some((candidates, scanner)) = &mut self.distinct {
            self.parser.parser.with_recognizer(|parser| scanner.restrict(parser, trie, candidates, &mut mask));
        }
        Ok(mask)
    }
}

/// Returns the library's message without its debugging aids.
pub(super) fn explain(error: impl std::fmt::Display) -> String {
    match error.to_string() {
        message if message.contains("NoExtension") => DEAD_END.into(),
        message if message.contains("fuel exhausted") || message.starts_with("lexer error") => {
            "its regular expressions are too complex for the limit on the lexer's work".into()
        }
        message if message.starts_with("panic") => "llguidance ran into an internal error".into(),
        message => message.split("\n<").next().unwrap_or_default().trim().into(),
    }
}
