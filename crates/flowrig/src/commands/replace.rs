//! Replaces a file whole or not at all, by writing a temporary one and renaming it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub struct Replacement {
    path: PathBuf,
    temporary: PathBuf,
}

impl Replacement {
    /// Checks that the file can be written, so that a command fails before its work and not after.
    pub fn prepare(path: &Path) -> Result<Self> {
        ensure!(!path.exists() || path.is_file(), "it is not a regular file");
        // This replaces a symbolic link's target, and keeps the link.
        let path = path.canonicalize().unwrap_or(path.into());
        let temporary = path.with_added_extension(format!("{}.part", std::process::id()));
        std::fs::File::create_new(&temporary)?;
        std::fs::remove_file(&temporary)?;
        Ok(Self { path, temporary })
    }

    pub fn write(self, text: &str) -> Result<()> {
        let written = std::fs::write(&self.temporary, text).and_then(|()| {
            if let Ok(old) = self.path.metadata() {
                std::fs::set_permissions(&self.temporary, old.permissions())?;
            }
            std::fs::rename(&self.temporary, &self.path)
        });
        Ok(written.inspect_err(|_| drop(std::fs::remove_file(&self.temporary)))?)
    }
}
