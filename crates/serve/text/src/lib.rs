//! Everything between a request's text and token ids: the tokenizer, chat templates, stop strings, grammars for
//! structured output, and the parsers of tool calls and reasoning.
//!
//! This crate knows nothing of HTTP, tensors or files. It is no stable API.

mod bpe;
mod conversation;
pub mod converted;
pub mod encoders;
mod formats;
pub mod gguf;
mod grammar;
mod masked;
mod messages;
mod output;
mod python;
mod reply;
mod template;
mod tiktoken;
mod tojson;
mod tokenizer;

pub use conversation::{
    ContentFormat, Conversation, Dialect, QWEN3_RERANKER_TEMPLATE, built_in_template, is_pair_template, message_text,
    picture_part,
};
pub use formats::{ReasoningFormat, Thought, Tool, ToolFormat};
pub use grammar::{Calls, Constraint, Grammars, Matcher, Shape};
pub use masked::PromptText;
pub use output::{OutputText, Stops};
pub use reply::{Part, Parts, ReplyParser, Syntax, ThinkingBudget};
pub use template::{ChatTemplate, TemplateError, special_tokens, template_in_config};
pub use tiktoken::TiktokenVocabulary;
pub use tokenizer::{EncodeError, PairLayout, Tokenizer, TokenizerBudget, TokenizerError, longest_first};
