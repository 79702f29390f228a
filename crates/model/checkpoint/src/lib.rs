//! Finds a model by its hub id, folder or GGUF file, and reads its configs and named tensors. This is no stable API.
//!
//! Start at [`Hub::locate`]. This crate knows nothing of devices or model families.

mod checksums;
mod digest;
mod dummy;
mod fingerprint;
mod folder;
mod gguf;
mod hub;
mod locate;
mod modules;
mod overrides;
mod python_json;
mod row_file;
mod tensor;
mod tensors;

use std::fmt::Display;

pub use dummy::{DummyTensor, Fill};
pub use folder::{Folder, files, read_text};
pub use gguf::{Gguf, Header, HeaderError, Tiling};
pub use hub::{Hub, HubToken};
pub use locate::read_config;
pub use modules::Module;
pub use row_file::{RowFile, RowScratch};
pub use safetensors::Dtype;
pub use tensor::{Bytes, Tensor};
pub use tensors::Tensors;

/// One line that names a file or model, says what is wrong with it, and what to do.
#[derive(Debug, thiserror::Error)]
#[error("{subject}: {problem}; {remedy}")]
pub struct Error {
    subject: String,
    problem: String,
    remedy: String,
}

impl Error {
    pub fn new(subject: impl Display, problem: impl Display, remedy: impl Display) -> Self {
        Self { subject: subject.to_string(), problem: problem.to_string(), remedy: remedy.to_string() }
    }

    /// Reports a file that exists, but cannot be what its author wrote.
    pub fn damaged(path: &std::path::Path, problem: impl Display) -> Self {
        // The hub's cache links to its files, and would link to the same damaged one again.
        let remedy = match path.canonicalize() {
            Ok(target) if path.is_symlink() => format!("delete {} and download it again", target.display()),
            _ => "download or copy it again".into(),
        };
        Self::new(path.display(), problem, remedy)
    }

    fn unreadable(path: &std::path::Path, error: &std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::NotFound => Self::new(path.display(), "not found", "download or copy the whole model"),
            _ => Self::new(path.display(), error, "check that it is a file that this user can read"),
        }
    }
}
