//! The errors that stop a whole batch. A fault of one line becomes that line's result instead.

use std::io;
use std::path::Path;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(super) String);

impl Error {
    pub(super) fn at(path: &Path, problem: impl std::fmt::Display) -> Self {
        Self(format!("{}: {problem}", path.display()))
    }

    pub(super) fn writing(path: &Path, error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe {
            return Self::at(path, error);
        }
        Self::at(path, format!("{error}; correct that and run the same command again, which keeps the results so far"))
    }
}
