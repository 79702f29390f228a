//! The folder that a quantized model is written to, which appears whole or not at all.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub struct OutputFolder {
    target: PathBuf,
    /// The files are written here, beside the target, so that a rename moves them. A later run empties the folder if a
    /// killed run has left it.
    partial: PathBuf,
    /// This handle of the partial folder holds the lock that keeps a second run out.
    folder: File,
    is_complete: bool,
}

impl OutputFolder {
    pub fn begin(target: &Path) -> Result<Self> {
        let unwritable = || format!("{target:?} cannot be written; choose another --output");
        let is_empty = target.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        ensure!(
            is_empty || target.symlink_metadata().is_err(),
            "{target:?} exists; remove it, or choose another --output"
        );
        let target =
            if is_empty { target.canonicalize() } else { std::path::absolute(target) }.with_context(unwritable)?;
        ensure!(
            !std::env::current_dir().is_ok_and(|current| current == target),
            "{target:?} is the current folder, which cannot be replaced; give --output a new folder in it"
        );
        let partial = PathBuf::from_iter(target.components()).with_added_extension("flowrig-partial");
        ensure!(!partial.is_symlink(), "{partial:?} is a link; remove it, or choose another --output");
        let folder = fs::create_dir_all(&partial).and_then(|()| File::open(&partial)).with_context(unwritable)?;
        // Some network file systems have no locks.
        if let Err(TryLockError::WouldBlock) = folder.try_lock() {
            bail!("another run is writing {target:?}; wait for that, or choose another --output");
        }
        partial.read_dir()?.try_for_each(|entry| fs::remove_file(entry?.path())).with_context(unwritable)?;
        let output = Self { target, partial, folder, is_complete: false };
        if is_empty {
            output.prepare_to_replace()?;
        }
        Ok(output)
    }

    /// Checks that an empty target can be replaced. A mount point cannot, and only trying to move it tells for certain.
    fn prepare_to_replace(&self) -> Result<()> {
        let target = &self.target;
        let aside = self.partial.join("aside");
        fs::rename(target, &aside)
            .and_then(|()| fs::rename(&aside, target))
            .with_context(|| format!("{target:?} cannot be replaced; give --output a new folder in it"))?;
        Ok(self.folder.set_permissions(target.metadata()?.permissions())?)
    }

    pub fn path(&self) -> &Path {
        &self.partial
    }

    /// Moves the folder into place, and returns the size of its files.
    pub fn finish(mut self) -> Result<usize> {
        let mut bytes = 0;
        for entry in self.partial.read_dir()? {
            let file = File::open(entry?.path())?;
            file.sync_all()?;
            bytes += file.metadata()?.len() as usize;
        }
        self.folder.sync_all()?;
        self.is_complete = true;
        let Self { target, partial, .. } = &self;
        fs::rename(partial, target)
            .with_context(|| format!("the model is finished in {partial:?}, but cannot be moved to {target:?}"))?;
        Ok(bytes)
    }
}

impl Drop for OutputFolder {
    fn drop(&mut self) {
        if !self.is_complete {
            fs::remove_dir_all(&self.partial).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finished_model_that_cannot_be_moved_is_kept() {
        let parent = tempfile::tempdir().unwrap();
        let output = OutputFolder::begin(&parent.path().join("out")).unwrap();
        let weights = output.path().join("weights");
        fs::write(&weights, "1").unwrap();
        fs::create_dir_all(parent.path().join("out/other")).unwrap();
        assert!(output.finish().unwrap_err().to_string().contains("out.flowrig-partial"));
        assert!(weights.exists());
    }

    #[test]
    fn files_behind_a_link_are_left_alone() {
        let parent = tempfile::tempdir().unwrap();
        let other = tempfile::tempdir().unwrap();
        fs::write(other.path().join("notes"), "1").unwrap();
        std::os::unix::fs::symlink(&other, parent.path().join("out.flowrig-partial")).unwrap();
        assert!(OutputFolder::begin(&parent.path().join("out")).is_err() && other.path().join("notes").exists());
    }
}
