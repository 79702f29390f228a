//! Split serving, or disaggregated prefill: one worker computes a prompt's KV, and another generates from it.
//!
//! The decode worker admits the request as usual, so it knows what is cached and holds the blocks before it asks. It
//! then pulls the rest as the body of one HTTP response, and cancels by closing that. A failed transfer only leaves
//! tokens that the decode worker computes itself. The prefill worker never samples.

pub(crate) mod export;
pub(crate) mod import;
pub(crate) mod options;
mod order;
