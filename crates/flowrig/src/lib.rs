//! Runs a language model inside your own program, with the engine of `flowrig serve`.
//!
//! ```no_run
#![doc = include_str!("../examples/stream.rs")]
//! ```
//!
//! A [`Model`] can be shared between threads. Generations that are open at the same time run as one batch, and each
//! gives the same text as it would alone.

mod cli;
mod commands;
mod library;

#[doc(hidden)]
pub use commands::run_command;
pub use library::{
    Chunk, Classification, Error, ErrorKind, Finish, Generation, Loader, Message, Model, Request, Texts,
};
