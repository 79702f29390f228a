//! Holds a reply to a shape, through llguidance.

mod calls;
mod channels;
mod gbnf;
mod matcher;
mod schema;
mod source;

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use matcher::Digits;
pub use matcher::Matcher;
use serde_json::Value;

use crate::{Thought, Tokenizer, Tool, ToolFormat};

/// Grammars are compiled by recursion, as deep as they are long. Only the pages that are touched take memory.
const STACK_BYTES: usize = 256 << 20;

#[derive(Clone, Debug)]
pub enum Constraint {
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    /// In Lark's syntax, or in GBNF.
    Grammar(String),
}

#[derive(Clone, Copy)]
pub struct Calls<'a> {
    pub tools: &'a [Tool],
    pub max_calls: usize,
    /// Otherwise the model may answer instead, and only strict tools are held to their schema.
    pub are_required: bool,
}

/// A thought, which is free, and then an answer or calls.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub thought: Thought,
    pub format: ToolFormat,
    /// `None` is any text.
    pub answer: Option<&'a Constraint>,
    pub calls: Option<Calls<'a>>,
}

/// What the grammars for one tokenizer share.
pub struct Grammars {
    factory: ParserFactory,
    digits: Arc<Digits>,
}

impl Grammars {
    /// A reply that is complete is followed by one of `end_tokens`. `vocab_size` is the model's, which may lack the
    /// tokenizer's last ids.
    pub fn new(tokenizer: &Tokenizer, vocab_size: usize, end_tokens: &[u32]) -> Result<Self, String> {
        let count = tokenizer.id_count().min(vocab_size) as u32;
        let end_tokens: Vec<u32> = end_tokens.iter().copied().filter(|&id| id < count).collect();
        let &first_end = end_tokens.first().ok_or("the model has no end token")?;
        let word = |id| match tokenizer.bytes(id) {
            bytes if tokenizer.is_special(id) || end_tokens.contains(&id) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
            }
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<Vec<u8>> = (0..count).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(count, first_end), &words).with_eos_tokens(&end_tokens);
        // The model chooses how to spell what the grammar forces.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        // A verbose error quotes the grammar and the output.
        limits.verbose_errors = false;
        // Each optional property takes four items, and the default would fail in mid-reply at 500 of them.
        (limits.max_items_in_row, limits.step_max_items) = (10 * limits.max_items_in_row, 4 * limits.step_max_items);
        Ok(Self { factory, digits: Arc::new(Digits::new(tokens)) })
    }

    pub fn compile(&self, tokenizer: &Tokenizer, shape: Shape) -> Result<Matcher, String> {
        let compile = || {
            let (grammar, source_bytes) = source::grammar(tokenizer, shape)?;
            let parser = self.factory.create_parser(grammar);
            let has_numbers = shape.answer.is_none_or(|answer| matches!(answer, Constraint::Json(_)));
            Matcher::new(llguidance::Matcher::new(parser), has_numbers.then(|| Arc::clone(&self.digits)), source_bytes)
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(|error| error.to_string())?.join().map_err(|_| "it ran into an internal error")?
        })
    }
}
