//! Batch files: a request on each line in, a result on each line out, in the same order.

mod check;
mod input;
mod journal;
mod line;
mod progress;
mod remote;
mod result;
mod run;
mod store;
mod window;
mod worker;

use std::io;
use std::path::Path;

pub use check::{Checked, check};
pub use input::{Input, Lines, Shard};
pub use line::{Entry, Line};
pub use remote::Remote;
pub use run::{Batch, Summary};
pub use worker::Worker;

/// Why a whole job cannot go on. A fault of one line is that line's result instead.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn at(path: &Path, problem: impl std::fmt::Display) -> Self {
        Self(format!("{}: {problem}", path.display()))
    }

    fn writing(path: &Path, error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe {
            return Self::at(path, error);
        }
        Self::at(path, format!("{error}; correct that and run the same command again, which keeps the results so far"))
    }
}
