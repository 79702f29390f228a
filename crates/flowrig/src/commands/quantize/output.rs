//! A folder that appears whole or not at all.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub struct Output {
    target: PathBuf,
    /// Beside the target, so that a rename moves it. A later run empties one that a killed run has left.
    partial: PathBuf,
    folder: File,
}

impl Output {
    pub fn begin(target: &Path) -> Result<Self> {
        let unwritable = || format!("{target:?} cannot be written; choose another --output");
        let is_empty = target.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        ensure!(
            is_empty || target.symlink_metadata().is_err(),
            "{target:?} exists; remove it, or choose another --output"
        );
        let target =
            if is_empty { target.canonicalize() } else { std::path::absolute(target) }.with_context(unwritable)?;
        let partial = PathBuf::from_iter(target.components()).with_added_extension("flowrig-partial");
        let folder = fs::create_dir_all(&partial).and_then(|()| File::open(&partial)).with_context(unwritable)?;
        // Some network file systems have no locks.
        if let Err(TryLockError::WouldBlock) = folder.try_lock() {
            bail!("another run is writing {target:?}; wait for that, or choose another --output");
        }
        partial.read_dir()?.try_for_each(|entry| fs::remove_file(entry?.path())).with_context(unwritable)?;
        Ok(Self { target, partial, folder })
    }

    pub fn path(&self) -> &Path {
        &self.partial
    }

    /// Returns the size of its files.
    pub fn finish(self) -> Result<usize> {
        let mut bytes = 0;
        for entry in self.partial.read_dir()? {
            let file = File::open(entry?.path())?;
            file.sync_all()?;
            bytes += file.metadata()?.len() as usize;
        }
        self.folder.sync_all()?;
        fs::rename(&self.partial, &self.target).with_context(|| format!("{:?} cannot be created", self.target))?;
        Ok(bytes)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.partial).ok();
    }
}
