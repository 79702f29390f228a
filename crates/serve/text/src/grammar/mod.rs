//! Structured output: compiles a request's constraint and tools to a [`Matcher`], which gives each token's mask.
//!
//! llguidance matches tokens against a grammar, and reads Lark. [`lark`] writes the frame of reasoning, calls and
//! answer in Lark. Schemas, GBNF, regular expressions and choices are compiled here, and linked into that frame by
//! [`parts`]. llguidance's own schema compiler rounds integers, refuses much that generators write, and cannot be
//! stopped, while this one works within a [`budget`]. What no grammar can say is left to [`distinct`].

mod budget;
mod calls;
mod channels;
mod distinct;
mod foreign;
mod gbnf;
mod growth;
mod lark;
mod matcher;
mod parts;
mod pattern;
mod regexes;
mod rules;
mod schema;
mod tags;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use budget::Budget;
use distinct::Candidates;
use llguidance::ParserFactory;
use llguidance::api::GrammarInit;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
pub use matcher::Matcher;
use matcher::explain;
use serde_json::Value;

use crate::{Thought, Tokenizer, Tool, ToolFormat};

/// The compiler's stack is this large because it recurses as deep as a grammar is long. Untouched pages cost nothing.
const STACK_BYTES: usize = 256 << 20;

#[derive(Clone, Debug)]
pub enum Constraint {
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    /// A grammar in Lark's syntax or in GBNF.
    Grammar(String),
}

#[derive(Clone, Copy)]
pub struct Calls<'a> {
    pub tools: &'a [Tool],
    pub max_calls: usize,
    /// Whether the model must call a tool. If not, it may answer instead, and only strict tools are held to a schema.
    pub are_required: bool,
}

/// What a whole reply must look like: reasoning, which is never constrained, and then an answer or tool calls.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub thought: Thought,
    pub format: ToolFormat,
    /// The constraint on the answer, or `None` for any text.
    pub answer: Option<&'a Constraint>,
    pub calls: Option<Calls<'a>>,
}

/// The grammar compiler for one tokenizer, which holds the token trie that all its grammars share.
pub struct Grammars {
    factory: ParserFactory,
    candidates: Arc<Candidates>,
}

impl Grammars {
    /// Builds the trie. A complete reply is followed by one of `end_tokens`. `vocab_size` is the model's, which may
    /// lack the tokenizer's last ids.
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
        // With an approximate environment, the model chooses how to tokenize the text that the grammar forces.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        // A verbose error quotes the grammar and the output.
        limits.verbose_errors = false;
        // Each optional property takes two items, and the default would fail in mid-reply at 1,000 of them.
        (limits.max_items_in_row, limits.step_max_items) = (10 * limits.max_items_in_row, 4 * limits.step_max_items);
        // A pattern with look-aheads and a limit on its length needs many new states for one mask.
        limits.step_lexer_fuel *= 10;
        limits.initial_lexer_fuel *= 3;
        // This would walk the vocabulary once for each large lexeme, with no limit on their number.
        limits.precompute_large_lexemes = false;
        Ok(Self { factory, candidates: Arc::new(Candidates::new(tokens.tok_trie())) })
    }

    /// Compiles a shape on a thread with a large stack. It ends early, with an error, once `is_cancelled` is set.
    pub fn compile(&self, tokenizer: &Tokenizer, shape: Shape, is_cancelled: &AtomicBool) -> Result<Matcher, String> {
        let compile = || {
            let budget = Budget::new(is_cancelled);
            let (frame, parts, source_bytes) = lark::grammar(tokenizer, shape, &budget)?;
            let (vocabulary, limits) = (Arc::clone(self.factory.tok_env()), self.factory.limits().clone());
            let (mut grammar, mut lexer) =
                GrammarInit::Serialized(frame).to_internal(Some(vocabulary), limits).map_err(explain)?;
            let has_sets = parts::link(&parts, &mut grammar, &mut lexer, &budget)?;
            let parser =
                self.factory.create_parser_from_init_default(GrammarInit::Internal(grammar, lexer)).map_err(explain)?;
            Matcher::new(parser, has_sets.then(|| Arc::clone(&self.candidates)), source_bytes)
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(|error| error.to_string())?.join().map_err(|_| "it ran into an internal error")?
        })
    }
}
