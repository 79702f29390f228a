//! One model's part of the cache, with the layout and the locks of Python's `huggingface_hub`:
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG              a whole file, which was ETAG.incomplete until it had been checked
//! models--OWNER--NAME/snapshots/COMMIT/FILE   a link to a blob
//! models--OWNER--NAME/refs/BRANCH             the name of a commit
//! .locks/models--OWNER--NAME/ETAG.lock        locked by whoever writes that blob
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use super::retry::Failure;
use super::{Hub, environment, is_commit, is_name};

#[derive(Clone)]
pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// A blob that no other process writes while this value lives.
pub(super) struct Blob {
    name: String,
    pub path: PathBuf,
    pub incomplete: PathBuf,
    _lock: File,
}

impl Cache {
    pub fn of(hub: &Hub, id: &str) -> Self {
        let root = hub.download_dir.clone().unwrap_or_else(environment::cache_root);
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Returns the commit that `revision` stood for when it was last downloaded.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let recorded = || fs::read_to_string(self.folder.join("refs").join(revision)).ok();
        let commit = if is_commit(revision) { revision.into() } else { recorded()?.trim().to_owned() };
        is_commit(&commit).then_some(commit)
    }

    /// Returns the commits that no branch or tag points to, with the last one downloaded first.
    pub fn detached_commits(&self) -> Vec<String> {
        let named =
            Vec::from_iter(files_under(&self.folder.join("refs")).iter().filter_map(|name| self.commit_of(name)));
        let snapshots = self.folder.join("snapshots").read_dir().into_iter().flatten().flatten();
        let mut commits = Vec::from_iter(snapshots.filter_map(|entry| entry.file_name().into_string().ok()));
        commits.retain(|commit| is_commit(commit) && !named.contains(commit));
        commits.sort_by_cached_key(|commit| self.snapshot(commit).metadata().and_then(|data| data.modified()).ok());
        commits.reverse();
        commits
    }

    pub fn record(&self, revision: &str, commit: &str) -> io::Result<()> {
        if is_commit(revision) || self.commit_of(revision).is_some_and(|recorded| recorded == commit) {
            return Ok(());
        }
        let _lock = self.lock("refs", || {})?;
        let (temporary, path) = (self.folder.join("ref.incomplete"), self.folder.join("refs").join(revision));
        create_parent(&path)?;
        fs::write(&temporary, commit)?;
        fs::rename(temporary, path)
    }

    /// Calls `on_wait` and waits if another process holds the blob.
    pub fn lock_blob(&self, etag: &str, on_wait: impl Fn()) -> io::Result<Blob> {
        // A mirror's ETag may be no file name, or a path that leads out of the cache.
        let is_usable = is_name(etag) && etag.len() <= 128;
        let name = if is_usable { etag.into() } else { blake3::hash(etag.as_bytes()).to_string() };
        let (blobs, lock) = (self.folder.join("blobs"), self.lock(&name, on_wait)?);
        fs::create_dir_all(&blobs)?;
        Ok(Blob { path: blobs.join(&name), incomplete: blobs.join(format!("{name}.incomplete")), name, _lock: lock })
    }

    /// Links a blob into a commit's folder. The link is relative, so that the cache can be moved or mounted elsewhere.
    pub fn link(&self, commit: &str, name: &str, blob: &Blob) -> io::Result<()> {
        let path = self.snapshot(commit).join(name);
        create_parent(&path)?;
        if path.is_symlink() {
            // The link is left over from a blob that was deleted.
            fs::remove_file(&path)?;
        }
        symlink(format!("{}../blobs/{}", "../".repeat(name.split('/').count()), blob.name), path)
    }

    /// Takes an exclusive file lock, which the system releases when the process ends, however that happens.
    fn lock(&self, name: &str, on_wait: impl Fn()) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let path = self.locks.join(format!("{name}.lock"));
        loop {
            // Another user's lock file can be locked without the right to write it.
            let file = File::options().create(true).append(true).open(&path);
            let file = file.or_else(|error| File::open(&path).map_err(|_| error))?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    on_wait();
                    file.lock()?;
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            // Some versions of Python's `filelock` delete the file on release, and a deleted file locks nobody out.
            let locked = file.metadata()?.ino();
            if path.metadata().is_ok_and(|current| current.ino() == locked) {
                return Ok(file);
            }
        }
    }
}

pub(super) fn unstorable(error: io::Error) -> Failure {
    let remedy = format!("check the space and permissions of {}", environment::cache_root().display());
    Failure::permanent(format!("it could not be stored ({error})"), remedy)
}

fn create_parent(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))
}

/// Returns the paths of all files under `folder`, relative to it.
pub(super) fn files_under(folder: &Path) -> Vec<String> {
    let names = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        match entry.file_type() {
            Ok(kind) if kind.is_dir() => {
                files_under(&entry.path()).iter().map(|inner| format!("{name}/{inner}")).collect()
            }
            _ => vec![name],
        }
    };
    folder.read_dir().into_iter().flatten().flatten().flat_map(names).collect()
}
