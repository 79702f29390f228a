//! Turns one row of logits into a token and its logprobs, without ever sorting the vocabulary.
//!
//! The order of the steps is vLLM's: bias, penalties, masks, temperature, min-p, top-k, top-p. A sample depends only on
//! the logits, the request's settings and the position. Every device follows a [`Recipe`], as [`answer`] does for
//! logits in the host's memory.

mod filter;
mod host;
mod penalties;
mod random;
mod recipe;
mod results;
mod segments;
#[cfg(test)]
mod tests;

pub use host::{RawLogprobs, Threads, VectorMath, answer, answer_all};
pub use recipe::{Edit, Recipe};
pub use results::{NO_TOKEN, ScoreLengths, name_tokens, read_answers, score_groups};
